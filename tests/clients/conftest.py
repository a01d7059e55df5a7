"""One broker and one process of each client serve the whole run; each test has its own topic."""

import contextlib
import os
import uuid

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

from clients import ClientError, Confluent, Driven, Kcat
from processes import CACHE, JAVA, TIMEOUT_S, Weirlog, apache_kafka, wait_for

OTHER_BROKER = os.environ.get("KAFKA_BOOTSTRAP")
# Kafka deletes records by their own times. A test whose records are too old then fails in every
# run, not only in one that meets a check.
EAGER_RETENTION = {"log.initial.task.delay.ms": 0, "log.retention.check.interval.ms": 100}


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The address of an Apache Kafka, to compare weirlog with."""
    if running := os.environ.get("KAFKA_ORACLE"):
        yield running
    else:
        with apache_kafka(tmp_path_factory.mktemp("kafka"), EAGER_RETENTION) as address:
            yield address


@pytest.fixture(scope="session")
def bootstrap(tmp_path_factory):
    if OTHER_BROKER:
        yield OTHER_BROKER
    else:
        with Weirlog(tmp_path_factory.mktemp("data")) as broker:
            yield broker.address


@pytest.fixture
def own_broker(tmp_path_factory):
    """A broker that the test may stop."""
    if OTHER_BROKER:
        pytest.skip("needs weirlog's process and files")
    with Weirlog(tmp_path_factory.mktemp("data")) as broker:
        yield broker


@pytest.fixture(scope="session")
def java(bootstrap):
    with contextlib.closing(Driven([*JAVA, "Driver"], bootstrap)) as client:
        yield client


@pytest.fixture(scope="session")
def clients(bootstrap, java):
    with contextlib.closing(Driven([CACHE / "franz"], bootstrap)) as franz:
        yield {
            "java": java,
            "kcat": Kcat(bootstrap),
            "confluent": Confluent(bootstrap),
            "franz": franz,
        }


@pytest.fixture(params=["java", "kcat", "confluent", "franz"])
def client(request, clients):
    return clients[request.param]


@pytest.fixture(scope="session")
def admin(bootstrap):
    return AdminClient({"bootstrap.servers": bootstrap})


@pytest.fixture
def topic(admin):
    """The name of a topic that does not exist yet."""
    name = f"clients-{uuid.uuid4().hex}"
    yield name
    # A broker that outlives the run is left as it was found.
    if OTHER_BROKER:
        with contextlib.suppress(KafkaException):
            admin.delete_topics([name])[name].result(TIMEOUT_S)


@pytest.fixture
def create_topic(admin, java, topic):
    def has_leader():
        with contextlib.suppress(ClientError):
            return java.call("list_offsets", topic=topic)

    def create(partitions=1, settings=None):
        new = NewTopic(topic, partitions, 1, config=settings or {})
        admin.create_topics([new])[topic].result(TIMEOUT_S)
        # Apache Kafka answers before it serves the topic.
        wait_for(has_leader)

    return create
