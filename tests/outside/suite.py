"""What the runner asks of a suite. A suite is a module here, whose SUITE is a Suite."""

import abc
import enum
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from processes import CACHE

HOME = CACHE.parent / "outside"
USER = "tester"
PASSWORD = secrets.token_hex()


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Setup:
    """The settings of a broker. Tests with the same setup share one."""

    name: str = "default"
    partitions: int = 1
    auto_create: bool = True
    # Clients log in as USER with SCRAM-SHA-256, and ACLs allow everything until a test denies it.
    login: bool = False
    # Further settings, which must mean the same to both: lines of TOML with dotted keys, and
    # Kafka's properties.
    weirlog: tuple[str, ...] = ()
    kafka: tuple[tuple[str, object], ...] = ()


@dataclass(frozen=True)
class Api:
    name: str
    key: int


@dataclass(frozen=True)
class Test:
    name: str
    setup: Setup = Setup()
    timeout_s: int = 600
    # An API that it needs and weirlog does not advertise. Nothing else excuses a failure.
    needs: Api | None = None


@dataclass(frozen=True)
class Command:
    arguments: list[str | Path]
    environment: dict[str, str] = field(default_factory=dict)


class Suite(abc.ABC):
    # Saved results count only for the version that gave them.
    version: str
    # How many tests run at once on each broker.
    jobs: int
    # Whether Kafka runs the tests that need an API which weirlog lacks.
    runs_exceptions = True

    @abc.abstractmethod
    def prepare(self) -> None:
        """Gets and builds the tests under HOME. Only this step has a network."""

    @abc.abstractmethod
    def tests(self) -> list[Test]:
        """They start in this order, so the longest should come first."""

    @abc.abstractmethod
    def command(self, test: Test, address: str, directory: Path) -> Command:
        """What runs one test against the broker at address, in an empty directory of its own."""

    @abc.abstractmethod
    def outcome(self, test: Test, status: int, output: str) -> Outcome:
        """Judges a test that ended in time."""

    def left_out(self) -> dict[str, int]:
        """How many of the suite's tests are not run, for each reason."""
        return {}
