"""OpenTelemetry's SDK, its own messages and its Collector, with the recipes of docs/http.md."""

import base64
import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from door_rig import Site, recipe
from processes import CACHE, TIMEOUT_S, free_addresses, wait_for
from telemetry import COUNT, PADDING

HERE = Path(__file__).parent
SIGNALS = {
    "logs": ("otlp_logs", logs.ExportLogsServiceRequest),
    "metrics": ("otlp_metrics", metrics.ExportMetricsServiceRequest),
    "traces": ("otlp_spans", traces.ExportTraceServiceRequest),
}
ID_BYTES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}


def as_json(message):
    """In OTLP's JSON, which differs from protobuf's in its ids and enums."""

    def with_hex_ids(fields):
        ids = fields.keys() & ID_BYTES.keys()
        return fields | {name: base64.b64decode(fields[name]).hex() for name in ids}

    text = json_format.MessageToJson(message, use_integers_for_enums=True)
    return json.loads(text, object_hook=with_hex_ids)


def stored(site, signal):
    topic, request = SIGNALS[signal]
    return [request.FromString(message.value()) for message in site.consume(topic)]


def under(tree, *path):
    if isinstance(tree, list):
        return [found for each in tree for found in under(each, *path)]
    return under(tree.get(path[0], []), *path[1:]) if path else [tree]


def items(exports):
    """The log records, data points and spans of exports in JSON."""
    return (
        under(exports, "resourceLogs", "scopeLogs", "logRecords"),
        under(exports, "resourceMetrics", "scopeMetrics", "metrics", "histogram", "dataPoints"),
        under(exports, "resourceSpans", "scopeSpans", "spans"),
    )


def check_delivery(exports):
    records, points, spans = items(exports)
    records.sort(key=lambda record: int(record["body"]["stringValue"].split()[0]))
    assert under(records, "body", "stringValue") == [f"{n} {PADDING}" for n in range(COUNT)]
    assert sorted(point["sum"] for point in points) == list(range(COUNT))
    names = {span["spanId"]: span["name"] for span in spans}
    assert [names[record["spanId"]] for record in records] == [f"stroke {n}" for n in range(COUNT)]
    assert len(spans) == COUNT


def report(address, **variables):
    script = recipe("http.md", "OTEL_EXPORTER_OTLP_ENDPOINT").replace("127.0.0.1:4318", address)
    command = ["sh", "-ec", f'{script}exec "$0" "$1"', sys.executable, HERE / "telemetry.py"]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=TIMEOUT_S)


def post(site, signal, media_type, body):
    with contextlib.closing(http.client.HTTPConnection(site.doors["otlp"])) as connection:
        connection.request("POST", f"/v1/{signal}", body, {"Content-Type": media_type})
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return reply.read()


def test_the_sdk_delivers_every_signal_with_a_password(tmp_path):
    (tmp_path / "password").write_text(password := str(uuid.uuid4()))
    token = base64.b64encode(f"pump:{password}".encode()).decode()
    with Site(tmp_path, otlp='sasl = ["PLAIN"]') as site:
        site.admin("user", "add", "pump", "--password-file", tmp_path / "password")
        for topic, _ in SIGNALS.values():
            site.admin("acl", "add", "pump", "--producer", "--topic", topic)
        report(site.doors["otlp"], OTEL_EXPORTER_OTLP_HEADERS=f"Authorization=Basic%20{token}")
        check_delivery([as_json(export) for signal in SIGNALS for export in stored(site, signal)])
        assert len(site.consume("otlp_logs")) > 3


def scalar(field, rng):
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(ID_BYTES.get(field.json_name, rng.randrange(5)))
    return {
        field.CPPTYPE_STRING: rng.choice(["", 'é\n"\U0001f600', "x" * 200]),
        field.CPPTYPE_BOOL: rng.random() < 0.5,
        field.CPPTYPE_ENUM: rng.randrange(3),
        field.CPPTYPE_DOUBLE: rng.choice([rng.random() * 10 ** rng.randint(-99, 99), float("inf")]),
        field.CPPTYPE_INT32: rng.getrandbits(32) - 2**31,
        field.CPPTYPE_INT64: rng.getrandbits(64) - 2**63,
        field.CPPTYPE_UINT32: rng.getrandbits(32),
        field.CPPTYPE_UINT64: rng.getrandbits(64),
    }[field.cpp_type]


def fill(message, rng, depth=0):
    """Gives every field a value. Of each choice of fields, a random one remains."""
    message.SetInParent()
    for field in rng.sample(list(message.DESCRIPTOR.fields), len(message.DESCRIPTOR.fields)):
        if not field.message_type:
            if field.is_repeated:
                getattr(message, field.name).extend([scalar(field, rng), scalar(field, rng)])
            else:
                setattr(message, field.name, scalar(field, rng))
        elif depth < 9:
            inner = getattr(message, field.name)
            fill(inner.add() if field.is_repeated else inner, rng, depth + 1)
    return message


@pytest.mark.parametrize("signal", SIGNALS)
def test_every_field_of_the_protocol_passes_in_both_encodings(tmp_path, signal):
    exports = [fill(SIGNALS[signal][1](), random.Random(seed)) for seed in range(60)]
    with Site(tmp_path, otlp="") as site:
        for export in exports:
            assert post(site, signal, "application/x-protobuf", export.SerializeToString()) == b""
        for export in exports:
            assert post(site, signal, "application/json", json.dumps(as_json(export))) == b"{}"
        assert stored(site, signal) == exports * 2


def test_a_span_that_is_too_large_is_a_partial_success(tmp_path):
    spans = [{"name": name} for name in ["before", "x" * 2**21, "after"]]
    export = traces.ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": spans}]}])
    with Site(tmp_path, otlp="") as site:
        reply = post(site, "traces", "application/x-protobuf", export.SerializeToString())
        assert (
            traces.ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans == 1
        )
        *_, found = items([as_json(export) for export in stored(site, "traces")])
        assert under(found, "name") == ["before", "after"]


@pytest.fixture(scope="session")
def collector():
    """The first build takes minutes."""
    build = ["nice", "go", "build", "-buildvcs=false", "-o", CACHE / "collector", "."]
    subprocess.run(build, cwd=HERE / "collector", check=True)

    @contextlib.contextmanager
    def run(directory, config):
        file = directory / f"{uuid.uuid4()}.yaml"
        # Its own metrics would take a fixed port.
        file.write_text(config + "  telemetry: {metrics: {level: none}}\n")
        with subprocess.Popen([CACHE / "collector", "--config", file], cwd=directory) as process:
            try:
                yield
            finally:
                process.kill()

    return run


def listens(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@pytest.mark.parametrize("encoding", ["proto", "json"])
def test_one_collector_writes_across_an_outage_and_another_reads(tmp_path, collector, encoding):
    site, [inlet], output = Site(tmp_path, otlp=""), free_addresses(1), tmp_path / "telemetry.jsonl"
    writer = recipe("http.md", "otlp_http:").replace("127.0.0.1:14318", inlet)
    writer = writer.replace("127.0.0.1:4318", f"{site.doors['otlp']}\n    encoding: {encoding}")
    reader = recipe("http.md", "kafka:").replace("127.0.0.1:9092", site.address)

    def read_back():
        lines = output.read_bytes().split(b"\n")[:-1] if output.exists() else []
        exports = [json.loads(line) for line in lines]
        return all(len(found) >= COUNT for found in items(exports)) and exports

    with collector(tmp_path, writer):
        wait_for(lambda: listens(inlet))
        report(inlet)
        with site, collector(tmp_path, reader):
            check_delivery(wait_for(read_back))
