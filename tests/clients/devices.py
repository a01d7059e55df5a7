"""Disks to put under a broker: plain directories, and file systems on devices that fail on order.

A Device needs root and a mount namespace of its own, which tests/long provides.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess
from collections import namedtuple
from pathlib import Path

import pytest

from processes import TIMEOUT_S, read_line, wait_for

PROGRAM = os.environ.get("FAULTY_DISK")
needs_devices = pytest.mark.skipif(not PROGRAM, reason="needs root: tests/long")
BLOCK_BYTES = 4096
# From linux/fs.h: turns the number of a file's block into that of its device's.
FIBMAP = 1
# Left for later, ext4's inode tables would be written in the middle of a measurement.
EAGER = "nodiscard,lazy_itable_init=0,lazy_journal_init=0"
MKFS = {
    "ext4": ["mkfs.ext4", "-qFj", "-m0", f"-b{BLOCK_BYTES}", "-N4096", "-E", EAGER],
    "xfs": ["mkfs.xfs", "-qfK", "-b", f"size={BLOCK_BYTES}"],
}
Report = namedtuple("Report", "moments unflushed is_stalled")


def run(*command):
    subprocess.run(command, check=True, timeout=TIMEOUT_S)


@contextlib.contextmanager
def uncached(file):
    """Opens a file, and afterwards makes its next reader go to the disk."""
    with open(file, "r+b", buffering=0) as opened:
        os.fsync(opened)
        yield opened
        os.fsync(opened)
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Disk:
    def __init__(self, path):
        self.path = path
        path.mkdir()

    def __repr__(self):
        return self.path.name


class Directory(Disk):
    """While it is away, an empty directory stands in its place, as for an unmounted disk."""

    def __init__(self, path):
        super().__init__(path)
        self._away = path.with_suffix(".away")

    def unmount(self):
        self.path.rename(self._away)
        self.path.mkdir()

    def mount(self):
        self.path.rmdir()
        self._away.rename(self.path)

    def format(self):
        shutil.rmtree(self._away)
        self._away.mkdir()

    def flip(self, file, position):
        with uncached(file) as opened:
            (byte,) = os.pread(opened.fileno(), 1, position)
            os.pwrite(opened.fileno(), bytes([byte ^ 1]), position)


class Device(Disk):
    """A file system at `path`, on a loop device, on fuse/faulty_disk.c, which lists the orders."""

    def __init__(self, path, size=256 << 20, file_system="ext4"):
        super().__init__(path)
        self.size, self.file_system = size, file_system
        self._image = path.with_suffix(".image")

    def __enter__(self):
        self._image.touch()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # In its own session, an interrupt does not end it before its file system is unmounted.
        command = [PROGRAM, self._image, str(self.size)]
        self._process = subprocess.Popen(command, start_new_session=True, **pipes)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            assert read_line(self._process) == "ok\n"
            self.format()
            self.mount()
            undo.pop_all()
        return self

    def __exit__(self, *_):
        # First, because that ends every wait for the disk.
        self._process.communicate(timeout=TIMEOUT_S)
        if self._is_mounted():
            run("umount", "--lazy", self.path)

    def _is_mounted(self):
        # A failed file system may refuse to say.
        return f" {self.path} " in Path("/proc/self/mounts").read_text()

    def order(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        answer = read_line(self._process)
        assert answer.startswith("ok "), f"{words}: {answer}"
        return Report(*map(int, answer.split()[1:]))

    def format(self):
        run(*MKFS[self.file_system], self._image)

    def mount(self):
        """The loop device goes when the mount does."""
        run("mount", "-t", self.file_system, "-o", "loop", self._image, self.path)

    def unmount(self):
        """Fails while any of its files is open."""
        run("umount", self.path)

    def _try_unmount(self):
        done = subprocess.run(["umount", self.path], capture_output=True, check=False)
        return done.returncode == 0

    def _has_loop_device(self):
        for file in Path("/sys/block").glob("loop*/loop/backing_file"):
            with contextlib.suppress(OSError):
                if file.read_text() == f"{self._image}\n":
                    return True
        return False

    def cut_power(self, percent=100, seed=0):
        """Comes back without this share of the sectors that were not flushed."""
        self.order("fail")
        # A ring's files are closed a little after its process has ended.
        wait_for(self._try_unmount)
        # A loop device that lived on would bring its page cache through the cut.
        wait_for(lambda: not self._has_loop_device())
        self.order("forget", percent, seed)
        self.order("heal")
        self.mount()

    def flip(self, file, position):
        index, within = divmod(position, BLOCK_BYTES)
        with uncached(file) as opened:
            (block,) = struct.unpack("i", fcntl.ioctl(opened, FIBMAP, struct.pack("i", index)))
            assert block, f"{file} has no block at {position}"
            self.order("flip", block * BLOCK_BYTES + within)


@contextlib.contextmanager
def mounted(directory, count, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Device(directory / f"disk{n}", **options)) for n in range(count)]
