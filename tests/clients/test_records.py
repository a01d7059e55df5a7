"""What one client writes, every client reads."""

import random
import time
from dataclasses import replace

import pytest

from batches import CODECS, stored_batches
from clients import ClientError, Kcat
from processes import wait_for
from records import START_MS, Record, awkward, by_partition, numbered, plain


def values(records):
    return [record.value for record in records]


@pytest.mark.parametrize("codec", CODECS)
def test_every_client_reads_back_byte_for_byte(client, clients, codec, topic, create_topic):
    create_topic(partitions=3)
    sent = awkward()
    started_ms = int(time.time() * 1000)
    acknowledged = client.produce(topic, sent, codec)
    read = {name: by_partition(reader.consume(topic, 3)) for name, reader in clients.items()}

    if isinstance(client, Kcat):
        stamps = [record.timestamp for record in read["java"]]
        assert min(stamps) >= started_ms
        sent = [replace(one, timestamp=stamp) for one, stamp in zip(sent, stamps, strict=True)]
    else:
        assert acknowledged == [record.offset for record in sent]
    for name, records in read.items():
        assert records == sent, f"as read by {name}"


@pytest.mark.parametrize("codec", CODECS)
def test_batches_stay_compressed(bootstrap, client, codec, topic, create_topic):
    # librdkafka quietly stops compressing if the broker's version ranges displease it.
    create_topic()
    sent = [Record(b"the same again, " * 4000)] * 10
    client.produce(topic, sent, codec)
    codecs, sizes = zip(*stored_batches(bootstrap, topic, 0), strict=True)
    assert set(codecs) == {codec}
    assert (sum(sizes) < sum(map(len, values(sent))) / 5) == (codec != "none")


@pytest.mark.parametrize("acks", ["0", "1", "all"])
def test_each_acks_level_delivers_in_order(client, java, acks, topic, create_topic):
    create_topic()
    sent = plain(2000)
    client.produce(topic, sent, acks=acks)
    if acks == "0":
        wait_for(lambda: java.call("list_offsets", topic=topic)["latest"][0] >= len(sent))
    assert values(client.consume(topic)) == values(sent)


def test_producing_creates_the_topic(client, topic):
    client.produce(topic, plain(3))
    assert values(client.consume(topic)) == values(plain(3))


def test_an_empty_topic_has_no_records(client, topic, create_topic):
    create_topic(partitions=2)
    assert client.consume(topic, 2) == []


def test_a_record_over_the_topics_limit_is_refused(client, topic, create_topic):
    create_topic(settings={"max.message.bytes": "10000"})
    with pytest.raises(ClientError, match="RecordTooLarge|MESSAGE_TOO_LARGE|size too large"):
        client.produce(topic, [Record(random.Random(1).randbytes(20_000))])
    client.produce(topic, [Record(b"small")])
    assert [(one.offset, one.value) for one in client.consume(topic)] == [(0, b"small")]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_time_finds_the_first_record_that_is_as_late(client, java, codec, topic, create_topic):
    create_topic()
    sent = numbered(Record(b"x" * 99, timestamp=START_MS + ms) for ms in (10, 30, 20, 50, 40, 60))
    java.produce(topic, sent[:3], codec)
    java.produce(topic, sent[3:], codec)
    expected = {0: 0, 10: 0, 20: 1, 31: 3, 55: 5, 61: -1}
    assert {ms: client.offset_for_time(topic, START_MS + ms) for ms in expected} == expected


def test_log_append_time_replaces_the_producers_time(client, topic, create_topic):
    create_topic(settings={"message.timestamp.type": "LogAppendTime"})
    started_ms = int(time.time() * 1000)
    client.produce(topic, plain(50), "lz4")
    read = client.consume(topic)
    assert values(read) == values(plain(50))
    assert all(started_ms <= record.timestamp <= time.time() * 1000 for record in read)
