"""MirrorMaker 2 in dedicated mode, both ways between weirlog and Apache Kafka, on its defaults."""

import contextlib
import struct
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, TopicPartition

from applications import Application, Topics, long
from clients import ClientError, Confluent
from processes import apache_kafka
from records import Record, awkward, by_partition

pytestmark = long

PARTITIONS = 3
SETTINGS = {"retention.ms": "123456789", "max.message.bytes": "2000000", "compression.type": "lz4"}
# The first record of a partition is the one whose offset is always translated exactly.
COMMITTED = 1
# A Kafka of one node cannot keep the two or three copies that MirrorMaker asks for.
ONE_COPY_ON_KAFKA = [
    "kafka.config.storage.replication.factor",
    "kafka.offset.storage.replication.factor",
    "kafka.status.storage.replication.factor",
    "weirlog->kafka.replication.factor",
    "weirlog->kafka.checkpoints.topic.replication.factor",
    "weirlog->kafka.heartbeats.topic.replication.factor",
    "kafka->weirlog.offset-syncs.topic.replication.factor",
]


def texts(*strings):
    """As MirrorMaker writes the strings of its own records."""
    return b"".join(struct.pack(">h", len(text)) + text.encode() for text in strings)


class Cluster:
    """A broker with the topics `readings` and `latest`, and a group that has begun to read."""

    def __init__(self, name, address):
        self.name = name
        self.address = address
        self.client = Confluent(address)
        self.topics = Topics(address)
        self.topics.create("readings", PARTITIONS, SETTINGS)
        self.topics.create("latest", 1, {"cleanup.policy": "compact"})
        self.records = [replace(one, key=one.key and name.encode() + one.key) for one in awkward()]
        self.client.produce("readings", self.records)
        group = {"bootstrap.servers": address, "group.id": f"{name}-readers"}
        with contextlib.closing(Consumer(group)) as consumer:
            consumer.commit(offsets=[TopicPartition("readings", 0, COMMITTED)], asynchronous=False)

    def read(self, topic, partitions=1):
        # Apache Kafka lists a topic before it serves it.
        with contextlib.suppress(ClientError):
            if topic in self.topics.partition_counts():
                return by_partition(self.client.consume(topic, partitions))
        return []


def check_records(mirror, source, target):
    def copies():
        return target.read(f"{source.name}.readings", PARTITIONS)

    mirror.wait_for(lambda: len(copies()) >= len(source.records))
    assert copies() == by_partition(source.records)


def check_topics(mirror, source, target):
    mirror.wait_for(lambda: f"{source.name}.latest" in target.topics.partition_counts())
    assert target.topics.partition_counts()[f"{source.name}.readings"] == PARTITIONS
    assert SETTINGS.items() <= target.topics.settings(f"{source.name}.readings").items()
    assert target.topics.settings(f"{source.name}.latest")["cleanup.policy"] == "compact"


def check_heartbeats_and_checkpoints(mirror, source, target):
    heartbeats = mirror.wait_for(lambda: target.read("heartbeats"))
    assert {record.key for record in heartbeats} == {texts(source.name, target.name)}
    checkpoint = mirror.wait_for(lambda: target.read(f"{source.name}.checkpoints.internal"))[-1]
    assert checkpoint.key == texts(f"{source.name}-readers", f"{source.name}.readings") + bytes(4)
    _version, upstream, downstream = struct.unpack_from(">hqq", checkpoint.value)
    assert (upstream, downstream) == (COMMITTED, COMMITTED)


@pytest.fixture
def clusters(own_broker, tmp_path):
    # A Kafka of its own, because every topic is mirrored.
    with apache_kafka(tmp_path) as kafka:
        yield Cluster("weirlog", own_broker.address), Cluster("kafka", kafka)


def mirror_maker(directory, flows):
    settings = {"clusters": "weirlog,kafka"} | dict.fromkeys(ONE_COPY_ON_KAFKA, 1)
    for source, target in flows:
        settings |= {f"{one.name}.bootstrap.servers": one.address for one in (source, target)}
        settings[f"{source.name}->{target.name}.enabled"] = "true"
    return Application("mirror", "org.apache.kafka.connect.mirror.MirrorMaker", directory, settings)


def test_mirroring_both_ways(own_broker, clusters, tmp_path):
    flows = [clusters, clusters[::-1]]
    with mirror_maker(tmp_path, flows) as mirror:
        for check in (check_records, check_topics, check_heartbeats_and_checkpoints):
            for flow in flows:
                check(mirror, *flow)

        own_broker.kill()
        own_broker.start()
        for source, target in flows:
            late = Record(b"after the kill", b"late", partition=1)
            [offset] = source.client.produce("readings", [late])
            source.records.append(replace(late, offset=offset))
            check_records(mirror, source, target)
        assert mirror.refusals() == []


def test_settings_that_only_weirlog_has_are_left_behind(clusters, tmp_path):
    ours, theirs = clusters
    own = {"weirlog.disk.full": "drop_oldest", "weirlog.copies": "1"}
    ours.topics.create("ring", 2, own | SETTINGS)
    ours.client.produce("ring", [Record(b"kept", partition=1)])
    with mirror_maker(tmp_path, [clusters]) as mirror:
        [copy] = mirror.wait_for(lambda: theirs.read("weirlog.ring", 2))
        assert (copy.partition, copy.value) == (1, b"kept")
        assert SETTINGS.items() <= theirs.topics.settings("weirlog.ring").items()
        assert mirror.refusals() == []
