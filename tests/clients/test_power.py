"""Real power cuts: nothing acknowledged is lost, and the broker comes back by itself.

WEIRLOG_CUTS is their number. WEIRLOG_SEED chooses the moments, the lost sectors and the load,
though not its timing.
"""

import os

import pytest

from devices import MKFS, needs_devices
from history import anomalies
from power_rig import Site

pytestmark = needs_devices
SEED = os.environ.get("WEIRLOG_SEED", "1")
CUTS = int(os.environ.get("WEIRLOG_CUTS", "300"))
# Each run has new disks, which are in memory and which more cuts would fill.
CUTS_IN_A_RUN = 25
LAYOUTS = [(file_system, disks) for disks in (1, 2, 1) for file_system in MKFS]
RUNS = [
    (number, *LAYOUTS[number % len(LAYOUTS)], min(CUTS_IN_A_RUN, CUTS - done))
    for number, done in enumerate(range(0, CUTS, CUTS_IN_A_RUN))
]


@pytest.mark.parametrize(("number", "file_system", "disks", "cuts"), RUNS)
def test_nothing_acknowledged_is_lost(tmp_path, number, file_system, disks, cuts):
    with Site(tmp_path, f"{SEED} {number}", file_system, disks) as site:
        if cuts > 1:
            # The very first start, which makes the directory's files.
            site.cut_while_starting()
        site.begin_load(["franz", "librdkafka"])
        site.flow()
        site.cut("under load")
        while site.counts["cuts"] < cuts:
            site.cut_at_random()
        assert not site.finish()
        site.stop_and_verify()
        print(", ".join(f"{name}: {count}" for name, count in sorted(site.counts.items())))


@pytest.mark.parametrize("file_system", MKFS)
def test_every_check_catches_a_device_that_ignores_flushes(tmp_path, file_system):
    with Site(tmp_path, SEED, file_system, 1) as site:
        site.begin_load(["franz"])
        site.flow()
        site.disks[0].order("ignore-flushes")
        for _ in range(5):
            site.flow()
        site.cut("under load", percent=100)
        found = {finder: anomalies(faults) for finder, faults in site.finish().items()}
    print(found)
    assert "offset went back" in found["committer"]
    for finder in ("logs", "transactions", "overwriter", "administrator"):
        assert "lost" in found[finder]
