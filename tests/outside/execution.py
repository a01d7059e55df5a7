"""Runs tests against one broker, each in a process of its own."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from brokers import BROKERS, advertised_keys
from suite import Outcome


@dataclass
class Result:
    outcome: Outcome
    seconds: int
    retried: bool = False


class Run:
    """The output of each test and each broker is kept in the directory `logs`."""

    def __init__(self, suite, broker, logs):
        self.suite = suite
        self.broker = broker
        self.logs = logs
        logs.mkdir(parents=True, exist_ok=True)
        for old in logs.glob("broker.*.log"):
            old.unlink()

    def all(self, tests, jobs):
        """Returns a result for each test's name. One that fails runs again, alone."""
        with self.started(tests) as addresses, ThreadPoolExecutor(jobs) as pool:
            if self.broker == "weirlog":
                check_excuses(tests, addresses[tests[0].setup])
            results = pool.map(lambda test: self.one(test, addresses[test.setup]), tests)
            results = {test.name: result for test, result in zip(tests, results, strict=True)}
        # Whether an exception passes on Kafka decides nothing, so it gets no second try.
        failed = [t for t in tests if results[t.name].outcome == Outcome.FAILED and not t.needs]
        with self.started(failed) as addresses:
            for test in failed:
                results[test.name] = self.one(test, addresses[test.setup], retried=True)
        return results

    @contextlib.contextmanager
    def started(self, tests):
        """Yields the address of a new broker for each setup."""
        with contextlib.ExitStack() as stack:
            # On a busy disk, Kafka takes longer to create a topic than tests will wait.
            addresses, place = {}, "/dev/shm" if self.broker == "kafka" else None
            for setup in dict.fromkeys(test.setup for test in tests):
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
                log = stack.enter_context(open(self.logs / f"broker.{setup.name}.log", "a"))
                addresses[setup] = stack.enter_context(BROKERS[self.broker](setup, directory, log))
            yield addresses

    def one(self, test, address, retried=False):
        if test.needs and (self.broker == "weirlog" or not self.suite.runs_exceptions):
            # On weirlog it could only wait for its timeout.
            return Result(Outcome.SKIPPED, 0)
        log = self.logs / f"{test.name.replace('/', '.')}{'.retry' * retried}.log"
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            command = self.suite.command(test, address, Path(directory))
            status = execute(command, directory, log, test.timeout_s)
        if status is None:
            outcome = Outcome.FAILED
        else:
            outcome = self.suite.outcome(test, status, log.read_text(errors="replace"))
        result = Result(outcome, round(time.monotonic() - began), retried)
        notes = " (timed out)" * (status is None) + " (alone)" * retried
        print(f"{self.broker:8}{outcome:8}{result.seconds:4} s  {test.name}{notes}\n", end="")
        return result


def execute(command, directory, log, timeout_s):
    """Returns the exit status, or None after the timeout."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            command.arguments,
            env=os.environ | command.environment,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return None


def check_excuses(tests, address):
    advertised = advertised_keys(address)
    for test in tests:
        if test.needs and test.needs.key in advertised:
            raise SystemExit(f"{test.name} is no exception: weirlog advertises {test.needs.name}.")
