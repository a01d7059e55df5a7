"""Misconfigured clients provoke each piece of workload advice, and healthy ones get none.

Lag takes over a minute to count, so all scenes start together and the tests look at them in turn.
A scene's name is also that of its topic, its group and its clients.
"""

import contextlib
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import OFFSET_END, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from processes import JAVA, TIMEOUT_S, Weirlog

pytestmark = pytest.mark.skipif("KAFKA_BOOTSTRAP" in os.environ, reason="asks weirlog's doctor")

PATIENCE_S = 180
CONFIG = '[groups]\nmin_session_timeout = "1s"\n'
# What the machine that runs the tests may earn by itself.
HOST_CODES = {"io_uring", "descriptors", "maps", "file_system", "sync_latency", "free_space"}
HOST_CODES |= {"clock", "disk_saturated", "shard_saturated"}
BATCHED = {"linger.ms": 50, "batch.size": 1_000_000}
POISON_OFFSET = 5


class Stage:
    """One broker, the clients that run against it, and the advice that it gives."""

    def __init__(self, broker, pool):
        self.broker = broker
        self.pool = pool
        self.admin = AdminClient({"bootstrap.servers": broker.address})
        self.scenes = {}
        self.advice = []
        self.ever = []
        self.run("doctor", self._watch)

    def run(self, name, act, *arguments):
        over, actors = self.scenes.setdefault(name, (threading.Event(), []))
        actors.append(self.pool.submit(act, over, *arguments))

    def end(self, *names):
        scenes = [self.scenes.pop(name) for name in names]
        for over, _ in scenes:
            over.set()
        for _, actors in scenes:
            for actor in actors:
                actor.result(TIMEOUT_S)

    def ask(self, command):
        words = [command, "--json", "--socket", self.broker.data_dir / "admin.sock"]
        done = subprocess.run([os.environ["WEIRLOG"], *words], stdout=subprocess.PIPE, check=False)
        return json.loads(done.stdout)

    def _watch(self, over):
        while not over.wait(1):
            found = self.ask("doctor")["advice"]
            self.advice = [item for item in found if item["code"] not in HOST_CODES]
            self.ever += self.advice

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            assert time.monotonic() < deadline, f"the advice is still {self.advice}"
            for _, actors in self.scenes.values():
                for actor in filter(lambda actor: actor.done(), actors):
                    actor.result()
            time.sleep(0.3)
        return value

    def expect(self, name, code):
        """Waits for this advice about a scene, and returns its evidence and its remedy."""
        item = self.wait(lambda: next(about(name, code, self.ever), None))
        return item["evidence"], item["remedy"]

    def expect_clear(self, name, code):
        self.wait(lambda: not any(about(name, code, self.ask("doctor")["advice"])))

    def topic(self, name, partitions):
        self.admin.create_topics([NewTopic(name, partitions, 1)])[name].result(TIMEOUT_S)

    def settings(self, name, more):
        return {"bootstrap.servers": self.broker.address, "client.id": name, "log_level": 2} | more

    def produce(self, name, rate, settings=BATCHED, size=50, key=str, tick_s=0.05, skew_s=0):
        """Writes `rate` records a second. `key` is given the record's number."""

        def act(over):
            producer = Producer(self.settings(name, settings))
            began, sent = time.monotonic(), 0
            while not over.wait(tick_s):
                stamp = int((time.time() + skew_s) * 1000)
                while sent < (time.monotonic() - began) * rate and len(producer) < 5000:
                    producer.produce(name, bytes(size), key(sent), timestamp=stamp)
                    sent += 1
                producer.poll(0)
            producer.purge()

        self.run(name, act)

    def consume(self, name, settings=None, work_s=0, is_poison=lambda message: False):
        """Adds a member to the group. It spends `work_s` on each record."""

        def act(over):
            own = {"group.id": name, "auto.offset.reset": "earliest"}
            own |= {"enable.auto.offset.store": False, "auto.commit.interval.ms": 1000}
            with Consumer(self.settings(name, own | (settings or {}))) as consumer:
                consumer.subscribe([name])
                while not over.is_set():
                    if (message := consumer.poll(0.2)) is None or message.error():
                        continue
                    while is_poison(message) and not over.wait(0.2):
                        pass
                    consumer.store_offsets(message)
                    over.wait(work_s)

        self.run(name, act)

    def follow(self, name, connections, settings):
        """Reads partition 0 with no group. librdkafka fetches ahead without being polled."""

        def act(over):
            with Consumer(self.settings(name, settings | {"group.id": "unused"})) as consumer:
                consumer.assign([TopicPartition(name, 0, OFFSET_END)])
                over.wait()

        for _ in range(connections):
            self.run(name, act)

    def wait_for_batches(self, name):
        def is_seen():
            clients = self.ask("status")["clients"]
            return any(c["id"] == name and not c["closed_ms"] and c["batches"] > 1 for c in clients)

        self.wait(is_seen)


def about(name, code, advice):
    return (item for item in advice if item["code"] == code and f'"{name}"' in item["finding"])


@contextlib.contextmanager
def staged(directory):
    (config := directory / "weirlog.toml").write_text(CONFIG)
    with Weirlog(directory / "data", config) as broker, ThreadPoolExecutor(64) as pool:
        stage = Stage(broker, pool)
        try:
            yield stage
        finally:
            stage.end(*stage.scenes)


def play_healthy(stage):
    # Stock settings, fewer consumers than partitions, and both group protocols.
    for name, protocol in [("orders", "classic"), ("events", "consumer")]:
        stage.topic(name, 4)
        stage.produce(name, 40, settings={})
        for _ in range(2):
            stage.consume(name, {"group.protocol": protocol, "auto.commit.interval.ms": 5000})
    # Small, uncompressed and on one partition, but seldom; and replayed from last week.
    stage.topic("sensor", 3)
    stage.produce("sensor", 10, {"linger.ms": 0}, key=lambda _: "one", skew_s=-7 * 86_400)
    stage.consume("sensor", {"auto.commit.interval.ms": 30_000})


def play_groups(stage, is_mended):
    for name, partitions in [("stuck", 1), ("few", 4), ("slow", 1), ("idle", 1)]:
        stage.topic(name, partitions)
    stage.produce("stuck", 10)
    stage.consume("stuck", is_poison=lambda one: one.offset() == POISON_OFFSET and not is_mended())
    for name in ["few", "slow"]:
        stage.produce(name, 200)
        stage.consume(name, work_s=0.5)
    for _ in range(3):
        stage.consume("idle", {"topic.metadata.refresh.interval.ms": 1000})

    for name in ["session", "churn", "late"]:
        stage.topic(name, 1)
    stage.consume("session", {"session.timeout.ms": 1500, "heartbeat.interval.ms": 4000})
    short = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300, "max.poll.interval.ms": 3000}
    stage.produce("churn", 10)
    stage.consume("churn", short, work_s=5)

    def poll_late(over):
        with subprocess.Popen([*JAVA, "LatePoller", stage.broker.address, "late"]) as process:
            over.wait()
            process.kill()

    stage.run("late", poll_late)


def play_traffic(stage):
    for name in ["small", "plain", "eager", "impatient", "ahead"]:
        stage.topic(name, 1)
    stage.topic("hot", 4)
    stage.produce("small", 1500, {"linger.ms": 0, "batch.size": 100})
    stage.produce("plain", 70, size=100_000)
    stage.produce("hot", 30, size=100_000, key=lambda _: "one")
    stage.produce("eager", 400, {"linger.ms": 0}, tick_s=0.002)
    stage.follow("eager", 4, {"fetch.min.bytes": 1})
    stage.follow("impatient", 4, {"fetch.wait.max.ms": 2})
    for _ in range(3):
        stage.produce("ahead", 2, skew_s=7200)


@pytest.fixture(scope="module")
def mended():
    return threading.Event()


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("healthy")) as stage:
        play_healthy(stage)
        yield stage


@pytest.fixture(scope="module")
def stage(tmp_path_factory, healthy, mended):
    with staged(tmp_path_factory.mktemp("sick")) as stage:
        play_groups(stage, mended.is_set)
        play_traffic(stage)
        yield stage


def test_small_batches(stage):
    evidence, remedy = stage.expect("small", "small_batches")
    assert "batches a second" in evidence and "linger.ms" in remedy and "batch.size" in remedy
    stage.end("small")
    stage.produce("small", 1500)
    stage.wait_for_batches("small")
    stage.expect_clear("small", "small_batches")


def test_large_uncompressed_traffic(stage):
    evidence, remedy = stage.expect("plain", "uncompressed")
    assert "MiB/s" in evidence and "compression.type" in remedy
    stage.end("plain")
    stage.produce("plain", 70, BATCHED | {"compression.type": "lz4"}, size=100_000)
    stage.wait_for_batches("plain")
    stage.expect_clear("plain", "uncompressed")
    stage.end("plain")


def test_a_hot_partition(stage):
    evidence, remedy = stage.expect("hot", "hot_partition")
    assert "one of 4 and takes 100%" in evidence and "key" in remedy
    stage.end("hot")
    stage.expect_clear("hot", "hot_partition")


@pytest.mark.parametrize(
    ("name", "setting"), [("impatient", "fetch.wait.max.ms"), ("eager", "fetch.min.bytes")]
)
def test_tiny_fetches(stage, name, setting):
    evidence, remedy = stage.expect(name, "tiny_fetches")
    assert "fetch.min.bytes=1," in evidence and setting in remedy
    stage.end(name)
    stage.expect_clear(name, "tiny_fetches")


def test_devices_with_a_wrong_clock_give_one_item(stage):
    stage.wait(
        lambda: any(
            "3 connections" in i["evidence"] for i in about("ahead", "client_clock", stage.advice)
        )
    )
    (item,) = (item for item in stage.advice if item["code"] == "client_clock")
    assert "ahead of this machine" in item["evidence"] and "NTP" in item["remedy"]


def test_more_consumers_than_partitions(stage):
    _, remedy = stage.expect("idle", "idle_consumers")
    assert "add partitions to idle" in remedy
    stage.admin.create_partitions([NewPartitions("idle", 3)])["idle"].result(TIMEOUT_S)
    stage.expect_clear("idle", "idle_consumers")


@pytest.mark.parametrize(
    ("name", "code", "settings"),
    [
        ("late", "poll_interval", ["max.poll.interval.ms", "max.poll.records"]),
        ("session", "session_timeout", ["session.timeout.ms", "heartbeat.interval.ms"]),
        ("churn", "member_churn", ["max.poll.interval.ms", "max.poll.records"]),
    ],
)
def test_rebalances(stage, name, code, settings):
    evidence, remedy = stage.expect(name, code)
    assert "in ten minutes" in evidence and all(setting in remedy for setting in settings)
    stage.end(name)


def test_a_stuck_consumer(stage, mended):
    evidence, remedy = stage.expect("stuck", "stuck_consumer")
    assert f"offset {POISON_OFFSET} of stuck-0" in evidence
    _, *words = remedy.split("`")[1].split()
    command = [os.environ["WEIRLOG"], *words, "-b", stage.broker.address, "--json"]
    assert (
        json.loads(subprocess.check_output(command, timeout=TIMEOUT_S))["offset"] == POISON_OFFSET
    )
    mended.set()
    stage.expect_clear("stuck", "stuck_consumer")


def test_fewer_consumers_than_partitions(stage):
    evidence, remedy = stage.expect("few", "too_few_consumers")
    assert "1 member for 4 partitions" in evidence and "up to 4" in remedy


def test_a_slow_consumer(stage):
    evidence, _ = stage.expect("slow", "group_behind")
    assert 'client "slow" at 127.0.0.1 is slow' in evidence


def test_a_healthy_workload_gets_no_advice(healthy):
    def has_run_long_enough():
        status = healthy.ask("status")
        return status["uptime_s"] >= 68 and status

    status = healthy.wait(has_run_long_enough)
    assert [group["members"] for group in status["groups"]] == [2, 2, 1]
    assert status["counters"]["records_out"] > 1000
    assert healthy.ever == []
