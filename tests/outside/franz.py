"""franz-go's kgo tests, at the version that tests/clients uses. KGO_TEST_RECORDS shortens them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from suite import HOME, PASSWORD, USER, Api, Command, Outcome, Setup, Suite, Test

MODULE = "github.com/twmb/franz-go"
PACKAGE = f"{MODULE}/pkg/kgo"
PINS = Path(__file__).parents[1] / "clients/franz"
VERSION = re.search(rf"{MODULE} (v\S+)", (PINS / "go.mod").read_text())[1]
RECORDS = os.environ.get("KGO_TEST_RECORDS", "500000")
BUILD = HOME / "franz/build"
PROGRAM = BUILD / "kgo.test"

SHARE_FETCH = Api("ShareFetch", 78)
NEEDS = {
    "TestConsumeRegexShareSkipsInternal": SHARE_FETCH,
    "TestShareGroup": SHARE_FETCH,
    "TestShareGroupAckOnClose": SHARE_FETCH,
    "TestShareGroupETL": SHARE_FETCH,
    "TestShareGroupOffsetsAdmin": SHARE_FETCH,
}
PLAIN = Setup(
    kafka=(
        ("share.coordinator.state.topic.num.partitions", 4),
        ("share.coordinator.state.topic.replication.factor", 1),
        ("share.coordinator.state.topic.min.isr", 1),
    )
)
SCRAM = Setup("scram", login=True)
# Alone, it learns what the broker offers only after it has skipped the consumer protocol.
RUN_TWICE = "TestGroupSimple"
# A test passes even if a part of it was skipped, or gave up checking its records.
INCOMPLETE = re.compile(r"^ *--- SKIP: |skipping validation", re.MULTILINE)


def go(*words):
    done = subprocess.run(["go", *words], cwd=BUILD, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip()


class Franz(Suite):
    version = f"{VERSION} with {RECORDS} records"
    jobs = 6

    def prepare(self):
        BUILD.mkdir(exist_ok=True)
        for name in ("go.mod", "go.sum"):
            shutil.copy(PINS / name, BUILD)
        go("get", "-t", f"{PACKAGE}@{VERSION}")
        go("test", "-c", "-o", PROGRAM, PACKAGE)
        (source := BUILD / "source").unlink(missing_ok=True)
        source.symlink_to(go("list", "-f", "{{.Dir}}", PACKAGE))

    def tests(self):
        names = subprocess.check_output([PROGRAM, "-test.list=^(Test|Fuzz)"], text=True).split()
        names.sort(key=lambda name: "etl" not in name.lower())
        return [
            Test(name, SCRAM if "SCRAM" in name else PLAIN, timeout_s=1200, needs=NEEDS.get(name))
            for name in names
        ]

    def command(self, test, address, directory):
        # One test reads the source that it is about.
        (directory / "config.go").symlink_to(BUILD / "source/config.go")
        environment = {"KGO_SEEDS": address, "KGO_TEST_RF": "1", "KGO_TEST_RECORDS": RECORDS}
        if test.setup.login:
            environment |= {"KGO_TEST_SCRAM_SEEDS": address, "KGO_TEST_SCRAM": f"{USER}:{PASSWORD}"}
        flags = ["-test.v", "-test.parallel=4", f"-test.run=^{test.name}$"]
        flags += ["-test.count=2"] * (test.name == RUN_TWICE)
        return Command([PROGRAM, *flags], environment)

    def outcome(self, test, status, output):
        output = output.rpartition(f"=== RUN   {test.name}\n")[2]
        if status == 0 and INCOMPLETE.search(output):
            return Outcome.SKIPPED
        passed = status == 0 and f"--- PASS: {test.name} " in output
        return Outcome.PASSED if passed else Outcome.FAILED


SUITE = Franz()
