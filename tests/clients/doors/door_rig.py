"""A broker with doors, the recipes in the manual, and what a Kafka consumer reads."""

import json
import re
import subprocess
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, TopicPartition

from processes import CACHE, TIMEOUT_S, WEIRLOG, Weirlog, free_addresses, wait_for

# Where the script unpacks Debian's packages.
ROOT = CACHE / "root"
DOCS = Path(__file__).parents[3] / "docs"


def recipe(page, holding):
    """The one block of code in a page of the manual that holds these words."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (DOCS / page).read_text())
    [block] = [block for block in blocks if holding in block]
    return block


class Site(Weirlog):
    """Each keyword names a protocol, and gives more keys for its listener. Ports survive a restart.

    `settings` goes at the top of the config file.
    """

    def __init__(self, directory, settings="", **listeners):
        super().__init__(directory / "data", directory / "weirlog.toml")
        self.address, *others = free_addresses(1 + len(listeners))
        self.doors = dict(zip(listeners, others, strict=True))
        tables = [
            f'[[listener]]\naddress = "{self.doors[name]}"\nprotocol = "{name}"\n{more}\n'
            for name, more in listeners.items()
        ]
        self.config_file.write_text("\n".join([settings, *tables]))

    def port(self, protocol):
        return int(self.doors[protocol].rpartition(":")[2])

    def admin(self, *words):
        command = [WEIRLOG, *words, "--socket", self.data_dir / "admin.sock"]
        return subprocess.check_output(command, text=True, timeout=TIMEOUT_S)

    def door_status(self, protocol):
        doors = json.loads(self.admin("status", "--json"))["doors"]
        return next(door for door in doors if door["protocol"] == protocol)

    def consume(self, topic):
        """All of a topic as librdkafka's messages, in order within each partition."""
        settings = {"bootstrap.servers": self.address, "group.id": "doors", "check.crcs": True}
        settings |= {"enable.partition.eof": True, "enable.auto.commit": False}
        consumer, messages = Consumer(settings), []
        try:
            known = consumer.list_topics(timeout=TIMEOUT_S).topics
            left = set(known[topic].partitions if topic in known else [])
            consumer.assign([TopicPartition(topic, index, 0) for index in left])
            while left:
                message = consumer.poll(TIMEOUT_S)
                if not message.error():
                    messages.append(message)
                else:
                    assert message.error().code() == KafkaError._PARTITION_EOF
                    left.discard(message.partition())
            return messages
        finally:
            consumer.close()

    def await_records(self, topic, count):
        """For senders that are not acknowledged. There must then be no more than `count`."""
        messages = wait_for(lambda: len(found := self.consume(topic)) >= count and found)
        assert len(messages) == count, f"{len(messages)} records, not {count}"
        return messages
