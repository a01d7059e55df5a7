"""Workers that run transactions with stock clients, through a proxy, and the history of it all.

A worker is a thread here and a client in a process of its own (java/Transactor.java,
franz/transactor.go, transactor.py). The thread keeps the history, so a kill of the client loses
none of it. The client takes these steps:

    open          makes a new producer and a new member of the group; the first also makes a reader
    begin
    send          writes, and if it is to wait, returns the records as they were acknowledged
    read          returns the reader's next records, from all partitions of both topics
    poll          returns records of the first topic, from the group
    send_offsets  adds the offsets of those records to the transaction
    commit        returns false if the client has aborted instead
    abort         also goes back to before the records that were polled
"""

import contextlib
import itertools
import json
import random
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from confluent_kafka import IsolationLevel, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

import history
from clients import ClientError, Confluent, Driven
from group_rig import BROKER_CONFIG, HEARTBEAT_MS, SESSION_MS
from processes import CACHE, JAVA, TIMEOUT_S, Weirlog, wait_for
from proxy import Proxy

TRANSACTION_TIMEOUT_MS = 3000
SOURCE, SINK = TOPICS = ("source", "sink")
PARTITIONS = 3
GROUP = "copiers"
POLLED_MAX = 12
COMMANDS = {
    "java": [*JAVA, "Driver"],
    "librdkafka": [sys.executable, Path(__file__).with_name("transactor.py")],
    "franz": [CACHE / "franz"],
}


class Worker:
    def __init__(self, rig, client, name):
        self.rig, self.name = rig, name
        self.client = Driven(COMMANDS[client], rig.address)
        self.chance = random.Random(f"{rig.seed} {name}")
        self._transactions, self._values = itertools.count(), itertools.count()

    def note(self, kind, detail=None):
        self.rig.note(self.name, kind, detail)

    def step(self, name, **arguments):
        return self.client.call("transact", step={"name": name} | arguments)

    def signal(self, number):
        wait_for(lambda: self.client.process).send_signal(number)

    def open(self):
        if self.client.process is None:
            self.note("started")
        where = {"id": self.name, "group": GROUP, "topics": TOPICS, "partitions": PARTITIONS}
        group = {"session_ms": SESSION_MS, "heartbeat_ms": HEARTBEAT_MS, "most": POLLED_MAX}
        self.step("open", timeout_ms=TRANSACTION_TIMEOUT_MS, **where, **group)

    def begin(self):
        self.note("began", f"{self.name}/{next(self._transactions)}")
        self.step("begin")

    def send(self, topic, partitions, wait=True):
        """Writes a new value to each of these partitions."""
        writes = [
            {"topic": topic, "partition": index, "value": f"{self.name}:{next(self._values)}"}
            for index in partitions
        ]
        self.note("sending", [(f"{topic}-{each['partition']}", each["value"]) for each in writes])
        self.note("sent", self.step("send", writes=writes, wait=wait))

    def copy(self, wait=True):
        """Writes one record to the sink for each that it consumes. Returns how many there were."""
        polled = self.step("poll", most=POLLED_MAX)
        if polled:
            self.note("polled", polled)
            self.send(SINK, [offset % PARTITIONS for _, offset, _ in polled], wait)
            self.step("send_offsets")
        return len(polled)

    def commit(self):
        self.note("committing")
        is_committed = self.step("commit")
        self.note("committed" if is_committed else "aborted")
        return is_committed

    def abort(self):
        self.step("abort")
        self.note("aborted")

    def transact(self):
        commits = self.chance.random() < 0.7
        # Some aborts meet writes that are still on their way.
        waits = commits or self.chance.random() < 0.5
        self.begin()
        try:
            self.send(SOURCE, self.chance.choices(range(PARTITIONS), k=self.chance.randint(1, 4)))
            self.note("read", self.step("read", most=500))
            copied = self.copy(waits)
        except ClientError as refusal:
            self.note("refused", str(refusal))
            commits = False
        if not commits:
            self.abort()
        elif self.commit() and copied:
            self.note("copied", copied)

    def run(self):
        """As an application would, it starts afresh when a transaction cannot be ended."""
        while not self.rig.stopping.is_set():
            try:
                self.open()
                while not self.rig.stopping.is_set():
                    self.transact()
            except ClientError as refusal:
                self.note("refused", str(refusal))
            except (BrokenPipeError, json.JSONDecodeError):
                # Killed between two steps, or in the middle of a reply.
                self.client.close()
            except OSError as end:
                was_killed = str(end).endswith(f"status {-signal.SIGKILL}")
                self.note("killed" if was_killed else "failed", str(end))


class Crew:
    """The workers of the broker at `address`. It leaves history.jsonl in `directory`."""

    def __init__(self, directory, seed, address=None):
        self.directory, self.seed, self.address = directory, seed, address
        self.events, self.counts = [], Counter()
        self.workers, self._threads = [], []
        self.stopping = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(open(self.directory / "history.jsonl", "w"))
            self._set_up(stack)
            admin = self._admin()
            topics = [NewTopic(name, PARTITIONS, -1) for name in TOPICS]
            for creation in admin.create_topics(topics).values():
                creation.result(TIMEOUT_S)
            stack.callback(self._kill_workers)
            self._stack = stack.pop_all()
        return self

    def _set_up(self, stack):
        """Starts whatever must be there before the topics are made."""

    def __exit__(self, *_):
        self._stack.close()

    def note(self, worker, kind, detail=None):
        with self._lock:
            self.events.append((worker, kind, detail))
            self.counts.update([kind, (worker, kind)])
            print(json.dumps([round(time.time(), 3), worker, kind, detail]), file=self._file)

    def add_worker(self, client):
        self.workers.append(Worker(self, client, f"{client}{len(self.workers)}"))
        return self.workers[-1]

    def start_workers(self, clients):
        for client in clients:
            self._threads.append(threading.Thread(target=self.add_worker(client).run))
            self._threads[-1].start()
        self.let_each_copy()

    def let_pass(self, count, kind):
        target = self.counts[kind] + count
        try:
            wait_for(lambda: self.counts[kind] >= target)
        except TimeoutError as timeout:
            refusals = [event for event in self.events if event[1] in ("refused", "failed")]
            raise TimeoutError(f"no more {kind}, after {refusals[-5:]}") from timeout

    def let_each_copy(self):
        for worker in self.workers:
            self.let_pass(1, (worker.name, "copied"))

    def finish(self):
        """Lets the workers end, waits until no transaction is open, and returns all faults."""
        self.stopping.set()
        wait_for(self._have_workers_ended)
        admin = self._admin()

        def ends(isolation):
            every = itertools.product(TOPICS, range(PARTITIONS))
            asked = {TopicPartition(*each): OffsetSpec.latest() for each in every}
            found = admin.list_offsets(asked, isolation_level=isolation)
            return [found[partition].result(TIMEOUT_S).offset for partition in asked]

        def no_transaction_hangs():
            return ends(IsolationLevel.READ_COMMITTED) == ends(IsolationLevel.READ_UNCOMMITTED)

        wait_for(no_transaction_hangs)
        log = [
            (f"{topic}-{record.partition}", record.offset, record.value.decode())
            for topic in TOPICS
            for record in Confluent(self.address).consume(topic, PARTITIONS)
        ]
        self.note("judge", "log", log)
        with contextlib.closing(Driven(COMMANDS["franz"], self.address)) as franz:
            self.note("judge", "offsets", franz.call("committed_offsets", group=GROUP))
        return history.verdict(self.events)

    def _admin(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 2})

    def _have_workers_ended(self):
        return not any(thread.is_alive() for thread in self._threads)

    def _kill_workers(self):
        self.stopping.set()

        def have_all_ended():
            # Again and again, as a worker may be just starting a client.
            for process in filter(None, [worker.client.process for worker in self.workers]):
                process.kill()
            return self._have_workers_ended()

        wait_for(have_all_ended)
        for worker in self.workers:
            worker.client.close()


class Rig(Crew):
    """A crew with a broker of its own, behind a proxy."""

    def _set_up(self, stack):
        self.proxy = stack.enter_context(Proxy(lambda *event: self.note("proxy", *event)))
        self.address = self.proxy.address
        config = self.directory / "weirlog.toml"
        listener = f'address = "127.0.0.1:0"\nadvertise = "{self.address}"'
        config.write_text(f"{BROKER_CONFIG}\n[[listener]]\n{listener}\n")
        self.broker = stack.enter_context(Weirlog(self.directory / "data", config, listen=False))
        self.proxy.upstream = self.broker.address

    def restart_broker(self):
        self.proxy.upstream = None
        self.broker.kill()
        self.broker.start()
        self.proxy.upstream = self.broker.address

    def finish(self):
        self.proxy.heal()
        return super().finish()
