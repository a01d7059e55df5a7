"""The ledger passes a sound history, and names each fault that is planted in it."""

import pytest

from ledger import Ledger

# Member a loses its session, and finds out only after b has taken over.
HISTORY = {
    "first record": ("producer", "produced", "one"),
    "second record": ("producer", "produced", "two"),
    "a joins": ("a", "assigned", ["t-0"]),
    "a reads": ("a", "read", "one"),
    "a commits": ("a", "committing", {"t-0": 1}),
    "b takes over": ("b", "assigned", ["t-0"]),
    "a hears late of its commit": ("a", "committed", {"t-0": 1}),
    "a commits again": ("a", "committing", {"t-0": 1}),
    "a is fenced": ("a", "refused", "UNKNOWN_MEMBER_ID"),
    "a lets go": ("a", "lost", ["t-0"]),
    "b reads": ("b", "read", "two"),
    "b commits": ("b", "committing", {"t-0": 2}),
    "a poll begins": ("poller", "polling", None),
    "b hears of its commit": ("b", "committed", {"t-0": 2}),
    "the poll was overtaken": ("poller", "polled", {"t-0": 1}),
    "the last poll begins": ("poller", "polling", None),
    "the last poll ends": ("poller", "polled", {"t-0": 2}),
}


def verdict(history):
    ledger = Ledger()
    for event in filter(None, history.values()):
        ledger.take(*event)
    return ledger.verdict()


def test_a_fenced_owner_and_an_overtaken_poll_are_no_faults():
    assert verdict(HISTORY) == []


@pytest.mark.parametrize(
    ("step", "planted", "fault"),
    [
        ("a is fenced", ("a", "committed", {"t-0": 1}), "two live owners: a committed ['t-0']"),
        ("a lets go", None, "two live owners: a still holds ['t-0']"),
        ("b reads", None, "never consumed: 1 records, such as two"),
        ("the last poll ends", ("poller", "polled", {"t-0": 1}), "went back: t-0 from 2 to 1"),
        ("the last poll ends", ("poller", "polled", {}), "went back: t-0 from 2 to -1"),
    ],
)
def test_a_planted_fault_is_named(step, planted, fault):
    [found] = verdict(HISTORY | {step: planted})
    assert found.endswith(fault)
