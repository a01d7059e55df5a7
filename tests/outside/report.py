"""Keeps each broker's results, and compares them."""

import collections
import dataclasses
import json

from execution import Result
from suite import Outcome


def load(file, version):
    saved = json.loads(file.read_text()) if file.exists() else {}
    if saved.get("version") != version:
        return {}
    return {name: Result(**fields) for name, fields in saved["results"].items()}


def save(file, version, results):
    """Adds to what is saved, so that a run of a few tests does not lose the others."""
    merged = load(file, version) | results
    fields = {name: dataclasses.asdict(result) for name, result in sorted(merged.items())}
    file.write_text(json.dumps({"version": version, "results": fields}, indent=1))


def compare(tests, results):
    """Prints the counts and each difference. Returns whether weirlog did as well as Kafka."""
    for broker, known in results.items():
        if missing := [test.name for test in tests if test.name not in known]:
            print(f"There is no result on {broker} for {len(missing)} tests, such as {missing[0]}.")
            return False
    for broker, known in results.items():
        counts = collections.Counter(known[test.name].outcome for test in tests)
        print(f"{broker}:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome))

    headings = collections.defaultdict(list)
    faults = []
    for test in sorted(tests, key=lambda test: test.name):
        theirs, ours = (results[broker][test.name].outcome for broker in ("kafka", "weirlog"))
        if test.needs:
            headings[f"Exceptions, which need {test.needs.name}"].append(test.name)
        elif theirs == Outcome.PASSED != ours:
            faults.append(test.name)
        elif not theirs == ours == Outcome.PASSED:
            headings[f"On Kafka {theirs}, on weirlog {ours}"].append(test.name)
        for broker, known in results.items():
            if known[test.name].retried and known[test.name].outcome != Outcome.FAILED:
                headings[f"Failed at first on {broker}, but not alone"].append(test.name)
    for heading, names in [*sorted(headings.items()), ("Passed on Kafka only", faults)]:
        print(f"{heading}: {len(names)}", *names, sep="\n    ")
    passed = any(results["kafka"][test.name].outcome == Outcome.PASSED for test in tests)
    if not passed:
        print("No test passed on Kafka, so nothing was compared.")
    return passed and not faults
