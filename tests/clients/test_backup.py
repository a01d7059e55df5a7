"""Backups while Java and librdkafka produce, transact and commit, restored on other boxes."""

import contextlib
import json
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import pytest
from confluent_kafka import IsolationLevel, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

import history
import load
import transaction_rig
from appliance import Appliance
from applications import long
from clients import ClientError, Confluent, Driven
from processes import CACHE, TIMEOUT_S, WEIRLOG, wait_for
from transaction_rig import SOURCE, Rig

pytestmark = long

CLIENTS = ["java", "librdkafka"]
# The disks and shards of each new box. The old one has two shards.
BOXES = [(1, 1), (3, 4), (4, 3), (1, 5), (3, 1)]


def run(*words):
    done = subprocess.run([WEIRLOG, *words], stdout=subprocess.PIPE, timeout=TIMEOUT_S, check=True)
    return json.loads(done.stdout)


def box(home, disk_count, shards=2):
    home.mkdir()
    new = Appliance(home, [SimpleNamespace(path=home / f"disk{n}") for n in range(disk_count)])
    new.shards = shards
    return new


def back_up_and_restore(socket, directory, number):
    """Returns a box that has not been started."""
    taken = run("backup", directory / "backup", "--json", "--socket", socket)
    print(taken)
    assert (taken["copied_bytes"] < taken["bytes"]) == (number > 0)
    new = box(directory / f"box{number}", *BOXES[number])
    dirs = [f"--data-dir={disk.path}" for disk in new.disks]
    run("restore", directory / "backup", "--json", *dirs)
    return new


def read(address, rig, isolation):
    """The offsets and values of each partition."""
    client, logs = Confluent(address), defaultdict(list)
    client.settings = client.settings | {"isolation.level": isolation}
    for topic in rig.TOPICS:
        for record in client.consume(topic, rig.PARTITIONS):
            logs[f"{topic}-{record.partition}"].append((record.offset, record.value.decode()))
    return logs


def ends(address, rig, isolation):
    every = [TopicPartition(topic, n) for topic in rig.TOPICS for n in range(rig.PARTITIONS)]
    admin = AdminClient({"bootstrap.servers": address})
    asked = {each: OffsetSpec.latest() for each in every}
    found = admin.list_offsets(asked, isolation_level=isolation).items()
    return {f"{at.topic}-{at.partition}": end.result(TIMEOUT_S).offset for at, end in found}


def check_prefixes(address, rig, whole, groups):
    """Returns the offsets of each group."""
    latest = ends(address, rig, IsolationLevel.READ_UNCOMMITTED)
    wait_for(lambda: are_all_decided(address, rig))
    restored = read(address, rig, "read_uncommitted")
    assert restored
    for partition, records in restored.items():
        assert records == whole[partition][: len(records)], f"{partition} is no prefix"
    with contextlib.closing(Driven([CACHE / "franz"], address)) as franz:
        offsets = [franz.call("committed_offsets", group=group) for group in groups]
    for committed in offsets:
        assert committed and all(at <= latest[name] for name, at in committed.items())
    return offsets


def are_all_decided(address, rig):
    levels = (IsolationLevel.READ_COMMITTED, IsolationLevel.READ_UNCOMMITTED)
    stable, latest = (ends(address, rig, level) for level in levels)
    return stable == latest


def test_transactions_and_their_offsets_are_whole_in_every_backup(tmp_path):
    with Rig(tmp_path, seed=1) as rig:
        rig.start_workers([*CLIENTS, "java"])
        boxes = []
        for number in range(len(BOXES)):
            rig.let_pass(40, "committed")
            began = len(rig.events)
            new = back_up_and_restore(tmp_path / "data/admin.sock", tmp_path, number)
            boxes.append((new, began))
        assert rig.finish() == []
        whole = read(rig.proxy.address, transaction_rig, "read_uncommitted")
    for new, began in boxes:
        with new:
            groups = [transaction_rig.GROUP]
            [offsets] = check_prefixes(new.address, transaction_rig, whole, groups)
            logs = read(new.address, transaction_rig, "read_committed")
        log = [(name, *record) for name, records in logs.items() for record in records]
        # What committed before the backup began is in it. What did later may be, whole.
        kinds = ("began", "sending", "committing", "aborted")
        events = []
        for index, (worker, kind, detail) in enumerate(rig.events):
            if kind in kinds or (kind == "committed" and index < began):
                events.append((worker, kind, detail))
            elif kind == "polled":
                events.append((worker, kind, [row for row in detail if tuple(row) in log]))
        events += [("judge", "log", log), ("judge", "offsets", offsets)]
        assert history.verdict(events) == []


def test_a_steady_load_sees_no_error_and_every_backup_is_a_prefix(tmp_path):
    with box(tmp_path / "old", 2) as old, old.loaded() as steady:
        boxes = []
        for number in range(len(BOXES)):
            steady.flow()
            boxes.append(back_up_and_restore(old.home / "admin.sock", tmp_path, number))
        steady.finish()
        whole = read(old.address, load, "read_uncommitted")
    for new in boxes:
        with new:
            check_prefixes(new.address, load, whole, CLIENTS)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_reader_past_the_restored_end_skips_nothing_and_a_writer_is_fenced(tmp_path, client):
    with Rig(tmp_path, seed=2) as rig:
        worker, seen = rig.add_worker(client), []

        def write_and_commit(writer, count):
            writer.begin()
            writer.send(SOURCE, [0] * count)
            assert writer.commit()

        def has_read(count):
            seen.extend(value for _, _, value in worker.step("read", most=500))
            return len(seen) >= count

        worker.open()
        write_and_commit(worker, 5)
        run("backup", tmp_path / "backup", "--json", "--socket", tmp_path / "data/admin.sock")
        write_and_commit(worker, 10)
        wait_for(lambda: has_read(15))

        # The reader meets the new box only when its log has grown past the old end.
        rig.proxy.upstream = None
        rig.broker.kill()
        run("restore", tmp_path / "backup", "--json", "--data-dir", tmp_path / "new")
        fresh = [f"fresh {number}" for number in range(30)]
        rig.broker.data_dir = tmp_path / "new"
        with type(rig.broker)(rig.broker.data_dir) as aside:
            command = [WEIRLOG, "produce", SOURCE, "--partition", "0", "-b", aside.address]
            subprocess.run(command, input="\n".join(fresh), text=True, check=True)
        rig.broker.start()
        rig.proxy.upstream = rig.broker.address
        wait_for(lambda: has_read(16) and seen[-1] == fresh[-1])
        assert seen[15:] == fresh

        with pytest.raises(ClientError):
            write_and_commit(worker, 1)
        worker.open()
        write_and_commit(worker, 1)
        wait_for(lambda: has_read(46))
