"""A Kafka Streams application with exactly_once_v2 counts exactly while its broker is killed."""

import contextlib
import os
import random
import re
import shutil
import subprocess
import time
from collections import Counter

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from applications import Application, Topics, long
from clients import Confluent
from processes import TIMEOUT_S, WEIRLOG

PARTITIONS = 3
WORDS = [f"word{n}" for n in range(40)]
UNCOUNTED_MAX = 2000
COMMIT_INTERVAL_S = 0.1
CHANGELOG = "counter-totals-changelog"
REPARTITION = "counter-by-word-repartition"


class Traffic:
    """Feeds `words`, and checks each committed record of `counts` as it comes."""

    def __init__(self, address):
        self.random = random.Random(os.environ.get("WEIRLOG_SEED", "1"))
        settings = {"bootstrap.servers": address, "reconnect.backoff.max.ms": 200, "log_level": 0}
        self.producer = Producer(settings | {"enable.idempotence": True})
        settings |= {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 50}
        self.consumer = Consumer(settings | {"isolation.level": "read_committed"})
        self.consumer.assign(
            [TopicPartition("counts", n, OFFSET_BEGINNING) for n in range(PARTITIONS)]
        )
        self.sent = 0
        self.uncounted = {}
        self.totals = Counter()

    def close(self):
        self.consumer.close()

    def send(self):
        for _ in range(min(20, UNCOUNTED_MAX - len(self.uncounted))):
            word = self.uncounted[self.sent] = self.random.choice(WORDS)
            self.producer.produce("words", f"{word} {self.sent}", partition=self.sent % PARTITIONS)
            self.sent += 1
        self.producer.poll(0)

    def receive(self):
        for message in self.consumer.consume(UNCOUNTED_MAX, 0.005):
            assert message.error() is None
            word, (count, serial) = message.key().decode(), map(int, message.value().split())
            assert self.uncounted.pop(serial, None) == word, f"{serial} is counted twice"
            self.totals[word] += 1
            assert count == self.totals[word], word

    def flow(self, application):
        """Returns when records sent after this call are counted, at any point between commits."""
        fresh = self.sent + 100

        def fresh_records_are_counted():
            self.send()
            self.receive()
            return self.totals.total() >= fresh

        application.wait_for(fresh_records_are_counted)
        until = time.monotonic() + self.random.uniform(0, 2 * COMMIT_INTERVAL_S)
        while time.monotonic() < until:
            fresh_records_are_counted()

    def drain(self, application):
        application.wait_for(lambda: self.receive() or not self.uncounted)

    def is_purged(self, topic):
        partitions = [TopicPartition(topic, n) for n in range(PARTITIONS)]
        ranges = [self.consumer.get_watermark_offsets(one, TIMEOUT_S) for one in partitions]
        # The last marker can lie past the committed offset.
        return all(start > 0 and end - start <= 1 for start, end in ranges)


def word_count(broker, directory):
    settings = {
        "bootstrap.servers": broker.address,
        "application.id": "counter",
        "processing.guarantee": "exactly_once_v2",
        "state.dir": directory / "state",
        # So that it need not wait for the end of its own session after a kill.
        "group.instance.id": "only",
        # Without a cache, every count is sent on.
        "statestore.cache.max.bytes": 0,
        "repartition.purge.interval.ms": 500,
    }
    return Application("streams", "WordCount", directory, settings)


def compact_changelog(broker):
    """Returns the counts that are left in it, by word."""
    socket = broker.data_dir / "admin.sock"
    command = [WEIRLOG, "topic", "compact", CHANGELOG, "--socket", socket]
    subprocess.run(command, check=True, timeout=TIMEOUT_S)
    records = Confluent(broker.address).consume(CHANGELOG, PARTITIONS)
    return sorted((record.key.decode(), int(record.value.split()[0])) for record in records)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=long)])
def test_counts_are_exact_across_kills_and_a_restore(own_broker, tmp_path, kills):
    topics = Topics(own_broker.address)
    topics.create("words", PARTITIONS)
    topics.create("counts", PARTITIONS)
    with (
        word_count(own_broker, tmp_path) as application,
        contextlib.closing(Traffic(own_broker.address)) as traffic,
    ):
        traffic.flow(application)
        for _ in range(kills):
            own_broker.kill()
            own_broker.start()
            traffic.flow(application)
        # A broker's death aborts nothing. The application's own can leave a transaction open.
        application.kill()
        application.start()
        traffic.flow(application)
        traffic.drain(application)
        # Retention cannot have done it.
        assert topics.settings(REPARTITION)["retention.ms"] == "-1"
        application.wait_for(lambda: traffic.is_purged(REPARTITION))
        application.stop()

        assert compact_changelog(own_broker) == sorted(traffic.totals.items())
        shutil.rmtree(tmp_path / "state")
        first_run = application.log()
        application.start()
        traffic.flow(application)
        traffic.drain(application)
        application.stop()
        second_run = application.log().removeprefix(first_run)
        restored = re.findall(r"Finished restoring changelog .* of (\d+) records", second_run)
        assert sum(map(int, restored[:PARTITIONS])) == len(WORDS)

        # Nothing came late, and a reader from the start sees no more than the one that followed.
        counts = Confluent(own_broker.address).consume("counts", PARTITIONS)
        assert Counter(record.key.decode() for record in counts) == traffic.totals
        assert application.refusals() == []
