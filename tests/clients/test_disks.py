"""Several disks, as plain directories: moves under load, a disk missing at a start, and rot."""

import contextlib
import json
import os
import select

import pytest

from appliance import SERVING, Appliance
from clients import Confluent, Driven
from devices import Directory
from processes import JAVA, wait_for
from rot import check_flipped_bits
from tool_runs import Site


@pytest.fixture
def start(tmp_path):
    if os.environ.get("KAFKA_BOOTSTRAP"):
        pytest.skip("needs weirlog's process and files")
    with contextlib.ExitStack() as stack:

        def start(count, witness=False):
            disks = [Directory(tmp_path / f"disk{n}") for n in range(count)]
            return stack.enter_context(Appliance(tmp_path, disks, witness))

        yield start


def values(broker, topic):
    return [record.value.decode() for record in Confluent(broker.address).consume(topic)]


def restart(broker, unmount=None, mount=None):
    broker.kill()
    if unmount:
        unmount.unmount()
    if mount:
        mount.mount()
    broker.start()


def reassign(broker, topic, disk):
    plan = {"topic": topic, "partition": 0, "replicas": [1], "log_dirs": [str(disk.path)]}
    file = broker.home / "plan.json"
    file.write_text(json.dumps({"version": 1, "partitions": [plan]}))
    command = f"reassign-partitions --reassignment-json-file {file}"
    with contextlib.closing(Driven([*JAVA, "Tools"], None)) as jvm:
        site = Site(jvm, broker.address, "no name")
        site.run(f"{command} --execute", "Successfully started moving log directory")
        site.read(f"{command} --verify", f"replica {topic}-0-1 completed successfully")


def test_moves_under_load_give_the_clients_no_error(start):
    broker = start(3)
    first, second, third = broker.disks
    with broker.loaded() as load:
        errors = broker.errors()
        with load.timing("moves"):
            before = broker.copies("plain")[0]
            leader = next(disk for disk in before if before[disk] == "leader")
            (free,) = {*broker.disks} - {*before}
            broker.ask("disk", "move", "plain", "-p", 0, "--from", leader.path, "--to", free.path)
            wait_for(lambda: {*broker.copies("plain")[0]} == {*broker.disks} - {leader})
            load.flow()

            def cores():
                return [(each["topic"], each["core"]) for each in broker.status()["partitions"]]

            for topic, index in [("atomic", 0), ("plain", 4)]:
                core = cores()[index][1]
                broker.ask("disk", "move", topic, "-p", 0, "--shard", 1 - core)
                wait_for(lambda index=index, core=core: cores()[index][1] != core)
                load.flow()

            broker.ask("disk", "drain", first.path)
            broker.await_copies(lambda copies: {*copies} == {second, third})
            added = Directory(broker.home / "added")
            broker.disks.append(added)
            broker.reload()
            broker.await_disk(added, "online")
            broker.ask("disk", "balance")
            wait_for(lambda: any(added in copies for copies in broker.copies()))
            broker.await_in_sync()
        assert (broker.errors(), load.refusals) == (errors, [])
        load.finish()
    broker.shards = 1
    restart(broker, unmount=second)
    load.verify()


def test_kafkas_tool_moves_a_partition_between_directories(start):
    broker = start(2)
    broker.run("topic", "create", "t", "--replication-factor", 1, "-b", broker.address)
    assert broker.write("t", "before").outcome() == 0
    (target,) = {*broker.disks} - {*broker.copies("t")[0]}
    reassign(broker, "t", target)
    broker.await_copies(lambda copies: copies == {target: "leader"})
    assert broker.write("t", "after").outcome() == 1
    assert values(broker, "t") == ["before", "after"]


def test_with_a_witness_a_start_goes_on_without_either_disk(start):
    broker = start(2, witness=True)
    away, other = broker.disks
    broker.create_topic("t")
    assert broker.write("t", "both").outcome() == 0
    restart(broker, unmount=away)
    assert broker.write("t", "one").outcome() == 1
    broker.await_disk(away, "missing")
    assert not any(away.path.iterdir()), "an empty mount point was taken for a disk"
    restart(broker, mount=away)
    broker.await_in_sync()
    restart(broker, unmount=other)
    assert values(broker, "t") == ["both", "one"]


def test_without_a_witness_a_start_waits_until_the_disk_is_forgotten(start):
    broker = start(2)
    gone = broker.disks[0]
    broker.create_topic("t")
    assert broker.write("t", "both").outcome() == 0
    broker.kill()
    gone.unmount()
    broker.launch()
    wait_for(lambda: "weirlog disk forget" in broker.log())
    assert str(gone.path) in broker.log()
    assert not select.select([broker.process.stdout], [], [], 0)[0], "it has not waited"
    broker.ask("disk", "forget", gone.path, "--yes")
    broker.await_ready()
    assert broker.write("t", "one").outcome() == 1
    assert values(broker, "t") == ["both", "one"]


def test_a_stale_copy_leads_only_by_an_unclean_election(start):
    broker = start(3)
    stale, good, _ = broker.disks
    for topic in ("clean", "unclean"):
        settings = {"unclean.leader.election.enable": str(topic == "unclean").lower()}
        broker.create_topic(topic, on=[stale, good], settings=settings)
        assert broker.write(topic, "both").outcome() == 0
    restart(broker, unmount=stale)
    assert [broker.write(topic, "one").outcome() for topic in ("clean", "unclean")] == [1, 1]
    restart(broker, unmount=good, mount=stale)
    assert broker.write("clean", "refused").outcome() == "KAFKA_STORAGE_ERROR"
    assert broker.copies("clean")[0][stale] not in SERVING
    assert broker.write("unclean", "instead").outcome() == 1

    restart(broker, mount=good)
    broker.await_in_sync()
    # The copy that came back has dropped what diverged.
    restart(broker, unmount=stale)
    assert values(broker, "clean") == ["both", "one"]
    assert values(broker, "unclean") == ["both", "instead"]


def test_flipped_bits_are_hidden_from_readers_and_repaired(start):
    check_flipped_bits(start(2))
