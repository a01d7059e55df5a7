"""A group of real consumers in processes that can be killed, with a producer and an offset poller.

A host (java/Members.java, franz/members.go, members.py) takes orders as lines of JSON: `join`, with
a name, a topic (a pattern if it starts with ^) and Kafka's settings, and `leave`. All hosts write
their events to one pipe, as [member, kind, detail]. A write of up to 4 KiB to a pipe is atomic, so
the pipe orders them without a clock, and a killed host leaves no half line.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from clients import ClientError, Driven
from ledger import Ledger
from processes import CACHE, JAVA, TIMEOUT_S, wait_for

SESSION_MS = 4000
HEARTBEAT_MS = 200
# The producer writes one record to every partition, and the poller asks, this often.
ROUND_MS = 200
BROKER_CONFIG = f"""
[groups]
min_session_timeout = "{SESSION_MS}ms"
session_timeout = "{SESSION_MS}ms"
heartbeat_interval = "{HEARTBEAT_MS}ms"
"""

HOSTS = {
    "java": [*JAVA, "Members"],
    "librdkafka": [sys.executable, Path(__file__).with_name("members.py")],
    "franz": [CACHE / "franz", "members"],
}
# Left alone, clients wait longer than these short sessions before they connect again.
RECONNECT = {"reconnect.backoff.max.ms": 200, "retry.backoff.max.ms": 200}
COMMON = RECONNECT | {
    "enable.auto.commit": False,
    "auto.offset.reset": "earliest",
    "metadata.max.age.ms": 300_000,
}
CLASSIC = {
    "group.protocol": "classic",
    "session.timeout.ms": SESSION_MS,
    "heartbeat.interval.ms": HEARTBEAT_MS,
}
CONSUMER = {"group.protocol": "consumer"}
STRATEGY = "partition.assignment.strategy"
ASSIGNORS = "org.apache.kafka.clients.consumer"
FLAVOURS = {
    "java-eager": CLASSIC | {STRATEGY: f"{ASSIGNORS}.RangeAssignor"},
    "java-cooperative": CLASSIC | {STRATEGY: f"{ASSIGNORS}.CooperativeStickyAssignor"},
    "java-consumer": CONSUMER,
    "librdkafka-classic": CLASSIC,
    "librdkafka-consumer": CONSUMER,
    "franz-classic": CLASSIC,
}


class Host:
    def __init__(self, command, events):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=events, text=True)
        self.members = []
        self.all_members = []

    def order(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)


class Group:
    """Its id is also the name of its first topic."""

    def __init__(self, bootstrap, flavour, partitions):
        self.bootstrap, self.flavour = bootstrap, flavour
        self.id = f"g{uuid.uuid4().hex[:8]}"
        self.ledger = Ledger()
        self.hosts = []
        self.partitions = {}
        self.rounds = 0
        self._ends = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._client_settings = RECONNECT | {"bootstrap.servers": bootstrap, "log_level": 2}
        self.admin = AdminClient(self._client_settings)
        self.add_topic(self.id, partitions)

    def __enter__(self):
        reading, self._events = os.pipe()
        self._produced_all, self._closing = threading.Event(), threading.Event()
        self._reader = threading.Thread(target=self._read_events, args=[reading])
        self._producer = threading.Thread(target=self._produce)
        self._poller = threading.Thread(target=self._poll_offsets)
        for thread in (self._reader, self._producer, self._poller):
            thread.start()
        return self

    def __exit__(self, *_):
        while self.hosts:
            self.kill(self.hosts[0])
        self._produced_all.set()
        self._closing.set()
        self._producer.join()
        self._poller.join()
        os.close(self._events)
        self._reader.join()

    @property
    def members(self):
        return [member for host in self.hosts for member in host.members]

    def create_topic(self, name, partitions):
        self.admin.create_topics([NewTopic(name, partitions, 1)])[name].result(TIMEOUT_S)

    def add_topic(self, name, partitions):
        """Creates a topic that is produced to, and that the group must consume."""
        self.create_topic(name, partitions)
        self.partitions = self.partitions | {f"{name}-{n}": (name, n) for n in range(partitions)}

    def start_host(self, members=0, **options):
        host = Host(HOSTS[self.flavour.split("-")[0]], self._events)
        self.hosts.append(host)
        for _ in range(members):
            self.join(host, **options)
        return host

    def join(self, host, flavour=None, topic=None, settings=None):
        name = f"member-{next(self._numbers)}"
        own = {"group.id": self.id} | (settings or {})
        settings = COMMON | FLAVOURS[flavour or self.flavour] | own
        where = {"bootstrap": self.bootstrap, "topic": topic or self.id}
        host.order(action="join", name=name, settings=settings, **where)
        host.members.append(name)
        host.all_members.append(name)
        return name

    def leave(self, host, name):
        host.members.remove(name)
        host.order(action="leave", name=name)

    def kill(self, host):
        self.hosts.remove(host)
        host.process.kill()
        ended = host.process.wait()
        for name in host.all_members:
            self._say(name, "killed" if ended == -signal.SIGKILL else "failed", ended)

    def look(self, question):
        """Asks the ledger something, between two events."""
        with self._lock:
            return question(self.ledger)

    def wait(self, condition):
        """Waits until the ledger meets the condition. A fault ends the wait and the test."""
        try:
            wait_for(lambda: self.look(lambda ledger: ledger.faults or condition(ledger)))
        except TimeoutError as timeout:
            waited = f"{self.flavour}, {condition.__qualname__}, {self.members}"
            raise TimeoutError(f"{waited}: {self.look(Ledger.describe)}") from timeout
        assert not self.ledger.faults, self.ledger.faults[:5]

    def let_rounds_pass(self, count):
        target = self.rounds + count
        self.wait(lambda _: self.rounds >= target)

    def settle(self):
        """Waits until shares are even, and all members have committed since the last change."""
        seen = None

        def is_at_work(ledger):
            nonlocal seen
            members, commits = self.members, ledger.counts["committed"]
            if seen is None or seen[0] != ledger.changes(members):
                seen = (ledger.changes(members), commits.copy())
            busy = all(commits[member] > seen[1][member] for member in members)
            return busy and ledger.is_settled(members, self.partitions)

        self.wait(is_at_work)

    def finish(self):
        """Stops producing, waits until all is committed, and returns the ledger's verdict."""
        self.settle()
        self._produced_all.set()
        self._producer.join()

        def has_committed_all(ledger):
            return ledger.polled == self._ends

        self.wait(has_committed_all)
        return self.look(Ledger.verdict)

    def _say(self, *event):
        os.write(self._events, json.dumps(event).encode() + b"\n")

    def _read_events(self, pipe):
        with open(pipe) as lines:
            for line in lines:
                with self._lock:
                    self.ledger.take(*json.loads(line))

    def _produce(self):
        producer = Producer(self._client_settings | {"enable.idempotence": True})

        def report(error, message):
            if error:
                self._say("producer", "failed", error.str())
            else:
                self._ends[f"{message.topic()}-{message.partition()}"] = message.offset() + 1
                self._say("producer", "produced", message.value().decode())

        while not self._produced_all.wait(ROUND_MS / 1000):
            for name, (topic, index) in self.partitions.items():
                value = f"{name}:{self.rounds}"
                producer.produce(topic, value, partition=index, on_delivery=report)
            producer.poll(0)
            self.rounds += 1
        if producer.flush(TIMEOUT_S):
            self._say("producer", "failed", "some records were never acknowledged")

    def _poll_offsets(self):
        # Not librdkafka's admin client, which can abort its process when the broker restarts.
        with contextlib.closing(Driven([CACHE / "franz"], self.bootstrap)) as franz:
            while not self._closing.wait(ROUND_MS / 1000):
                self._say("poller", "polling", None)
                try:
                    self._say("poller", "polled", franz.call("committed_offsets", group=self.id))
                except ClientError as failure:
                    # The broker may be down.
                    self._say("poller", "refused", str(failure))
