"""What weirlog keeps on disk, seen by Java clients across a crash and by Kafka's own dump tool."""

import re

from batches import CODECS
from clients import from_json
from processes import wait_for
from records import Record, by_partition, numbered

PARTITIONS = 4


def on(broker, java):
    """The shared JVM's calls, aimed at topic `t` of `broker`."""
    return lambda action, **more: java.call(action, bootstrap=broker.address, topic="t", **more)


def test_a_stream_crosses_kills_with_each_record_once_and_in_order(own_broker, java):
    call = on(own_broker, java)

    def let_records_flow():
        target = call("stream_progress") + 3000
        wait_for(lambda: call("stream_progress") >= target)

    call("create_topic", partitions=PARTITIONS)
    call("start_stream", partitions=PARTITIONS)
    let_records_flow()
    for _ in range(3):
        own_broker.kill()
        own_broker.start()
        let_records_flow()
    outcome = call("finish_stream")

    count = len(outcome["acknowledged"])
    sent = numbered(Record(b"%d" % n, partition=n % PARTITIONS) for n in range(count))
    assert outcome["acknowledged"] == [record.offset for record in sent]
    consumed = by_partition(map(from_json, outcome["consumed"]))
    expected = [(one.partition, one.offset, one.value) for one in by_partition(sent)]
    assert [(one.partition, one.offset, one.value) for one in consumed] == expected
    assert by_partition(map(from_json, call("consume"))) == consumed


def test_kafkas_dump_tool_reads_a_segment(own_broker, java):
    call = on(own_broker, java)
    call("create_topic", partitions=1)
    for codec in CODECS:
        records = [Record(f"{codec}-{n}".encode()) for n in range(10)]
        java.produce("t", records, codec, bootstrap=own_broker.address)
    log = own_broker.data_dir / "logs" / f"{call('describe_topic')['id']}-0"
    own_broker.stop()

    dump = call("dump_segment", path=str(log / "00000000000000000000.log"))
    expected = enumerate(f"{codec}-{n}" for codec in CODECS for n in range(10))
    found = re.findall(r"\| offset: (\d+) .* payload: (\S+)", dump)
    assert found == [(str(offset), value) for offset, value in expected]
    batches = re.findall(r"compresscodec: (\w+) .*isvalid: (\w+)", dump)
    assert set(batches) == {(codec, "true") for codec in CODECS}
    assert "invalid bytes" not in dump
