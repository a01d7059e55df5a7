"""logger, rsyslog and Python's handler, with the recipes of docs/ingest.md."""

import contextlib
import itertools
import json
import logging
import logging.handlers
import os
import socket
import subprocess
import threading

import pytest

from door_rig import ROOT, Site, recipe
from processes import TIMEOUT_S, wait_for
from secured import issue

LINES = [f"reading {number} é" for number in range(2000)]


def text_of(message):
    return message.value()[int(dict(message.headers())["syslog.text_at"]) :].decode()


def await_all_lines(site, topic):
    """rsyslog repeats a few of those that it tried while the broker was away."""

    def distinct():
        values = (message.value().decode() for message in site.consume(topic))
        lines = list(dict.fromkeys(value.split("  ")[-1].strip() for value in values))
        return len(lines) >= len(LINES) and lines

    assert wait_for(distinct) == LINES


@contextlib.contextmanager
def rsyslog(directory, action):
    """Runs rsyslogd with this action, and yields what logs lines to it."""
    libraries, inlet = next(ROOT.glob("usr/lib/*/rsyslog")), directory / "log"
    (directory / "rsyslog.conf").write_text(
        f'global(workDirectory="{directory}" processInternalMessages="off")\n'
        f'module(load="imuxsock" SysSock.Name="{inlet}")\n'
        f'if $programname != "valve" then stop\n{action}'
    )
    command = [ROOT / "usr/sbin/rsyslogd", "-n", "-iNONE", "-M", f"{libraries}/"]
    command += ["-f", directory / "rsyslog.conf"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries.parent)}

    def log(lines):
        words = ["logger", "--socket", inlet, "--socket-errors=on", "-t", "valve"]
        subprocess.run(words, input="\n".join(lines), text=True, check=True, timeout=TIMEOUT_S)

    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_for(inlet.exists)
            yield log
        finally:
            process.kill()


def test_the_first_recipe(tmp_path):
    with Site(tmp_path, syslog="") as site:
        assert site.process.stdout.readline() == f"weirlog takes syslog on {site.doors['syslog']}\n"
        script = recipe("ingest.md", "logger -n").replace("5514", str(site.port("syslog")))
        sending, reading = script.split("weirlog consume")
        subprocess.run(["sh", "-ec", sending], check=True, timeout=TIMEOUT_S)
        messages = site.await_records(reading.split()[0], 2)
        assert sorted(map(text_of, messages)) == ["over TCP", "over UDP"]


@pytest.mark.parametrize("rfc", ["--rfc3164", "--rfc5424"])
@pytest.mark.parametrize("way", ["--udp", "--tcp", "--tcp --octet-count"])
def test_logger(tmp_path, rfc, way):
    with Site(tmp_path, syslog="") as site:
        words = f"logger -n 127.0.0.1 -P {site.port('syslog')} {rfc} {way}"
        words += " -t valve --id=7 -p local3.err"
        lines = LINES[:50]
        subprocess.run(words.split(), input="\n".join(lines), text=True, check=True)
        messages = site.await_records("syslog", len(lines))
        assert [text_of(message) for message in messages] == lines
        headers = dict(messages[0].headers())
        fields = [headers[f"syslog.{name}"] for name in ("facility", "severity", "app", "pid")]
        assert fields == [b"local3", b"err", b"valve", b"7"]
        assert socket.gethostname().startswith(messages[0].key().decode())


@pytest.mark.parametrize("kind", [socket.SOCK_DGRAM, socket.SOCK_STREAM])
def test_python(tmp_path, kind):
    with Site(tmp_path, syslog="") as site:
        handler = logging.handlers.SysLogHandler(("127.0.0.1", site.port("syslog")), socktype=kind)
        with contextlib.closing(handler):
            for line in LINES[:3]:
                handler.emit(logging.makeLogRecord({"msg": line, "levelname": "ERROR"}))
            assert [text_of(message) for message in site.await_records("syslog", 3)] == LINES[:3]


def forwarding(site, holding):
    action = recipe("ingest.md", holding).replace("gateway.local", "localhost")
    for port in ("5514", "6514"):
        action = action.replace(f'port="{port}"', f'port="{site.port("syslog")}"')
    return action


def test_rsyslog_forwards_and_waits_for_a_broker_that_is_down(tmp_path):
    with (
        Site(tmp_path, syslog="") as site,
        rsyslog(tmp_path, forwarding(site, 'port="5514"')) as log,
    ):
        log(LINES[:1000])
        site.await_records("syslog", 1000)
        site.kill()
        log(LINES[1000:])
        site.start()
        await_all_lines(site, "syslog")
        assert dict(site.consume("syslog")[0].headers())["syslog.app"] == b"valve"


def test_rsyslog_with_its_defaults(tmp_path):
    with (
        Site(tmp_path, syslog="") as site,
        rsyslog(tmp_path, f"*.* @@{site.doors['syslog']}") as log,
    ):
        log(LINES)
        assert [text_of(message) for message in site.await_records("syslog", len(LINES))] == LINES


def test_rsyslog_over_mutual_tls(tmp_path):
    issue(tmp_path, "ca", "/CN=works", signer=None)
    broker = issue(tmp_path, "broker", "/CN=localhost")
    issue(tmp_path, "pump-7", "/CN=pump-7")
    keys = f'tls_cert = "{broker}"\ntls_key = "{broker}"\ntls_client_ca = "{tmp_path}/ca.crt"'
    with Site(tmp_path, syslog=keys) as site:
        site.admin(*recipe("ingest.md", "acl add").split()[2:])
        action = forwarding(site, 'port="6514"').replace("/etc/rsyslog.d", str(tmp_path))
        with rsyslog(tmp_path, action) as log:
            log(LINES)
            messages = site.await_records("syslog", len(LINES))
        assert [text_of(message).strip() for message in messages] == LINES
        assert dict(messages[0].headers())["weirlog.user"] == b"CN=pump-7"


def test_omkafka_loses_nothing_to_a_kill(tmp_path):
    with Site(tmp_path) as site:
        action = recipe("ingest.md", 'type="omkafka"').replace("gateway.local:9092", site.address)
        with rsyslog(tmp_path, action) as log:
            log(LINES[:1000])
            wait_for(lambda: site.consume("logs"))
            site.kill()
            log(LINES[1000:])
            site.start()
            await_all_lines(site, "logs")


def test_kills_under_load_keep_all_that_was_read_in_order(tmp_path):
    def send(host):
        with contextlib.suppress(OSError), socket.create_connection(address) as connection:
            for start in itertools.count(0, 100):
                lines = (f"<14>1 - {host} - - - - {n}\n" for n in range(start, start + 100))
                connection.sendall("".join(lines).encode())

    with Site(tmp_path, "[topic_defaults]\npartitions = 3", syslog="") as site:
        address = ("127.0.0.1", site.port("syslog"))
        for run in range(3):
            senders = [threading.Thread(target=send, args=[f"h{run}-{n}"]) for n in range(8)]
            for sender in senders:
                sender.start()
            durable = wait_for(lambda: (n := site.door_status("syslog")["records"]) > 20_000 and n)
            site.kill()
            for sender in senders:
                sender.join()
            site.start()
            by_host = {}
            for message in site.consume("syslog"):
                if message.key().startswith(f"h{run}-".encode()):
                    by_host.setdefault(message.key(), []).append(int(text_of(message)))
            assert sum(map(len, by_host.values())) >= durable
            assert all(numbers == list(range(len(numbers))) for numbers in by_host.values())


def test_unfinished_lines_stay_within_memory_and_others_are_served(tmp_path):
    """Together they are almost twice the limit."""
    limit, unfinished = 32 << 20, b"<14>" + b"x" * 60_000
    with Site(tmp_path, f"[limits]\nmemory = {limit}", syslog="") as site:
        address = ("127.0.0.1", site.port("syslog"))
        with contextlib.ExitStack() as held:
            for _ in range(1000):
                held.enter_context(socket.create_connection(address)).sendall(unfinished)
            with socket.create_connection(address) as polite:
                polite.sendall(b"<14>1 - polite - - - - hello\n")

            def is_served():
                status = json.loads(site.admin("status", "--json"))
                assert status["process"]["request_bytes"] < limit
                return any(message.key() == b"polite" for message in site.consume("syslog"))

            wait_for(is_served)
