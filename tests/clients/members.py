"""Hosts librdkafka members of groups, one thread each. See group_rig.py for orders and events."""

import json
import os
import sys
import threading

from confluent_kafka import Consumer, KafkaException, TopicPartition


def label(partition):
    return f"{partition.topic}-{partition.partition}"


class Member(threading.Thread):
    def __init__(self, order):
        super().__init__(name=order["name"], daemon=True)
        self.order = order
        self.positions = {}
        self.uncommitted = False
        self.leaving = False

    def run(self):
        own = {"bootstrap.servers": self.order["bootstrap"], "log_level": 2}
        consumer = Consumer(own | self.order["settings"])
        consumer.subscribe(
            [self.order["topic"]],
            on_assign=self.on("assigned"),
            on_revoke=self.on("revoked"),
            on_lost=self.on("lost"),
        )
        while not self.leaving:
            # consume() could run a rebalance callback between taking records and returning them.
            message = consumer.poll(0.1)
            while message is not None:
                self.take(message)
                message = consumer.poll(0)
            if self.uncommitted:
                self.commit(consumer)
        consumer.close()
        say("left", self.name)

    def take(self, message):
        if error := message.error():
            say("failed" if error.fatal() else "warned", error.str())
            return
        say("read", message.value().decode())
        position = TopicPartition(message.topic(), message.partition(), message.offset() + 1)
        self.positions[label(position)] = position
        self.uncommitted = True

    def commit(self, consumer):
        if not self.positions:
            return
        offsets = {name: position.offset for name, position in self.positions.items()}
        say("committing", offsets)
        try:
            outcomes = consumer.commit(offsets=list(self.positions.values()), asynchronous=False)
            say("committed", {label(one): one.offset for one in outcomes if not one.error})
            self.uncommitted = any(one.error for one in outcomes)
        except KafkaException as refusal:
            say("refused", refusal.args[0].name())

    def on(self, kind):
        def change(consumer, partitions):
            if kind == "revoked":
                self.commit(consumer)
            for partition in partitions:
                self.positions.pop(label(partition), None)
            say(kind, [label(partition) for partition in partitions])

        return change


def say(kind, detail):
    line = json.dumps([threading.current_thread().name, kind, detail]) + "\n"
    os.write(sys.stdout.fileno(), line.encode())


def main():
    threading.excepthook = lambda failure: say("failed", repr(failure.exc_value))
    members = {}
    for order in map(json.loads, sys.stdin):
        if order["action"] == "leave":
            members.pop(order["name"]).leaving = True
        else:
            members[order["name"]] = Member(order)
            members[order["name"]].start()


if __name__ == "__main__":
    main()
