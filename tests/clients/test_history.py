"""The checker passes a sound history, and names each anomaly that is planted in it."""

import pytest

from history import anomalies, verdict

A1, A2, A3 = ("in-0", 0, "a1"), ("in-0", 1, "a2"), ("in-1", 0, "a3")
ABORTED = ("in-0", 3, "b1")
C1, C2 = ("out-0", 0, "c1"), ("out-1", 0, "c2")
LOG = [A1, A2, A3, C1, C2]

# Transaction A commits and B aborts. The workers of C and D never learn the outcome: C, which
# consumes A's first two records, is all there, and D is all absent.
HISTORY = {
    "x starts": ("x", "started", None),
    "y starts": ("y", "started", None),
    "A begins": ("x", "began", "A"),
    "A writes": ("x", "sending", [("in-0", "a1"), ("in-0", "a2"), ("in-1", "a3")]),
    "A is acknowledged": ("x", "sent", [A1, A2, A3]),
    "x reads during A": ("x", "read", []),
    "y reads during A": ("y", "read", []),
    "A asks to commit": ("x", "committing", None),
    "y reads before x has heard": ("y", "read", [A1, A2]),
    "A commits": ("x", "committed", None),
    "B begins": ("y", "began", "B"),
    "B writes": ("y", "sending", [("in-0", "b1")]),
    "B is acknowledged": ("y", "sent", [ABORTED]),
    "B consumes": ("y", "polled", [A1]),
    "B aborts": ("y", "aborted", None),
    "C begins": ("y", "began", "C"),
    "C consumes": ("y", "polled", [A1, A2]),
    "C writes": ("y", "sending", [("out-0", "c1"), ("out-1", "c2")]),
    "C asks to commit": ("y", "committing", None),
    "y starts again": ("y", "started", None),
    "D begins": ("x", "began", "D"),
    "D consumes": ("x", "polled", [A3]),
    "D writes": ("x", "sending", [("out-1", "d1")]),
    "D asks to commit": ("x", "committing", None),
    "y reads again": ("y", "read", [A1, A2, A3, C1]),
    "the log": ("judge", "log", LOG),
    "the offsets": ("judge", "offsets", {"in-0": 2}),
}
UNACKNOWLEDGED = {"A is acknowledged": [], "y reads before x has heard": [], "y reads again": []}
SWAPPED = [("in-0", 0, "a2"), ("in-0", 1, "a1")]


def test_gaps_rereads_and_unknown_outcomes_are_no_faults():
    assert verdict(HISTORY.values()) == []


@pytest.mark.parametrize(
    ("anomaly", "planted"),
    [
        ("lost", {"the log": [A1, A2, C1, C2]}),
        ("lost", {"y reads again": [("out-1", 2, "d1")], "the log": LOG[:3], "the offsets": {}}),
        ("duplicate", {"the log": [*LOG, ("out-1", 1, "c2")]}),
        ("aborted read", {"y reads again": [A1, A2, ABORTED]}),
        ("never written", {"y reads again": [A1, A2, ("in-0", 9, "z")]}),
        ("two values at one offset", {"B is acknowledged": [("in-0", 1, "b1")]}),
        ("reordered read", {"y reads again": [A1, A2, A1]}),
        ("reordered read", {"B consumes": [A2, A1]}),
        ("skipped read", {"y reads again": [A2]}),
        (
            "reordered write",
            UNACKNOWLEDGED
            | {"B consumes": [], "C consumes": SWAPPED, "the log": [*SWAPPED, A3, C1, C2]},
        ),
        ("read of its own uncommitted write", {"x reads during A": [A1]}),
        ("read before the commit", {"y reads during A": [A3]}),
        ("torn", {"the log": [A1, A2, A3, C1]}),
        ("records without their offsets", {"the offsets": {"in-0": 1}}),
        ("offsets without their records", {"the offsets": {"in-0": 2, "in-1": 1}}),
        ("consumed twice", {"D consumes": [A2], "the log": [*LOG, ("out-1", 2, "d1")]}),
    ],
)
def test_a_planted_anomaly_is_named(anomaly, planted):
    changed = {step: (*HISTORY[step][:2], detail) for step, detail in planted.items()}
    assert anomalies(verdict((HISTORY | changed).values())) == {anomaly}
