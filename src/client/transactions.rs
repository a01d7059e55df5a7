//! A transactional producer, in either of Kafka's two protocols.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, ApiVersionsRequest, EndTxnRequest, EndTxnResponse, GroupId,
    InitProducerIdRequest, InitProducerIdResponse, TopicName, TransactionalId,
    TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use kafka_protocol::protocol::Request;

use super::{Client, ClientError, Committed, Coordinated, ProducerId, Topic, next_sequence, text};
use crate::record::{Builder, Header, Verdict, relabel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    /// The producer adds each partition before it writes there, and keeps its epoch.
    Original,
    /// KIP-890: a write adds its partition, and each transaction has an epoch of its own.
    Version2,
}

/// Partitions that a transaction cannot take, each with why. It must then be given up.
pub type Refusals = BTreeMap<(TopicName, i32), ClientError>;

/// A request takes no further offset once it has this much.
const OFFSETS_BYTES: usize = 256 << 10;

/// A transaction begins with its first write. After an error, start another producer with the same
/// id: that fences this one, and aborts what it had not yet committed.
pub struct TransactionalProducer {
    client: Client,
    id: TransactionalId,
    producer: ProducerId,
    next_sequences: HashMap<(TopicName, i32), i32>,
    /// The partitions of the open transaction, and whether it has offsets.
    joined: HashSet<(TopicName, i32)>,
    has_offsets: bool,
}

impl Client {
    /// The newest protocol that the cluster has turned on.
    pub async fn transaction_protocol(&mut self) -> Result<TransactionProtocol, ClientError> {
        let build = |version| match version {
            ..3 => ApiVersionsRequest::default(),
            _ => ApiVersionsRequest::default()
                .with_client_software_name(text(env!("CARGO_PKG_NAME")))
                .with_client_software_version(text(env!("CARGO_PKG_VERSION"))),
        };
        let reply = self.retry(async |client: &mut Client| client.call_any(build).await).await?;
        ClientError::check(reply.error_code, None, || "list the broker's features".into())?;
        let has_version_2 = reply.finalized_features.iter().any(|feature| {
            feature.name.as_str() == "transaction.version" && feature.max_version_level >= 2
        });
        Ok(if has_version_2 {
            TransactionProtocol::Version2
        } else {
            TransactionProtocol::Original
        })
    }
}

impl TransactionalProducer {
    /// The broker aborts a transaction that stays open for longer than `timeout`.
    pub async fn start(
        mut client: Client,
        id: &str,
        protocol: TransactionProtocol,
        timeout: Duration,
    ) -> Result<TransactionalProducer, ClientError> {
        client.keep_to(protocol);
        let mut starting = TransactionalProducer {
            client,
            id: TransactionalId(text(id)),
            producer: ProducerId { id: -1, epoch: -1 },
            next_sequences: HashMap::new(),
            joined: HashSet::new(),
            has_offsets: false,
        };
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(starting.id.clone()))
            .with_transaction_timeout_ms(timeout.as_millis().try_into().unwrap_or(i32::MAX));
        let read = |reply: InitProducerIdResponse| {
            ClientError::check(reply.error_code, None, || format!("start producer {id:?}"))?;
            Ok(ProducerId { id: reply.producer_id.0, epoch: reply.producer_epoch })
        };
        starting.producer = starting.call(request, read).await?;
        Ok(starting)
    }

    /// Writes one batch to each partition, and returns their base offsets.
    pub async fn write(
        &mut self,
        topic: &mut Topic,
        batches: BTreeMap<i32, Builder>,
    ) -> Result<BTreeMap<i32, i64>, ClientError> {
        if self.client.terms.protocol == TransactionProtocol::Original {
            let refusals = self.add(batches.keys().map(|&partition| (&*topic, partition))).await?;
            refusals.into_values().next().map_or(Ok(()), Err)?;
        }
        let stamp = |(partition, mut batch): (i32, Builder)| {
            let sequence = self.take_sequences(topic, partition, batch.len());
            batch.producer(self.producer.id, self.producer.epoch, sequence);
            batch.transactional();
            (partition, batch.finish())
        };
        let batches = batches.into_iter().map(stamp).collect();
        self.client.produce_as(Some(&self.id), topic, batches).await
    }

    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    /// Makes a finished batch the partition's next, for a caller that sends it.
    pub fn label(&mut self, topic: &Topic, partition: i32, batch: &mut [u8]) {
        let records = Header::parse(batch).map_or(0, Header::record_count) as usize;
        let sequence = self.take_sequences(topic, partition, records);
        relabel(batch, Some((self.producer.id, self.producer.epoch, sequence)));
    }

    fn take_sequences(&mut self, topic: &Topic, partition: i32, records: usize) -> i32 {
        self.joined.insert((topic.name.clone(), partition));
        let next = self.next_sequences.entry((topic.name.clone(), partition)).or_default();
        std::mem::replace(next, next_sequence(*next, records))
    }

    /// Commits or aborts what was written since the last end, if anything was.
    pub async fn end(&mut self, verdict: Verdict) -> Result<(), ClientError> {
        if self.joined.is_empty() && !self.has_offsets {
            return Ok(());
        }
        let request = EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch)
            .with_committed(verdict == Verdict::Commit);
        let id = self.id.clone();
        let read = |reply: EndTxnResponse| {
            let action = || format!("end a transaction of {:?}", id.as_str());
            ClientError::check(reply.error_code, None, action)?;
            Ok(ProducerId { id: reply.producer_id.0, epoch: reply.producer_epoch })
        };
        let next = self.call(request, read).await?;
        // Only version 2 names a new epoch, in which sequences start again.
        if next.id >= 0 {
            self.producer = next;
            self.next_sequences.clear();
        }
        self.joined.clear();
        self.has_offsets = false;
        Ok(())
    }

    /// The original protocol needs this before a partition's first batch in a transaction.
    pub async fn add(
        &mut self,
        partitions: impl Iterator<Item = (&Topic, i32)>,
    ) -> Result<Refusals, ClientError> {
        let mut added = BTreeMap::<_, Vec<_>>::new();
        for (topic, partition) in partitions {
            if self.joined.insert((topic.name.clone(), partition)) {
                added.entry(topic.name.clone()).or_default().push(partition);
            }
        }
        if added.is_empty() {
            return Ok(Refusals::new());
        }
        let topic = |(name, added)| {
            AddPartitionsToTxnTopic::default().with_name(name).with_partitions(added)
        };
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer.id.into())
            .with_v3_and_below_producer_epoch(self.producer.epoch)
            .with_v3_and_below_topics(added.into_iter().map(topic).collect());
        let read = |reply: AddPartitionsToTxnResponse| {
            let codes = reply.results_by_topic_v3_and_below.iter().flat_map(|topic| {
                let partitions = topic.results_by_partition.iter();
                partitions.map(|one| (&topic.name, one.partition_index, one.partition_error_code))
            });
            refusals(codes, |partition| format!("add {partition} to a transaction"))
        };
        self.call(request, read).await
    }

    /// Offsets of a group without members, which count if the transaction commits.
    pub async fn commit_offsets(
        &mut self,
        group: &str,
        offsets: impl Iterator<Item = (&Topic, i32, Committed)>,
    ) -> Result<Refusals, ClientError> {
        self.has_offsets = true;
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch)
            .with_group_id(GroupId(text(group)));
        let read = |reply: AddOffsetsToTxnResponse| {
            ClientError::check(reply.error_code, None, || {
                format!("add group {group:?} to a transaction")
            })
        };
        self.call(request, read).await?;
        let (mut offsets, mut refused) = (offsets.peekable(), Refusals::new());
        while offsets.peek().is_some() {
            let request = TxnOffsetCommitRequest::default()
                .with_transactional_id(self.id.clone())
                .with_producer_id(self.producer.id.into())
                .with_producer_epoch(self.producer.epoch)
                .with_group_id(GroupId(text(group)))
                .with_topics(take_offsets(&mut offsets));
            let read = |reply: TxnOffsetCommitResponse| {
                let codes = reply.topics.iter().flat_map(|topic| {
                    topic
                        .partitions
                        .iter()
                        .map(|one| (&topic.name, one.partition_index, one.error_code))
                });
                refusals(codes, |partition| format!("commit an offset for {partition}"))
            };
            refused.extend(self.client.call_coordinator(group, |_| request.clone(), read).await?);
        }
        Ok(refused)
    }

    async fn call<R: Request + Clone, T>(
        &mut self,
        request: R,
        read: impl Fn(R::Response) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let key = (Coordinated::Transaction, self.id.as_str());
        self.client.await_coordinator(key, Duration::ZERO, |_| request.clone(), read).await
    }
}

/// As many as fit one request.
fn take_offsets<'a>(
    offsets: impl Iterator<Item = (&'a Topic, i32, Committed)>,
) -> Vec<TxnOffsetCommitRequestTopic> {
    let (mut topics, mut bytes) = (BTreeMap::<_, TxnOffsetCommitRequestTopic>::new(), 0);
    for (topic, index, Committed { offset, metadata }) in offsets {
        bytes += topic.name.len() + metadata.len();
        let partition = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset)
            .with_committed_metadata(Some(metadata.into()));
        let entry = topics.entry(&topic.name).or_default();
        (entry.name, entry.topic_id) = (topic.name.clone(), topic.id);
        entry.partitions.push(partition);
        if bytes >= OFFSETS_BYTES {
            break;
        }
    }
    topics.into_values().collect()
}

/// Tells the errors of single partitions from those of the whole transaction, which are repeated for each.
fn refusals<'a>(
    codes: impl Iterator<Item = (&'a TopicName, i32, i16)>,
    action: impl Fn(String) -> String,
) -> Result<Refusals, ClientError> {
    use kafka_protocol::ResponseError::*;
    let (mut refused, mut unattempted) = (Refusals::new(), None);
    for (topic, index, code) in codes {
        let action = || action(format!("partition {index} of {:?}", topic.as_str()));
        let Err(error) = ClientError::check(code, None, action) else { continue };
        match error.code() {
            Some(OperationNotAttempted) => unattempted = Some(error),
            Some(TopicAuthorizationFailed | UnknownTopicOrPartition | OffsetMetadataTooLarge) => {
                refused.insert((topic.clone(), index), error);
            }
            _ => return Err(error),
        }
    }
    unattempted.filter(|_| refused.is_empty()).map_or(Ok(refused), Err)
}
