"""librdkafka's own tests, from the rdkafka-sys crate."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from processes import CACHE, JVM, write_properties
from suite import HOME, PASSWORD, USER, Api, Command, Outcome, Setup, Suite, Test
from tool_runs import MAIN_CLASSES

CRATE_VERSION = "4.11.1"
SOURCE = HOME / "librdkafka" / f"source-{CRATE_VERSION}"
KAFKA_PATH = HOME / "librdkafka" / "kafka-path"

# The settings are those that the suite's own cluster has.
CLUSTER = Setup(
    partitions=4,
    weirlog=('groups.initial_delay = "3s"', 'security.session_lifetime = "10s"'),
    kafka=(("group.initial.rebalance.delay.ms", 3000), ("connections.max.reauth.ms", 10_000)),
)
SHARE_GROUPS = Api("ShareGroupHeartbeat", 76)

# Tests of SASL, and of ACLs, which weirlog applies only to those who log in.
WITH_LOGIN = {"0109", "0115", "0119", "0135", "0142"}
# Each subtest of these gets a process, since a test stops at its first failure.
SPLIT = ["0113", "0142", "0135", "0103", "0137", "0081"]
# This subtest takes minutes, so each of its variations gets one.
VARIED = {"u_multiple_subscription_changes": [f"subscription_variation: {n}" for n in range(3)]}

# Changes to the suite's harness, in test.c. No test is changed.
HARNESS_EDITS = [
    # One node of Kafka refuses a topic with three replicas.
    (
        r"(NewTopic_new\(topicname, partition_cnt,) replication_factor",
        r"\1 RD_MIN(replication_factor, 1)",
    ),
    # The tests of ACLs skip a listener with logins, since their kafka-acls.sh cannot log in.
    (
        r"(?<=int test_needs_auth\(void\) \{)",
        'if (getenv("TOOLS_CONFIG")) return 0;',
    ),
]


@dataclass(frozen=True, kw_only=True)
class Case(Test):
    number: str
    protocol: str
    subtest: str


class Librdkafka(Suite):
    version = f"of rdkafka-sys {CRATE_VERSION}"
    jobs = 16
    # They are the heaviest of all.
    runs_exceptions = False

    def prepare(self):
        write_kafka_scripts()
        if not (built := SOURCE / "built").exists():
            unpack()
            build()
            built.touch()

    @cached_property
    def table(self):
        """The name of each test in the harness's table, with the rest of its entry."""
        text = (SOURCE / "tests/test.c").read_text()
        return dict(re.findall(r"(?s)\b_TEST\((\d{4}_\w+),(.*?)(?=\b_TEST\(|\{NULL\})", text))

    def left_out(self):
        reasons = [reason_to_leave_out(*entry) for entry in self.table.items()]
        return {reason: reasons.count(reason) for reason in filter(None, reasons)}

    def tests(self):
        # The harness selects by number, so entries that share one run together.
        names = {}
        for name, entry in self.table.items():
            if not reason_to_leave_out(name, entry):
                names.setdefault((name[:4], '"noautocreate"' not in entry), name)
        cases = [
            case
            for (number, auto_create), name in names.items()
            for subtest in (subtests(number) if number in SPLIT else [""])
            for case in cases_of(name, subtest, auto_create)
        ]
        return sorted(cases, key=lambda case: case.number not in SPLIT)

    def command(self, test, address, directory):
        settings = {"bootstrap.servers": address}
        environment = {
            "TESTS": test.number,
            "TEST_CONSUMER_GROUP_PROTOCOL": test.protocol,
            "TEST_KAFKA_VERSION": "4.4.0",
            "TEST_SCENARIO": "default" if test.setup.auto_create else "noautocreate",
            "KAFKA_PATH": str(KAFKA_PATH),
            "BROKERS": address,
            # Longer timeouts, and only a warning for a slow step, as on librdkafka's own CI.
            "CI": "true",
        }
        if test.subtest:
            environment["SUBTESTS"] = test.subtest
        if test.setup.login:
            login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "SCRAM-SHA-256"}
            settings |= login | {"sasl.username": USER, "sasl.password": PASSWORD}
            module = "org.apache.kafka.common.security.scram.ScramLoginModule"
            jaas = f'{module} required username="{USER}" password="{PASSWORD}";'
            write_properties(directory / "tools.conf", login | {"sasl.jaas.config": jaas})
            environment["TOOLS_CONFIG"] = str(directory / "tools.conf")
        (tests := directory / "tests").mkdir()
        write_properties(tests / "test.conf", settings)
        for path in ("src", "tests/java", "tests/fixtures"):
            (directory / path).symlink_to(SOURCE / path)
        return Command(["env", "-C", tests, SOURCE / "build/tests/test-runner", "-L"], environment)

    def outcome(self, test, status, output):
        # The exit status hides the failure of a test that is marked as a known issue.
        states = re.findall(r"(?m)^\|\S* \d{4}_\w+ +\| +(\w+) \|", output)
        if status or not states or not set(states) <= {"PASSED", "SKIPPED"}:
            return Outcome.FAILED
        if test.subtest and not re.search(rf"{test.subtest}.*: PASS \(", output):
            return Outcome.SKIPPED
        return Outcome.PASSED if "PASSED" in states else Outcome.SKIPPED


def reason_to_leave_out(name, entry):
    if "TEST_F_LOCAL" in entry or "_mock" in name:
        return "since they use no broker or a mock"
    return "since they are marked as manual" if "TEST_F_MANUAL" in entry else None


def cases_of(name, subtest, auto_create):
    """One for each group protocol, unless the test is about share groups, which have their own."""
    number, is_share = name[:4], "_share_" in name + subtest
    for protocol in ["classic"] if is_share else ["classic", "consumer"]:
        run = "share" if is_share else protocol
        # A broker for each protocol, or a test would meet its twin's topics and groups.
        if number in WITH_LOGIN:
            setup = replace(CLUSTER, name=f"login-{protocol}", login=True)
        elif not auto_create:
            setup = replace(CLUSTER, name="noautocreate", auto_create=False)
        else:
            setup = replace(CLUSTER, name=protocol)
        yield Case(
            "/".join(filter(None, [run, name, re.sub(": ?", "", subtest)])),
            setup,
            timeout_s=900,
            needs=SHARE_GROUPS if is_share else None,
            number=number,
            protocol=protocol,
            subtest=subtest,
        )


def subtests(number):
    """For each function that declares itself a subtest, the text by which the harness finds it."""
    [file] = (SOURCE / "tests").glob(f"{number}-*")
    functions = re.findall(r"(?ms)^(?:static )?(?:void )?(\w+)\((.*?)^\}", file.read_text())
    names = [name for name, body in functions if re.search(r"SUB_TEST(_QUICK)?\(", body)]
    return [part for name in names for part in VARIED.get(name, [f"{name}:"])]


def unpack():
    """Cargo gets the crate as a dependency of an empty package."""
    manifest = f"""
        package = {{ name = "empty", edition = "2024" }}
        lib.path = "empty.rs"
        dependencies.rdkafka-sys = {{ version = "={CRATE_VERSION}", default-features = false }}
    """
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "Cargo.toml").write_text(manifest)
        listing = subprocess.check_output(
            ["cargo", "metadata", "--format-version=1"], cwd=directory
        )
    [crate] = [one for one in json.loads(listing)["packages"] if one["name"] == "rdkafka-sys"]
    shutil.rmtree(SOURCE, ignore_errors=True)
    shutil.copytree(Path(crate["manifest_path"]).parent / "librdkafka", SOURCE)
    harness = SOURCE / "tests/test.c"
    for pattern, replacement in HARNESS_EDITS:
        text, count = re.subn(pattern, replacement, harness.read_text())
        assert count == 1, f"{pattern} is found {count} times"
        harness.write_text(text)


def build():
    options = ["-DRDKAFKA_BUILD_EXAMPLES=OFF", "-DWITH_CURL=OFF", "-DWITH_SASL=ON"]
    # Some tests name a topic after __FILE__, so that must have no slash.
    flags = f"-w -DWITH_RAPIDJSON=1 -fmacro-prefix-map={SOURCE}/tests/="
    options += [f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_CXX_FLAGS={flags}"]
    for command in (
        ["cmake", "-S", ".", "-B", "build", *options],
        ["cmake", "--build", "build", "--target", "test-runner", "-j", str(os.cpu_count())],
        ["make", "-C", "tests/java", f"KAFKA_PATH={KAFKA_PATH}"],
    ):
        subprocess.run(command, cwd=SOURCE, check=True, stdout=subprocess.DEVNULL)


def write_kafka_scripts():
    """Lays out Kafka's jars, and the scripts that the tests call, as its distribution does."""
    (KAFKA_PATH / "bin").mkdir(parents=True, exist_ok=True)
    (KAFKA_PATH / "libs").unlink(missing_ok=True)
    (KAFKA_PATH / "libs").symlink_to(CACHE / "jars")
    java = f'{shlex.join(JVM)} -cp "$CLASSPATH:$KAFKA_PATH/libs/*"'
    login = '${TOOLS_CONFIG:+--command-config "$TOOLS_CONFIG"}'
    commands = {"run-class": java} | {
        tool: f"{java} org.apache.kafka.tools.{MAIN_CLASSES[tool]} {login}"
        for tool in ("acls", "topics")
    }
    for name, command in commands.items():
        script = KAFKA_PATH / "bin" / f"kafka-{name}.sh"
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)


SUITE = Librdkafka()
