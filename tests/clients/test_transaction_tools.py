"""Kafka's tools for transactions, compared between the brokers as in test_tools.py."""

import re

import pytest
from confluent_kafka import KafkaException, Producer

from clients import Confluent
from processes import TIMEOUT_S, wait_for
from records import START_MS
from test_tools import compare, create, jvm, on_both  # noqa: F401

# Each broker has its own producer ids and times.
LISTED = {"masks": [(r"^(NAME\S* 1) \d+", r"\1 PRODUCER")], "own_lines": True, "ordered": False}
DESCRIBED = {"masks": [(r"^(1 NAME\S*) \d+", r"\1 PRODUCER"), (r"\d{13} \d+", "START DURATION")]}
PRODUCER_ID = (r"^\d+", "PRODUCER")
# Kafka shows the coordinator epoch and the time of the last marker. weirlog keeps neither, and
# goes on showing -1 and the time of the last record.
LAST_MARKER = (rf"(-1 2 {START_MS}|\d+ 2 \d+) None", "EPOCH 2 TIME None")
DESCRIBE = "transactions describe --transactional-id NAME"
DESCRIBE_PRODUCERS = "transactions describe-producers --topic NAME --partition 0"


def transactional(address, transactional_id):
    settings = {"bootstrap.servers": address, "transactional.id": transactional_id, "log_level": 0}
    producer = Producer(settings)
    # Without this, it waits half a second to look for its coordinator.
    producer.list_topics(timeout=TIMEOUT_S)
    producer.init_transactions(TIMEOUT_S)
    return producer


def begin(producer, topic, values):
    producer.begin_transaction()
    for value in values:
        producer.produce(topic, value, partition=0, timestamp=START_MS)
    assert producer.flush(TIMEOUT_S) == 0


def check_committed(site, values):
    def read():
        return [record.value.decode() for record in Confluent(site.address).consume(site.name)]

    wait_for(lambda: read() == values)


def held_back_by_an_open_transaction(site):
    """Offsets 0 and 3 are plain records, and the transaction lies between them."""
    create(site, counts=(1,))
    producer = transactional(site.address, site.name)
    begin(producer, site.name, ["a", "b"])
    site.run("console-producer --topic NAME --command-property acks=1", typed="after\n")
    check_committed(site, ["p0o0"])
    return producer


@on_both
def test_transactions_are_listed_and_described(site):
    create(site, counts=(2,))
    site.run(DESCRIBE, "could not be found")
    producer = transactional(site.address, site.name)
    transactional(site.address, f"{site.name}-idle")
    site.run(DESCRIBE, "Empty 60000 None None", **DESCRIBED)
    site.run(DESCRIBE_PRODUCERS, r"StartOffset\Z")

    begin(producer, site.name, ["a", "b", "c"])
    site.run("transactions list", r"NAME 1 \d+ Ongoing", **LISTED)
    site.run("transactions list --transactional-id-pattern NAME-.*", "NAME-idle 1", **LISTED)
    site.run("transactions list --duration-filter 3600000", "TransactionState", **LISTED)
    site.run(DESCRIBE, r"Ongoing 60000 \d+ \d+ NAME-0", **DESCRIBED)
    site.run(DESCRIBE_PRODUCERS, rf" 0 -1 2 {START_MS} 2\Z", masks=[PRODUCER_ID])
    # Its records look old, so the tool asks the coordinator, which knows the transaction.
    for scope in ["--topic NAME", "--topic NAME --partition 0", "--broker-id 1"]:
        site.run(f"transactions find-hanging {scope}", "Topic Partition", own_lines=True)

    producer.commit_transaction(TIMEOUT_S)
    site.read(DESCRIBE, "CompleteCommit", **DESCRIBED)
    site.run(f"{DESCRIBE_PRODUCERS} --broker-id 1", r" None\Z", masks=[PRODUCER_ID, LAST_MARKER])
    begin(producer, site.name, ["d"])
    producer.abort_transaction(TIMEOUT_S)
    site.read("transactions list", r"NAME 1 \d+ CompleteAbort", **LISTED)
    check_committed(site, ["p0o0", "p0o1", "a", "b", "c"])


@on_both
def test_abort_frees_the_readers(site):
    held_back_by_an_open_transaction(site)
    abort = "transactions abort --topic NAME --partition 0"
    site.run(f"{abort} --start-offset 2", "Could not find any open transactions")
    site.run(f"{abort} --start-offset 1", r"\A\Z")
    check_committed(site, ["p0o0", "after"])
    site.run(f"{abort} --start-offset 1", "Could not find any open transactions")


@on_both
def test_force_terminate_fences_the_producer(site):
    producer = held_back_by_an_open_transaction(site)
    site.run("transactions forceTerminateTransaction --transactionalId NAME", r"\A\Z")
    check_committed(site, ["p0o0", "after"])
    site.read("transactions list", r"NAME 1 \d+ Empty", **LISTED)
    with pytest.raises(KafkaException, match="(?i)fenced"):
        producer.commit_transaction(TIMEOUT_S)


@on_both
def test_perf_test_with_transactions(site):
    create(site)
    produce = "producer-perf-test --topic NAME --num-records 2000 --throughput -1"
    produce += " --payload-monotonic --transactional-id NAME --transaction-duration-ms 20"
    site.run(produce, "2000 records sent", masks=[(r"^(?!2000 ).*|(?<=records sent), .*", "")])
    site.read("transactions list", r"NAME 1 \d+ CompleteCommit", **LISTED)
    check_committed(site, [str(n) for n in range(2000)])


def test_kafkas_dump_tool_reads_markers(own_broker, java):
    producer = transactional(own_broker.address, "dumped")
    for end in (producer.commit_transaction, producer.abort_transaction):
        begin(producer, "t", ["a", "b"])
        end(TIMEOUT_S)
    topic_id = java.call("describe_topic", bootstrap=own_broker.address, topic="t")["id"]
    own_broker.stop()

    segment = own_broker.data_dir / "logs" / f"{topic_id}-0" / "00000000000000000000.log"
    dump = java.call("dump_segment", path=str(segment))
    found = re.findall(r"\| offset: (\d) .* (?:payload|endTxnMarker): (\w+)", dump)
    assert found == list(zip("012345", ["a", "b", "COMMIT", "a", "b", "ABORT"], strict=True))
    batches = re.findall(r"isTransactional: (\w+) isControl: (\w+) .*isvalid: (\w+)", dump)
    assert set(batches) == {("true", "false", "true"), ("true", "true", "true")}
