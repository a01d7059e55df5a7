"""The load on Kafka's protocol. A part yields after each round that it has checked."""

import contextlib
import dataclasses
import itertools
import socket

import pytest
from confluent_kafka import KafkaException, TopicPartition

from processes import TIMEOUT_S, wait_for
from secured import MECHANISMS, command
from soak_rig import expect, new_name, new_values, receive, send

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
# A partition remembers a producer for a day, so those that come and go write to topics that do too.
VISITORS_IN_A_TOPIC = 10


def transact(producer, topic, partitions, offsets=None):
    """Aborts one transaction and commits the next. Returns what that one wrote."""
    for end in (producer.abort_transaction, producer.commit_transaction):
        producer.begin_transaction()
        send(producer, topic, values := new_values(8), partitions)
        if offsets:
            producer.send_offsets_to_transaction(*offsets, TIMEOUT_S)
        end(TIMEOUT_S)
    return values


def stream(site):
    """Clients that stay for the whole run, on a topic that is moved, trimmed and forwarded."""
    site.create_topic("stream", 4, {"segment.ms": 5000})
    site.centre.create_topic("site.stream", 4, {"segment.ms": 5000})
    plain, atomic = site.producer(), site.producer({"transactional.id": "stream"})
    atomic.init_transactions(TIMEOUT_S)
    member = site.consumer({"group.protocol": "consumer"})
    with contextlib.closing(member), site.centre.reader("site.stream", 4) as upstream:
        member.subscribe(["stream"])
        while True:
            send(plain, "stream", values := new_values(40), 4)
            values += transact(atomic, "stream", 4)
            expect(member, values, 4)
            member.commit(asynchronous=False)
            expect(upstream, values, 4)
            yield


def producers(site):
    """New idempotent producers on each way in, and new topics that the uplink forwards."""
    ways = itertools.cycle(map(site.way, ("mutual", *MECHANISMS, "SCRAM-SHA-256 without TLS")))
    while True:
        with site.passing_topic("sent", 2) as topic:
            sent = []
            for codec in CODECS:
                producer = site.producer({"compression.type": codec}, next(ways))
                send(producer, topic, values := new_values(10), 2)
                del producer
                sent += values
                yield
            wait_for(lambda: f"site.{topic}" in site.centre.topics.list_topics().topics)
            with site.centre.reader(f"site.{topic}", 2) as upstream:
                expect(upstream, sent, 2)
            # Until the position is saved here too, a deletion would count the round as lost.
            wait_for(lambda: not site.admin("uplink", "status")[0]["backlog_records"])
        site.centre.delete_topic(f"site.{topic}")


def transactors(site):
    """New transactional ids, with offsets. Each topic's last is abandoned, and times out."""
    while True:
        with site.passing_topic("atomic", 2) as topic, site.reader(topic, 2) as reader:
            for left in reversed(range(VISITORS_IN_A_TOPIC)):
                own = {"transactional.id": new_name("atomic", 8000)}
                producer = site.producer(own | {"transaction.timeout.ms": 30_000})
                producer.init_transactions(TIMEOUT_S)
                offsets = [TopicPartition(topic, 0, left)], reader.consumer_group_metadata()
                expect(reader, transact(producer, topic, 2, offsets), 2)
                assert reader.committed([TopicPartition(topic, 0)], TIMEOUT_S)[0].offset == left
                if not left:
                    producer.begin_transaction()
                    send(producer, topic, new_values(1))
                del producer
                yield


def groups(site):
    """New groups of two on each protocol. Static members go without leaving, and time out."""
    site.create_topic("fixed", 16, {"retention.ms": -1})
    send(site.producer(), "fixed", values := new_values(32), 16)
    kinds = itertools.product((False, True), ("classic", "consumer"))
    for is_static, protocol in itertools.cycle(kinds):
        shared = {"group.id": new_name("group"), "group.protocol": protocol}
        if protocol == "classic":
            shared |= {"session.timeout.ms": 30_000, "heartbeat.interval.ms": 500}
        with contextlib.ExitStack() as stack:

            def join(subscription, shared=shared, is_static=is_static):
                own = {"group.instance.id": new_name("instance", 200)} if is_static else {}
                member = stack.enter_context(contextlib.closing(site.consumer(shared | own)))
                member.subscribe([subscription])
                return member

            first = join("fixed")
            expect(first, values, 16)
            ends = [TopicPartition("fixed", index, 2, "m" * 4000) for index in range(16)]
            for _ in range(8):
                first.commit(offsets=ends, asynchronous=False)
            second = join(f"^(fixed|{new_name('absent', 100)})$")
            wait_for(lambda pair=(first, second): have_shared(pair))
            assert {end.offset for end in second.committed(ends, TIMEOUT_S)} == {2}
        yield


def have_shared(members):
    for member in members:
        assert member.poll(0.1) is None, "a committed record came again"
    return [len(member.assignment()) for member in members] == [8, 8]


def sessions(site):
    """librdkafka opens no fetch session. The bench's readers do, and it checks its own counts."""
    while True:
        words = ["bench", "light", "--duration", "2s", "--rate", "100kB", "--connections", "2"]
        done = command(*words, "--partitions", "4", *site.scram.flags(), password=site.password)
        assert done.returncode == 0, done.stderr
        yield


def compaction(site):
    """Ever new keys, each of which is written, written again and deleted."""
    settings = {"cleanup.policy": "compact", "segment.ms": 5000, "delete.retention.ms": 5000}
    site.create_topic("table", 1, settings | {"min.cleanable.dirty.ratio": 0.1})
    producer, live = site.producer(), {}
    while True:
        keys = new_values(10, 200)
        changes = [*zip(keys * 2, new_values(20), strict=True), *dict.fromkeys(live).items()]
        live = dict(changes[:20])
        send(producer, "table", [value for _, value in changes], keys=[key for key, _ in changes])
        with site.reader("table") as reader:
            table, end = {}, reader.get_watermark_offsets(TopicPartition("table", 0))[1]
            while (message := receive(1, reader)[0]).offset() < end - 1:
                table[message.key()] = message.value()
            table[message.key()] = message.value()
        assert {key: value for key, value in table.items() if value} == live
        yield


def tenants(site):
    """New users, each with an ACL that stops it and a quota that slows it."""
    while True:
        user, throttles = new_name("user"), []
        way = dataclasses.replace(site.way("SCRAM-SHA-256"), user=user)
        site.admin("user", "add", user)
        site.admin("quota", "set", "--user", user, "--produce", "20kB")
        with site.passing_topic("tenant") as topic:
            acl = [user, "--producer", "--topic", topic]
            site.admin("acl", "add", *acl)
            producer = site.producer({"throttle_cb": throttles.append}, way)
            for _ in range(2):
                send(producer, topic, new_values(20))
            with pytest.raises(KafkaException, match="TOPIC_AUTHORIZATION_FAILED"):
                send(producer, new_name("forbidden", 200), new_values(1))
            assert any(throttle.throttle_time for throttle in throttles)
            del producer
            site.admin("acl", "remove", *acl, "--yes")
        site.admin("quota", "remove", "--user", user)
        site.admin("user", "delete", user, "--yes")
        refused = command("topic", "list", *way.flags(), password=site.password)
        assert refused.returncode == 1 and "password" in refused.stderr, refused.stderr
        yield


def dropouts(site):
    """Connections to every port that end before their first request is whole."""
    ports = [site.port(door) for door in site.doors if door != "syslog"]
    ports += [int(address.rpartition(":")[2]) for address in site.addresses.values()]
    while True:
        for port, start in itertools.product(
            ports, (b"", b"\x16\x03\x01\x02\x00\x01", b"\0\0\1\0")
        ):
            with socket.create_connection(("127.0.0.1", port), TIMEOUT_S) as connection:
                connection.sendall(start)
                connection.shutdown(socket.SHUT_WR)
                with contextlib.suppress(ConnectionResetError):
                    while connection.recv(4096):
                        pass
        yield


# With the seconds from the start of one round to that of the next.
PARTS = {
    stream: 1,
    producers: 1.5,
    transactors: 1.5,
    groups: 2,
    sessions: 15,
    compaction: 3,
    tenants: 5,
    dropouts: 3,
}
