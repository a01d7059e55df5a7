#!/usr/bin/env python3
"""Times the commands, the dashboard, a start, a stop and a recovery, with more and more partitions.

WEIRLOG=/path/to/binary chooses the binary, and TMPDIR the disk. The arguments are the counts.
"""

import contextlib
import fcntl
import os
import pty
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import time
import urllib.request
from pathlib import Path

WEIRLOG = os.path.abspath(os.environ.get("WEIRLOG", "target/release/weirlog"))
TOPICS = [f"topic-{number}" for number in range(10)]


def free_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{held.getsockname()[1]}"


class Broker:
    def __init__(self, home):
        self.home, self.address, self.metrics = home, free_address(), free_address()
        (home / "weirlog.toml").write_text(f'[metrics]\naddress = "{self.metrics}"\n')
        self.process = None

    def start(self):
        words = ["serve", "--config", "weirlog.toml", "--listen", self.address]
        with (self.home / "log").open("a") as log:
            self.process = subprocess.Popen(
                [WEIRLOG, *words], cwd=self.home, stdout=subprocess.PIPE, stderr=log
            )
        assert self.process.stdout.readline(), (self.home / "log").read_text()

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def command(self, words):
        done = subprocess.run(
            [WEIRLOG, *words.split()], cwd=self.home, capture_output=True, check=False
        )
        assert done.returncode == 0, done.stderr.decode()

    def ask(self, words):
        self.command(f"{words} -b {self.address}")

    def first_dashboard(self):
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        top = subprocess.Popen(
            [WEIRLOG, "top"],
            cwd=self.home,
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)
        shown = b""
        while b"IOPS" not in shown:
            shown += os.read(screen, 1 << 16)
        top.kill()
        top.wait()
        os.close(screen)

    def resident_mib(self):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return (
            next(int(line.split()[1]) for line in lines if line.startswith("VmRSS"))
            / 1024
        )


def measure(broker, partitions):
    figures, each = {}, partitions // len(TOPICS)

    @contextlib.contextmanager
    def timed(title):
        began = time.perf_counter()
        yield
        figures[f"{title}, ms"] = (time.perf_counter() - began) * 1000

    with timed("Start, empty"):
        broker.start()
    with timed("Create ten topics, and write to each partition"):
        for topic in TOPICS:
            shape = f"--partitions {each} --connections 1 --batch-size 1KiB --max-bytes 1KiB"
            broker.ask(f"bench stream --topic {topic} --warm-up 0 {shape}")
    broker.kill()
    with timed("Start after kill -9"):
        broker.start()
    for title, words in [
        ("`topic list`", "topic list"),
        ("`topic describe`, one topic", f"topic describe {TOPICS[0]}"),
        (
            "`group reset --since`, all topics",
            f"group reset g -y --since 1h -t {' -t '.join(TOPICS)}",
        ),
        ("`group describe`", "group describe g"),
    ]:
        with timed(title):
            broker.ask(words)
    with timed("Metadata of all topics, by `kcat -L`"):
        subprocess.run(
            ["kcat", "-L", "-b", broker.address], check=True, stdout=subprocess.DEVNULL
        )
    for words in ["status", "status --json", "export"]:
        with timed(f"`{words}`"):
            broker.command(words)
    with timed("`top`, until its first frame"):
        broker.first_dashboard()
    with timed("A scrape of `/metrics`"):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(f"http://{broker.metrics}/metrics").read()
    figures["Resident memory, MiB"] = broker.resident_mib()
    with timed("Stop"):
        broker.stop()
    with timed("`verify`"):
        broker.command("verify weirlog-data")
    with timed("Start after a stop"):
        broker.start()
    with timed("Delete the topics"):
        for topic in TOPICS:
            broker.ask(f"topic delete {topic} --yes")
    return figures


def main():
    counts = [int(count) for count in sys.argv[1:]] or [100, 10_000, 100_000]
    columns = []
    for count in counts:
        with tempfile.TemporaryDirectory() as home:
            broker = Broker(Path(home))
            try:
                columns.append(measure(broker, count))
            finally:
                broker.kill()
    print("| Partitions |", " | ".join(f"{count:,}" for count in counts), "|")
    print("|---" * (len(counts) + 1) + "|")
    for title in columns[0]:
        print(
            f"| {title} |",
            " | ".join(f"{column[title]:,.0f}" for column in columns),
            "|",
        )


if __name__ == "__main__":
    main()
