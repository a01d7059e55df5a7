"""Kafka Connect in distributed mode, given only the settings that have no default."""

import contextlib
import http.client
import json

import pytest

from applications import Application, Topics, long
from clients import Confluent
from processes import TIMEOUT_S, free_addresses

pytestmark = long


class Worker(Application):
    """Copies the lines of one file to another, through the topic `lines`."""

    def __init__(self, broker, directory, more_settings):
        [self.rest] = free_addresses(1)
        settings = {
            "bootstrap.servers": broker.address,
            "listeners": f"http://{self.rest}",
            "group.id": "workers",
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
        }
        settings |= {f"{kind}.storage.topic": kind for kind in ("config", "offset", "status")}
        main_class = "org.apache.kafka.connect.cli.ConnectDistributed"
        super().__init__("connect", main_class, directory, settings | more_settings)
        self.reader = Confluent(broker.address)
        self.lines = []
        self.input, self.output = directory / "input", directory / "output"
        self.input.touch()
        self.output.touch()
        source = {"connector.class": "LineSource", "file": str(self.input), "topic": "lines"}
        sink = {"connector.class": "LineSink", "file": str(self.output), "topics": "lines"}
        self.connectors = {"source": source | {"name": "source"}, "sink": sink | {"name": "sink"}}

    def ask(self, path, method="GET", body=None):
        """None while the worker is starting or rebalancing."""
        with (
            contextlib.closing(http.client.HTTPConnection(self.rest, timeout=TIMEOUT_S)) as rest,
            contextlib.suppress(ConnectionRefusedError),
        ):
            text = body and json.dumps(body)
            rest.request(method, path, text, {"Content-Type": "application/json"})
            reply = rest.getresponse()
            if reply.status in (404, 409, 503):
                return None
            assert reply.status < 300, reply.read()
            return json.load(reply)

    def answer(self, *request):
        return self.wait_for(lambda: self.ask(*request))

    def create_connectors(self):
        self.answer("/health")
        for name, settings in self.connectors.items():
            self.answer(f"/connectors/{name}/config", "PUT", settings)

    def offset(self, connector):
        [stored] = self.answer(f"/connectors/{connector}/offsets")["offsets"]
        return stored["offset"]

    def feed(self, count):
        """Adds lines, and returns when the first of them have come out."""
        first = f"line {len(self.lines)}"
        self.lines += [f"line {len(self.lines) + n}" for n in range(count)]
        # The source must not see half a line.
        draft = self.input.with_suffix(".new")
        draft.write_text("".join(f"{line}\n" for line in self.lines))
        draft.replace(self.input)
        self.wait_for(lambda: first in self.copied())

    def copied(self):
        return self.output.read_text().splitlines()

    def committed(self):
        return [record.value.decode() for record in self.reader.consume("lines")]

    def settle(self):
        """Returns the topic's values once the sink has copied them all, each once."""
        self.wait_for(lambda: self.lines[-1] in self.copied())
        self.wait_for(lambda: self.lines[-1] in self.committed())
        assert self.copied() == self.committed()
        return self.copied()


def crash(broker):
    broker.kill()
    broker.start()


@pytest.mark.parametrize("exactly_once", [False, True], ids=["defaults", "exactly_once"])
def test_connectors_go_on_where_they_were(own_broker, tmp_path, exactly_once):
    more_settings = {"exactly.once.source.support": "enabled"} if exactly_once else {}
    with Worker(own_broker, tmp_path, more_settings) as worker:
        worker.create_connectors()
        worker.feed(1000)
        crash(own_broker)
        before = worker.settle()
        # Connect's producers are not idempotent by default: a lost reply repeats a batch.
        assert (before if exactly_once else list(dict.fromkeys(before))) == worker.lines
        topics = Topics(own_broker.address)
        assert topics.partition_counts() == {"config": 1, "offset": 25, "status": 5, "lines": 1}
        assert "offset.storage.replication.factor = 3" in worker.log()

        worker.stop()
        crash(own_broker)
        worker.start()
        for name, settings in worker.connectors.items():
            assert worker.answer(f"/connectors/{name}/config") == settings
        assert worker.offset("source") == {"lines": 1000}
        assert worker.offset("sink")["kafka_offset"] >= len(before)
        worker.feed(100)
        assert worker.settle() == before + worker.lines[1000:]
        for name in worker.connectors:
            [task] = worker.answer(f"/connectors/{name}/status")["tasks"]
            assert task["state"] == "RUNNING"

        if exactly_once:
            # The source's offsets commit with its records, so it needs no orderly stop.
            worker.feed(1000)
            worker.kill()
            crash(own_broker)
            assert len(worker.committed()) < len(worker.lines)
            worker.start()
            worker.wait_for(lambda: worker.lines[-1] in worker.committed())
            assert worker.committed() == worker.lines
        assert worker.refusals() == []
