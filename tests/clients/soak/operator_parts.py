"""What an operator does and watches. A part yields after each round that it has checked."""

import contextlib
import itertools
import json
import os
import pty
import random
import select
import subprocess
import tarfile
import termios
import time

from door_parts import request
from processes import TIMEOUT_S, WEIRLOG, free_addresses, wait_for
from secured import command, issue
from soak_rig import expect, new_name, receive, send

HISTORY_POINT_S = 300


def run(site, *words):
    done = command(*words, "--socket", site.directory / "admin.sock")
    assert done.returncode == 0, done.stderr
    return done.stdout


def disks(site):
    """Moves, damage that a scrub mends, and a backup, which would copy damage as it is."""
    backup = site.directory / "backup"
    for disk, shard in zip(itertools.cycle(site.disks), itertools.cycle("01")):
        with site.passing_topic("rotting", settings={"segment.bytes": 1 << 20}) as topic:
            values = [random.randbytes(600_000) for _ in range(2)]
            send(site.producer(), topic, values)
            assert site.admin("disk", "move", topic, "--shard", shard)["done"]
            rot(site, values[0])
            with site.reader(topic) as reader:
                expect(reader, values)
            site.admin("backup", backup)
        checked = command("restore", backup, "--check")
        assert checked.returncode == 0, checked.stderr
        for topic in ("stream", "table"):
            assert site.admin("disk", "move", topic, "--to", disk)["done"]
        yield


def rot(site, value):
    """Changes a byte of one copy of a record, and has a scrub put it back."""

    def copies():
        found = []
        for file in site.directory.glob("disk-*/logs/*/00000000000000000000.log"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                if len(value) < file.stat().st_size < len(value) + 1000:
                    found.append((file, file.read_bytes().index(value)))
        return found if len(found) == 2 else None

    file, position = wait_for(copies)[0]
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([value[0] ^ 1]), position)
        os.fsync(opened.fileno())
    assert not site.admin("disk", "scrub")["damage"]
    assert copies()


def reloads(site):
    """Each has a new certificate, and another port in place of the last one's."""
    first = site.config_file.read_text()
    while True:
        issue(site.directory, "renewed", f"/CN={new_name('broker', 60)}")
        pem, (address,) = site.directory / "passing.pem", free_addresses(1)
        (site.directory / "renewed.pem").replace(pem)
        listener = f'[[listener]]\naddress = "{address}"\ntls_cert = "{pem}"\ntls_key = "{pem}"\n'
        draft = site.config_file.with_suffix(".draft")
        draft.write_text(first + listener)
        draft.replace(site.config_file)
        run(site, "reload")
        flags = ["-b", address.replace("127.0.0.1", "localhost"), "--tls-ca", site.scram.ca]
        assert "weirlog-status" in command("topic", "list", *flags).stdout
        yield


def scrapes(site):
    last = 0
    while True:
        lines = request(site, "metrics", "/metrics").decode().splitlines()
        (line,) = (line for line in lines if line.startswith("weirlog_records_in_total "))
        before, last = last, float(line.split()[1])
        assert last >= before
        request(site, "metrics", "/ready")
        yield


def reports(site):
    """The status topic, as the centre gets it."""
    wait_for(lambda: "site.weirlog-status" in site.centre.topics.list_topics().topics)
    with site.centre.reader("site.weirlog-status") as reader:
        while True:
            for message in receive(2, reader):
                report = json.loads(message.value())
                assert report["site"] == "soak" and not report["uplinks"][0]["lost_records"]
            yield


def inspections(site):
    bundle, began = site.directory / "bundle.tar.gz", time.monotonic()
    while True:
        assert "weirlog-status" in run(site, "export")
        points = int(time.monotonic() - began) // HISTORY_POINT_S
        run(site, "status", "--bundle", bundle)
        with tarfile.open(bundle) as archive:
            parts = {os.path.basename(one.name): archive.extractfile(one).read() for one in archive}
        bundle.unlink()
        assert len(json.loads(parts["status.json"])["disks"]) == len(site.disks)
        assert len(json.loads(parts["history.json"])) >= points - 1
        assert "doctor.json" in parts
        yield


def dashboard(site):
    """Goes through its views and the week, on a terminal."""
    words = [WEIRLOG, "top", "--socket", site.directory / "admin.sock", *site.scram.flags()]
    environment = os.environ | {"WEIRLOG_PASSWORD": site.password, "TERM": "xterm-256color"}
    while True:
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (40, 140))
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        with subprocess.Popen(words, env=environment, start_new_session=True, **ends) as top:
            try:
                shown = b""
                for key in "12345678ww":
                    os.write(screen, key.encode())
                    while select.select([screen], [], [], 0.3)[0] or b"Overview" not in shown:
                        assert select.select([screen], [], [], TIMEOUT_S)[0]
                        shown += os.read(screen, 1 << 16)
                os.write(screen, b"q")
                assert top.wait(TIMEOUT_S) == 0
            finally:
                top.kill()
                os.close(screen)
                os.close(terminal)
        yield


PARTS = {disks: 20, reloads: 10, scrapes: 3, reports: 0, inspections: 20, dashboard: 20}
