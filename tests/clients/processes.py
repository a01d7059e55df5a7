"""The broker's process, and waiting with a deadline."""

import os
import select
import signal
import subprocess
import time

TIMEOUT_S = 60


def wait_for(condition):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} is still false after {TIMEOUT_S} s")
        time.sleep(0.02)
    return value


def read_line(process):
    """Reads from a process that writes one line at a time, and only when it is expected to."""
    if not select.select([process.stdout], [], [], TIMEOUT_S)[0]:
        raise TimeoutError(f"{process.args[0]} said nothing for {TIMEOUT_S} s")
    if not (line := process.stdout.readline()):
        raise ChildProcessError(f"{process.args[0]} ended with status {process.wait()}")
    return line


class Weirlog:
    """Takes a free port at its first start, and the same one at each later start."""

    def __init__(self, data_dir):
        self.data_dir = data_dir
        self.address = "127.0.0.1:0"
        self.process = None

    def start(self):
        command = [os.environ["WEIRLOG"], "serve", "--shards", "2"]
        command += ["--data-dir", self.data_dir, "--listen", self.address]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.address = read_line(self.process).removeprefix("weirlog is ready on ").strip()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_S) == 0

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, "weirlog had already ended"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.process.kill()
