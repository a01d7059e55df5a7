"""Flipped bits in stored records, on any kind of disk."""

import contextlib
import random

from clients import Confluent
from devices import uncached
from processes import wait_for
from records import Record, numbered


def check_flipped_bits(broker):
    """Each of two disks has a bit flipped, in another batch. Both are whole after a scrub."""
    noise = random.Random(1).randbytes
    records = numbered(Record(noise(600_000)) for _ in range(8))
    broker.create_topic("rotting", settings={"segment.bytes": 2 << 20})
    client = Confluent(broker.address)
    client.produce("rotting", records)

    def places(disk, record):
        found = []
        for file in disk.path.glob("logs/*/*.log"):
            with contextlib.suppress(FileNotFoundError, ValueError), uncached(file) as opened:
                found.append((file, opened.read().index(record.value) + 1000))
        return found

    rotten = list(zip(broker.disks, records[1::3], strict=False))
    for disk, record in rotten:
        ((file, position),) = wait_for(lambda disk=disk, record=record: places(disk, record))
        disk.flip(file, position)
        assert not places(disk, record)
    assert client.consume("rotting") == records

    broker.ask("disk", "scrub")
    wait_for(lambda: all(places(disk, record) for disk in broker.disks for record in records[:6]))
    broker.await_in_sync()
    assert client.consume("rotting") == records
