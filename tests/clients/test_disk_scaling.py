"""Equal disks add up: tests/long scaling."""

import json

from appliance import Appliance
from devices import mounted, needs_devices

pytestmark = needs_devices
# Low enough that even an unoptimised broker waits for four of them.
DISK_BYTES_PER_S = 4_000_000
BENCH = ["bench", "stream", "--warm-up", "10s", "--duration", "30s", "--json"]


def mb_per_s(home, count):
    home.mkdir()
    with mounted(home, count) as disks, Appliance(home, disks) as broker:
        for disk in disks:
            disk.order("throttle", DISK_BYTES_PER_S)
        report = json.loads(broker.run(*BENCH, "-b", broker.address))
        for disk in disks:
            disk.order("throttle", 0)
    return report["mb_per_s"]


def test_four_disks_take_three_and_a_half_times_the_writes_of_one(tmp_path):
    one, four = (mb_per_s(tmp_path / str(count), count) for count in (1, 4))
    print(f"disks of {DISK_BYTES_PER_S / 1e6:g} MB/s: one takes {one:.2f} MB/s, ", end="")
    print(f"four take {four:.2f} MB/s, which is {four / one:.2f} times as much")
    assert four / one >= 3.5
