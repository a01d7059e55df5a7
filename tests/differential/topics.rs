//! Creating, describing, growing and deleting topics.

use kafka_protocol::messages::create_partitions_request::*;
use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;

use crate::side::*;

pub fn metadata(s: &mut Side) {
    let (topic, missing) = (s.topic("t", &[]), s.missing_topic());
    let named = |names: &[&TopicName]| {
        let one = |name: &&TopicName| new!(MetadataRequestTopic, name = Some((*name).clone()));
        new!(MetadataRequest, topics = Some(names.iter().map(one).collect()))
    };
    let one = named(&[&topic.name]);
    s.ask("one", &one);
    s.ask("twice", &named(&[&topic.name, &topic.name]));
    s.ask("topic operations", &with!(one, include_topic_authorized_operations = true));
    s.ask("cluster operations", &with!(one, include_cluster_authorized_operations = true));
    for (case, topics) in [("null list", None), ("empty list", Some(vec![]))] {
        s.ask_then(case, &with!(one, topics = topics), |s, answer| {
            answer.topics.retain(|topic| topic.name.as_ref().is_some_and(|name| s.is_own()(name)));
        });
    }
    let offsets = TopicName(text("__consumer_offsets"));
    for (case, name) in [("missing", &missing.name), ("bad name", &s.name("a b"))] {
        s.ask(case, &with!(named(&[name]), allow_auto_topic_creation = false));
    }
    let request = with!(named(&[&offsets]), allow_auto_topic_creation = false);
    s.ask_then("offsets topic", &request, |s, answer| {
        answer.topics[0].partitions.clear();
        s.alias(answer.topics[0].topic_id, "offsets");
    });
    for (case, id) in [("by id", topic.id), ("missing id", missing.id)] {
        let by_id = new!(MetadataRequestTopic, topic_id = id, name = None);
        if s.version >= 10 {
            s.ask(case, &with!(one, topics = Some(vec![by_id])));
        }
    }
    s.ask("creates a bad name", &named(&[&s.name("a b")]));
    s.ask("creates", &named(&[&s.name("new")]));
}

pub fn describe_topic_partitions(s: &mut Side) {
    let (a, b) = (s.topic("a", &[]).name, s.topic("b", &[]).name);
    let named = |names: &[&TopicName]| {
        let topics = names.iter().map(|name| new!(TopicRequest, name = (*name).clone()));
        new!(DescribeTopicPartitionsRequest, topics = topics.collect())
    };
    let both = named(&[&b, &a]);
    s.ask("both", &both);
    s.ask("missing", &named(&[&s.name("missing"), &s.name("a b")]));
    for limit in 0..4 {
        s.ask(&format!("limit {limit}"), &with!(both, response_partition_limit = limit));
    }
    for (case, name, index) in [
        ("cursor", &a, 1),
        ("cursor past", &a, 7),
        ("negative", &a, -1),
        ("stray", &s.name("c"), 0),
    ] {
        let cursor = new!(Cursor, topic_name = name.clone(), partition_index = index);
        s.ask(case, &with!(both, cursor = Some(cursor)));
    }
}

pub fn create_topics(s: &mut Side) {
    let placed = |index, broker| {
        let ids = vec![BrokerId(broker)];
        vec![new!(CreatableReplicaAssignment, partition_index = index, broker_ids = ids)]
    };
    let counted = new_topic("", 2, &[]);
    let unsaid = with!(counted, num_partitions = -1, replication_factor = -1);
    let set = |name, value| new_topic("", 1, &[(name, value)]);
    s.topic("exists", &[]);
    s.topic("colliding.name", &[]);
    let request = |topics| new!(CreateTopicsRequest, topics = topics, timeout_ms = TIMEOUT_MS);
    for (case, topic) in [
        ("plain", counted.clone()),
        ("defaults", unsaid.clone()),
        ("exists", counted.clone()),
        ("colliding_name", counted.clone()),
        ("bad name", counted.clone()),
        ("no-partitions", with!(counted, num_partitions = 0)),
        ("no-replicas", with!(counted, replication_factor = 0)),
        ("three-replicas", with!(counted, replication_factor = 3)),
        ("placed", with!(unsaid, assignments = placed(0, 1))),
        ("placed-elsewhere", with!(unsaid, assignments = placed(0, 2))),
        ("placed-with-gap", with!(unsaid, assignments = placed(1, 1))),
        ("placed-and-counted", with!(counted, assignments = placed(0, 1))),
        ("setting", set("retention.ms", "1000")),
        ("unknown-setting", set("no.such", "1")),
        ("bad-setting", set("retention.ms", "soon")),
    ] {
        let request = request(vec![with!(topic, name = s.name(case))]);
        s.ask_then(case, &request, |s, answer| s.alias(answer.topics[0].topic_id, "new"));
    }
    let topic = with!(counted, name = s.name("unmade"));
    s.ask("twice", &request(vec![topic.clone(), topic.clone()]));
    let dry = with!(request(vec![topic]), validate_only = true);
    s.ask_then("dry run", &dry, |s, answer| s.alias(answer.topics[0].topic_id, "new"));
    s.ask("no topics", &request(vec![]));
}

pub fn delete_topics(s: &mut Side) {
    let (a, b, missing) = (s.topic("a", &[]), s.topic("b", &[]), s.missing_topic());
    let empty = new!(DeleteTopicsRequest, timeout_ms = TIMEOUT_MS);
    for (case, names) in [
        ("twice", vec![a.name.clone(), a.name.clone()]),
        ("by name", vec![a.name, missing.name]),
        ("bad name", vec![s.name("a b")]),
        ("no topics", vec![]),
    ] {
        let states = names.iter().map(|name| new!(DeleteTopicState, name = Some(name.clone())));
        match s.version {
            ..6 => s.ask(case, &with!(empty, topic_names = names)),
            _ => s.ask(case, &with!(empty, topics = states.collect())),
        }
    }
    for (case, name, id) in [
        ("name and id", Some(b.name), b.id),
        ("neither", None, Uuid::nil()),
        ("missing id", None, missing.id),
        ("by id", None, b.id),
    ] {
        s.ask(
            case,
            &with!(empty, topics = vec![new!(DeleteTopicState, name = name, topic_id = id)]),
        );
    }
}

pub fn create_partitions(s: &mut Side) {
    let name = s.topic("t", &[]).name;
    let topic = new!(CreatePartitionsTopic, name = name, count = 3, assignments = None);
    let on = |brokers: &[i32]| {
        let one = |&id| new!(CreatePartitionsAssignment, broker_ids = vec![BrokerId(id)]);
        Some(brokers.iter().map(one).collect())
    };
    let request = |topics| new!(CreatePartitionsRequest, topics = topics, timeout_ms = TIMEOUT_MS);
    s.ask("dry run", &with!(request(vec![topic.clone()]), validate_only = true));
    s.ask("twice", &request(vec![topic.clone(), topic.clone()]));
    for (case, topic) in [
        ("fewer", with!(topic, count = 1)),
        ("as many", with!(topic, count = 2)),
        ("missing", with!(topic, name = s.name("missing"))),
        ("placed elsewhere", with!(topic, assignments = on(&[2]))),
        ("too many placed", with!(topic, assignments = on(&[1, 1]))),
        ("placed", with!(topic, assignments = on(&[1]))),
        ("more", with!(topic, count = 5)),
    ] {
        s.ask(case, &request(vec![topic]));
    }
}
