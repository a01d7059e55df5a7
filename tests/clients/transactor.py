"""Takes the steps of transactions with librdkafka. transaction_rig.py describes them."""

import json
import sys

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition

PATIENCE_S = 10


def row(message):
    return [f"{message.topic()}-{message.partition()}", message.offset(), message.value().decode()]


def gather(consumer, messages, most):
    # consume() could run a rebalance callback between taking records and returning them.
    while len(messages) < most and (message := consumer.poll(0 if messages else 0.01)) is not None:
        if not message.error():
            messages.append(message)
        elif message.error().fatal():
            raise KafkaException(message.error())
    return [row(message) for message in messages]


class Transactor:
    def __init__(self):
        self.reader = self.consumer = self.producer = self.membership = None
        self.polled = []

    def open(self, step):
        common = {"bootstrap.servers": step["bootstrap"], "client.id": step["id"], "log_level": 2}
        common |= {"reconnect.backoff.max.ms": 200, "retry.backoff.max.ms": 200}
        # Else a restart of the only broker can hang send_offsets_to_transaction().
        common["metadata.recovery.strategy"] = "none"
        reading = common | {
            "group.id": step["group"],
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 100,
            "fetch.error.backoff.ms": 100,
            "partition.assignment.strategy": "range",
            "session.timeout.ms": step["session_ms"],
            "heartbeat.interval.ms": step["heartbeat_ms"],
            "max.poll.interval.ms": PATIENCE_S * 1000,
        }
        if self.reader is None:
            self.reader = Consumer(reading)
            every = [(topic, n) for topic in step["topics"] for n in range(step["partitions"])]
            self.reader.assign([TopicPartition(*each, OFFSET_BEGINNING) for each in every])
        if self.consumer is not None:
            self.consumer.close()
        self.consumer = Consumer(reading)
        self.consumer.subscribe(step["topics"][:1], self._on_assign, self._on_revoke)
        writing = {"transactional.id": step["id"], "transaction.timeout.ms": step["timeout_ms"]}
        self.producer = Producer(common | writing | {"linger.ms": 0})
        self.producer.init_transactions(PATIENCE_S)

    def _on_assign(self, consumer, _):
        # Asked for later, it may have lost its member id, and a broker cannot fence what has none.
        self.membership = consumer.consumer_group_metadata()

    def _on_revoke(self, *_):
        self.polled.clear()

    def begin(self, _):
        self.polled.clear()
        self.producer.begin_transaction()

    def send(self, step):
        reports = []
        for write in step["writes"]:
            self.producer.produce(**write, on_delivery=lambda *report: reports.append(report))
        if step["wait"] and self.producer.flush(PATIENCE_S):
            raise TimeoutError("some records were never acknowledged")
        for error, _ in reports:
            if error:
                raise KafkaException(error)
        return [row(message) for _, message in reports if message.offset() is not None]

    def read(self, step):
        return gather(self.reader, [], step["most"])

    def poll(self, step):
        return gather(self.consumer, self.polled, step["most"])

    def send_offsets(self, _):
        last = {(each.topic(), each.partition()): each.offset() for each in self.polled}
        offsets = [TopicPartition(*partition, at + 1) for partition, at in last.items()]
        self.producer.send_offsets_to_transaction(offsets, self.membership, PATIENCE_S)

    def commit(self, _):
        self.producer.commit_transaction(PATIENCE_S)
        return True

    def abort(self, _):
        self.producer.abort_transaction(PATIENCE_S)
        first = {(each.topic(), each.partition()): each.offset() for each in reversed(self.polled)}
        for partition, at in first.items():
            self.consumer.seek(TopicPartition(*partition, at))


def main():
    transactor = Transactor()
    for request in map(json.loads, sys.stdin):
        step = request["step"] | {"bootstrap": request["bootstrap"]}
        try:
            reply = {"result": getattr(transactor, step["name"])(step)}
        except (KafkaException, TimeoutError) as failure:
            reply = {"error": str(failure)}
        except SystemError as failure:
            # How the binding passes on a fatal error that a callback has raised.
            reply = {"error": str(failure.__cause__)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
