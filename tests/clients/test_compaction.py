"""Every client reads compacted logs, with their gaps and empty batches, to the end."""

import functools
import re
import subprocess
from dataclasses import replace

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from batches import CODECS
from clients import Confluent, Kcat
from processes import TIMEOUT_S, WEIRLOG, wait_for
from records import START_MS, Record, by_partition


class Log:
    """A compacted topic with the same records in each partition, and a codec for each."""

    def __init__(self, broker, clients, settings):
        self.broker = broker
        self.java = clients["java"]
        self.written = []
        self.readers = {
            "java": functools.partial(self.java.consume, bootstrap=broker.address),
            "franz": functools.partial(clients["franz"].consume, bootstrap=broker.address),
            "confluent": Confluent(broker.address).consume,
            "kcat": Kcat(broker.address).consume,
        }
        admin = AdminClient({"bootstrap.servers": broker.address})
        new = NewTopic("t", len(CODECS), 1, config={"cleanup.policy": "compact"} | settings)
        admin.create_topics([new])["t"].result(TIMEOUT_S)

    def write(self, keys):
        """One batch, with a record for each letter. A capital is the small letter's tombstone."""
        records = [
            Record(
                None if key.isupper() else b"value-%d" % offset * 20,
                key.lower().encode(),
                (("unit", b"kPa"),),
                timestamp=START_MS + offset * 7 % 10,
                offset=offset,
            )
            for offset, key in enumerate(keys, len(self.written))
        ]
        self.written += records
        for partition, codec in enumerate(CODECS):
            placed = [replace(record, partition=partition) for record in records]
            self.java.produce("t", placed, codec, bootstrap=self.broker.address)

    def compact(self):
        socket = self.broker.data_dir / "admin.sock"
        command = [WEIRLOG, "topic", "compact", "t", "--socket", socket]
        subprocess.run(command, check=True, timeout=TIMEOUT_S)

    def at(self, offsets):
        partitions = range(len(CODECS))
        return [replace(self.written[at], partition=n) for n in partitions for at in offsets]

    def read(self, reader, **how):
        return by_partition(self.readers[reader]("t", len(CODECS), **how))

    def check(self, survivors, starts, readers=("java", "franz", "confluent", "kcat")):
        for reader in readers:
            assert self.read(reader) == self.at(survivors), reader
            for start in starts:
                expected = self.at([offset for offset in survivors if offset >= start])
                assert self.read(reader, start=start, fetch_bytes=1) == expected, (reader, start)


@pytest.fixture
def new_log(own_broker, clients):
    return functools.partial(Log, own_broker, clients)


def test_gaps_and_an_empty_first_batch(new_log, own_broker, java):
    log = new_log({})
    # The first batch goes, the second loses both ends, the third goes and the fourth its middle.
    for keys in ["ab", "ckd", "ab", "lcmX", "abcd"]:
        log.write(keys)
    log.compact()
    survivors = [3, 7, 9, 10, 11, 12, 13, 14]
    log.check(survivors, starts=[0, 1, 5, 8])

    call = functools.partial(java.call, bootstrap=own_broker.address, topic="t")
    topic_id = call("describe_topic")["id"]
    own_broker.stop()
    for partition, codec in enumerate(CODECS):
        rewritten = (own_broker.data_dir / "logs" / f"{topic_id}-{partition}").glob("*.*.log")
        dump = "".join(call("dump_segment", path=str(path)) for path in sorted(rewritten))
        assert [int(offset) for offset in re.findall(r"\| offset: (\d+)", dump)] == survivors
        assert set(re.findall(r"isvalid: (\w+)", dump)) == {"true"}
        assert f"compresscodec: {codec}" in dump
        assert "invalid bytes" not in dump


@pytest.mark.parametrize(("keys", "survivors"), [("kab", [0]), ("aab", [])], ids=["tail", "all"])
def test_a_log_that_ends_in_expired_tombstones(new_log, keys, survivors):
    log = new_log({"delete.retention.ms": "0"})
    log.write(keys)
    log.write("AB")
    wait_for(lambda: log.compact() or log.read("java") == log.at(survivors))
    # franz-go does not tell where it is. That it gets past the end shows in the next record.
    log.check(survivors, starts=[0, 4], readers=["java", "confluent", "kcat"])
    log.write("z")
    log.check([*survivors, 5], starts=[0, 4])
