"""Four stock clients behind one interface.

produce() returns the acknowledged offsets, or None if the client does not report them. consume()
reads every partition to its end, from its start or from the offset `start`, and asks for at most
`fetch_bytes` of it at a time. offset_for_time() asks about partition 0, and returns -1 if no record
is that late. All raise ClientError with the client's own words.
"""

import base64
import io
import itertools
import json
import subprocess

import confluent_kafka

from processes import TIMEOUT_S, read_line, wait_for
from records import Record

# The default of every client.
FETCH_BYTES = 1 << 20


class ClientError(Exception):
    pass


def _encode(data):
    return base64.b64encode(data).decode()


def _decode(text):
    return None if text is None else base64.b64decode(text)


def from_json(row):
    headers = tuple((header["name"], _decode(header["value"])) for header in row["headers"])
    binary = {"key": _decode(row["key"]), "value": _decode(row["value"]), "headers": headers}
    return Record(**row | binary)


def _to_json(record):
    headers = [{"name": name, "value": value} for name, value in record.headers]
    return vars(record) | {"headers": headers}


class Driven:
    """The Java or Go client, in a process that answers each line of JSON with another."""

    def __init__(self, command, bootstrap):
        self.command = command
        self.bootstrap = bootstrap
        self.process = None

    def call(self, action, **arguments):
        if self.process is None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, encoding="utf-8")
        request = {"action": action, "bootstrap": self.bootstrap} | arguments
        try:
            print(json.dumps(request, default=_encode), file=self.process.stdin, flush=True)
            reply = json.loads(read_line(self.process))
        except OSError:
            # The next test gets a fresh process, and not this request's late answer.
            self.close()
            raise
        if "error" in reply:
            raise ClientError(reply["error"])
        return reply["result"]

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def produce(self, topic, records, codec="none", acks="all", **more):
        rows = [_to_json(record) for record in records]
        return self.call("produce", topic=topic, records=rows, codec=codec, acks=acks, **more)

    def consume(self, topic, partitions=1, **more):
        rows = self.call("consume", topic=topic, partitions=partitions, **more)
        return [from_json(row) for row in rows]

    def offset_for_time(self, topic, time):
        return self.call("offset_for_time", topic=topic, time=time)


class Confluent:
    """A current librdkafka, through confluent-kafka."""

    def __init__(self, bootstrap, settings=None):
        self.settings = {"bootstrap.servers": bootstrap} | (settings or {})

    def produce(self, topic, records, codec="none", acks="all"):
        producer = confluent_kafka.Producer(
            self.settings
            | {"compression.type": codec, "acks": acks, "enable.idempotence": acks == "all"}
        )
        # Without this, an idempotent producer waits half a second to ask for its id.
        producer.list_topics(topic, TIMEOUT_S)
        reports = [None] * len(records)
        for index, record in enumerate(records):

            def report(error, message, index=index):
                reports[index] = error or message.offset()

            producer.produce(
                topic,
                record.value,
                record.key,
                partition=record.partition,
                timestamp=record.timestamp,
                headers=list(record.headers),
                on_delivery=report,
            )
        if producer.flush(TIMEOUT_S):
            raise TimeoutError("some records were never acknowledged")
        for outcome in reports:
            if isinstance(outcome, confluent_kafka.KafkaError):
                raise ClientError(outcome.str())
        return reports

    def _consumer(self, fetch_bytes=FETCH_BYTES):
        # The binding insists on a group id, though nothing joins or commits.
        own = {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        own["max.partition.fetch.bytes"] = fetch_bytes
        return confluent_kafka.Consumer(
            self.settings | own | {"enable.partition.eof": True, "check.crcs": True}
        )

    def consume(self, topic, partitions=1, start=confluent_kafka.OFFSET_BEGINNING, **limits):
        records, unfinished = [], set(range(partitions))

        def read_some():
            while unfinished and (message := consumer.poll(0.1)) is not None:
                if message.error() is None:
                    records.append(self._record(message))
                elif message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise ClientError(message.error().str())
            return not unfinished

        with self._consumer(**limits) as consumer:
            consumer.assign([confluent_kafka.TopicPartition(topic, n, start) for n in unfinished])
            wait_for(read_some)
        return records

    @staticmethod
    def _record(message):
        return Record(
            message.value(),
            message.key(),
            tuple(message.headers() or ()),
            message.partition(),
            message.timestamp()[1],
            message.offset(),
        )

    def offset_for_time(self, topic, time):
        with self._consumer() as consumer:
            query = confluent_kafka.TopicPartition(topic, 0, time)
            return consumer.offsets_for_times([query], TIMEOUT_S)[0].offset


class Kcat:
    """An older librdkafka, through kcat. It stamps records itself, with the present time."""

    KEY_END = b"<end of key>"
    RECORD_END = b"<end of record>"

    def __init__(self, bootstrap, settings=None):
        self.bootstrap = bootstrap
        self.flags = [f"-X{name}={value}" for name, value in (settings or {}).items()]

    def run(self, *arguments, stdin=b""):
        command = ["kcat", "-b", self.bootstrap, *self.flags, *arguments]
        done = subprocess.run(
            command, input=stdin, capture_output=True, timeout=TIMEOUT_S, check=False
        )
        if done.returncode != 0:
            raise ClientError(done.stderr.decode(errors="replace"))
        return done.stdout

    def produce(self, topic, records, codec="none", acks="all"):
        common = ["-P", "-t", topic, "-z", codec, "-X", f"acks={acks}"]
        common += ["-K", self.KEY_END, "-D", self.RECORD_END]
        for flags, run in itertools.groupby(records, self._flags):
            self.run(*common, *flags, stdin=b"".join(map(self._line, run)))

    @staticmethod
    def _flags(record):
        """What kcat can set only for a whole run."""
        flags = ["-p", str(record.partition)] + ["-Z"] * (record.value is None)
        for name, value in record.headers:
            flags += ["-H", name.encode() + (b"" if value is None else b"=" + value)]
        return flags

    def _line(self, record):
        key = b"" if record.key is None else record.key + self.KEY_END
        return key + (record.value or b"") + self.RECORD_END

    def consume(self, topic, partitions=1, start="beginning", fetch_bytes=FETCH_BYTES):
        layout = b"%p %o %T %K %S\n%k%s%h" + self.RECORD_END
        settings = ["-X", "fetch.wait.max.ms=20", "-X", "check.crcs=true"]
        settings += ["-X", f"max.partition.fetch.bytes={fetch_bytes}"]
        output = self.run("-C", "-t", topic, "-o", str(start), "-e", "-f", layout, *settings)
        return [self._record(io.BytesIO(text)) for text in output.split(self.RECORD_END)[:-1]]

    @staticmethod
    def _record(text):
        partition, offset, timestamp, *sizes = map(int, text.readline().split())
        key, value = (None if size < 0 else text.read(size) for size in sizes)
        pairs = (pair.split(b"=", 1) for pair in text.read().split(b",") if pair)
        headers = tuple((name.decode(), None if data == b"NULL" else data) for name, data in pairs)
        return Record(value, key, headers, partition, timestamp, offset)

    def offset_for_time(self, topic, time):
        return int(self.run("-Q", "-t", f"{topic}:0:{time}").split()[-1])
