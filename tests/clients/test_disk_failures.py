"""Disks under a loaded broker fail, stall, come back and are replaced: tests/long failover."""

import contextlib
import os
import subprocess

import pytest

from appliance import SERVING, Appliance
from clients import Confluent
from devices import mounted, needs_devices
from processes import wait_for
from records import plain
from rot import check_flipped_bits

pytestmark = needs_devices
STALL_TIMEOUT_S = 5
# The aim is two seconds, and each test prints what it saw. This allows for a busy machine.
PAUSE_MAX_S = 10


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(count, witness=True, **storage):
            disks = stack.enter_context(mounted(tmp_path, count))
            storage["io"] = os.environ.get("WEIRLOG_IO", "auto")
            broker = stack.enter_context(Appliance(tmp_path, disks, witness, **storage))
            # A test that has failed may leave a stall, which would hold up the stop.
            for disk in disks:
                stack.callback(disk.order, "heal")
            return broker

        yield start


def take_out(broker, disk):
    """Unmounts a failed disk, which works only if the broker has let go of it."""

    def is_unmounted():
        with contextlib.suppress(subprocess.CalledProcessError):
            disk.unmount()
            return True

    broker.await_disk(disk, "missing")
    wait_for(is_unmounted)
    disk.order("forget", 50, 1)
    disk.order("heal")


def bring_back(broker, disk):
    take_out(broker, disk)
    disk.mount()
    broker.await_disk(disk, "online", "draining")


def fail_under(load, broker, disk):
    with load.timing(f"EIO on {disk}"):
        disk.order("fail")
        broker.await_copies(lambda copies: copies.get(disk) not in SERVING)
    assert load.pause_s < PAUSE_MAX_S


def verify_alone(load, broker, survivor):
    """After a power cut, the one disk that is left has everything."""
    broker.kill()
    for disk in broker.disks:
        disk.cut_power()
        if disk is not survivor:
            disk.unmount()
    broker.start()
    load.verify()


@pytest.mark.parametrize(("count", "witness"), [(2, True), (2, False), (3, False)])
def test_each_disk_fails_in_turn_and_rejoins(start, count, witness):
    broker = start(count, witness)
    with broker.loaded() as load:
        for disk in broker.disks:
            fail_under(load, broker, disk)
            with load.timing(f"the return of {disk}"):
                bring_back(broker, disk)
                broker.await_in_sync()
        load.finish()
    if witness:
        verify_alone(load, broker, disk)


def test_each_disk_stalls_in_turn_and_rejoins(start):
    broker = start(2)
    with broker.loaded() as load:
        for disk in broker.disks:
            with load.timing(f"a stall of {disk}"):
                disk.order("stall")
                broker.await_disk(disk, "stalled")
            assert load.pause_s < STALL_TIMEOUT_S + PAUSE_MAX_S
            broker.await_copies(lambda copies, disk=disk: copies[disk] not in SERVING)
            disk.order("heal")
            broker.await_in_sync()
        load.finish()
    verify_alone(load, broker, disk)


def test_each_disk_is_replaced_by_an_empty_one(start):
    broker = start(2)
    with broker.loaded() as load:
        for disk in broker.disks:
            fail_under(load, broker, disk)
            take_out(broker, disk)
            disk.format()
            disk.mount()
            broker.ask("disk", "replace", disk.path, "--yes")
            broker.await_in_sync()
        load.finish()
    verify_alone(load, broker, disk)


def test_the_power_fails_while_a_disk_is_out(start):
    broker = start(2)
    failed, survivor = broker.disks
    with broker.loaded() as load:
        fail_under(load, broker, failed)
        take_out(broker, failed)
        survivor.order("stall")
        broker.process.kill()
        survivor.order("fail")
        broker.kill()
        survivor.cut_power(50)
        broker.start()
        load.flow()
        failed.mount()
        broker.await_in_sync()
        load.finish()
    verify_alone(load, broker, failed)


@pytest.mark.parametrize("fault", ["fail", "stall"])
def test_a_start_goes_on_without_a_disk_that_is_mounted_but_broken(start, fault):
    broker = start(2, stall_timeout="2s")
    broken = broker.disks[0]
    with broker.loaded() as load:
        broker.kill()
        broken.order(fault)
        broker.start()
        load.flow()
        if fault == "fail":
            bring_back(broker, broken)
        else:
            broken.order("heal")
        broker.await_in_sync()
        load.finish()
    verify_alone(load, broker, broken)


def test_a_reader_of_old_records_is_the_first_to_meet_the_failure(start):
    broker = start(2)
    broker.create_topic("old")
    client, records = Confluent(broker.address), plain(1000)
    client.produce("old", records)
    broker.stop()
    for disk in broker.disks:
        disk.cut_power()
    broker.start()
    (leader,) = [disk for disk, state in broker.copies("old")[0].items() if state == "leader"]
    leader.order("fail")
    assert client.consume("old") == records


def test_a_stalled_disk_delays_only_the_connections_that_use_it(start):
    broker = start(3, stall_timeout="10m")
    stalled, *others = broker.disks
    broker.create_topic("clear", 4, on=others)
    broker.create_topic("held", 4, on=[stalled, others[0]])
    stalled.order("stall")
    # Four partitions, so that each core has some on the stalled disk.
    held = [broker.write("held", "late", index) for index in range(4)]
    for offset in range(3):
        assert [broker.write("clear", "x", index).outcome() for index in range(4)] == [offset] * 4
    assert len(Confluent(broker.address).consume("clear", 4)) == 12
    assert [write.outcome(0) for write in held] == [None] * 4

    broker.reload(stall_timeout="1s")
    assert [write.outcome() for write in held] == [0] * 4
    stalled.order("heal")
    broker.await_in_sync()


def test_many_writes_to_a_stalled_disk_take_no_threads_from_the_others(start):
    broker = start(3, stall_timeout="10m")
    stalled, *others = broker.disks
    broker.create_topic("clear", 2, on=others)
    broker.create_topic("held", 96, on=[stalled])
    # So large that each partition syncs its own segment.
    large = bytes(300_000)
    first = [broker.write("held", "x", index) for index in range(96)]
    assert {write.outcome() for write in first} == {0}
    # Once it has readers, it is written through the page cache, and only its syncs hang.
    assert len(Confluent(broker.address).consume("held", 96)) == 96
    stalled.order("stall")
    held = [broker.write("held", large, index) for index in range(96)]
    for offset in range(3):
        assert [broker.write("clear", large, index).outcome() for index in (0, 1)] == [offset] * 2
    assert {write.outcome(0) for write in held} == {None}
    stalled.order("heal")
    assert {write.outcome() for write in held} == {1}


def test_a_disk_that_stalls_and_then_fails_is_let_go_of(start):
    broker = start(2)
    disk = broker.disks[0]
    with broker.loaded() as load:
        disk.order("stall")
        broker.await_disk(disk, "stalled")
        fail_under(load, broker, disk)
        bring_back(broker, disk)
        broker.await_in_sync()
        load.finish()
    verify_alone(load, broker, disk)


@pytest.mark.parametrize("end", [0, 1], ids=["source", "target"])
def test_a_disk_fails_in_the_middle_of_a_drain(start, end):
    broker = start(3, move_rate="64KiB")
    broker.create_topic("ballast", 3)
    assert [broker.write("ballast", bytes(900_000), n).outcome() for n in range(3)] == [0] * 3
    with broker.loaded() as load:
        source = broker.disks[0]
        broker.ask("disk", "drain", source.path, "--no-wait")

        def targets():
            copies = [copy for each in broker.copies() for copy in each.items()]
            return [disk for disk, state in copies if state == "catching_up"]

        failed = [source, wait_for(targets)[0]][end]
        fail_under(load, broker, failed)
        broker.reload(move_rate="100MB")
        bring_back(broker, failed)
        broker.await_copies(lambda copies: source not in copies)
        broker.await_in_sync()
        load.finish()


def test_min_insync_replicas_is_enforced(start):
    broker = start(2)
    broker.create_topic("strict", settings={"min.insync.replicas": 2})
    broker.create_topic("lenient")
    assert [broker.write(topic, "both").outcome() for topic in ("strict", "lenient")] == [0, 0]
    broker.disks[0].order("fail")
    assert broker.write("lenient", "one").outcome() == 1
    broker.await_disk(broker.disks[0], "missing")
    assert broker.write("strict", "refused").outcome() == "NOT_ENOUGH_REPLICAS"
    bring_back(broker, broker.disks[0])
    broker.await_in_sync()
    assert broker.write("strict", "both again").outcome() == 1


def test_a_partition_with_no_copy_left_answers_with_the_storage_error(start):
    broker = start(2)
    dead, sound = broker.disks
    broker.create_topic("dead", on=[dead])
    broker.create_topic("sound", on=[sound])
    assert broker.write("dead", "kept").outcome() == 0
    with broker.loaded() as load:
        fail_under(load, broker, dead)
        assert broker.write("dead", "refused").outcome() == "KAFKA_STORAGE_ERROR"
        assert broker.write("sound", "taken").outcome() == 0
        bring_back(broker, dead)
        broker.await_in_sync(1, "dead")
        assert broker.write("dead", "taken").outcome() == 1
        load.finish()
    assert [record.value for record in Confluent(broker.address).consume("dead")] == [
        b"kept",
        b"taken",
    ]


def test_flipped_bits_are_hidden_from_readers_and_repaired(start):
    broker = start(2)
    with broker.loaded() as load:
        check_flipped_bits(broker)
        load.finish()
    verify_alone(load, broker, broker.disks[0])
