"""Does with kafka-python what each line of JSON on stdin asks, and answers in one line."""

import base64
import json
import sys

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError


def binary(text):
    return None if text is None else base64.b64decode(text)


def produce(request, settings):
    producer = KafkaProducer(acks=request["acks"], **settings)
    sent = [
        producer.send(
            request["topic"],
            binary(row["value"]),
            binary(row["key"]),
            partition=row["partition"],
            timestamp_ms=row["timestamp"],
        )
        for row in request["records"]
    ]
    offsets = [future.get(45).offset for future in sent]
    producer.close()
    return offsets


def consume(request, settings):
    consumer = KafkaConsumer(fetch_max_wait_ms=20, **settings)
    partitions = [TopicPartition(request["topic"], n) for n in range(request["partitions"])]
    consumer.assign(partitions)
    consumer.seek_to_beginning()
    ends, records = consumer.end_offsets(partitions), []
    while any(consumer.position(partition) < end for partition, end in ends.items()):
        records += [record for some in consumer.poll(100).values() for record in some]
    consumer.close()
    fields = ("partition", "offset", "timestamp", "key", "value")
    return [{name: getattr(one, name) for name in fields} | {"headers": []} for one in records]


for line in sys.stdin:
    asked = json.loads(line)
    action = {"produce": produce, "consume": consume}[asked["action"]]
    try:
        reply = {
            "result": action(asked, asked["security"] | {"bootstrap_servers": asked["bootstrap"]})
        }
    except KafkaError as error:
        reply = {"error": repr(error)}
    print(json.dumps(reply, default=lambda data: base64.b64encode(data).decode()), flush=True)
