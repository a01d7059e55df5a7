"""Stock clients and tools over TLS and SASL. CLIENTS_LONG=1 runs every client over every way in."""

import contextlib
import os
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from confluent_kafka import Producer

from clients import ClientError, Driven
from processes import CACHE, JAVA, TIMEOUT_S, WEIRLOG, wait_for, write_properties
from records import NEARLY_1_MB, Record, numbered
from secured import MECHANISMS, USER, Secured, command, issue
from tool_runs import Site

LONG = bool(os.environ.get("CLIENTS_LONG"))
long = pytest.mark.skipif(not LONG, reason="tests/long security runs it")
pytestmark = pytest.mark.skipif(not WEIRLOG, reason="needs weirlog's process and files")

PYTHONS = ["kafka-python-current", "kafka-python-old"]
CLIENTS = ["java", "confluent", "kcat", "franz", *PYTHONS]
WAYS = ["mutual", *MECHANISMS, "PLAIN without TLS", "SCRAM-SHA-256 without TLS"]
SOME = [("java", "SCRAM-SHA-512"), ("confluent", "mutual"), ("franz", "PLAIN")]
MATRIX = [(name, way) for name in CLIENTS for way in WAYS] if LONG else SOME


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Secured(tmp_path_factory.mktemp("secured"), '[security]\nsuper_users = ["CN=boss"]') as it:
        yield it


@pytest.fixture(scope="module")
def driven(clients):
    driver = Path(__file__).with_name("kafka_python") / "driver.py"
    pythons = {
        name: Driven(["env", f"PYTHONPATH={CACHE / name}", sys.executable, driver], None)
        for name in PYTHONS
    }
    yield clients | pythons
    for python in pythons.values():
        python.close()


def noise(*sizes):
    generator = random.Random(1)
    return numbered(Record(generator.randbytes(size)) for size in sizes)


def contents(records):
    return [(record.offset, record.value) for record in records]


def create(broker, topic, *flags):
    way = broker.way("mutual")
    assert command("topic", "create", topic, *flags, *way.flags()).returncode == 0


@pytest.mark.parametrize(("name", "way"), MATRIX)
def test_large_records_pass_both_ways_from_memory_and_from_segments(
    broker, driven, name, way, topic
):
    client = broker.way(way).client(name, driven)
    # Around the size of a TLS record, and of what the broker encrypts at once.
    sent = noise(1, 16_383, 16_384, 16_385, NEARLY_1_MB, 262_144, 7, NEARLY_1_MB, 100)
    create(broker, topic)
    client.produce(topic, sent)
    assert contents(client.consume(topic)) == contents(sent)
    broker.stop()
    broker.start()
    assert contents(client.consume(topic)) == contents(sent)


@long
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_java_is_told_of_a_wrong_password_as_of_an_unknown_user(broker, driven, mechanism):
    for wrong in ({"password": "wrong"}, {"user": "nobody"}):
        java = replace(broker.way(mechanism), **wrong).client("java", driven)
        with pytest.raises(ClientError, match="SaslAuthenticationException.*Invalid username or"):
            java.call("list_topics")


@long
def test_the_name_is_verified(broker, driven):
    way = replace(broker.way("mutual"), address=broker.addresses["mutual"])
    with pytest.raises(ClientError, match="SslAuthenticationException"):
        way.client("java", driven).call("list_topics")
    with pytest.raises(ClientError, match="IP SANs"):
        way.client("franz", driven).consume("any")


@contextlib.contextmanager
def streaming(broker, driven):
    """Java writes and reads numbers throughout. Yields a function that waits for more of them."""
    java = broker.way("SCRAM-SHA-256").client("java", driven)
    create(broker, "stream")
    java.call("start_stream", topic="stream", partitions=1)

    def progress():
        before = java.call("stream_progress")
        wait_for(lambda: java.call("stream_progress") > before)

    try:
        progress()
        yield progress
        progress()
    finally:
        result = java.call("finish_stream")
    assert [row["offset"] for row in result["consumed"]] == result["acknowledged"]


def counters(broker):
    return broker.admin("status")["counters"]


def test_a_connection_takes_its_tls_to_another_shard(broker, driven, topic):
    way, before = broker.way("SCRAM-SHA-256"), counters(broker)
    create(broker, topic, "--partitions=2")
    producer = Producer({"bootstrap.servers": way.address, "retries": 0} | way.librdkafka())
    sent = [(number // 100, str(number).encode()) for number in range(200)]
    for partition, value in sent:
        producer.produce(topic, value, partition=partition)
        assert producer.flush(TIMEOUT_S) == 0
    assert counters(broker)["connections_moved_in"] > before["connections_moved_in"]
    read = way.client("confluent", driven).consume(topic, partitions=2)
    assert sorted((record.partition, record.value) for record in read) == sorted(sent)


@long
def test_connections_outlast_a_new_certificate(tmp_path, driven):
    with Secured(tmp_path) as broker, streaming(broker, driven):
        # Java does not trust this authority, so it could not connect again.
        issue(tmp_path, "other", "/CN=other authority", signer=None)
        issue(tmp_path, "broker", "/CN=broker", signer="other")
        way = replace(broker.way("mutual"), ca=str(tmp_path / "other.crt"))
        wait_for(lambda: command("topic", "list", *way.flags()).returncode == 0)


@long
def test_java_logs_in_again_on_its_open_connections(tmp_path, driven):
    settings = '[security]\nsession_lifetime = "1s"'
    with Secured(tmp_path, settings) as broker, streaming(broker, driven):
        before = counters(broker)
        wait_for(lambda: counters(broker)["logins"] >= before["logins"] + 6)
        after = counters(broker)
        assert after["connections_opened"] == before["connections_opened"]
        assert after["failed_logins"] == 0


SUBJECTS = [
    "/C=DE/ST=Bayern/L=München/O=Works, Inc./OU=Line 1/OU=Pumps/CN=pump-7",
    r"/DC=example/DC=plant/UID=7/street=1 Mill Lane/CN=a\+b \"c\" <d>;e=f\\g#h",
    "/O=Works/CN=pump+UID=7+OU=Line 1",
    "/CN=pump/emailAddress=pump@example.net/serialNumber=0042/title=Lead",
    "/O=#1/OU=  spaced  /CN=泵",
]


# The older default of openssl makes a T61String of a value with an underscore.
@pytest.mark.parametrize(
    ("subject", "strings"), [*((it, "utf8only") for it in SUBJECTS), ("/CN=pump_7", "default")]
)
def test_a_subject_is_the_principal_that_java_makes_of_it(broker, java, subject, strings, topic):
    (broker.directory / "named.cnf").write_text(f"[req]\nstring_mask = {strings}\n")
    identity = issue(broker.directory, "named", subject, "-multivalue-rdn", "-config", "named.cnf")
    produce = ["produce", topic, *replace(broker.way("mutual"), identity=identity).flags()]
    assert "TopicAuthorizationFailed" in command(*produce, typed="1\n").stderr
    principal = java.call("subject", path=str(broker.directory / "named.crt"))
    broker.admin("acl", "add", principal, "--producer", "--topic", topic)
    done = command(*produce, typed="1\n")
    assert done.returncode == 0, (principal, broker.admin("status")["events"][-3:])


@long
def test_kafkas_tools_and_weirlogs_commands_see_each_others_changes(broker, driven, topic):
    boss = replace(broker.way("mutual"), identity=issue(broker.directory, "boss", "/CN=boss"))
    write_properties(broker.directory / "boss.properties", boss.java())
    with contextlib.closing(Driven([*JAVA, "Tools"], None)) as jvm:

        def tool(words, expect):
            words += f" --command-config {broker.directory}/boss.properties"
            Site(jvm, boss.address, topic).run(words, expect)

        eve = replace(broker.way("SCRAM-SHA-512"), user="eve", password=os.urandom(8).hex())
        alter = "configs --alter --entity-type users --entity-name eve"
        tool(f"{alter} --add-config SCRAM-SHA-512=[password={eve.password}]", "Completed")
        tool(f"{alter} --add-config producer_byte_rate=5000000", "Completed")
        rights = "--producer --consumer --topic NAME --group NAME"
        tool(f"acls --add --allow-principal User:eve {rights}", "Adding ACLs")
        assert "eve" in [user["name"] for user in broker.admin("user", "list")]
        assert broker.admin("quota", "list")[0]["produce"] == 5_000_000
        same = rights.replace("NAME", topic).split()
        assert broker.admin("acl", "add", "eve", *same) == []
        for way in (eve, replace(eve, mechanism="PLAIN")):
            way.client("java", driven).produce(topic, noise(10))

        broker.admin("quota", "set", "--user", "eve", "--consume", "7MB")
        broker.admin("acl", "add", "eve", "--deny", "--operation", "write", "--topic", topic)
        describe = "configs --describe --entity-type users --entity-name eve"
        tool(describe, r"(?s)consumer_byte_rate=7000000\.0.*SCRAM-SHA-512=iterations=4096")
        tool("acls --list --topic NAME", r"User:eve, host=\*, operation=WRITE, permissionType=DENY")
        # Who may write to no topic would fail sooner, for want of a producer id.
        broker.admin("acl", "add", "eve", "--operation", "write", "--topic", "another")
        with pytest.raises(ClientError, match="TopicAuthorizationException"):
            eve.client("java", driven).produce(topic, noise(10))

        tool(f"acls --remove --force --allow-principal User:eve {rights}", "")
        left = broker.admin("acl", "list", "eve", "--topic", topic)
        assert [acl["permission"] for acl in left] == ["deny"]
        tool(f"{alter} --delete-config SCRAM-SHA-512", "Completed")
        with pytest.raises(ClientError, match="SaslAuthenticationException"):
            eve.client("java", driven).call("list_topics")


@long
@pytest.mark.parametrize("name", ["java", "confluent", "franz"])
def test_a_quota_holds_a_producer_and_a_consumer_back(tmp_path, driven, name):
    rate, sent = 1_000_000, noise(*[50_000] * 120)
    # A second's worth may go at once, and the last batch of up to 1 MB is not waited for.
    # A slow machine cannot fail this bound.
    least_s = (sum(len(record.value) for record in sent) - rate - 1_100_000) / rate
    with Secured(tmp_path) as broker:
        create(broker, "t")
        client = broker.way("SCRAM-SHA-256").client(name, driven)
        broker.admin("quota", "set", "--user", USER, f"--produce={rate}", f"--consume={rate}")
        started = time.monotonic()
        client.produce("t", sent)
        produced, throttled = time.monotonic(), counters(broker)["throttled_requests"]
        assert contents(client.consume("t")) == contents(sent)
        assert time.monotonic() - produced > least_s
        assert produced - started > least_s
        assert 0 < throttled < counters(broker)["throttled_requests"]
