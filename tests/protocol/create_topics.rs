//! CreateTopics.

use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest};

use crate::peer::*;

fn request(topics: Vec<CreatableTopic>) -> CreateTopicsRequest {
    CreateTopicsRequest::default().with_topics(topics)
}

fn create(c: &mut Connection, version: i16, topic: CreatableTopic) -> CreatableTopicResult {
    c.call(version, &request(vec![topic])).topics.remove(0)
}

fn assigned(name: &str, assignments: &[(i32, &[i32])]) -> CreatableTopic {
    let assignment = |&(index, nodes): &(i32, &[i32])| {
        let nodes = nodes.iter().copied().map(BrokerId).collect();
        CreatableReplicaAssignment::default().with_partition_index(index).with_broker_ids(nodes)
    };
    let topic = new_topic(name, -1, &[]).with_replication_factor(-1);
    topic.with_assignments(assignments.iter().map(assignment).collect())
}

#[test]
fn a_topic_is_created_once_at_every_version() {
    let (peer, mut c) = Peer::start();
    for version in versions::<CreateTopicsRequest>() {
        let name = peer.name();
        let created = create(&mut c, version, new_topic(&name, 2, &[]));
        assert_eq!(
            (created.name.as_str(), error(created.error_code), created.error_message),
            (&*name, None, None)
        );
        let counts = (created.num_partitions, created.replication_factor);
        assert_eq!(counts, if version >= 5 { (2, 1) } else { (-1, -1) });
        c.await_partitions(&name, 2);
        let id = c.describe(&name).topic_id;
        assert!(!id.is_nil() && (created.topic_id == id) == (version >= 7));

        let again = create(&mut c, version, new_topic(&name, 1, &[]));
        assert_eq!(error(again.error_code), Some(TopicAlreadyExists));
        assert_eq!(
            again.error_message.unwrap().as_str(),
            format!("Topic '{name}' already exists.")
        );
        assert_eq!(
            (again.num_partitions, again.replication_factor, again.topic_id.is_nil()),
            (-1, -1, true)
        );
    }
}

#[test]
fn the_reply_lists_every_setting_with_its_source() {
    let (peer, mut c) = Peer::start();
    for version in 5..=7 {
        let topic = new_topic(&peer.name(), 1, &[("max.message.bytes", "5000")]);
        let settings = create(&mut c, version, topic).configs.unwrap();
        let find = |name: &str| {
            let setting = settings.iter().find(|setting| setting.name.as_str() == name).unwrap();
            (
                setting.value.as_deref(),
                setting.config_source,
                setting.read_only,
                setting.is_sensitive,
            )
        };
        assert_eq!(find("max.message.bytes"), (Some("5000"), 1, false, false));
        assert_eq!(find("cleanup.policy"), (Some("delete"), 5, false, false));
        assert!(settings.len() >= 30, "{settings:?}");
    }
}

#[test]
fn counts_come_from_the_defaults_or_from_an_assignment() {
    let (peer, mut c) = Peer::start();
    for (assignments, partitions) in [(&[][..], 1), (&[(1, &[1][..]), (0, &[1])], 2)] {
        let created = create(&mut c, 7, assigned(&peer.name(), assignments));
        assert_eq!(
            (error(created.error_code), created.num_partitions, created.replication_factor),
            (None, partitions, 1)
        );
    }
}

#[test]
fn validation_alone_creates_nothing() {
    let (peer, mut c) = Peer::start();
    let name = peer.name();
    let mut validate = |partitions| {
        let request = request(vec![new_topic(&name, partitions, &[])]).with_validate_only(true);
        let result = c.call(7, &request).topics.remove(0);
        (error(result.error_code), result.num_partitions)
    };
    assert_eq!([validate(3), validate(0)], [(None, 3), (Some(InvalidPartitions), -1)]);
    c.create_topic(&name, 1, &[]);
}

#[test]
fn a_wrong_topic_gets_its_code_and_a_message_at_every_version() {
    let (peer, mut c) = Peer::start();
    let name = &peer.name();
    let dotted = peer.name_ending(".x");
    c.create_topic(&dotted, 1, &[]);
    let mut valueless = new_topic(name, 1, &[("retention.ms", "")]);
    valueless.configs[0].value = None;
    let cases = [
        (new_topic("", 1, &[]), InvalidTopicException),
        (new_topic("..", 1, &[]), InvalidTopicException),
        (new_topic("a b", 1, &[]), InvalidTopicException),
        (new_topic(&"x".repeat(250), 1, &[]), InvalidTopicException),
        (new_topic(&dotted.replace('.', "_"), 1, &[]), InvalidTopicException),
        (new_topic(name, 0, &[]), InvalidPartitions),
        (new_topic(name, -2, &[]), InvalidPartitions),
        (new_topic(name, 1_000_000, &[]), PolicyViolation),
        (new_topic(name, 1, &[]).with_replication_factor(0), InvalidReplicationFactor),
        (new_topic(name, 1, &[]).with_replication_factor(-2), InvalidReplicationFactor),
        (new_topic(name, 1, &[("no.such.setting", "1")]), InvalidConfig),
        (new_topic(name, 1, &[("retention.ms", "soon")]), InvalidConfig),
        (new_topic(name, 1, &[("cleanup.policy", "shred")]), InvalidConfig),
        (valueless, InvalidConfig),
        (assigned(name, &[(0, &[2])]), InvalidReplicaAssignment),
        (assigned(name, &[(0, &[])]), InvalidReplicaAssignment),
        (assigned(name, &[(0, &[1, 1])]), InvalidReplicaAssignment),
        (assigned(name, &[(1, &[1])]), InvalidReplicaAssignment),
        (assigned(name, &[(0, &[1]), (0, &[1])]), InvalidReplicaAssignment),
        (assigned(name, &[(0, &[1])]).with_num_partitions(1), InvalidRequest),
        (assigned(name, &[(0, &[1])]).with_replication_factor(1), InvalidRequest),
    ];
    for version in versions::<CreateTopicsRequest>() {
        for (topic, expected) in &cases {
            let result = create(&mut c, version, topic.clone());
            assert_eq!(error(result.error_code), Some(*expected), "v{version} {topic:?}");
            assert!(!result.error_message.unwrap().is_empty());
        }
    }
    assert_eq!(error(c.describe(name).error_code), Some(UnknownTopicOrPartition));
}

#[test]
fn each_topic_of_a_request_has_its_own_outcome_and_a_duplicate_has_one() {
    let (peer, mut c) = Peer::start();
    let [twice, good, bad] = [peer.name(), peer.name(), peer.name()];
    let topics =
        [(&twice, 1), (&bad, 0), (&good, 1), (&twice, 2)].map(|(name, n)| new_topic(name, n, &[]));
    let mut results = c.call(7, &request(topics.into())).topics;
    results.sort_by_key(|result| result.name.clone());
    let errors: Vec<_> = results.iter().map(|result| error(result.error_code)).collect();
    assert_eq!(errors, [Some(InvalidRequest), None, Some(InvalidPartitions)]);
    c.await_partitions(&good, 1);
    assert!(c.describe(&twice).partitions.is_empty());
}

#[test]
fn a_replication_factor_above_the_number_of_brokers_is_accepted() {
    let Some(broker) = own_broker("") else { return };
    let created =
        create(&mut broker.connect(), 7, new_topic("t", 1, &[]).with_replication_factor(3));
    assert_eq!((error(created.error_code), created.replication_factor), (None, 3));
}

#[test]
fn a_message_that_quotes_a_long_setting_still_fits_the_reply() {
    let Some(broker) = own_broker("") else { return };
    let long = "é".repeat(16_383);
    let result = create(&mut broker.connect(), 2, new_topic("t", 1, &[(&long, &long)]));
    assert_eq!(error(result.error_code), Some(InvalidConfig));
}

#[test]
fn one_request_creates_at_most_ten_thousand_topics() {
    let Some(broker) = own_broker("") else { return };
    let topics = (0..=10_000).map(|n| new_topic(&n.to_string(), 1, &[])).collect();
    let results = broker.connect().call(7, &request(topics)).topics;
    assert_eq!(
        results.iter().filter(|r| error(r.error_code) == Some(PolicyViolation)).count(),
        10_001
    );
}
