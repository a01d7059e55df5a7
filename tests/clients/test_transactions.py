"""Transactions of stock clients under a nemesis, judged by history.py.

WEIRLOG_SEED chooses the faults and the transactions, though not their timing. WEIRLOG_HISTORIES=N
adds N long runs for each client.
"""

import contextlib
import os
import random
import signal
import time

import pytest

from clients import ClientError
from group_rig import SESSION_MS
from history import anomalies
from proxy import Api, Delay, Drop, Replay
from transaction_rig import COMMANDS, SOURCE, TRANSACTION_TIMEOUT_MS, Rig

SEED = os.environ.get("WEIRLOG_SEED", "1")
LONG_RUNS = range(int(os.environ.get("WEIRLOG_HISTORIES", "0")))


@pytest.fixture
def rig(tmp_path, request):
    if os.environ.get("KAFKA_BOOTSTRAP"):
        pytest.skip("needs weirlog's process and settings")
    with Rig(tmp_path, f"{SEED} {request.node.name}") as rig:
        yield rig


class Nemesis:
    # Every client sends these all the time.
    COMMON = (Api.PRODUCE, Api.END_TXN, Api.TXN_OFFSET_COMMIT)

    def __init__(self, rig):
        self.rig, self.chance = rig, random.Random(rig.seed)

    def _worker(self):
        return self.chance.choice(self.rig.workers)

    def _api(self):
        return self.chance.choice([*Api, *self.COMMON * 3])

    def kill_broker(self):
        self.rig.restart_broker()

    def kill_client(self):
        self._worker().signal(signal.SIGKILL)

    def pause_client(self):
        """Past its transaction's timeout, and about every other time past its session too."""
        worker = self._worker()
        worker.signal(signal.SIGSTOP)
        time.sleep(self.chance.uniform(TRANSACTION_TIMEOUT_MS + 100, SESSION_MS + 1000) / 1000)
        worker.signal(signal.SIGCONT)

    def drop_reply(self):
        self.rig.proxy.arm(self._worker().name, Drop(self._api()))

    def delay_request(self):
        milliseconds = self.chance.choice([20, 200, TRANSACTION_TIMEOUT_MS + 200])
        self.rig.proxy.arm(self._worker().name, Delay(self._api(), milliseconds / 1000))

    def replay_request(self):
        until = self.chance.choice(self.COMMON)
        self.rig.proxy.arm(
            self._worker().name, Replay(self._api(), until, self.chance.randint(1, 4))
        )

    def strike(self, rounds):
        steps = [self.kill_client, self.pause_client, *[self.kill_broker, self.delay_request] * 2]
        steps = (steps + [self.drop_reply, self.replay_request] * 6) * rounds
        self.chance.shuffle(steps)
        for step in steps:
            self.rig.note("nemesis", step.__name__)
            step()
            # Often too few for all to recover, so that faults overlap.
            self.rig.let_pass(self.chance.randint(1, 12), "committed")


def survive(rig, clients, rounds):
    rig.start_workers(clients)
    Nemesis(rig).strike(rounds)
    rig.let_each_copy()
    faults = rig.finish()
    print({kind: count for kind, count in rig.counts.items() if isinstance(kind, str)})
    assert faults == []
    assert all(rig.counts[kind] for kind in ("aborted", "drop", "replay"))


def test_three_clients_in_one_group_leave_a_sound_history(rig):
    survive(rig, COMMANDS, rounds=1)


@pytest.mark.parametrize("run", LONG_RUNS)
@pytest.mark.parametrize("client", COMMANDS)
def test_a_long_history_is_sound(rig, client, run):
    survive(rig, [client] * 3, rounds=4)


@pytest.mark.parametrize("client", COMMANDS)
def test_a_late_commit_does_not_end_the_next_transaction(rig, client):
    worker = rig.add_worker(client)
    worker.open()
    rig.proxy.arm(worker.name, Replay(Api.END_TXN, until=Api.PRODUCE, count=1))
    worker.begin()
    worker.send(SOURCE, [0])
    assert worker.commit()
    worker.begin()
    worker.send(SOURCE, [0])
    assert rig.counts["replayed"] == 1
    with contextlib.suppress(ClientError):
        worker.abort()
    assert rig.finish() == []
    assert rig.counts["aborted"] == 1


def read_uncommitted(request):
    """The broker then sends no list of aborted transactions, and does not stop at open ones."""
    if request.api == Api.FETCH:
        # Tagged fields from version 12 on, a replica id until 14, and then three limits.
        before = (request.version >= 12) + 4 * (request.version <= 14) + 12
        request.frame[request.header_end + before] = 0


def abort_instead(request):
    if request.api == Api.END_TXN:
        # The last field, before the tagged ones from version 3 on.
        request.frame[-1 - (request.version >= 3)] = 0


@pytest.mark.parametrize(
    ("fault", "anomaly"), [(read_uncommitted, "aborted read"), (abort_instead, "lost")]
)
def test_the_checker_catches_a_fault_that_is_planted_in_the_proxy(rig, fault, anomaly):
    rig.start_workers(["librdkafka"])
    honest, rig.proxy.tamper = rig.proxy.tamper, fault
    rig.let_pass(5, "aborted")
    rig.let_pass(5, "committed")
    rig.proxy.tamper = honest
    assert anomaly in anomalies(rig.finish())
