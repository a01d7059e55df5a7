"""What a broker holds, sampled from outside, and the rule by which that is flat."""

import collections
import contextlib
import os
import re
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
# Of the run. In 30 minutes that covers the ten minutes of figures that a broker keeps.
WARM_UP = 0.4
# How far the level of the last third after the warm-up may lie above that of the first third.
ALLOWANCES = {
    "resident bytes": 2 * MIB,
    "descriptors": 16,
    "threads": 4,
    "maps": 24,
    "bytes of topics": 1 * MIB,
    "bytes of journals": 0,
    "bytes of the rest": 64 * KIB,
    "files of topics": 24,
    "files of the rest": 4,
}
# These fill to a stated size and then start again, which can take longer than the run.
CEILINGS = {
    "bytes of the largest state log": 3 * MIB,
    "files of the largest state log": 8,
    "bytes of the history": 4.5 * MIB,
}
STATE_LOG = re.compile(r"0{31}\d-\d+")


def of_process(pid):
    home = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (home / "status").read_text().splitlines())
    return {
        # Without the pages of files, which the kernel takes back by itself.
        "resident bytes": sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap")) * KIB,
        "descriptors": len(os.listdir(home / "fd")),
        "threads": int(status["Threads"]),
        "maps": (home / "maps").read_text().count("\n"),
    }


def of_disks(disks):
    """A directory counts as a file, so that empty ones show too."""
    gauges, state_logs = collections.Counter(), collections.defaultdict(list)
    for disk in disks:
        for directory, directories, files in os.walk(disk):
            place = Path(directory).relative_to(disk).parts
            for name in directories + files:
                with contextlib.suppress(FileNotFoundError):
                    size = os.stat(f"{directory}/{name}").st_size if name in files else 0
                    match (*place, name):
                        case ("logs", log, *_) if STATE_LOG.fullmatch(log):
                            state_logs[disk, log].append(size)
                        case ("history",):
                            gauges["bytes of the history"] = size
                        case ("logs", _, *_):
                            gauges.update({"bytes of topics": size, "files of topics": 1})
                        case (top, *_):
                            kind = "journals" if top == "journal" else "the rest"
                            gauges.update({f"bytes of {kind}": size, "files of the rest": 1})
    gauges["bytes of the largest state log"] = max(map(sum, state_logs.values()), default=0)
    gauges["files of the largest state log"] = max(map(len, state_logs.values()), default=0)
    return gauges


def sample(node):
    found = of_process(node.process.pid) | of_disks(node.disks)
    return {name: found.get(name, 0) for name in ALLOWANCES | CEILINGS}


def level(values):
    """The lower quartile. A leak raises it, and a backlog on a busy machine does not."""
    return sorted(values)[len(values) // 4]


def judge(samples):
    """Returns a line about each gauge, and the names of those that are not flat."""
    warm = samples[int(len(samples) * WARM_UP) :]
    third = len(warm) // 3
    assert third, "the run is too short to judge"
    lines, rising = [f"{'':32}{'first':>12}{'middle':>12}{'last':>12}{'peak':>12}"], []
    for name in ALLOWANCES | CEILINGS:
        values = [one[name] for one in warm]
        thirds = values[:third], values[third:-third], values[-third:]
        first, middle, last = map(level, thirds)
        peak = max(values)
        lines.append(f"{name:32}{first:12,}{middle:12,}{last:12,}{peak:12,}")
        if peak > CEILINGS[name] if name in CEILINGS else last - first > ALLOWANCES[name]:
            rising.append(name)
    return lines, rising
