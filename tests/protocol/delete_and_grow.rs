//! DeleteTopics and CreatePartitions.

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::batches::Producer;
use crate::peer::*;

/// For version 6.
fn delete_by(targets: &[(Option<&Topic>, Uuid)]) -> DeleteTopicsRequest {
    let state = |(named, id): &(Option<&Topic>, Uuid)| {
        DeleteTopicState::default().with_name(named.map(|t| t.name.clone())).with_topic_id(*id)
    };
    delete_request(vec![]).with_topics(targets.iter().map(state).collect())
}

fn delete_errors(
    c: &mut Connection,
    version: i16,
    request: &DeleteTopicsRequest,
) -> Vec<Option<ResponseError>> {
    c.call(version, request).responses.iter().map(|result| error(result.error_code)).collect()
}

#[test]
fn a_topic_is_deleted_once_at_every_version() {
    let (peer, mut c) = Peer::start();
    for version in versions::<DeleteTopicsRequest>() {
        let topic = peer.topic(2);
        let (request, id) = match version {
            6 => (delete_by(&[(Some(&topic), Uuid::nil())]), topic.id),
            _ => (delete_request(vec![topic.name.clone()]), Uuid::nil()),
        };
        let result = c.call(version, &request).responses.remove(0);
        assert_eq!(
            (error(result.error_code), result.name.as_ref(), result.topic_id),
            (None, Some(&topic.name), id)
        );
        c.await_partitions(&topic.name, 0);
        assert_eq!(delete_errors(&mut c, version, &request), [Some(UnknownTopicOrPartition)]);
    }
    let illegal = delete_request(vec![topic_name("a/b")]);
    assert_eq!(delete_errors(&mut c, 5, &illegal), [Some(UnknownTopicOrPartition)]);
}

#[test]
fn a_topic_is_deleted_by_id() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    for (expected, name) in [(None, Some(topic.name.clone())), (Some(UnknownTopicId), None)] {
        let result = c.call(6, &delete_by(&[(None, topic.id)])).responses.remove(0);
        assert_eq!(
            (error(result.error_code), result.name, result.topic_id),
            (expected, name, topic.id)
        );
    }
}

#[test]
fn an_ambiguous_or_repeated_deletion_is_refused() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let (by_name, by_id) = ((Some(&topic), Uuid::nil()), (None, topic.id));
    let requests: [&[_]; 5] = [
        &[(None, Uuid::nil())],
        &[(Some(&topic), topic.id)],
        &[by_name, by_name],
        &[by_id, by_id],
        &[by_name, by_id],
    ];
    for targets in requests {
        assert_eq!(
            delete_errors(&mut c, 6, &delete_by(targets)),
            [Some(InvalidRequest)],
            "{targets:?}"
        );
    }
    assert_eq!(c.produce(&topic, 0, batch(&["still here"])), 0);
}

#[test]
fn a_topic_created_again_has_a_new_id_and_nothing_of_the_old_one() {
    let (peer, mut c) = Peer::start();
    let old = peer.topic(2);
    let producer = Producer::new(&mut c);
    c.produce(&old, 0, batch(&["old"]));
    assert_eq!(producer.send(&mut c, &old, 0, 2), Ok(1));
    c.delete_topic(&old);

    let new = c.create_topic(&old.name, 1, &[]);
    assert_ne!(new.id, old.id);
    assert_eq!(c.fetch_all(&new, 0), []);
    assert_eq!(producer.send(&mut c, &new, 0, 2), Ok(0));
    assert_eq!(error(c.fetch(&new, 1, 0).error_code), Some(UnknownTopicOrPartition));
    let stale = c.call(13, &fetch_request(&old, &[(0, 0)]));
    assert_eq!(error(stale.responses[0].partitions[0].error_code), Some(UnknownTopicId));
    let stale = c.call(13, &produce_request(&old, &[(0, batch(&["stale"]))]));
    assert_eq!(error(stale.responses[0].partition_responses[0].error_code), Some(UnknownTopicId));
}

pub fn growth(topic: &Topic, count: i32, nodes: Option<&[&[i32]]>) -> CreatePartitionsTopic {
    let assignment = |nodes: &&[i32]| {
        CreatePartitionsAssignment::default()
            .with_broker_ids(nodes.iter().copied().map(BrokerId).collect())
    };
    CreatePartitionsTopic::default()
        .with_name(topic.name.clone())
        .with_count(count)
        .with_assignments(nodes.map(|nodes| nodes.iter().map(assignment).collect()))
}

pub fn grow_request(topics: Vec<CreatePartitionsTopic>) -> CreatePartitionsRequest {
    CreatePartitionsRequest::default().with_topics(topics).with_timeout_ms(30_000)
}

#[test]
fn a_topic_grows_at_every_version_and_keeps_its_records() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    c.produce(&topic, 0, batch(&["before"]));
    for version in versions::<CreatePartitionsRequest>() {
        let count = i32::from(version) + 2;
        let nodes: Option<&[&[i32]]> = if version % 2 == 0 { Some(&[&[1]]) } else { None };
        // Were the validation to change anything, the second request would fail.
        for validate_only in [true, false] {
            let request =
                grow_request(vec![growth(&topic, count, nodes)]).with_validate_only(validate_only);
            let result = c.call(version, &request).results.remove(0);
            assert_eq!(
                (&result.name, error(result.error_code), result.error_message),
                (&topic.name, None, None)
            );
        }
        c.await_partitions(&topic.name, count as usize);
        wait_for(|| c.fetch(&topic, count - 1, 0).error_code == 0);
        assert_eq!(c.produce(&topic, count - 1, batch(&["after"])), 0);
    }
    assert_eq!(texts(c.fetch_all(&topic, 0)), ["before"]);
}

#[test]
fn a_wrong_growth_gets_its_code_at_every_version() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    let cases = [
        (vec![growth(&peer.missing_topic(), 3, None)], UnknownTopicOrPartition),
        (vec![growth(&topic, 2, None)], InvalidPartitions),
        (vec![growth(&topic, 1, None)], InvalidPartitions),
        (vec![growth(&topic, -1, None)], InvalidPartitions),
        (vec![growth(&topic, 3, Some(&[]))], InvalidReplicaAssignment),
        (vec![growth(&topic, 3, Some(&[&[1], &[1]]))], InvalidReplicaAssignment),
        (vec![growth(&topic, 3, Some(&[&[2]]))], InvalidReplicaAssignment),
        (vec![growth(&topic, 3, Some(&[&[]]))], InvalidReplicaAssignment),
        (vec![growth(&topic, 3, None), growth(&topic, 4, None)], InvalidRequest),
    ];
    for version in versions::<CreatePartitionsRequest>() {
        for (topics, expected) in &cases {
            let results = c.call(version, &grow_request(topics.clone())).results;
            let errors: Vec<_> = results.iter().map(|result| error(result.error_code)).collect();
            assert_eq!(errors, [Some(*expected)], "{topics:?}");
        }
    }
    assert_eq!(c.describe(&topic.name).partitions.len(), 2);
}

#[test]
fn growth_stops_at_the_partition_limit() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let result = c.call(3, &grow_request(vec![growth(&topic, i32::MAX, None)])).results.remove(0);
    assert_eq!(error(result.error_code), Some(PolicyViolation));
    assert!(result.error_message.unwrap().contains("limits.partitions"));
}
