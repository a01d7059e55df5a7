//! What clients see after a clean stop and after kill -9.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use kafka_protocol::messages::MetadataRequest;
use weirlog::record::Codec;

use crate::batches::{Producer, timed};
use crate::delete_and_grow::{grow_request, growth};
use crate::offsets::epoch_end;
use crate::peer::*;

#[derive(Clone, Copy)]
pub enum Restart {
    Clean,
    Killed,
    KilledToOneShard,
}

pub const RESTARTS: [Restart; 4] =
    [Restart::Killed, Restart::Clean, Restart::KilledToOneShard, Restart::Clean];

pub fn restart(broker: &mut Broker, how: Restart) -> Connection {
    match how {
        Restart::Clean => broker.stop(),
        Restart::Killed | Restart::KilledToOneShard => broker.kill(),
    }
    broker.restart_with_shards(if matches!(how, Restart::KilledToOneShard) { 1 } else { 2 });
    broker.connect()
}

#[test]
fn topics_keep_their_ids_sizes_and_settings() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("kept", 1, &[("max.message.bytes", "200")]);
    let cluster_id = c.call(12, &metadata_request(&[])).cluster_id;
    for (count, how) in (2..).zip(RESTARTS) {
        assert_eq!(
            c.call(3, &grow_request(vec![growth(&topic, count, None)])).results[0].error_code,
            0
        );
        let deleted = c.create_topic("deleted", 1, &[]);
        c.delete_topic(&deleted);

        c = restart(&mut broker, how);
        let all = c.call(12, &MetadataRequest::default().with_topics(None));
        let listed: Vec<_> = all.topics.iter().map(|t| (t.topic_id, t.partitions.len())).collect();
        assert_eq!((listed, &all.cluster_id), (vec![(topic.id, count as usize)], &cluster_id));
        let large = c.try_produce(&topic, count - 1, batch(&["x".repeat(200)]));
        assert_eq!(error(large.error_code), Some(MessageTooLarge));
    }
}

#[test]
fn acknowledged_records_are_readable_by_offset_and_time_with_no_new_write() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 2, &[]);
    for (round, how) in (0..).zip(RESTARTS) {
        assert_eq!(c.produce(&topic, 0, timed(Codec::Lz4, &[100 + round, 50])), 2 * round);
        assert_eq!(c.produce(&topic, 1, batch(&[round.to_string().repeat(500_000)])), round);
        let before = [0, 1].map(|partition| c.fetch_all(&topic, partition));

        c = restart(&mut broker, how);
        assert!([0, 1].map(|partition| c.fetch_all(&topic, partition)) == before);
        assert_eq!(c.list_offset(&topic, 0, 100 + round).offset, 2 * round);
        assert_eq!(c.list_offset(&topic, 0, -3).timestamp, 100 + round);
    }
}

#[test]
fn a_retry_is_still_known_and_an_old_epoch_still_fenced() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let producer = Producer::new(&mut c).at_epoch(1);
    for (round, how) in (0..).zip(RESTARTS) {
        let end = 3 * (round + 1);
        for sequence in end - 3..end {
            assert_eq!(producer.send(&mut c, &topic, sequence, 1), Ok(sequence.into()));
        }
        c = restart(&mut broker, how);
        for sequence in (end - 5).max(0)..end {
            assert_eq!(producer.send(&mut c, &topic, sequence, 1), Ok(sequence.into()));
        }
        assert_eq!(producer.send(&mut c, &topic, end + 1, 1), Err(OutOfOrderSequenceNumber));
        assert_eq!(producer.at_epoch(0).send(&mut c, &topic, end, 1), Err(InvalidProducerEpoch));
        assert_eq!(c.end_offset(&topic, 0), i64::from(end));
    }
}

#[test]
fn batches_in_flight_at_a_kill_are_stored_once_when_all_are_retried() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let (topic, producer) = (c.create_topic("t", 1, &[]), Producer::new(&mut c));
    for first in (0..25).step_by(5) {
        for sequence in first..first + 5 {
            c.send(9, &produce_request(&topic, &[(0, producer.batch(sequence, 1))]));
        }
        assert!(c.read_frame().is_some());
        c = restart(&mut broker, Restart::Killed);
        for sequence in first..first + 5 {
            assert_eq!(producer.send(&mut c, &topic, sequence, 1), Ok(sequence.into()));
        }
    }
    assert_eq!(c.fetch_all(&topic, 0).len(), 25);
}

#[test]
fn a_producer_with_a_wrong_clock_is_remembered() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let batches = [0, -1].map(|time| {
        let mut builder = Producer::new(&mut c).builder(0);
        builder.push(time, None, Some(b"value"), &[]);
        builder.finish()
    });
    for how in RESTARTS {
        assert_eq!(batches.clone().map(|batch| c.produce(&topic, 0, batch)), [0, 1]);
        c = restart(&mut broker, how);
    }
}

#[test]
fn no_producer_id_is_given_twice() {
    let Some(mut broker) = own_broker("") else { return };
    let mut ids = HashSet::new();
    for how in RESTARTS {
        let mut connections = [restart(&mut broker, how), broker.connect(), broker.connect()];
        for n in 0..1100 {
            assert!(ids.insert(Producer::new(&mut connections[n % 3]).id));
        }
    }
}

#[test]
fn leader_epochs_never_go_back_and_each_ends_where_the_next_begins() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    // The epoch under which each offset was written.
    let mut written = Vec::new();
    for how in RESTARTS {
        written.push(c.leader_epoch(&topic));
        c.produce(&topic, 0, batch(&["a"]));
        c = restart(&mut broker, how);
        let current = c.leader_epoch(&topic);
        for &epoch in &written {
            assert!(epoch <= current);
            let end = written.iter().filter(|&&other| other <= epoch).count() as i64;
            assert_eq!(epoch_end(&mut c, 4, (&topic, 0), current, epoch), Ok((epoch, end)));
            if epoch < current {
                assert_eq!(epoch_end(&mut c, 4, (&topic, 0), epoch, epoch), Err(FencedLeaderEpoch));
                let mut stale = fetch_request(&topic, &[(0, 0)]);
                stale.topics[0].partitions[0].current_leader_epoch = epoch;
                let refused = &c.call(12, &stale).responses[0].partitions[0];
                assert_eq!(error(refused.error_code), Some(FencedLeaderEpoch));
            }
        }
        assert_eq!(c.list_offset(&topic, 0, EARLIEST).leader_epoch, written[0]);
    }
}

/// Whether any path under `directory` has `name` in it.
fn has_files(directory: &Path, name: &str) -> bool {
    let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.any(|e| e.file_name().to_string_lossy().contains(name) || has_files(&e.path(), name))
}

#[test]
fn nothing_of_a_deleted_topic_returns() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let mut topic = c.create_topic("reborn", 1, &[]);
    let producer = Producer::new(&mut c);
    for how in RESTARTS {
        assert_eq!(producer.send(&mut c, &topic, 0, 1), Ok(0));
        c.produce(&topic, 0, batch(&["x".repeat(500_000)]));
        c.delete_topic(&topic);
        topic = c.create_topic("reborn", 1, &[]);
        c = restart(&mut broker, how);
        assert_eq!((c.describe("reborn").topic_id, c.end_offset(&topic, 0)), (topic.id, 0));
    }
    let id = topic.id.simple().to_string();
    c.produce(&topic, 0, batch(&["x".repeat(500_000)]));
    wait_for(|| has_files(broker.data_dir(), &id));
    c.delete_topic(&topic);
    restart(&mut broker, Restart::Killed);
    wait_for(|| !has_files(broker.data_dir(), &id));
}
