"""Runs Kafka's command-line tools against one broker, and keeps what they print."""

import re
import shlex
import time

from processes import TIMEOUT_S

MAIN_CLASSES = {
    "acls": "AclCommand",
    "configs": "ConfigCommand",
    "console-consumer": "consumer.ConsoleConsumer",
    "console-producer": "ConsoleProducer",
    "consumer-groups": "consumer.group.ConsumerGroupCommand",
    "consumer-perf-test": "ConsumerPerformance",
    "delete-records": "DeleteRecordsCommand",
    "get-offsets": "GetOffsetShell",
    "leader-election": "LeaderElectionCommand",
    "log-dirs": "LogDirsCommand",
    "metadata-quorum": "MetadataQuorumCommand",
    "producer-perf-test": "ProducerPerformance",
    "reassign-partitions": "reassign.ReassignPartitionsCommand",
    "topics": "TopicCommand",
    "transactions": "TransactionsCommand",
}

# What differs between any two brokers. A column's width follows its longest value.
MASKS = [
    (r"(?m)^\s+(at \S+\(.*\)|\.\.\. \d+ more)$", ""),
    (r"TopicId: \S+", "TopicId: ID"),
    # These come in the order of a hash table.
    (r"(?<=Configs: )\S+", lambda settings: ",".join(sorted(settings[0].split(",")))),
    (r"127\.0\.0\.1:\d+", "ADDRESS"),
    (r"[ \t]+", " "),
]


class Site:
    """A broker, with the transcript of the tools that ran against it.

    In a command and in the pattern that its output must match, NAME stands for the name that the
    scenario's topics and groups start with.
    """

    def __init__(self, jvm, address, name):
        self.jvm = jvm
        self.address = address
        self.name = name
        self.transcript = []

    def run(self, command, expect="", *, typed="", masks=(), own_lines=False, ordered=True):
        """Runs a tool once. With own_lines, what it prints about others' names is left out."""
        status, lines = self.call(command, typed)
        assert re.search(expect, "\n".join(lines)), f"{self.address}: {command}: {lines}"
        lines = [line for line in lines if "NAME" in line or not own_lines]
        for pattern, replacement in masks:
            lines = [re.sub(pattern, replacement, line) for line in lines]
        lines = [line for line in lines if line]
        self.transcript += [
            f"$ {command}",
            *(lines if ordered else sorted(lines)),
            f"exit {status}",
        ]

    def read(self, command, expect, **options):
        """As run, once the output matches: Kafka's answers lag behind its reply to a change."""
        deadline = time.monotonic() + TIMEOUT_S / 4
        while not re.search(expect, "\n".join(self.call(command)[1])):
            if time.monotonic() > deadline:
                break
        self.run(command, expect, **options)

    def call(self, command, typed=""):
        """The exit status and the lines of output, which are not kept."""
        tool, *arguments = shlex.split(command.replace("NAME", self.name))
        result = self.jvm.call(
            "run",
            main=f"org.apache.kafka.tools.{MAIN_CLASSES[tool]}",
            arguments=["--bootstrap-server", self.address, *arguments],
            input=typed,
        )
        output = result["output"].replace(self.name, "NAME")
        for pattern, replacement in MASKS:
            output = re.sub(pattern, replacement, output)
        return result["status"], [line.strip() for line in output.splitlines() if line.strip()]
