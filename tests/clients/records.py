"""Records as every client reports them, and the samples that the tests send."""

import random
import time
from collections import Counter
from dataclasses import dataclass, replace

# Recent, because Apache Kafka deletes records by their own timestamps.
START_MS = int(time.time() - 3600) * 1000
NEARLY_1_MB = 990_000


@dataclass(frozen=True)
class Record:
    value: bytes | None
    key: bytes | None = None
    headers: tuple[tuple[str, bytes | None], ...] = ()
    partition: int = 0
    timestamp: int = START_MS
    offset: int = -1

    def __repr__(self):
        value = self.value and self.value[:40]
        return f"Record({vars(self) | {'value': value}}, {len(self.value or b'')} bytes)"


def numbered(records):
    """Gives each record the offset that it must get in an empty topic."""
    counts = Counter()
    result = []
    for record in records:
        result.append(replace(record, offset=counts[record.partition]))
        counts[record.partition] += 1
    return result


def by_partition(records):
    """Keeps the order of arrival within each partition."""
    return sorted(records, key=lambda record: record.partition)


def plain(count):
    return numbered(Record(b"reading %d of the same sensor" % n) for n in range(count))


def awkward():
    """Three partitions of all that a record can hold. The last has only compressible records."""
    noise = random.Random(1).randbytes
    headers = (("a", b"1"), ("a", b"2"), ("empty", b""), ("null", None), ("größe", b"\xff\x01"))
    records = [
        Record(b"no key"),
        Record(b"empty key", key=b""),
        Record(b"", key=b"empty value"),
        Record(None, key=b"null value"),
        Record(bytes(range(256)), key=bytes(reversed(range(256)))),
        Record("Grüße, 世界\r\n".encode(), key=b"headers", headers=headers),
        Record(noise(NEARLY_1_MB), key=b"large", partition=1),
        *(Record(noise(size), partition=1) for size in (1, 63, 64, 8191, 8192, 70_000)),
        *(Record(b'{"celsius": %d}' % n * 40, key=b"%d" % n, partition=2) for n in range(300)),
        Record(b"0123456789" * (NEARLY_1_MB // 10), partition=2),
    ]
    # Out of order, so that some timestamp deltas within a batch are negative.
    return numbered(
        replace(record, timestamp=START_MS + n * 7919 % 1000) for n, record in enumerate(records)
    )
