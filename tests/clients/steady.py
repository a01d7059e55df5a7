"""librdkafka's writer, transactor and member of a group. load.py describes them."""

import itertools
import json
import os
import sys
import threading
import time

from confluent_kafka import Consumer, KafkaException, Producer

FILLER = "x" * 500
BOOTSTRAP, PARTITIONS = sys.argv[1], int(sys.argv[2])
# With the default, a restart of the only broker can hang a transaction.
COMMON = {"bootstrap.servers": BOOTSTRAP, "log_level": 2, "metadata.recovery.strategy": "none"}
COMMON["reconnect.backoff.max.ms"] = 500
finishing, speaking = threading.Event(), threading.Lock()


def say(role, kind, detail=None):
    with speaking:
        print(json.dumps([f"librdkafka {role}", kind, detail]), flush=True)


def row(message):
    return [message.topic(), message.partition(), message.offset(), message.value().decode()]


def rounds():
    return itertools.takewhile(lambda _: not finishing.is_set(), itertools.count())


def writer():
    def report(error, message):
        if error:
            say("writer", "failed", error.str())
        else:
            say("writer", "wrote", [[row(message)], message.latency()])

    producer = Producer(COMMON | {"enable.idempotence": True, "on_delivery": report})
    for number in rounds():
        for index in range(PARTITIONS):
            producer.produce("plain", f"librdkafka {number}", FILLER, index)
        # A record's latency runs until its report is polled.
        next_round = time.monotonic() + 0.05
        while (left_s := next_round - time.monotonic()) > 0:
            producer.poll(left_s)
    producer.flush()


def transactor():
    reports = []
    own = {"transactional.id": "librdkafka", "on_delivery": lambda *report: reports.append(report)}
    producer = Producer(COMMON | own)
    producer.init_transactions()
    # Else it learns of the topic up to a second after its first record.
    producer.list_topics("atomic")
    for number in rounds():
        began = time.monotonic()
        reports.clear()
        producer.begin_transaction()
        for index in (number, number + 1):
            producer.produce("atomic", f"librdkafka {number}", FILLER, index % PARTITIONS)
        producer.flush()
        for error, _ in reports:
            if error:
                raise KafkaException(error)
        if number % 3 == 2:
            producer.abort_transaction()
        else:
            producer.commit_transaction()
            rows = [row(message) for _, message in reports]
            say("transactor", "wrote", [rows, time.monotonic() - began])
        finishing.wait(0.1)


def member():
    own = {"group.id": "librdkafka", "enable.auto.commit": False, "auto.offset.reset": "earliest"}
    consumer = Consumer(COMMON | own | {"check.crcs": True, "isolation.level": "read_committed"})
    consumer.subscribe(["plain", "atomic"])
    rows = []
    while True:
        for message in consumer.consume(500, 0.1):
            if message.error():
                raise KafkaException(message.error())
            rows.append(row(message))
        try:
            if rows:
                consumer.commit(asynchronous=False)
                say("member", "consumed", rows)
                rows.clear()
        except KafkaException as refusal:
            # Unlike Java, it leaves most retries of a commit to its caller.
            say("member", "refused", refusal.args[0].name())


def play(role):
    say(role.__name__, "finished", role())


def main():
    threading.excepthook = lambda end: say(end.thread.name, "failed", repr(end.exc_value))
    for role in (writer, transactor, member):
        threading.Thread(target=play, args=[role], name=role.__name__, daemon=True).start()
    for _ in sys.stdin:
        finishing.set()
    os._exit(0)


if __name__ == "__main__":
    main()
