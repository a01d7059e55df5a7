"""A broker under load whose disks lose their power.

A cut stalls the devices at a chosen write or flush, so the broker never sees an error. Then it is
killed, the devices forget some or all of what was not flushed, and they are mounted again.
"""

import contextlib
import json
import random
import select
import signal
import socket
import subprocess
import time
from collections import Counter

from appliance import Appliance
from devices import mounted
from group_rig import BROKER_CONFIG
from power_load import PowerLoad
from processes import TIMEOUT_S, WEIRLOG, wait_for
from transaction_rig import Crew

DISK_BYTES = 640 << 20
# What the broker's log says, by the name under which it is counted.
LANDMARKS = {"compactions": "ompacted", "warnings": " WARN "}


@contextlib.contextmanager
def reserved_address():
    """Bound but not listening, it keeps others off the port while the broker is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


class Site:
    """Between its steps the broker is down. Each cut is a line of cuts.log in `home`."""

    def __init__(self, home, seed, file_system, disks):
        self.home, self.seed, self.chance = home, seed, random.Random(seed)
        self._layout = {"count": disks, "size": DISK_BYTES, "file_system": file_system}
        self.counts, self.load = Counter(), None
        # How many of a device's moments the last whole start and stop took.
        self._start_moments, self._stop_moments = 60, 150

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.disks = stack.enter_context(mounted(self.home, **self._layout))
            self.broker = Appliance(self.home, self.disks)
            self.broker.address = stack.enter_context(reserved_address())
            self.broker.other_config = BROKER_CONFIG
            stack.callback(lambda: self.broker.process and self.broker.process.kill())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def begin_load(self, transactors):
        """Leaves the broker running."""
        self.start()
        self.crew = self._stack.enter_context(Crew(self.home, self.seed, self.broker.address))
        self.crew.start_workers(transactors)
        self.load = self._stack.enter_context(PowerLoad(self.broker, self.seed))

    def flow(self):
        """Waits until each role has taken a step, and a transaction has been committed."""
        committed = self.crew.counts["committed"]
        self.load.flow()
        if self.crew.counts["committed"] == committed:
            self.crew.let_pass(1, "committed")

    def _launch(self):
        self.broker.shards = self.chance.randint(1, 4)
        self.broker.storage["io"] = self.chance.choice(["io_uring", "threads"])
        self.broker.launch()

    def start(self):
        before = self._moments()
        self._launch()
        try:
            self.broker.await_ready()
        except ChildProcessError as failure:
            raise AssertionError(f"it did not come back: {self.broker.log()}") from failure
        self._start_moments = self._moments() - before

    def _moments(self):
        return self.disks[0].order("report").moments

    def _arm(self, most):
        for disk in self.disks:
            disk.order("stall-after", self.chance.randint(0, most))

    def _await_stall(self, or_else=lambda: False):
        wait_for(lambda: or_else() or any(disk.order("report").is_stalled for disk in self.disks))

    def _has_spoken(self):
        """It has said that it is ready, or it has ended."""
        return select.select([self.broker.process.stdout], [], [], 0)[0]

    def cut_while_starting(self):
        self._arm(self._start_moments)
        self._launch()
        self._await_stall(self._has_spoken)
        self.cut("just after a start" if self._has_spoken() else "during a start")

    def cut_soon_after_starting(self):
        """Meets the clients' retries, and the work that a start leaves for later."""
        self.start()
        self._arm(60)
        self._await_stall()
        self.cut("just after a start")

    def cut_under_load(self):
        self.start()
        self.flow()
        self._arm(150)
        self._await_stall()
        self.cut("under load")

    def cut_while_stopping(self):
        self.start()
        self.flow()
        before = self._moments()
        self._arm(self._stop_moments * 3 // 2)
        self.broker.process.terminate()
        self._await_stall(lambda: self.broker.process.poll() is not None)
        if has_stopped := self.broker.process.poll() is not None:
            self._stop_moments = self._moments() - before
        self.cut("after a stop" if has_stopped else "during a stop", may_have_stopped=True)

    def kill_and_then_cut(self):
        """The start finds unsynced writes in the page cache, and must not take them for durable."""
        self.start()
        self.flow()
        self.broker.kill()
        self._close_life()
        self.chance.choice([self.cut_while_starting, self.cut_soon_after_starting])()
        self.counts["cuts that followed a kill"] += 1

    def cut_at_random(self):
        weights = {
            self.cut_under_load: 9,
            self.cut_while_starting: 5,
            self.cut_soon_after_starting: 2,
            self.cut_while_stopping: 2,
            self.kill_and_then_cut: 2,
        }
        self.chance.choices([*weights], [*weights.values()])[0]()
        if self.chance.random() < 0.1:
            # A cut can tear one of the two checkpoints, which the next start writes again.
            self._verify("checkpoint")

    def cut(self, moment, may_have_stopped=False, percent=None):
        unflushed = sum(disk.order("stall").unflushed for disk in self.disks)
        self.broker.process.kill()
        # Its threads cannot end while they wait for a device.
        for disk in self.disks:
            disk.order("fail")
        status = self.broker.process.wait(TIMEOUT_S)
        assert status == -signal.SIGKILL or (may_have_stopped and status == 0), self.broker.log()
        self._close_life()
        percent = percent or self.chance.choice([100, 100, 90, 50, 10, 1])
        setup = f"{self.broker.shards} shards, {self.broker.storage['io']}"
        with open(self.home / "cuts.log", "a") as log:
            print(f"{time.time():.3f} {moment}, {setup}: {percent}% of {unflushed}", file=log)
        for disk in self.disks:
            disk.cut_power(percent, self.chance.getrandbits(31))
        self.counts.update(["cuts", f"cuts {moment}"])
        self.counts["cuts with unflushed writes"] += unflushed > 0

    def _close_life(self):
        self.broker.process.stdout.close()
        if self.load:
            self.load.life += 1
        log = self.broker.log()
        assert " ERROR " not in log, log
        self.counts.update({name: log.count(words) for name, words in LANDMARKS.items()})

    def finish(self):
        """Starts it once more, and returns all faults by who found them."""
        self.start()
        self.crew.stopping.set()
        faults = self.load.finish() | {"transactions": self.crew.finish()}
        self.counts += self.load.counts + Counter(transactions=self.crew.counts["committed"])
        return {finder: found for finder, found in faults.items() if found}

    def stop_and_verify(self):
        self.broker.stop()
        self._close_life()
        self._verify()

    def _verify(self, *harmless):
        """It changes nothing."""
        if len(self.disks) > 1:
            # A start that is cut while it evens out two copies can leave one with the other's
            # index, until a read rebuilds that.
            harmless += ("index",)
        command = [WEIRLOG, "verify", "--json", *(disk.path for disk in self.disks)]
        done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=False)
        assert done.returncode in (0, 1), done.stderr
        reports = [json.loads(line) for line in done.stdout.splitlines()]
        faults = [fault for each in reports for fault in each["faults"]]
        self.counts.update(f"{fault['kind']} faults listed by verify" for fault in faults)
        harmful = [fault["message"] for fault in faults if fault["kind"] not in harmless]
        assert len(reports) == len(self.disks) and not harmful, harmful
