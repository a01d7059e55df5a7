//! kill -9 under load, again and again on one data directory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use kafka_protocol::messages::{FetchRequest, InitProducerIdRequest, ProduceRequest};
use weirlog::record::{Builder, Codec};

use crate::common::*;
use crate::{counter, events, value};

const PARTITIONS: i32 = 3;
const IN_FLIGHT: usize = 5;

/// The record's id, by partition and offset.
type Places = BTreeMap<(i32, i64), u64>;

/// One in twelve is large enough to skip the journal.
fn size_of(id: u64) -> usize {
    let mut rng = fastrand::Rng::with_seed(id);
    if rng.usize(..12) == 0 { rng.usize(260_000..500_000) } else { rng.usize(..4000) }
}

fn id_of(record: &Record) -> u64 {
    let bytes = record.value.as_deref().unwrap();
    let id = u64::from_be_bytes(bytes[..8].try_into().unwrap());
    assert!(bytes == value(id, size_of(id)), "record {id} has changed");
    id
}

struct Producer {
    id: i64,
    partition: i32,
    next_sequence: i32,
    unacknowledged: VecDeque<(u64, Bytes)>,
    acknowledged: Places,
}

impl Producer {
    /// Retries what is owed, then sends more if `endless`, until the connection closes.
    fn run(&mut self, mut c: Connection, topic: &Topic, acks: &AtomicUsize, endless: bool) {
        let mut sent = 0;
        loop {
            while endless && self.unacknowledged.len() < IN_FLIGHT {
                let id = (self.id as u64) << 32 | self.next_sequence as u64;
                let mut builder = Builder::new(Codec::None);
                builder.producer(self.id, 0, self.next_sequence);
                self.unacknowledged.push_back((id, batch_from(builder, &[value(id, size_of(id))])));
                self.next_sequence += 1;
            }
            for (_, batch) in self.unacknowledged.range(sent..) {
                c.send(BY_NAME, &produce_request(topic, &[(self.partition, batch.clone())]));
            }
            let Some(&(id, _)) = self.unacknowledged.front() else { return };
            let Some(reply) = c.try_receive::<ProduceRequest>() else { return };
            let outcome = &reply.responses[0].partition_responses[0];
            assert_eq!(outcome.error_code, 0, "{:?}", outcome.error_message);
            assert_eq!(self.acknowledged.insert((self.partition, outcome.base_offset), id), None);
            self.unacknowledged.pop_front();
            sent = self.unacknowledged.len();
            acks.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// Follows partition 0 until the connection closes.
fn follow(mut c: Connection, topic: &Topic, seen: &mut Places) {
    loop {
        let request = fetch_request(topic, &[(0, seen.len() as i64)]);
        c.send(BY_NAME, &request.with_max_wait_ms(1000).with_min_bytes(1));
        let Some(mut reply) = c.try_receive::<FetchRequest>() else { return };
        let data = reply.responses.remove(0).partitions.remove(0);
        assert_eq!(data.error_code, 0, "an offset that was read has gone");
        seen.extend(records_in(&data.records.unwrap()).iter().map(|r| ((0, r.offset), id_of(r))));
    }
}

fn survive(kills: usize, config: &str) {
    let mut rng = fastrand::Rng::with_seed(kills as u64);
    let mut broker = Broker::builder().shards(2).config(config).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", PARTITIONS, &[("segment.bytes", "4194304")]);
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let new_producer = |index| Producer {
        id: c.call(4, &request).producer_id.0,
        partition: index % PARTITIONS,
        next_sequence: 0,
        unacknowledged: VecDeque::new(),
        acknowledged: Places::new(),
    };
    let (mut producers, mut seen): (Vec<_>, _) =
        ((0..5).map(new_producer).collect(), Places::new());
    let (acks, mut direct_commits) = (AtomicUsize::new(0), 0);
    for _ in 0..kills {
        let enough = acks.load(Ordering::Relaxed) + rng.usize(20..200);
        std::thread::scope(|scope| {
            let (topic, acks, seen) = (&topic, &acks, &mut seen);
            for producer in &mut producers {
                let c = broker.connect();
                scope.spawn(move || producer.run(c, topic, acks, true));
            }
            let c = broker.connect();
            scope.spawn(move || follow(c, topic, seen));
            wait_for(|| acks.load(Ordering::Relaxed) >= enough);
            if direct_commits == 0 {
                direct_commits = counter(&broker, "direct_commits");
            }
            broker.kill();
        });
        broker.restart_with_shards(rng.usize(1..=3));
        assert_eq!(events(&broker, "damage"), [""; 0]);
    }
    producers.iter_mut().for_each(|producer| producer.run(broker.connect(), &topic, &acks, false));

    let (mut c, mut stored) = (broker.connect(), Places::new());
    for partition in 0..PARTITIONS {
        let records = c.fetch_all(&topic, partition);
        stored.extend(records.iter().map(|record| ((partition, record.offset), id_of(record))));
    }
    let acknowledged: Places =
        producers.into_iter().flat_map(|producer| producer.acknowledged).collect();
    assert!(stored == acknowledged, "{} stored, {} acknowledged", stored.len(), acknowledged.len());
    assert_eq!(BTreeSet::from_iter(stored.values()).len(), stored.len(), "a record is duplicated");
    assert!(!seen.is_empty() && seen.iter().all(|(place, id)| stored[place] == *id));
    assert!(direct_commits > 0);
    assert_eq!(events(&broker, "damage"), [""; 0]);
}

#[test]
fn fifty_kills_lose_duplicate_and_move_nothing() {
    survive(50, "");
}

#[test]
fn nor_do_kills_on_the_thread_back_end() {
    survive(8, "[storage]\nio = \"threads\"");
}
