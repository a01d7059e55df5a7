"""sarama, kafka-go and kafkajs, which more/run builds. Each reads as a member of a group.

Their drivers take two requests. `produce` writes records, in a transaction if there is a `verdict`.
`consume` reads committed records until each partition has given the offset that `last` names for
it, and then commits and leaves.
"""

import os
import uuid
from dataclasses import asdict, replace

import confluent_kafka
import pytest
from confluent_kafka import TopicPartition

from batches import CODECS, stored_batches
from clients import FETCH_BYTES, ClientError, Confluent, Driven
from processes import TIMEOUT_S, WEIRLOG, wait_for
from records import START_MS, Record, by_partition, numbered
from secured import MECHANISMS, Secured, Way, command
from test_compaction import Log

BUILT = os.environ.get("MORE_CLIENTS")
pytestmark = pytest.mark.skipif(not BUILT, reason="tests/long more_clients runs it")

# The program, the library in it, and the release of Kafka that sarama is told to expect.
FLAVOURS = {
    "sarama": ("current", "sarama", ""),
    "sarama-for-4.0": ("current", "sarama", "4.0.0"),
    "old-sarama": ("old", "sarama", ""),
    "old-sarama-for-2.1": ("old", "sarama", "2.1.0"),
    "kafka-go": ("current", "kafka-go", ""),
    "kafka-go-conn": ("current", "kafka-go-conn", ""),
    "old-kafka-go": ("old", "kafka-go", ""),
    "kafkajs": ("driver.js", "kafkajs", ""),
}
READERS = [name for name in FLAVOURS if name != "kafka-go-conn"]


class Client:
    def __init__(self, driver, library, release, way):
        self.driver = driver
        self.way = way
        self.common = {"library": library, "release": release, "bootstrap": way.address}
        self.common["security"] = asdict(way)

    def produce(self, topic, records, codec="none", **more):
        self.driver.produce(topic, records, codec, **self.common | more)

    def consume(self, topic, partitions=1, start=None, fetch_bytes=FETCH_BYTES, group=None):
        """The last offset of each partition must hold a record that the group has yet to read."""
        group = group or uuid.uuid4().hex
        settings = {"bootstrap.servers": self.way.address, "group.id": group}
        with confluent_kafka.Consumer(settings | self.way.librdkafka()) as helper:
            every = [TopicPartition(topic, n, start or 0) for n in range(partitions)]
            last = {p.partition: helper.get_watermark_offsets(p, TIMEOUT_S)[1] - 1 for p in every}
            if start is not None:
                helper.commit(offsets=every, asynchronous=False)
        how = {"group": group, "last": last, "fetch_bytes": fetch_bytes}
        return by_partition(self.driver.consume(topic, **self.common | how))


@pytest.fixture(scope="module")
def connect():
    drivers = {name: Driven([f"{BUILT}/{name}"], None) for name in ("current", "old")}
    drivers["driver.js"] = Driven(["node", f"{BUILT}/driver.js"], None)

    def client(flavour, way):
        program, library, release = FLAVOURS[flavour]
        return Client(drivers[program], library, release, way)

    yield client
    for driver in drivers.values():
        driver.close()


def readings(count, partitions=1):
    """They compress well, and their times are out of order."""
    return numbered(
        Record(
            b'{"celsius": %d}' % n * 40,
            b"%d" % n,
            (("unit", b"\xb0C"),),
            n % partitions,
            START_MS + n * 7919 % 1000,
        )
        for n in range(count)
    )


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_group_reads_what_was_written_and_resumes_from_its_commit(
    bootstrap, connect, flavour, codec, topic, create_topic
):
    if (flavour, codec) == ("old-sarama", "zstd"):
        pytest.skip("it expects Kafka 1.0, which had no zstd")
    create_topic(partitions=3)
    client, sent = connect(flavour, Way(bootstrap)), readings(600, partitions=3)
    for half in (sent[:300], sent[300:]):
        client.produce(topic, half, codec)
        assert client.consume(topic, 3, group=topic) == by_partition(half)
    assert {name for name, _ in stored_batches(bootstrap, topic, 0)} == {codec}
    librdkafka = Confluent(bootstrap)
    assert by_partition(librdkafka.consume(topic, 3)) == by_partition(sent)
    # Old sarama leaves out a batch's highest time, by which a lookup goes.
    latest = max(sent[::3], key=lambda record: record.timestamp)
    assert librdkafka.offset_for_time(topic, latest.timestamp) == latest.offset


@pytest.mark.parametrize("flavour", READERS)
def test_gaps_and_empty_batches_stall_nobody(own_broker, clients, connect, flavour):
    log = Log(own_broker, clients, {"delete.retention.ms": "0"})
    log.readers[flavour] = connect(flavour, Way(own_broker.address)).consume
    # The first batch goes, the second loses both ends, the third goes and the fourth its middle.
    for keys in ["ab", "ckd", "ab", "lcm", "abcd", "xy", "XY"]:
        log.write(keys)
    survivors = [3, 7, 9, 10, 11, 12, 13]
    wait_for(lambda: log.compact() or log.read("confluent") == log.at(survivors))
    # It follows an empty batch that ended the log.
    log.write("z")
    log.check([*survivors, 18], starts=[0, 1, 5, 8, 14, 17], readers=[flavour])


def transact(address, topic, verdicts):
    """A transaction of one record for each verdict, with librdkafka, and then a plain record."""
    producer = confluent_kafka.Producer({"bootstrap.servers": address, "transactional.id": topic})
    producer.list_topics(topic, TIMEOUT_S)
    producer.init_transactions(TIMEOUT_S)
    for number, verdict in enumerate(verdicts):
        producer.begin_transaction()
        producer.produce(topic, verdict, b"%d" % (number % 3))
        producer.flush(TIMEOUT_S)
        getattr(producer, f"{verdict}_transaction")(TIMEOUT_S)
    wait_for(lambda: ends_at(address, topic, 2 * len(verdicts)))
    Confluent(address).produce(topic, [Record(b"plain", b"last")])


def ends_at(address, topic, offset):
    settings = {"bootstrap.servers": address, "group.id": "unused"}
    with confluent_kafka.Consumer(settings) as consumer:
        return consumer.get_watermark_offsets(TopicPartition(topic, 0), TIMEOUT_S)[1] == offset


VERDICTS = ["abort", "commit", "commit", "abort", "abort", "commit"]


def offsets_seen(flavour, records):
    if "kafka-go" in flavour:
        # It hands on markers and aborted records, whatever it is asked for and whatever the broker.
        records = [record for record in records if record.value in (b"commit", b"plain")]
    return [record.offset for record in records]


@pytest.mark.parametrize("flavour", READERS)
def test_markers_and_aborted_records_stall_nobody(bootstrap, connect, flavour, topic, create_topic):
    create_topic()
    transact(bootstrap, topic, VERDICTS)
    client = connect(flavour, Way(bootstrap))
    assert offsets_seen(flavour, client.consume(topic)) == [2, 4, 10, 12]
    for start, expected in [(0, [2, 4, 10, 12]), (5, [10, 12]), (11, [12])]:
        records = client.consume(topic, start=start, fetch_bytes=1)
        assert offsets_seen(flavour, records) == expected


@pytest.mark.parametrize("flavour", READERS)
def test_nor_do_they_once_they_are_compacted(own_broker, connect, flavour):
    address, socket = own_broker.address, own_broker.data_dir / "admin.sock"
    compacted = "--set=cleanup.policy=compact"
    assert command("topic", "create", "t", compacted, "-b", address).returncode == 0
    transact(address, "t", VERDICTS)
    assert command("topic", "compact", "t", "--socket", socket).returncode == 0
    client = connect(flavour, Way(address))
    for fetch_bytes in (FETCH_BYTES, 1):
        assert offsets_seen(flavour, client.consume("t", fetch_bytes=fetch_bytes)) == [2, 10, 12]


@pytest.mark.parametrize("flavour", [name for name in FLAVOURS if "kafka-go" not in name])
def test_its_own_transactions_commit_and_abort(bootstrap, connect, flavour, topic, create_topic):
    create_topic()
    client, sent = connect(flavour, Way(bootstrap)), readings(3)
    for record, verdict in zip(sent, ["commit", "abort", "commit"], strict=True):
        client.produce(topic, [record], verdict=verdict)
    wait_for(lambda: ends_at(bootstrap, topic, 6))
    assert Confluent(bootstrap).consume(topic) == [sent[0], replace(sent[2], offset=4)]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    if not WEIRLOG:
        pytest.skip("needs weirlog's process and files")
    with Secured(tmp_path_factory.mktemp("secured")) as broker:
        yield broker


@pytest.mark.parametrize("way", [*MECHANISMS, "PLAIN without TLS"])
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_right_password_logs_in_and_a_wrong_one_does_not(secured, connect, flavour, way, topic):
    way, sent = secured.way(way), readings(10)
    assert command("topic", "create", topic, *secured.way("mutual").flags()).returncode == 0
    client = connect(flavour, way)
    client.produce(topic, sent)
    assert client.consume(topic) == sent
    failed = secured.admin("status")["counters"]["failed_logins"]
    with pytest.raises(ClientError):
        connect(flavour, replace(way, password="wrong")).produce(topic, sent)
    assert secured.admin("status")["counters"]["failed_logins"] > failed


@pytest.mark.parametrize("release", ["0.8.2.0", "0.10.2.0"])
def test_sarama_with_an_old_message_format_is_refused_by_name(own_broker, connect, release):
    assert command("topic", "create", "t", "-b", own_broker.address).returncode == 0
    with pytest.raises(ClientError):
        client = connect("old-sarama", Way(own_broker.address))
        client.produce("t", [Record(b"antique")], release=release)
    status = command("status", "--json", "--socket", own_broker.data_dir / "admin.sock").stdout
    assert "sarama" in status and "Produce version" in status
    assert Confluent(own_broker.address).consume("t") == []
