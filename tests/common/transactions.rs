//! A transactional producer of either protocol, which a test moves one request at a time.

use std::collections::HashMap;

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, ConcurrentTransactions};
use kafka_protocol::messages::add_partitions_to_txn_request::*;
use kafka_protocol::messages::txn_offset_commit_request::*;
use kafka_protocol::messages::write_txn_markers_request::*;
use kafka_protocol::messages::*;
use uuid::Uuid;
use weirlog::record::{Builder, Codec};

use super::{Connection, Topic, batch_from, produce_request, text, wait_for, wait_for_some};

pub type Reply<T = ()> = Result<T, ResponseError>;

/// A producer id and its epoch.
pub type Identity = (i64, i16);

pub fn reply<T>(code: i16, value: T) -> Reply<T> {
    ResponseError::try_from_code(code).map_or(Ok(value), Err)
}

/// The versions of the requests tell a broker which protocol a producer speaks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    /// Partitions and groups are added by requests of their own, and the epoch stays.
    Original,
    /// KIP-890: a write adds its partition, and each end raises the epoch.
    Second,
}

pub const PROTOCOLS: [Protocol; 2] = [Protocol::Original, Protocol::Second];

impl Protocol {
    pub fn pick<T>(self, original: T, second: T) -> T {
        if self == Protocol::Original { original } else { second }
    }
}

pub struct Transactor {
    pub c: Connection,
    pub id: TransactionalId,
    pub protocol: Protocol,
    pub timeout_ms: i32,
    pub producer_id: i64,
    pub epoch: i16,
    address: String,
    /// The next for each partition, in this epoch.
    sequences: HashMap<(Uuid, i32), i32>,
}

impl Transactor {
    /// Without a producer id yet.
    pub fn new(address: &str, id: &str, protocol: Protocol) -> Transactor {
        Transactor {
            c: Connection::open(address),
            id: TransactionalId(text(id)),
            protocol,
            timeout_ms: 120_000,
            producer_id: -1,
            epoch: -1,
            address: address.to_owned(),
            sequences: HashMap::new(),
        }
    }

    #[track_caller]
    pub fn start(address: &str, id: &str, protocol: Protocol) -> Transactor {
        let mut transactor = Transactor::new(address, id, protocol);
        transactor.init();
        transactor
    }

    /// The same producer as it is now, on another connection.
    pub fn twin(&self) -> Transactor {
        self.twin_at(&self.address)
    }

    pub fn twin_at(&self, address: &str) -> Transactor {
        let (id, sequences) = (self.id.clone(), self.sequences.clone());
        let (c, address) = (Connection::open(address), address.to_owned());
        Transactor { c, id, address, sequences, ..*self }
    }

    pub fn identity(&self) -> Identity {
        (self.producer_id, self.epoch)
    }

    pub fn adopt(&mut self, identity: Identity) {
        if identity != self.identity() {
            self.sequences.clear();
        }
        (self.producer_id, self.epoch) = identity;
    }

    pub fn is_on_kafka(&self) -> bool {
        std::env::var("WEIRLOG_TEST_KAFKA").is_ok_and(|kafka| kafka == self.address)
    }

    /// Kafka says "not yet" while it loads or writes markers. From weirlog that is an answer.
    fn patiently<T>(&mut self, mut attempt: impl FnMut(&mut Transactor) -> Reply<T>) -> Reply<T> {
        let is_kafka = self.is_on_kafka();
        let passes = |error: &ResponseError| {
            *error == ConcurrentTransactions || (14..=16).contains(&error.code())
        };
        wait_for_some(|| {
            Some(attempt(self)).filter(|got| !(is_kafka && got.as_ref().is_err_and(passes)))
        })
    }

    pub fn init_request(&self, expected: Identity) -> InitProducerIdRequest {
        InitProducerIdRequest::default()
            .with_transactional_id(Some(self.id.clone()))
            .with_transaction_timeout_ms(self.timeout_ms)
            .with_producer_id(expected.0.into())
            .with_producer_epoch(expected.1)
    }

    pub fn try_init(&mut self, version: i16, expected: Identity) -> Reply<Identity> {
        self.patiently(|me| {
            let got = me.c.call(version, &me.init_request(expected));
            reply(got.error_code, (got.producer_id.0, got.producer_epoch))
        })
    }

    /// As a new instance of the application does.
    #[track_caller]
    pub fn init(&mut self) {
        // Kafka makes its coordinators when one is first asked for.
        let find = FindCoordinatorRequest::default().with_key(self.id.0.clone());
        for kind in [0, 1] {
            wait_for(|| self.c.call(3, &find.clone().with_key_type(kind)).error_code == 0);
        }
        let identity = self.try_init(5, (-1, -1)).unwrap();
        self.adopt(identity);
    }

    pub fn add_request(
        &self,
        version: i16,
        topic: &Topic,
        partitions: &[i32],
    ) -> AddPartitionsToTxnRequest {
        let topic = AddPartitionsToTxnTopic::default().with_name(topic.name.clone());
        let topics = vec![topic.with_partitions(partitions.into())];
        if version < 4 {
            return AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(self.id.clone())
                .with_v3_and_below_producer_id(self.producer_id.into())
                .with_v3_and_below_producer_epoch(self.epoch)
                .with_v3_and_below_topics(topics);
        }
        let transaction = AddPartitionsToTxnTransaction::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_topics(topics);
        AddPartitionsToTxnRequest::default().with_transactions(vec![transaction])
    }

    /// Each partition's outcome, by index.
    pub fn send_add(&mut self, version: i16, request: &AddPartitionsToTxnRequest) -> Vec<Reply> {
        let got = self.c.call(version, request);
        let batched = got.results_by_transaction.into_iter().flat_map(|one| one.topic_results);
        let topics = batched.chain(got.results_by_topic_v3_and_below);
        let mut all: Vec<_> = topics.flat_map(|topic| topic.results_by_partition).collect();
        all.sort_by_key(|partition| partition.partition_index);
        all.iter().map(|partition| reply(partition.partition_error_code, ())).collect()
    }

    pub fn try_add(&mut self, version: i16, topic: &Topic, partition: i32) -> Reply {
        self.patiently(|me| me.send_add(version, &me.add_request(version, topic, &[partition]))[0])
    }

    pub fn add_group_request(&self, group: &str) -> AddOffsetsToTxnRequest {
        AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(GroupId(text(group)))
    }

    pub fn try_add_group(&mut self, version: i16, group: &str) -> Reply {
        self.patiently(|me| reply(me.c.call(version, &me.add_group_request(group)).error_code, ()))
    }

    pub fn builder(&self, sequence: i32) -> Builder {
        let mut builder = Builder::new(Codec::None);
        builder.producer(self.producer_id, self.epoch, sequence);
        builder.transactional();
        builder
    }

    /// With the partition's next sequence number.
    pub fn batch(&self, topic: &Topic, partition: i32, value: &str) -> Bytes {
        let sequence = self.sequences.get(&(topic.id, partition)).copied().unwrap_or(0);
        batch_from(self.builder(sequence), &[value])
    }

    pub fn produce_request(&self, topic: &Topic, batches: &[(i32, Bytes)]) -> ProduceRequest {
        produce_request(topic, batches).with_transactional_id(Some(self.id.clone()))
    }

    /// Returns the batch's offset.
    pub fn send_batch(&mut self, version: i16, topic: &Topic, batch: (i32, Bytes)) -> Reply<i64> {
        let request = self.produce_request(topic, &[batch]);
        self.patiently(|me| {
            let got =
                me.c.call(version, &request).responses.remove(0).partition_responses.remove(0);
            reply(got.error_code, got.base_offset)
        })
    }

    /// One Produce, and nothing before it.
    pub fn try_write(&mut self, version: i16, topic: &Topic, at: i32, value: &str) -> Reply<i64> {
        let offset = self.send_batch(version, topic, (at, self.batch(topic, at, value)))?;
        *self.sequences.entry((topic.id, at)).or_default() += 1;
        Ok(offset)
    }

    /// All that its protocol takes to write a record.
    #[track_caller]
    pub fn write(&mut self, topic: &Topic, partition: i32, value: &str) -> i64 {
        if self.protocol == Protocol::Original {
            self.try_add(3, topic, partition).unwrap();
        }
        self.try_write(self.protocol.pick(11, 12), topic, partition, value).unwrap()
    }

    /// For partition 0, from no member.
    pub fn offset_request(&self, group: &str, topic: &Topic, at: i64) -> TxnOffsetCommitRequest {
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(at);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.id)
            .with_partitions(vec![partition]);
        TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(GroupId(text(group)))
            .with_topics(vec![topic])
    }

    /// The outcome for the first partition.
    pub fn send_offset(&mut self, version: i16, request: &TxnOffsetCommitRequest) -> Reply {
        self.patiently(|me| {
            reply(me.c.call(version, request).topics[0].partitions[0].error_code, ())
        })
    }

    pub fn try_offset(&mut self, version: i16, group: &str, topic: &Topic, at: i64) -> Reply {
        self.send_offset(version, &self.offset_request(group, topic, at))
    }

    /// All that its protocol takes to put an offset into the transaction.
    #[track_caller]
    pub fn offset(&mut self, group: &str, topic: &Topic, at: i64) {
        if self.protocol == Protocol::Original {
            self.try_add_group(3, group).unwrap();
        }
        self.try_offset(self.protocol.pick(4, 5), group, topic, at).unwrap();
    }

    pub fn end_request(&self, commit: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commit)
    }

    /// Returns who the producer is to be from now on, but leaves it as it is.
    pub fn try_end(&mut self, version: i16, commit: bool) -> Reply<Identity> {
        self.patiently(|me| {
            let got = me.c.call(version, &me.end_request(commit));
            let given = (got.producer_id.0, got.producer_epoch);
            reply(got.error_code, if version < 5 { me.identity() } else { given })
        })
    }

    /// Its markers may still be on their way.
    #[track_caller]
    pub fn end(&mut self, commit: bool) {
        let identity = self.try_end(self.protocol.pick(4, 5), commit).unwrap();
        self.adopt(identity);
    }

    #[track_caller]
    pub fn commit(&mut self) {
        self.end(true);
        self.await_state("CompleteCommit");
    }

    #[track_caller]
    pub fn abort(&mut self) {
        self.end(false);
        self.await_state("CompleteAbort");
    }

    pub fn describe(&mut self) -> describe_transactions_response::TransactionState {
        let ids = vec![self.id.clone()];
        let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
        self.c.call(0, &request).transaction_states.remove(0)
    }

    pub fn state(&mut self) -> String {
        self.describe().transaction_state.to_string()
    }

    #[track_caller]
    pub fn await_state(&mut self, state: &str) {
        wait_for(|| self.state() == state);
    }

    /// What `kafka-transactions abort` sends.
    pub fn forced_abort(&self, topic: &Topic, partition: i32) -> WriteTxnMarkersRequest {
        let topic = WritableTxnMarkerTopic::default().with_name(topic.name.clone());
        let marker = WritableTxnMarker::default()
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_topics(vec![topic.with_partition_indexes(vec![partition])]);
        WriteTxnMarkersRequest::default().with_markers(vec![marker])
    }
}
