"""Topics and the cluster, through the Java Admin client and kcat."""

import json

import pytest

from clients import ClientError
from processes import wait_for
from records import START_MS, Record


def describe_with(java, topic, partitions):
    """Waits for that many partitions, since Apache Kafka applies a change after answering."""

    def described():
        if topic in java.call("list_topics"):
            description = java.call("describe_topic", topic=topic)
            return len(description["partitions"]) == partitions and description

    return wait_for(described)


def test_the_cluster_is_one_node_that_is_its_own_controller(bootstrap, java):
    cluster = java.call("describe_cluster")
    assert cluster["nodes"] == [{"id": 1, "address": bootstrap}]
    assert cluster["controller"] == 1
    assert len(cluster["id"]) == 22


def test_kcat_lists_the_broker_and_the_topic(bootstrap, clients, topic, create_topic):
    create_topic(partitions=3)
    listing = json.loads(clients["kcat"].run("-L", "-J"))
    assert listing["brokers"] == [{"id": 1, "name": bootstrap}]
    (partitions,) = (one["partitions"] for one in listing["topics"] if one["topic"] == topic)
    assert [(one["partition"], one["leader"]) for one in partitions] == [(0, 1), (1, 1), (2, 1)]


def test_a_topic_is_created_grown_deleted_and_created_anew(java, topic):
    java.call("create_topic", topic=topic, partitions=2)
    first = describe_with(java, topic, 2)
    assert first["partitions"] == [
        {"index": index, "leader": 1, "replicas": [1], "in_sync": [1]} for index in range(2)
    ]
    with pytest.raises(ClientError, match="TopicExistsException"):
        java.call("create_topic", topic=topic, partitions=2)

    java.call("grow_topic", topic=topic, partitions=5)
    assert describe_with(java, topic, 5)["id"] == first["id"]
    with pytest.raises(ClientError, match="InvalidPartitionsException"):
        java.call("grow_topic", topic=topic, partitions=4)
    assert java.produce(topic, [Record(b"old"), Record(b"old", partition=4)]) == [0, 0]

    java.call("delete_topic", topic=topic)
    wait_for(lambda: topic not in java.call("list_topics"))
    for action in ("describe_topic", "delete_topic"):
        with pytest.raises(ClientError, match="UnknownTopicOrPartitionException"):
            java.call(action, topic=topic)

    java.call("create_topic", topic=topic, partitions=1)
    assert describe_with(java, topic, 1)["id"] != first["id"]
    assert java.consume(topic) == []


def test_a_new_topic_reports_all_of_its_settings(java, topic):
    given = {"retention.ms": "60000"}
    reported = java.call("create_topic", topic=topic, partitions=1, settings=given)
    expected = given | {"cleanup.policy": "delete", "max.message.bytes": "1048588"}
    assert expected.items() <= reported.items()
    assert len(reported) == 37


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"topic": "no spaces"}, "InvalidTopicException"),
        ({"partitions": 0}, "InvalidPartitionsException"),
        ({"settings": {"retention.sm": "1"}}, "InvalidConfigurationException.*retention.sm"),
        ({"settings": {"retention.ms": "7d"}}, "InvalidConfigurationException.*retention.ms"),
    ],
)
def test_a_bad_topic_is_refused(java, topic, change, error):
    request = {"topic": topic, "partitions": 1} | change
    with pytest.raises(ClientError, match=error):
        java.call("create_topic", **request)
    assert request["topic"] not in java.call("list_topics")


def test_the_ends_and_the_newest_record_are_listed(java, topic, create_topic):
    create_topic()
    empty = {"earliest": [0, -1], "latest": [0, -1], "newest": [-1, -1]}
    assert java.call("list_offsets", topic=topic) == empty
    java.produce(topic, [Record(b"x", timestamp=START_MS + ms) for ms in (1, 9, 5)])
    filled = empty | {"latest": [3, -1], "newest": [1, START_MS + 9]}
    assert java.call("list_offsets", topic=topic) == filled
