"""A site with every feature on, the centre that it forwards to, and readers of both."""

import contextlib
import itertools
import json
import subprocess
import time

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from processes import TIMEOUT_S, WEIRLOG, free_addresses, read_line
from secured import USER, Secured

DOORS = ("mqtt", "http", "otlp", "syslog")
SERIALS = itertools.count()
# Whatever has a time to live gets a short one, so that the warm-up sees it end.
SETTINGS = """
[storage]
dirs = {dirs}
scrub_interval = "1min"
[security]
super_users = ["{user}"]
session_lifetime = "2min"
[topic_defaults]
retention = "30s"
[groups]
offsets_retention = "30s"
session_timeout = "30s"
[transactions]
id_expiry = "1min"
[mqtt]
session_expiry = "30s"
"""
SITE = """
[status]
site = "soak"
interval = "1s"
[metrics]
address = "{metrics}"
{login}
[[uplink]]
bootstrap = "{centre.address}"
topics = ["stream", "sent-*"]
prefix = "site."
linger = "500ms"
compression = "zstd"
tls_ca = "{centre.ca}"
user = "{centre.user}"
password_file = "{home}/uplink.password"
"""


def new_name(kind, length=1000):
    """Never the same twice, and long, so that one which is kept for good soon shows."""
    return f"{kind}-{next(SERIALS)}-".ljust(length, "x")


class Node(Secured):
    """Its config file, certificates, socket and log are in `home`, beside its disks."""

    def __init__(self, home, disks, more=""):
        self.disks = [home / f"disk-{number}" for number in range(disks)]
        for disk in self.disks:
            disk.mkdir(parents=True)
        dirs = json.dumps([str(disk) for disk in self.disks])
        super().__init__(home, SETTINGS.format(dirs=dirs, user=USER) + more)
        self.data_dir = home
        self.scram = self.way("SCRAM-SHA-512")

    def start(self):
        command = ["setpriv", "--pdeathsig", "KILL", WEIRLOG, "serve", "--shards", "2"]
        command += ["--config", self.config_file, "--socket", self.directory / "admin.sock"]
        with open(self.directory / "weirlog.log", "a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        read_line(self.process)

    def __enter__(self):
        super().__enter__()
        self.topics = AdminClient(self.client())
        return self

    def __exit__(self, *failure):
        del self.topics
        super().__exit__(*failure)

    def client(self, way=None):
        """librdkafka's settings, with a new client id."""
        way = way or self.scram
        own = {"bootstrap.servers": way.address, "client.id": new_name("client"), "log_level": 2}
        return way.librdkafka() | own

    def producer(self, more=None, way=None):
        return Producer(self.client(way) | {"enable.idempotence": True} | (more or {}))

    def consumer(self, more=None):
        own = {"group.id": new_name("group"), "auto.offset.reset": "earliest", "check.crcs": True}
        return Consumer(self.client() | own | {"enable.auto.commit": False} | (more or {}))

    def create_topic(self, name, partitions=1, settings=None):
        new = NewTopic(name, partitions, config=settings or {})
        self.topics.create_topics([new])[name].result(TIMEOUT_S)

    def delete_topic(self, name):
        self.topics.delete_topics([name])[name].result(TIMEOUT_S)

    @contextlib.contextmanager
    def passing_topic(self, kind, partitions=1, settings=None):
        name = new_name(kind, 200)
        self.create_topic(name, partitions, {"retention.ms": -1} | (settings or {}))
        yield name
        self.delete_topic(name)

    def reader(self, topic, partitions=1):
        consumer = self.consumer()
        consumer.assign([TopicPartition(topic, index, 0) for index in range(partitions)])
        return contextlib.closing(consumer)


class Site(Node):
    def __init__(self, home, centre):
        self.centre = centre
        self.doors = dict(zip((*DOORS, "metrics"), free_addresses(len(DOORS) + 1), strict=True))
        login = f'tls_cert = "{home}/broker.crt"\ntls_key = "{home}/broker.key"\nsasl = ["PLAIN"]'
        more = SITE.format(home=home, centre=centre.scram, login=login, **self.doors)
        for door in DOORS:
            more += f'[[listener]]\naddress = "{self.doors[door]}"\nprotocol = "{door}"\n'
            more += "" if door == "syslog" else login + "\n"
        super().__init__(home, 3, more)
        (home / "uplink.password").write_text(centre.password)

    def port(self, door):
        return int(self.doors[door].rpartition(":")[2])


def send(producer, topic, values, partitions=1, keys=None):
    """Returns once all are acknowledged."""
    errors = []
    # Else it learns of a new topic up to a second later.
    producer.list_topics(topic, TIMEOUT_S)
    for index, (value, key) in enumerate(zip(values, keys or itertools.repeat(None), strict=False)):
        producer.produce(
            topic, value, key, index % partitions, on_delivery=lambda error, _: errors.append(error)
        )
    assert producer.flush(TIMEOUT_S) == 0
    for error in filter(None, errors):
        raise KafkaException(error)


def receive(count, *consumers):
    """The next messages of these consumers together."""
    messages, deadline = [], time.monotonic() + TIMEOUT_S
    while len(messages) < count:
        assert time.monotonic() < deadline, f"{len(messages)} of {count} records arrived"
        for consumer in consumers:
            messages += consumer.consume(max(1, count - len(messages)), 0.2)
    for error in filter(None, (message.error() for message in messages)):
        raise KafkaException(error)
    return messages


def expect(consumer, values, partitions=1):
    """The next records are what `send` sent, once each and in the order of their partition."""
    messages = receive(len(values), consumer)
    for index in range(partitions):
        found = [message.value() for message in messages if message.partition() == index]
        assert found == values[index::partitions]


def new_values(count, length=1000):
    return [new_name("value", length).encode() for _ in range(count)]
