//! Transactions of both protocols: their coordinator, their readers and their admin calls.

mod admin;
mod compaction;
mod ends;
mod identity;
mod limits;
mod offsets;
mod reads;
mod restarts;
mod timeouts;
mod writes;

use std::collections::BTreeSet;

use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::*;
use weirlog::record::{self, Header, Verdict};

use crate::peer::*;
use Protocol::{Original, Second};

const NOBODY: Identity = (-1, -1);
const NOTHING: [&str; 0] = [];

/// A broker, a connection to it and a topic of two partitions.
fn start() -> (Peer, Connection, Topic) {
    let (peer, c) = Peer::start();
    let topic = peer.topic(2);
    (peer, c, topic)
}

/// The same on a weirlog with this `[transactions]` table, or `None` against Kafka.
fn start_own(settings: &str) -> Option<(Broker, Topic)> {
    let broker = own_broker(&format!("[transactions]\n{settings}"))?;
    let topic = broker.connect().create_topic("t", 2, &[]);
    Some((broker, topic))
}

impl Peer {
    fn transactor(&self, protocol: Protocol) -> Transactor {
        Transactor::start(self.address(), &self.name(), protocol)
    }
}

/// What a client is told of a newer instance. Old versions lack the precise code.
fn fenced(version: i16, precise_from: i16) -> ResponseError {
    if version < precise_from { InvalidProducerEpoch } else { ProducerFenced }
}

impl Transactor {
    /// A write outside the transaction. Old versions lack the precise code.
    #[track_caller]
    fn assert_outside<T>(&self, got: Reply<T>, is_precise: bool) {
        let [code, other] = [is_precise, !is_precise].map(|is_precise| {
            Some(if is_precise { TransactionAbortable } else { InvalidTxnState })
        });
        // Kafka mixes the two up while producers of other versions write at the same time.
        let got = got.err();
        assert!(got == code || (self.is_on_kafka() && got == other), "{got:?}, not {code:?}");
    }
}

fn committed_request(topic: &Topic, partition: i32, offset: i64) -> FetchRequest {
    fetch_request(topic, &[(partition, offset)]).with_isolation_level(1)
}

fn only(mut response: FetchResponse) -> PartitionData {
    response.responses.remove(0).partitions.remove(0)
}

/// Producer ids and first offsets, in the reply's order.
fn aborted(data: &PartitionData) -> Vec<(i64, i64)> {
    let listed = data.aborted_transactions.iter().flatten();
    listed.map(|one| (one.producer_id.0, one.first_offset)).collect()
}

/// Reads one reply as a read_committed consumer does, and moves `next` past it.
fn consume(data: &PartitionData, next: &mut i64) -> Vec<String> {
    assert_eq!(error(data.error_code), None);
    let (mut ahead, mut dropping, mut seen) = (aborted(data), BTreeSet::new(), Vec::new());
    for batch in record::batches(data.records.as_deref().unwrap_or_default()) {
        let header = Header::parse(batch).unwrap();
        assert!(header.next_offset() <= data.last_stable_offset, "past the stable offset");
        let begun = ahead.extract_if(.., |&mut (_, first)| first < header.next_offset());
        dropping.extend(begun.map(|(producer, _)| producer));
        match record::verdict_of(batch) {
            Some(Verdict::Abort) => _ = dropping.remove(&header.producer_id()),
            Some(Verdict::Commit) => {}
            None if header.is_transactional() && dropping.contains(&header.producer_id()) => {}
            None => seen.extend(texts(records_in(batch))),
        }
        *next = header.next_offset();
    }
    seen
}

impl Connection {
    /// All that a read_committed consumer sees now.
    fn committed(&mut self, topic: &Topic, partition: i32) -> Vec<String> {
        let (mut next, mut seen) = (0, Vec::new());
        loop {
            let data = only(self.call(BY_NAME, &committed_request(topic, partition, next)));
            seen.extend(consume(&data, &mut next));
            if next >= data.last_stable_offset {
                return seen;
            }
        }
    }

    /// The last stable offset and the high watermark.
    fn bounds(&mut self, topic: &Topic, partition: i32) -> (i64, i64) {
        let data = only(self.call(BY_NAME, &committed_request(topic, partition, 0)));
        (data.last_stable_offset, data.high_watermark)
    }

    /// What a group has committed for partition 0.
    fn group_offset(&mut self, group: &str, topic: &Topic, stable: bool) -> Reply<i64> {
        let topic = OffsetFetchRequestTopic::default().with_name(topic.name.clone());
        let request = OffsetFetchRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_topics(Some(vec![topic.with_partition_indexes(vec![0])]))
            .with_require_stable(stable);
        let got = self.call(7, &request);
        reply(got.error_code, ())?;
        let found = &got.topics[0].partitions[0];
        reply(found.error_code, found.committed_offset)
    }

    /// For partition 0, outside any transaction.
    fn commit_plainly(&mut self, group: &str, topic: &Topic, offset: i64) {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default().with_name(topic.name.clone());
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        assert_eq!(error(self.call(8, &request).topics[0].partitions[0].error_code), None);
    }
}
