//! Metadata and DescribeTopicPartitions.

use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::peer::*;

const TOPIC_OPERATIONS: i32 = 0xdf8;

fn creating(names: &[&str]) -> MetadataRequest {
    metadata_request(names).with_allow_auto_topic_creation(true)
}

fn by_ids(ids: &[Uuid]) -> MetadataRequest {
    let topic = |&id| MetadataRequestTopic::default().with_topic_id(id).with_name(None);
    MetadataRequest::default().with_topics(Some(ids.iter().map(topic).collect()))
}

#[test]
fn a_topic_is_described_at_every_version() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(3);
    for version in versions::<MetadataRequest>() {
        let mut response = c.call(version, &creating(&[&topic.name]));
        let [broker] = &response.brokers[..] else { panic!("{response:?}") };
        assert_eq!((broker.node_id.0, &broker.rack), (1, &None));
        assert_eq!(format!("{}:{}", broker.host, broker.port), peer.address());
        assert_eq!(response.controller_id.0, if version >= 1 { 1 } else { -1 });
        assert_eq!(response.cluster_id.is_some_and(|id| id.len() == 22), version >= 2);
        assert_eq!((response.error_code, response.cluster_authorized_operations), (0, i32::MIN));

        let [described] = &mut response.topics[..] else { panic!("not one topic") };
        assert_eq!(
            (error(described.error_code), described.name.as_ref()),
            (None, Some(&topic.name))
        );
        assert_eq!(described.topic_id, if version >= 10 { topic.id } else { Uuid::nil() });
        assert_eq!(
            (described.is_internal, described.topic_authorized_operations),
            (false, i32::MIN)
        );
        described.partitions.sort_by_key(|partition| partition.partition_index);
        assert_eq!(described.partitions.len(), 3);
        for (index, p) in (0..).zip(&described.partitions) {
            assert_eq!((p.partition_index, p.error_code, p.leader_id.0), (index, 0, 1));
            assert_eq!([&p.replica_nodes, &p.isr_nodes], [&[BrokerId(1)]; 2]);
            assert_eq!((p.leader_epoch >= 0, p.offline_replicas.len()), (version >= 7, 0));
        }
    }
}

#[test]
fn a_null_list_means_all_topics_and_an_empty_one_only_at_version_zero() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let lists = |r: MetadataResponse| r.topics.iter().any(|t| t.name.as_ref() == Some(&topic.name));
    assert!(lists(c.call(0, &creating(&[]))));
    for version in versions::<MetadataRequest>().skip(1) {
        assert!(c.call(version, &creating(&[])).topics.is_empty());
        assert!(lists(c.call(version, &creating(&[]).with_topics(None))));
    }
}

#[test]
fn a_topic_is_created_only_when_the_request_allows_it() {
    let (peer, mut c) = Peer::start();
    let refused = peer.name();
    for version in versions::<MetadataRequest>() {
        if version >= 4 {
            let topic = &c.call(version, &metadata_request(&[&refused])).topics[0];
            assert_eq!(
                (error(topic.error_code), topic.topic_id),
                (Some(UnknownTopicOrPartition), Uuid::nil())
            );
        }
        let name = peer.name();
        c.call(version, &creating(&[&name]));
        c.await_partitions(&name, 1);
    }
    assert_eq!(error(c.describe(&refused).error_code), Some(UnknownTopicOrPartition));
}

#[test]
fn the_reply_that_creates_a_topic_describes_it_to_every_racing_client() {
    let Some(broker) = own_broker("[topic_defaults]\npartitions = 3\n") else { return };
    let mut clients: Vec<_> = (0..8).map(|_| broker.connect()).collect();
    clients.iter_mut().for_each(|c| c.send(12, &creating(&["raced", "raced"])));
    let replies: Vec<_> =
        clients.iter_mut().map(|c| c.receive::<MetadataRequest>().topics).collect();
    assert_eq!((replies[0].len(), replies[0][0].partitions.len()), (1, 3));
    assert!(replies.iter().all(|topics| *topics == replies[0]), "{replies:?}");
}

#[test]
fn auto_creation_obeys_the_configuration() {
    for (config, expected) in [
        ("[topic_defaults]\nauto_create = false\n", UnknownTopicOrPartition),
        ("[limits]\npartitions = 100\n[topic_defaults]\npartitions = 60\n", PolicyViolation),
    ] {
        let Some(broker) = own_broker(config) else { return };
        let response = broker.connect().call(12, &creating(&["a", "b"]));
        assert_eq!(error(response.topics[1].error_code), Some(expected));
    }
}

#[test]
fn an_illegal_name_is_refused_with_or_without_auto_creation() {
    let (_peer, mut c) = Peer::start();
    for name in ["", ".", "..", "a/b", "é", &"x".repeat(250)] {
        for (version, request) in [(0, creating(&[name])), (12, metadata_request(&[name]))] {
            let topic = &c.call(version, &request).topics[0];
            assert_eq!(
                (error(topic.error_code), &topic.name),
                (Some(InvalidTopicException), &Some(topic_name(name)))
            );
        }
    }
}

#[test]
fn a_topic_named_many_times_is_described_once() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    assert_eq!(c.call(12, &metadata_request(&[topic.name.as_str(); 1000])).topics.len(), 1);
    assert_eq!(c.call(12, &by_ids(&[topic.id; 1000])).topics.len(), 1);
    assert_eq!(c.call(0, &pages(&[topic.name.as_str(); 1000], 2000, None)).topics.len(), 1);
}

#[test]
fn topics_are_found_by_id_from_version_twelve() {
    let (peer, mut c) = Peer::start();
    let (topic, other, unknown) = (peer.topic(1), peer.topic(1), Uuid::new_v4());
    for version in 12..=13 {
        let found = &c.call(version, &by_ids(&[topic.id])).topics[0];
        assert_eq!((found.name.as_ref(), found.partitions.len()), (Some(&topic.name), 1));
        let lost = &c.call(version, &by_ids(&[unknown])).topics[0];
        assert_eq!(
            (error(lost.error_code), &lost.name, lost.topic_id),
            (Some(UnknownTopicId), &None, unknown)
        );

        let mut mixed = by_ids(&[topic.id]);
        mixed.topics.as_mut().unwrap().extend(metadata_request(&[&other.name]).topics.unwrap());
        let listed: Vec<_> = c.call(version, &mixed).topics.iter().map(|t| t.topic_id).collect();
        assert_eq!(listed, [topic.id]);
    }
    for version in 10..=11 {
        let refused = &c.call(version, &by_ids(&[topic.id])).topics[0];
        assert_eq!(
            (error(refused.error_code), &refused.name),
            (Some(InvalidRequest), &Some(topic_name("")))
        );
    }
}

#[test]
fn a_topic_with_neither_name_nor_id_is_an_invalid_request() {
    let Some(broker) = own_broker("") else { return };
    for version in 10..=13 {
        let response = broker.connect().call(version, &by_ids(&[Uuid::nil()]));
        assert_eq!(error(response.topics[0].error_code), Some(InvalidRequest));
    }
}

#[test]
fn authorized_operations_come_when_asked_for() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(1), peer.name());
    for version in 8..=13 {
        let request = metadata_request(&[&topic.name, &missing])
            .with_include_topic_authorized_operations(true)
            .with_include_cluster_authorized_operations(version <= 10);
        let response = c.call(version, &request);
        let operations: Vec<_> =
            response.topics.iter().map(|t| t.topic_authorized_operations).collect();
        assert_eq!(operations, [TOPIC_OPERATIONS; 2]);
        assert_eq!(
            response.cluster_authorized_operations,
            if version <= 10 { 0x1fa0 } else { i32::MIN }
        );
    }
}

fn pages(
    names: &[&str],
    limit: i32,
    cursor: Option<(&str, i32)>,
) -> DescribeTopicPartitionsRequest {
    let topic = |name: &&str| TopicRequest::default().with_name(topic_name(name));
    let cursor = cursor.map(|(name, index)| {
        Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index)
    });
    DescribeTopicPartitionsRequest::default()
        .with_topics(names.iter().map(topic).collect())
        .with_response_partition_limit(limit)
        .with_cursor(cursor)
}

#[test]
fn pages_of_any_size_list_each_partition_once_in_order() {
    let (peer, mut c) = Peer::start();
    let topics = [peer.topic(3), peer.topic(1), peer.topic(2)];
    let names = [2, 0, 1].map(|n| topics[n].name.as_str());
    let all =
        [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (2, 1)].map(|(n, index)| (topics[n].id, index));
    for limit in [-1, 0, 1, 2, 3, 4, 6, 7, i32::MAX] {
        let mut cursor: Option<(String, i32)> = None;
        let mut expected_pages = all.chunks(limit.max(1) as usize).peekable();
        while let Some(expected) = expected_pages.next() {
            let page =
                c.call(0, &pages(&names, limit, cursor.as_ref().map(|(n, i)| (n.as_str(), *i))));
            let listed = page
                .topics
                .iter()
                .flat_map(|t| t.partitions.iter().map(|p| (t.topic_id, p.partition_index)));
            assert_eq!(listed.collect::<Vec<_>>(), expected, "limit {limit}");
            cursor =
                page.next_cursor.map(|next| (next.topic_name.to_string(), next.partition_index));
            assert_eq!(cursor.is_some(), expected_pages.peek().is_some(), "limit {limit}");
        }
    }
}

#[test]
fn a_page_of_all_topics_starts_at_its_cursor() {
    let (peer, mut c) = Peer::start();
    let (_before, gap, topic) = (peer.topic(1), peer.name(), peer.topic(3));
    for (cursor, first) in [((gap.as_str(), 2), 0), ((topic.name.as_str(), 1), 1)] {
        let page = c.call(0, &pages(&[], 1, Some(cursor)));
        let (described, partition) = (&page.topics[0], &page.topics[0].partitions[0]);
        assert_eq!(
            (described.topic_id, described.topic_authorized_operations),
            (topic.id, TOPIC_OPERATIONS)
        );
        assert_eq!((partition.partition_index, partition.leader_id.0), (first, 1));
        assert_eq!(partition.leader_epoch, c.leader_epoch(&topic));
        assert_eq!([&partition.replica_nodes, &partition.isr_nodes], [&[BrokerId(1)]; 2]);
        assert_eq!(
            [&partition.eligible_leader_replicas, &partition.last_known_elr],
            [&Some(vec![]); 2]
        );
        assert_eq!(page.next_cursor.unwrap().partition_index, first + 1);
    }
}

#[test]
fn a_page_reports_wrong_names_and_cursors() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(2), peer.name());
    let mut outcomes = |names: &[&str], cursor| -> Vec<_> {
        let page = c.call(0, &pages(names, 10, cursor));
        page.topics.iter().map(|t| (error(t.error_code), t.partitions.len())).collect()
    };
    let name = topic.name.as_str();
    let expected =
        [(None, 2), (Some(UnknownTopicOrPartition), 0), (Some(InvalidTopicException), 0)];
    assert_eq!(outcomes(&[name, &missing, "z/z"], None), expected);
    assert_eq!(outcomes(&[name], Some((&missing, 0))), [(Some(InvalidRequest), 0)]);
    assert_eq!(outcomes(&[name], Some((name, -1))), [(Some(InvalidRequest), 0)]);
    assert_eq!(outcomes(&[name], Some((name, 2))), [(None, 0)]);
}

#[test]
fn a_page_holds_at_most_two_thousand_partitions() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    c.create_topic("wide", 2001, &[]);
    let page = c.call(0, &pages(&[], i32::MAX, None));
    assert_eq!(
        (page.topics[0].partitions.len(), page.next_cursor.unwrap().partition_index),
        (2000, 2000)
    );
    let page = c.call(0, &pages(&[], i32::MAX, Some(("wide", i32::MAX))));
    assert_eq!((page.topics[0].partitions.len(), page.next_cursor), (0, None));
}
