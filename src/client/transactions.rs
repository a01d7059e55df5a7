//! A transactional producer, in either of Kafka's two protocols.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, ApiVersionsRequest, EndTxnRequest,
    EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse, TopicName, TransactionalId,
};
use kafka_protocol::protocol::Request;

use super::{Client, ClientError, Coordinated, ProducerId, Topic, next_sequence, text};
use crate::record::{Builder, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    /// The producer adds each partition before it writes there, and keeps its epoch.
    Original,
    /// KIP-890: a write adds its partition, and each transaction has an epoch of its own.
    Version2,
}

#[derive(Default)]
struct Written {
    next_sequence: i32,
    is_in_transaction: bool,
}

/// A transaction begins with its first write. After an error, start another producer with the same
/// id: that fences this one, and aborts what it had not yet committed.
pub struct TransactionalProducer {
    client: Client,
    id: TransactionalId,
    producer: ProducerId,
    partitions: HashMap<(TopicName, i32), Written>,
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
        client.terms.protocol = protocol;
        client.idle.values_mut().for_each(|connection| connection.keep_to(protocol));
        let mut starting = TransactionalProducer {
            client,
            id: TransactionalId(text(id)),
            producer: ProducerId { id: -1, epoch: -1 },
            partitions: HashMap::new(),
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
        let mut joining = Vec::new();
        let stamp = |(partition, mut batch): (i32, Builder)| {
            let written = self.partitions.entry((topic.name.clone(), partition)).or_default();
            if !std::mem::replace(&mut written.is_in_transaction, true) {
                joining.push(partition);
            }
            batch.producer(self.producer.id, self.producer.epoch, written.next_sequence);
            batch.transactional();
            written.next_sequence = next_sequence(written.next_sequence, batch.len());
            (partition, batch.finish())
        };
        let batches = batches.into_iter().map(stamp).collect();
        if self.client.terms.protocol == TransactionProtocol::Original && !joining.is_empty() {
            self.add_partitions(topic, joining).await?;
        }
        self.client.produce_as(Some(&self.id), topic, batches).await
    }

    /// Commits or aborts what was written since the last end, if anything was.
    pub async fn end(&mut self, verdict: Verdict) -> Result<(), ClientError> {
        if !self.partitions.values().any(|written| written.is_in_transaction) {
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
            self.partitions.clear();
        }
        self.partitions.values_mut().for_each(|written| written.is_in_transaction = false);
        Ok(())
    }

    async fn add_partitions(&mut self, topic: &Topic, added: Vec<i32>) -> Result<(), ClientError> {
        let added =
            AddPartitionsToTxnTopic::default().with_name(topic.name.clone()).with_partitions(added);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer.id.into())
            .with_v3_and_below_producer_epoch(self.producer.epoch)
            .with_v3_and_below_topics(vec![added]);
        let read = |reply: AddPartitionsToTxnResponse| {
            let topics = reply.results_by_topic_v3_and_below.iter();
            let failures = topics.flat_map(|each| &each.results_by_partition).filter_map(|each| {
                let action =
                    || format!("add {} to a transaction", topic.describe(each.partition_index));
                ClientError::check(each.partition_error_code, None, action).err()
            });
            // Where one partition fails, the others say only that they were not attempted.
            let not_attempted = Some(kafka_protocol::ResponseError::OperationNotAttempted);
            failures.min_by_key(|error| error.code() == not_attempted).map_or(Ok(()), Err)
        };
        self.call(request, read).await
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
