"""Judges transactions by their history, after Jepsen's checker for Kafka.

A history is a list of (worker, kind, detail) in the order of time. A record is (partition, offset,
value), and no value is written twice. What a worker asks is noted before it asks, and what it
learns after it has learnt it.

    started     a new process, whose reader starts again at the beginning
    began       a transaction, by name
    sending     (partition, value) of each write
    sent        the records that were acknowledged
    read        the next records of the worker's reader, which reads every partition
    polled      records from its group, whose offsets are part of the transaction
    committing  it asks to commit: from here on the outcome is unknown, until one of these two:
    committed
    aborted
    failed      the worker crashed or hung

When all is at rest, `log` gives all committed records, and `offsets` those of the group. Other
kinds are only for whoever reads the history. Gaps between offsets are no fault.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class Transaction:
    name: str
    worker: str
    # One that never asks to commit must abort, whatever becomes of its worker.
    outcome: str = "aborted"
    values: list = field(default_factory=list)
    polled: list = field(default_factory=list)


def verdict(events):
    """Every fault of a history, each as "anomaly: details"."""
    history = _History()
    for event in events:
        history.take(*event)
    checks = (history.placement, history.outcomes, history.order, history.consumption)
    return list(dict.fromkeys(history.faults + [fault for check in checks for fault in check()]))


def anomalies(faults):
    return {fault.partition(":")[0] for fault in faults}


class _History:
    def __init__(self):
        self.faults = []
        self.transactions = []
        self.current = {}
        # By value: its transaction, and its place among all writes.
        self.writer = {}
        self.rank = {}
        # Every record that was acknowledged or seen, and the values that were seen.
        self.records = []
        self.seen = {}
        self.seen_early = []
        # Each run is (worker, records that must follow each other, whether from the beginning).
        self.runs = []
        self.reading = {}
        self.log = []
        self.logged = set()
        self.offsets = {}

    def take(self, worker, kind, detail):
        transaction = self.current.get(worker)
        match kind:
            case "started":
                self.reading[worker] = []
                self.runs.append((worker, self.reading[worker], True))
            case "began":
                self.current[worker] = Transaction(detail, worker)
                self.transactions.append(self.current[worker])
            case "sending":
                for _, value in detail:
                    transaction.values.append(value)
                    self.writer[value], self.rank[value] = transaction, len(self.rank)
            case "sent":
                self.records += detail
            case "read":
                self._see(worker, detail)
                self.reading[worker] += detail
            case "polled":
                self._see(worker, detail)
                self.runs.append((worker, detail, False))
                transaction.polled += detail
            case "committing":
                transaction.outcome = "unknown"
            case "committed" | "aborted":
                transaction.outcome = kind
            case "failed":
                self.faults.append(f"failure: {worker}, {detail}")
            case "log":
                self._see(worker, detail)
                self.log, self.logged = sorted(detail), {value for _, _, value in detail}
            case "offsets":
                self.offsets = detail

    def _see(self, worker, records):
        self.records += records
        for _, _, value in records:
            self.seen.setdefault(value, worker)
            if value not in self.writer:
                self.faults.append(f"never written: {worker} read {value}")
            elif self.writer[value].outcome == "aborted":
                self.seen_early.append((worker, value, self.current.get(worker)))

    def placement(self):
        values, places = {}, {}
        for partition, offset, value in self.records:
            place = f"{partition}@{offset}"
            if values.setdefault(place, value) != value:
                yield f"two values at one offset: {values[place]} and {value} at {place}"
            if places.setdefault(value, place) != place:
                yield f"duplicate: {value} at {places[value]} and {place}"

    def outcomes(self):
        for worker, value, within in self.seen_early:
            if self.writer[value] is within:
                yield f"read of its own uncommitted write: {worker} read {value}"
            elif self.writer[value].outcome != "aborted":
                yield f"read before the commit: {worker} read {value}"
        for each in self.transactions:
            seen = [value for value in each.values if value in self.seen]
            missing = [value for value in each.values if value not in self.logged]
            if each.outcome == "aborted":
                yield from (f"aborted read: {self.seen[value]} read {value}" for value in seen)
            elif missing and each.outcome == "committed":
                yield f"lost: {missing} of {each.name}, which was committed"
            elif gone := [value for value in missing if value in self.seen]:
                yield f"lost: {gone} of {each.name}, which had been read"
            elif missing and seen:
                yield f"torn: {each.name} has {seen} without {missing}"

    def order(self):
        logged, latest = defaultdict(list), {}
        for partition, offset, value in self.log:
            logged[partition].append(offset)
            if value in self.writer:
                stream = (self.writer[value].worker, partition)
                if self.rank[before := latest.get(stream, value)] > self.rank[value]:
                    yield f"reordered write: {value} follows {before} in {partition}"
                latest[stream] = value
        for worker, records, from_beginning in self.runs:
            following = {}
            for partition, offset, _ in records:
                expected = following.get(partition, 0 if from_beginning else offset)
                step = f"{worker} read {partition}@{offset} after {expected - 1}"
                if offset < expected:
                    yield f"reordered read: {step}"
                elif len({bisect_left(logged[partition], at) for at in (expected, offset)}) > 1:
                    yield f"skipped read: {step}"
                following[partition] = max(expected, offset + 1)

    def consumption(self):
        """The group's offsets cover just what the transactions in the log consumed, once each."""
        consumed = Counter(
            (partition, offset)
            for each in self.transactions
            if self.logged.intersection(each.values)
            for partition, offset, _ in each.polled
        )
        for partition, offset, _ in self.log:
            times, committed = consumed[partition, offset], self.offsets.get(partition, 0)
            place = f"{partition}@{offset}, where the group is at {committed}"
            if times > 1:
                yield f"consumed twice: {place}"
            elif times and offset >= committed:
                yield f"records without their offsets: {place}"
            elif not times and offset < committed:
                yield f"offsets without their records: {place}"
