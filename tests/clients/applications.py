"""Streams, Connect and MirrorMaker: each a JVM with its own jars, a settings file and a log."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from processes import CACHE, JVM, TIMEOUT_S, wait_for, write_properties

long = pytest.mark.skipif(not os.environ.get("CLIENTS_LONG"), reason="run by tests/long")

SOURCES = Path(__file__).parent / "ecosystem"
# What a client logs when a broker lacks an API, refuses a request or has lost something.
REFUSAL = re.compile(
    r"(Unsupported\w+|UnknownServer|Invalid(Config\w+|Request|Record|TxnState|ReplicationFactor)"
    r"|OutOfOrderSequence|UnknownProducerId|OffsetOutOfRange|LogTruncation|Schema)Exception"
    r"|UNSUPPORTED_|UNKNOWN_SERVER_ERROR|INVALID_TXN_STATE|OUT_OF_ORDER_SEQUENCE"
)


class Application:
    def __init__(self, name, main_class, directory, settings):
        file = directory / f"{name}.properties"
        write_properties(file, settings)
        self.log_file = directory / f"{name}.log"
        self.command = [
            *JVM,
            "-cp",
            f"{SOURCES / name}:{CACHE / name}/classes:{CACHE / name}/jars/*",
        ]
        self.command += ["-Dorg.slf4j.simpleLogger.showDateTime=true", main_class, file]
        self.process = None

    def start(self):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_S) == 128 + signal.SIGTERM

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self.log_file.read_text()

    def wait_for(self, condition):
        """Waits long enough for what happens once a minute, unless the application ends."""

        def checked():
            assert self.process.poll() is None, f"it has ended; see {self.log_file}"
            return condition()

        checked.__qualname__ = condition.__qualname__
        return wait_for(checked, 3 * TIMEOUT_S)

    def refusals(self):
        return [line for line in self.log().splitlines() if REFUSAL.search(line)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        print(f"The application's log is {self.log_file}")


class Topics:
    """A broker's topics, through librdkafka's admin client."""

    def __init__(self, address):
        self.admin = AdminClient({"bootstrap.servers": address, "log_level": 0})

    def create(self, name, partitions=1, settings=None):
        new = NewTopic(name, partitions, 1, config=settings or {})
        self.admin.create_topics([new])[name].result(TIMEOUT_S)

    def partition_counts(self):
        topics = self.admin.list_topics(timeout=TIMEOUT_S).topics
        return {name: len(topic.partitions) for name, topic in topics.items()}

    def settings(self, name):
        [described] = self.admin.describe_configs([ConfigResource("topic", name)]).values()
        return {key: entry.value for key, entry in described.result(TIMEOUT_S).items()}
