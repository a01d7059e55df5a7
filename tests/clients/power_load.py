"""Clients that go on through power cuts, and know what they were promised.

Each role is a thread with librdkafka. What is only ever added to is judged at the end. What is
overwritten is audited after every cut, before a later write can hide its loss.
"""

import itertools
import random
import threading
import time
import zlib
from collections import Counter, deque, namedtuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_INVALID,
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

import history
from appliance import Write
from clients import ClientError, Confluent
from ledger import Ledger
from processes import TIMEOUT_S, wait_for

PARTITIONS = 3
SMALL, LARGE, KEYED = "small", "large", "keyed"
TOPICS = {
    SMALL: {"internal.segment.bytes": 64 << 10},
    LARGE: {"segment.bytes": 2 << 20},
    KEYED: {
        "cleanup.policy": "compact",
        "internal.segment.bytes": 16 << 10,
        "min.cleanable.dirty.ratio": 0.1,
        "max.compaction.lag.ms": 200,
        "delete.retention.ms": 500,
    },
}
# So that no client sleeps through a whole life of the broker.
EAGER = {
    "log_level": 0,
    "reconnect.backoff.ms": 20,
    "reconnect.backoff.max.ms": 50,
    "retry.backoff.ms": 10,
    "retry.backoff.max.ms": 50,
    "metadata.recovery.strategy": "none",
}
NOISE = random.Random(0).randbytes(400_000)


def results(futures):
    return {key: future.result(2 * TIMEOUT_S) for key, future in futures.items()}


def padded(name, size):
    """A value that is unlike all others in every sector, and vouches for itself."""
    start = zlib.crc32(name.encode()) % 50_000
    return f"{name} {size} ".encode() + NOISE[start : start + size]


def row(topic, partition, offset, value):
    name, size, _ = value.split(b" ", 2)
    name = name.decode() + ("" if value == padded(name.decode(), int(size)) else " (altered)")
    return f"{topic}-{partition}", offset, name


class Role(threading.Thread):
    pause_s = 0.02

    def __init__(self, load, name):
        super().__init__(name=name, daemon=True)
        self.load, self.faults = load, []
        self.chance = random.Random(f"{load.seed} {name}")
        self.serials = itertools.count(1)
        # When the latest step that succeeded began.
        self.stepped_at = 0

    def audit(self):
        """Compares the broker with what it has promised."""

    def run(self):
        try:
            self._play()
        except Exception as failure:
            self.faults.append(f"failure: {failure!r}")
            raise

    def _play(self):
        audited = None
        while True:
            life, is_last, began = self.load.life, self.load.is_ending, time.monotonic()
            try:
                if audited != life or is_last:
                    self.audit()
                    audited = life
                if is_last or self.faults:
                    return
                if self.step():
                    self.stepped_at = began
            except (KafkaException, ClientError):
                audited = None
                if self.load.is_abandoned:
                    return
            time.sleep(self.pause_s * 2 * self.chance.random())


class Sender(Role):
    """An idempotent producer. What is under way at a cut, it sends again after the restart."""

    def __init__(self, load, name):
        super().__init__(load, name)
        self.producer = Producer(load.settings | {"enable.idempotence": True, "linger.ms": 0})

    def send(self, topic, writes):
        """Takes (partition, key, value), and returns the offsets. An error is a fault."""
        outcomes = {}
        for index, (partition, key, value) in enumerate(writes):

            def report(error, message, index=index):
                outcomes[index] = error or message.offset()

            try:
                self.producer.produce(topic, value, key, partition, on_delivery=report)
            except (KafkaException, SystemError) as fatal:
                outcomes[index] = fatal
        try:
            self.producer.flush(TIMEOUT_S)
        except (KafkaException, SystemError) as fatal:
            outcomes[0] = fatal
        offsets = [outcomes.get(index, "no answer") for index in range(len(writes))]
        if errors := [each for each in offsets if not isinstance(each, int)]:
            self.faults.append(f"failure: {errors[0]}")
            return None
        return offsets


class Writer(Sender):
    """To history.py, each wave of its records is a transaction that asks to commit at once."""

    def __init__(self, load, name, topic, sizes, most, pause_s):
        super().__init__(load, name)
        self.topic, self.sizes, self.most, self.pause_s = topic, sizes, most, pause_s

    def note(self, kind, detail=None):
        self.load.events.append((self.name, kind, detail))

    def step(self):
        partitions = self.chance.choices(range(PARTITIONS), k=self.chance.randint(1, self.most))
        wave = [(index, f"{self.name}:{next(self.serials)}") for index in partitions]
        places = [(f"{self.topic}-{index}", name) for index, name in wave]
        self.note("began", wave[0][1])
        self.note("sending", places)
        self.note("committing")
        writes = [
            (index, None, padded(name, self.chance.choice(self.sizes))) for index, name in wave
        ]
        if offsets := self.send(self.topic, writes):
            acknowledged = zip(places, offsets, strict=True)
            self.note("sent", [(place, offset, name) for (place, name), offset in acknowledged])
            self.note("committed")
            self.load.counts["records"] += len(wave)
        return offsets


class Reader(Role):
    """Stays at the end of the writers' logs. librdkafka tells it if a log was cut behind it."""

    pause_s = 0

    def __init__(self, load, name):
        super().__init__(load, name)
        own = {"group.id": "unused", "enable.auto.commit": False, "auto.offset.reset": "error"}
        own |= {"fetch.wait.max.ms": 100, "fetch.error.backoff.ms": 20, "check.crcs": True}
        self.consumer = Consumer(load.settings | own)
        every = itertools.product((SMALL, LARGE), range(PARTITIONS))
        self.consumer.assign([TopicPartition(*each, OFFSET_BEGINNING) for each in every])
        load.events.append((name, "started", None))

    def run(self):
        with self.consumer:
            super().run()

    def step(self):
        messages = self.consumer.consume(500, 0.05)
        self.faults += [f"failure: {each.error()}" for each in messages if each.error()]
        rows = [
            row(each.topic(), each.partition(), each.offset(), each.value())
            for each in messages
            if not each.error()
        ]
        self.load.events.append((self.name, "read", rows))
        return rows


class Overwriter(Sender):
    """Sets and deletes the keys of a compacted topic."""

    KEYS = 150

    def __init__(self, load, name):
        super().__init__(load, name)
        # By (partition, offset): (key, value). By key: (offset, value).
        self.written, self.latest = {}, {}
        self.unanswered = set()

    def step(self):
        writes = []
        for key in self.chance.sample(range(self.KEYS), self.chance.randint(1, 6)):
            value = padded(f"{next(self.serials)}", self.chance.randrange(1000))
            writes.append((key % PARTITIONS, b"%d" % key, self.chance.choice([value] * 4 + [None])))
        if not (offsets := self.send(KEYED, writes)):
            self.unanswered = {key for _, key, _ in writes}
            self.audit()
            return False
        for (partition, key, value), offset in zip(writes, offsets, strict=True):
            if (partition, offset) in self.written:
                self.faults.append(f"two values at one offset: {KEYED}-{partition}@{offset}")
            self.written[partition, offset], self.latest[key] = (key, value), (offset, value)
        self.load.counts["records"] += len(writes)
        return True

    def audit(self):
        # A slow reader can meet a value, and then miss its tombstone. A real fault stays.
        self.faults += self._differences() and self._differences()

    def _differences(self):
        faults, found = [], {}
        for each in Confluent(self.load.address, EAGER).consume(KEYED, PARTITIONS):
            found[each.key] = (each.offset, each.value)
            is_known = self.written.get((each.partition, each.offset)) == (each.key, each.value)
            if not is_known and each.key not in self.unanswered:
                faults.append(f"never written: {KEYED}-{each.partition}@{each.offset}")
        for key in self.latest.keys() - self.unanswered:
            offset, value = self.latest[key]
            if (stored := found.get(key, (offset, None))) != (offset, value):
                faults.append(f"lost: key {key} is not as set at {offset}, read at {stored[0]}")
        return faults


class Committer(Role):
    """Commits ever higher offsets, with metadata so long that the state logs take snapshots."""

    GROUPS = ("red", "green")
    METADATA = "m" * 4000

    def __init__(self, load, name):
        super().__init__(load, name)
        self.admin, self.ledger = AdminClient(load.settings), Ledger()
        self.faults = self.ledger.faults

    def step(self):
        group, offset = self.chance.choice(self.GROUPS), next(self.serials)
        partitions = self.chance.sample(range(PARTITIONS), 2)
        offsets = {f"{group} {index}": offset for index in partitions}
        self.ledger.take(self.name, "committing", offsets)
        asked = [TopicPartition(SMALL, index, offset, self.METADATA) for index in partitions]
        self._ask(self.admin.alter_consumer_group_offsets, group, asked)
        self.ledger.take(self.name, "committed", offsets)
        self.load.counts["commits"] += 1
        return True

    def audit(self):
        self.ledger.take(self.name, "polling", None)
        stored = {
            f"{group} {each.partition}": each.offset
            for group in self.GROUPS
            for each in self._ask(self.admin.list_consumer_group_offsets, group, None)
        }
        self.ledger.take(self.name, "polled", stored)

    @staticmethod
    def _ask(method, group, partitions):
        asked = [ConsumerGroupTopicPartitions(group, partitions)]
        answers = results(method(asked, request_timeout=TIMEOUT_S))[group].topic_partitions
        for each in answers:
            if each.error:
                raise KafkaException(each.error)
        return answers


# Its retention.ms is never used twice, so it also tells a topic from an earlier one of its name.
# The offsets are those of its first partition.
Shape = namedtuple("Shape", "partitions retention_ms start end")


class Administrator(Role):
    """Creates, grows, reconfigures, fills, trims and deletes topics, under a few names."""

    NAMES = tuple(f"changing-{number}" for number in range(5))
    # So that cuts and compactions also meet copies that are being made or removed.
    COPYING_CHANCE = 0.25

    def __init__(self, load, name):
        super().__init__(load, name)
        self.admin = AdminClient(load.settings)
        # By name: the shapes that it may have, which are two while a change is unanswered.
        self.possible = {name: {None} for name in self.NAMES}
        # By name: the last things that it was told or has seen, for whoever reads a fault.
        self.trail = {name: deque(maxlen=6) for name in self.NAMES}

    def _learn(self, name, how, shape):
        self.possible[name] = {shape}
        self.trail[name].append((self.load.life, how, shape))

    def step(self):
        name = self.chance.choice(self.NAMES)
        (shape,) = self.possible[name]
        changes = [self._grow, self._reconfigure, self._fill, self._fill, self._trim, self._remove]
        changed, make = (self.chance.choice(changes) if shape else self._create)(name, shape)
        self.possible[name].add(changed)
        make()
        self._learn(name, "acknowledged", changed)
        self.load.counts["topic changes"] += 1
        if self.load.disks > 1 and self.chance.random() < self.COPYING_CHANCE:
            self._set(self.chance.choice([name if changed else SMALL, KEYED]), self._copies())
        return True

    def _ask(self, method, asked):
        return results(method(asked, request_timeout=TIMEOUT_S))

    def _copies(self):
        return {"weirlog.copies": self.chance.randint(1, self.load.disks)}

    def _retention(self):
        return {"retention.ms": 10**9 + next(self.serials)}

    def _set(self, name, settings):
        entries = [
            ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
            for key, value in settings.items()
        ]
        resource = ConfigResource("topic", name, incremental_configs=entries)
        self._ask(self.admin.incremental_alter_configs, [resource])

    def _create(self, name, _):
        settings = self._retention() | self._copies() | {"internal.segment.bytes": 1000}
        topic = NewTopic(name, self.chance.randint(1, 3), -1, config=settings)
        shape = Shape(topic.num_partitions, settings["retention.ms"], 0, 0)
        return shape, lambda: self._ask(self.admin.create_topics, [topic])

    def _grow(self, name, shape):
        grown = shape._replace(partitions=shape.partitions + 1)
        asked = [NewPartitions(name, grown.partitions)]
        return grown, lambda: self._ask(self.admin.create_partitions, asked)

    def _reconfigure(self, name, shape):
        settings = self._retention()
        changed = shape._replace(retention_ms=settings["retention.ms"])
        return changed, lambda: self._set(name, settings)

    def _fill(self, name, shape):
        def write():
            offset = Write(self.load.address, name, NOISE[:600], 0, 1, EAGER).outcome()
            if not isinstance(offset, int):
                raise ClientError(offset)
            if offset != shape.end:
                self.faults.append(f"lost: {name} was {shape}, and gave out offset {offset}")

        return shape._replace(end=shape.end + 1), write

    def _trim(self, name, shape):
        trimmed = shape._replace(start=self.chance.randint(shape.start, shape.end))
        asked = [TopicPartition(name, 0, trimmed.start)]

        def trim():
            (answer,) = self._ask(self.admin.delete_records, asked).values()
            if answer.low_watermark != trimmed.start:
                self.faults.append(f"failure: {name} starts at {answer.low_watermark}: {trimmed}")

        return trimmed, trim

    def _remove(self, name, _):
        return None, lambda: self._ask(self.admin.delete_topics, [name])

    def audit(self):
        found = self._shapes()
        for name, possible in self.possible.items():
            if found.get(name) not in possible:
                why = f"not one of {possible}, after {list(self.trail[name])}"
                self.faults.append(f"lost: {name} is {found.get(name)}, {why}")
            self._learn(name, "seen", found.get(name))

    def _shapes(self):
        listed = self.admin.list_topics(timeout=TIMEOUT_S).topics
        if not (names := [name for name in self.NAMES if name in listed]):
            return {}
        resources = [ConfigResource("topic", name) for name in names]
        settings = self._ask(self.admin.describe_configs, resources)
        starts, ends = (
            self._ask(self.admin.list_offsets, {TopicPartition(name, 0): spec for name in names})
            for spec in (OffsetSpec.earliest(), OffsetSpec.latest())
        )
        if any(each.offset == OFFSET_INVALID for each in (*starts.values(), *ends.values())):
            raise ClientError("librdkafka lost its connection, and gives no error for that")
        return {
            name: Shape(
                len(listed[name].partitions),
                int(settings[resource]["retention.ms"].value),
                starts[TopicPartition(name, 0)].offset,
                ends[TopicPartition(name, 0)].offset,
            )
            for name, resource in zip(names, resources, strict=True)
        }


class PowerLoad:
    """Whoever ends the broker raises `life`, before it starts the next."""

    def __init__(self, broker, seed):
        self.address, self.disks, self.seed = broker.address, len(broker.disks), seed
        self.settings = EAGER | {"bootstrap.servers": broker.address}
        self.life, self.is_ending, self.is_abandoned = 0, False, False
        self.events, self.counts = [], Counter()
        for topic, settings in TOPICS.items():
            broker.create_topic(topic, PARTITIONS, settings=settings)
        self.roles = [
            Writer(self, "small-writer", SMALL, range(1500), 6, 0.01),
            # From 256 KiB a batch skips the journal. The others fill it, in the same partitions.
            Writer(self, "large-writer", LARGE, range(263_000, 350_000), 1, 0.15),
            Writer(self, "medium-writer", LARGE, range(60_000), 2, 0.04),
            Reader(self, "reader"),
            Overwriter(self, "overwriter"),
            Committer(self, "committer"),
            Administrator(self, "administrator"),
        ]

    def __enter__(self):
        for role in self.roles:
            role.start()
        return self

    def __exit__(self, *_):
        self.is_ending = self.is_abandoned = True

    def flow(self):
        """Waits until every role has done something that it began after this call."""
        start = time.monotonic()

        def stuck():
            return [role.name for role in self.roles if role.stepped_at < start]

        try:
            wait_for(lambda: any(role.faults for role in self.roles) or not stuck())
        except TimeoutError as timeout:
            raise TimeoutError(f"stuck: {stuck()}") from timeout
        faults = {role.name: role.faults[:5] for role in self.roles if role.faults}
        assert not faults, faults

    def finish(self):
        """Ends the roles, and returns the faults that each has found, and those of the logs."""
        self.is_ending = True
        wait_for(lambda: not any(role.is_alive() for role in self.roles))
        log = [
            row(topic, record.partition, record.offset, record.value)
            for topic in (SMALL, LARGE)
            for record in Confluent(self.address).consume(topic, PARTITIONS)
        ]
        faults = {role.name: role.faults for role in self.roles}
        return faults | {"logs": history.verdict([*self.events, ("judge", "log", log)])}
