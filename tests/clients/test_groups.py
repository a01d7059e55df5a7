"""Groups of stock consumers, on both protocols, while members and the broker come and go."""

import contextlib
import os
import random
import signal
import time

import pytest

from group_rig import BROKER_CONFIG, FLAVOURS, HEARTBEAT_MS, ROUND_MS, SESSION_MS, Group
from processes import Weirlog

SEED = os.environ.get("WEIRLOG_SEED", "1")
LONGER_THAN_A_SESSION = SESSION_MS // ROUND_MS + 5


@pytest.fixture
def broker(tmp_path):
    if os.environ.get("KAFKA_BOOTSTRAP"):
        pytest.skip("needs weirlog's process and settings")
    config = tmp_path / "weirlog.toml"
    config.write_text(BROKER_CONFIG)
    with Weirlog(tmp_path / "data", config) as broker:
        yield broker


@pytest.fixture
def new_group(broker):
    with contextlib.ExitStack() as groups:
        yield lambda *arguments: groups.enter_context(Group(broker.address, *arguments))


class Turmoil:
    """What can happen to a group. Joins and leaves balance, so it keeps about its size."""

    def __init__(self, group, broker, chance):
        self.group, self.broker, self.chance = group, broker, chance

    def _host(self):
        return self.chance.choice([host for host in self.group.hosts if host.members])

    def join(self):
        self.group.join(self._host())

    def leave(self):
        host = self._host()
        self.group.leave(host, self.chance.choice(host.members))

    def kill_host(self):
        host = self._host()
        self.group.kill(host)
        self.group.start_host(len(host.members))

    def freeze_host(self):
        """Its members wake up believing that they own what has gone to others."""
        self.group.settle()
        host = self._host()
        host.process.send_signal(signal.SIGSTOP)
        self.group.wait(lambda ledger: any(ledger.deposed[name] for name in host.members))
        host.process.send_signal(signal.SIGCONT)

    def stop_broker(self):
        self.broker.stop()
        self.broker.start()

    def kill_broker(self):
        self.broker.kill()
        self.broker.start()


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_twenty_consumers_come_and_go_while_the_broker_restarts(broker, new_group, flavour):
    chance = random.Random(f"{SEED} {flavour}")
    group = new_group(flavour, 64)
    for _ in range(5):
        group.start_host(4)
    group.settle()
    turmoil = Turmoil(group, broker, chance)
    steps = [turmoil.join, turmoil.leave] * 4 + [turmoil.freeze_host]
    steps += [turmoil.kill_host, turmoil.stop_broker, turmoil.kill_broker] * 2
    chance.shuffle(steps)
    for step in steps:
        print(step.__name__)
        step()
        # Mostly too short for the group to settle, so that steps land inside rebalances.
        group.let_rounds_pass(chance.randrange(6))
    assert group.finish() == []
    assert len(group.members) == 20


def test_librdkafka_settles_though_its_heartbeats_time_out(broker, new_group):
    group = new_group("librdkafka-consumer", 64)
    for _ in range(5):
        group.start_host(4)
        for _ in range(2):
            group.let_rounds_pass(1)
            broker.process.send_signal(signal.SIGSTOP)
            # This is the fault: a stall for longer than the client waits for a heartbeat's reply.
            time.sleep(1.25 * HEARTBEAT_MS / 1000)
            broker.process.send_signal(signal.SIGCONT)
    assert group.finish() == []


def test_a_quick_restart_causes_no_rebalance(broker, new_group):
    groups = [new_group(flavour, 6) for flavour in FLAVOURS]

    def settled_changes():
        for group in groups:
            group.settle()
        return {group.flavour: group.ledger.changes(group.members) for group in groups}

    for group in groups:
        # Else a Java client that finds no broker forgets its topics, and asks for a rebalance.
        group.start_host(3, settings={"metadata.recovery.strategy": "none"})
    before = settled_changes()
    for end in (broker.stop, broker.kill):
        end()
        broker.start()
        groups[0].let_rounds_pass(LONGER_THAN_A_SESSION)
        assert settled_changes() == before, end.__name__
    assert [group.finish() for group in groups] == [[]] * len(groups)


@pytest.mark.parametrize(("flavour", "most"), [("java-eager", 4), ("java-cooperative", 6)])
def test_a_crowd_settles_in_few_generations(new_group, flavour, most):
    group = new_group(flavour, 64)
    group.start_host(20)
    assert group.finish() == []
    assert 1 <= group.ledger.generation <= most


@pytest.mark.parametrize("classic", ["java-eager", "java-cooperative"])
def test_a_live_group_rolls_to_the_consumer_protocol_and_back(new_group, classic):
    group = new_group(classic, 12)
    host = group.start_host(3)
    group.settle()
    for flavour, kind in [("java-consumer", "CONSUMER"), (classic, "CLASSIC")]:
        for old in list(host.members):
            group.leave(host, old)
            group.join(host, flavour)
            group.settle()
        assert group.admin.describe_consumer_groups([group.id])[group.id].result().type.name == kind
    assert group.finish() == []
    assert group.ledger.depositions == 0


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_static_member_returns_to_its_partitions_and_disturbs_nobody(new_group, flavour):
    group = new_group(flavour, 6)
    host = group.start_host()
    instances = [{"group.instance.id": name} for name in "abc"]
    members = []
    for instance in instances:
        members.append((group.join(host, settings=instance), instance))
        group.settle()
    if flavour == "franz-classic":
        # The first leads. Returning, franz-go's leader asks for a rebalance if it would plan anew.
        del members[0]
    for name, instance in members:
        others = set(group.members) - {name}
        share, changes = set(group.ledger.owned[name]), group.ledger.changes(others)
        group.leave(host, name)
        group.wait(lambda ledger, name=name: ledger.counts["left"][name])
        returned = group.join(host, settings=instance)
        group.settle()
        assert group.ledger.owned[returned] == share
        assert group.ledger.changes(others) == changes
    assert group.finish() == []


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_pattern_takes_in_new_topics_that_match(new_group, flavour):
    group = new_group(flavour, 4)
    refresh = {"metadata.max.age.ms": 1500, "topic.metadata.refresh.interval.ms": 500}
    group.start_host(2, topic=f"^{group.id}(-[0-9]+)?$", settings=refresh)
    group.settle()
    group.create_topic(f"{group.id}-other", 2)
    group.add_topic(f"{group.id}-2", 2)
    assert group.finish() == []
    assert set().union(*group.ledger.owned.values()) == set(group.partitions)


def test_members_that_join_while_another_looks_up_its_topic_take_nothing_from_it(new_group):
    """A Java member with a pattern first acknowledges an empty share, and then takes all of it."""
    group = new_group("java-consumer", 4)
    host = group.start_host()
    for _ in range(5):
        for name in list(host.members):
            group.leave(host, name)
        group.wait(lambda ledger: not any(ledger.owned.values()))
        for _ in range(4):
            group.join(host, topic=f"^{group.id}$")
        group.settle()
    assert group.finish() == []
    assert group.ledger.depositions == 0


def test_the_ledger_catches_a_consumer_that_the_broker_does_not_fence(new_group):
    """A member of another group stands for one that was given partitions which have an owner."""
    group = new_group("franz-classic", 2)
    host = group.start_host(1)
    group.settle()
    group.join(host, settings={"group.id": "another"})
    with pytest.raises(AssertionError, match="two live owners"):
        group.wait(lambda _: False)
