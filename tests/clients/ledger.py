"""Judges a group by its members' events, which it takes in the order in which they happened.

A member owns a partition from its `assigned` until its `revoked`, `lost` or `killed`. One whose
session has run out goes on believing that, and may go on reading, until it next hears from the
broker. So a second owner alone is no fault: it deposes the first. It is a fault if the broker then
accepts a commit that the deposed owner began afterwards, or if that owner never lets go. Members
commit after every poll and before every `revoked`, so a second live owner always shows.
"""

from collections import Counter, defaultdict, deque


class Ledger:
    def __init__(self):
        self.faults = []
        self.counts = defaultdict(Counter)
        self.complaints = deque(maxlen=5)
        self.generation = 0
        self.produced = set()
        self.read = set()
        # By member: what it believes it owns, and the part of that which has gone to another.
        self.owned = defaultdict(set)
        self.deposed = defaultdict(set)
        self.depositions = 0
        # By partition: the highest offset that was acknowledged or polled, and the latest polled.
        self.committed = {}
        self.polled = {}
        # What held when the commit or the poll in flight began.
        self._deposed_before = {}
        self._committed_before = {}

    def take(self, member, kind, detail):
        self.counts[kind][member] += 1
        match kind:
            case "produced":
                self.produced.add(detail)
            case "read":
                self.read.add(detail)
            case "generation":
                self.generation = max(self.generation, detail)
            case "assigned":
                self._assign(member, set(detail))
            case "revoked" | "lost":
                self.owned[member] -= set(detail)
                self.deposed[member] -= set(detail)
            case "killed" | "left":
                self.owned.pop(member, None)
                self.deposed.pop(member, None)
            case "committing":
                self._deposed_before[member] = set(self.deposed[member])
            case "committed":
                if shared := self._deposed_before[member] & detail.keys():
                    self.faults.append(f"two live owners: {member} committed {sorted(shared)}")
                self._raise_committed(detail)
            case "polling":
                self._committed_before = dict(self.committed)
            case "polled":
                self._check_poll(detail)
            case "refused" | "warned":
                self.complaints.append((member, detail))
            case "failed":
                self.faults.append(f"{member} failed: {detail}")

    def _assign(self, member, partitions):
        for other, owned in self.owned.items():
            if other != member and owned & partitions:
                self.deposed[other] |= owned & partitions
                self.depositions += 1
        self.owned[member] |= partitions

    def _raise_committed(self, offsets):
        for partition, offset in offsets.items():
            self.committed[partition] = max(offset, self.committed.get(partition, offset))

    def _check_poll(self, offsets):
        for partition, floor in self._committed_before.items():
            if (offset := offsets.get(partition, -1)) < floor:
                self.faults.append(f"offset went back: {partition} from {floor} to {offset}")
        self._raise_committed(offsets)
        self.polled = offsets

    def is_settled(self, members, partitions):
        """Whether each partition has one owner, and the members' shares are even."""
        owned = [partition for share in self.owned.values() for partition in share]
        shares = [len(self.owned[member]) for member in members]
        whole = sorted(owned) == sorted(partitions) and sum(shares) == len(owned)
        return whole and max(shares) - min(shares) <= 1

    def changes(self, members):
        """How often these members were given partitions or deprived of them."""
        kinds = ("assigned", "revoked", "lost")
        return sum(self.counts[kind][member] for kind in kinds for member in members)

    def describe(self):
        behind = {name: end for name, end in self.committed.items() if self.polled.get(name) != end}
        return f"{self.verdict()}, owned {dict(self.owned)}, unpolled {behind}, {self.complaints}"

    def verdict(self):
        """Every fault of a run that has come to rest."""
        faults = self.faults + [
            f"two live owners: {member} still holds {sorted(shared)}"
            for member, shared in self.deposed.items()
            if shared
        ]
        if unread := self.produced - self.read:
            faults.append(f"never consumed: {len(unread)} records, such as {min(unread)}")
        return faults
