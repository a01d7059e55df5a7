"""A light, steady load from Java and librdkafka, and a record of all that they were promised.

Each client has a process (java/Steady.java, steady.py) with three roles. An idempotent writer
writes to `plain`. A transactor writes to `atomic`, and aborts every third transaction. The member
of a group reads both, and commits after every poll. A line on stdin makes the first two finish.
They report on stdout, as [role, kind, detail]. A row is [topic, partition, offset, value].

    wrote     the rows that were acknowledged or committed, and the seconds that it took
    consumed  the rows that were read, once their offsets are committed
    refused   a commit that will be tried again
    finished
    failed    any other error that reached the application
"""

import contextlib
import json
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path

from clients import Confluent, Driven
from processes import CACHE, JAVA, wait_for

TOPICS = ("plain", "atomic")
PARTITIONS = 4
COMMANDS = {
    "java": [*JAVA, "Steady"],
    "librdkafka": [sys.executable, Path(__file__).with_name("steady.py")],
}
WRITERS = [f"{client} {role}" for client in COMMANDS for role in ("writer", "transactor")]
MEMBERS = [f"{client} member" for client in COMMANDS]


class Load:
    def __init__(self, address):
        self.address = address
        self.counts = Counter()
        self.failures, self.refusals = [], []
        self._rows = defaultdict(list)
        self._waits = []
        self._hosts = []

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for command in COMMANDS.values():
            host = subprocess.Popen([*command, self.address, str(PARTITIONS)], **pipes)
            self._hosts.append(host)
            threading.Thread(target=self._listen, args=[host], daemon=True).start()
        return self

    def __exit__(self, *_):
        while self._hosts:
            host = self._hosts.pop()
            host.kill()
            host.wait()

    def _listen(self, host):
        for role, kind, detail in map(json.loads, host.stdout):
            match kind:
                case "wrote":
                    self._rows[role] += map(tuple, detail[0])
                    self._waits.append((role, detail[1]))
                case "consumed":
                    self._rows[role] += map(tuple, detail)
                case "refused":
                    self.refusals.append((role, detail))
                case "failed":
                    self.failures.append((role, detail))
            self.counts[role, kind] += 1

    def _wait(self, condition):
        try:
            wait_for(lambda: self.failures or condition())
        except TimeoutError as timeout:
            raise TimeoutError(f"stuck at {self.counts}, after {self.refusals[-3:]}") from timeout
        assert not self.failures, self.failures[:5]

    def flow(self):
        """Waits until every role has done something that it began after this call."""
        kinds = [(role, "wrote") for role in WRITERS] + [(role, "consumed") for role in MEMBERS]
        before = self.counts.copy()
        self._wait(lambda: all(self.counts[kind] >= before[kind] + 3 for kind in kinds))

    @contextlib.contextmanager
    def timing(self, what):
        """Prints the longest that a write or a whole transaction took, and leaves it in pause_s."""
        self.flow()
        start = len(self._waits)
        yield
        self.flow()
        role, self.pause_s = max(self._waits[start:], key=lambda wait: wait[1])
        print(f"{what}: the longest pause was {self.pause_s:.2f} s, for the {role}")

    def finish(self):
        """Ends the load once all is read and committed, and verifies the broker's logs."""
        self.flow()
        for host in self._hosts:
            print("finish", file=host.stdin, flush=True)
        self._wait(lambda: all(self.counts[role, "finished"] for role in WRITERS))
        written = self._written()
        self._wait(lambda: all(set(self._rows[role]).issuperset(written) for role in MEMBERS))
        self.__exit__()
        for role in MEMBERS:
            # After a restart of the broker, a member may read again what it could not commit.
            assert sorted(set(self._rows[role])) == written, f"{role} read what nobody wrote"
        for role in WRITERS:
            rounds = [(*row[:2], int(row[3].split()[1])) for row in sorted(self._rows[role])]
            assert rounds == sorted(rounds), f"the records of the {role} are out of order"
        self.verify()

    def _written(self):
        return sorted(row for role in WRITERS for row in self._rows[role])

    def verify(self):
        """The broker has each record once, at its offset, no other, and both groups' offsets."""
        stored = [
            (topic, record.partition, record.offset, record.value.decode())
            for topic in TOPICS
            for record in Confluent(self.address).consume(topic, PARTITIONS)
        ]
        written = self._written()
        lost, extra = sorted({*written} - {*stored}), sorted({*stored} - {*written})
        assert sorted(stored) == written, f"lost {lost[:5]}, never acknowledged {extra[:5]}"
        last = {f"{topic}-{partition}": offset for topic, partition, offset, _ in written}
        with contextlib.closing(Driven([CACHE / "franz"], self.address)) as franz:
            for group in COMMANDS:
                committed = franz.call("committed_offsets", group=group)
                behind = {name for name in last if committed.get(name, 0) <= last[name]}
                assert not behind, f"group {group} went back to {committed}, from {last}"
