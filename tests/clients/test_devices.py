"""The faulty disk does what the tests of disk failures rely on."""

import errno
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from devices import Device, needs_devices, uncached
from processes import TIMEOUT_S, wait_for

pytestmark = needs_devices
SIZE = 64 << 10


@pytest.fixture
def device(tmp_path):
    with Device(tmp_path / "disk") as device:
        yield device


def store(file, data):
    file.write_bytes(data)
    with uncached(file):
        return file


def test_it_fails_with_eio_and_comes_back_with_what_was_synced(device):
    kept = store(device.path / "kept", b"k" * SIZE)
    device.order("fail")
    for use in (kept.read_bytes, lambda: store(device.path / "new", b"n")):
        with pytest.raises(OSError) as failure:
            use()
        assert failure.value.errno in (errno.EIO, errno.EROFS)
    device.cut_power()
    assert kept.read_bytes() == b"k" * SIZE


def test_a_stall_holds_a_write_until_it_is_healed(device):
    with ThreadPoolExecutor() as pool:
        device.order("stall")
        write = pool.submit(store, device.path / "file", b"late")
        finished = wait([write], 0.5).done
        device.order("heal")
        assert not finished
        assert write.result(TIMEOUT_S).read_bytes() == b"late"


def test_a_stalled_device_leaves_nothing_behind(tmp_path):
    with ThreadPoolExecutor() as pool:
        with Device(tmp_path / "disk") as device:
            number = os.stat(device.path).st_dev
            attached = f"/sys/dev/block/{os.major(number)}:{os.minor(number)}/loop"
            assert os.path.exists(attached)
            device.order("stall")
            write = pool.submit(store, device.path / "file", b"never")
            assert not wait([write], 0.2).done
        assert isinstance(write.exception(TIMEOUT_S), OSError)
    assert not os.path.ismount(device.path)
    wait_for(lambda: not os.path.exists(attached))


@pytest.mark.parametrize(
    ("flag", "percent", "left"),
    [(os.O_DSYNC, 100, b"n"), (0, 100, b"o"), (0, 50, b"no"), (0, 0, b"n")],
)
def test_a_power_cut_undoes_direct_writes_unless_they_were_flushed(device, flag, percent, left):
    file = store(device.path / "file", b"o" * SIZE)
    descriptor = os.open(file, os.O_WRONLY | os.O_DIRECT | flag)
    with mmap.mmap(-1, SIZE) as aligned:
        aligned.write(b"n" * SIZE)
        os.write(descriptor, aligned)
    os.close(descriptor)
    device.cut_power(percent)
    assert set(file.read_bytes()) == set(left)


def test_it_stalls_at_the_chosen_moment_with_the_write_unflushed(device):
    file = store(device.path / "file", b"o" * SIZE)
    before = device.order("stall-after", 0).moments
    with ThreadPoolExecutor() as pool:
        write = pool.submit(store, device.path / "other", b"n" * SIZE)
        wait_for(lambda: device.order("report").is_stalled)
        report = device.order("fail")
        assert isinstance(write.exception(TIMEOUT_S), OSError)
    assert report.moments > before and report.unflushed
    device.cut_power()
    assert file.read_bytes() == b"o" * SIZE


def test_a_flipped_bit_is_read_back(device):
    file = store(device.path / "file", bytes(SIZE))
    device.flip(file, 5000)
    assert file.read_bytes() == bytes(5000) + b"\1" + bytes(SIZE - 5001)


def test_a_throttled_device_is_never_faster_than_its_rate(device):
    device.order("throttle", 4 * SIZE)
    start = time.monotonic()
    store(device.path / "file", bytes(2 * SIZE))
    assert time.monotonic() - start >= 0.5
