//! Gathers the messages of a shard's connections into shared batches.
//!
//! A message is checked against its topic's rules before it joins a batch, so it cannot fail its
//! neighbours. Messages for one partition are stored in the order in which they were submitted.

mod lanes;
mod once;
mod receipt;

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Refusal, RequestRefusal, Sender, header};
use crate::auth::{Operation, Resource};
use crate::broker::{AppendError, Principal, Reservation};
use crate::catalog::{self, CatalogError, NewTopic, Topic};
use crate::record::{Builder, HEADER_LEN, partition_for_key};
use crate::stats::wall_clock_ms;

pub(super) use lanes::Gatherer;
use lanes::{Entry, Sharing};
pub use receipt::{Receipt, Receipts, Stored};

/// In one request.
pub const RECORDS_MAX: usize = 100_000;
/// A larger request lets the shard's other work in after each such part of it.
const UNYIELDED_BYTES: usize = 1 << 20;

/// A name and a value.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Clone, Copy, Debug, Default)]
pub struct Record<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The sender's address and user are added behind these.
    pub headers: &'a [Header<'a>],
}

impl Sender {
    /// Waits only if the topic has to be created. A receipt may be dropped, and its record is stored
    /// all the same, but only a bound on unresolved receipts holds a fast client back. A frame's
    /// reservation that has a turn should be kept until the receipt resolves.
    pub async fn submit(&self, topic: &str, record: Record<'_>) -> Result<Receipt, Refusal> {
        let topic = self.writable_topic(topic).await?;
        self.with_entry(record, wall_clock_ms(), |entry| {
            entry.check(&topic)?;
            let sharing = Sharing::of(&topic, entry.bytes);
            let partition = match record.key {
                Some(key) => partition_for_key(key, topic.partition_count()),
                None => self.gatherer.sticky_partition(&topic, entry.bytes),
            };
            self.note_records(1, entry.bytes);
            Ok(self.gatherer.push(&topic, partition, entry, sharing))
        })
    }

    /// Stores nothing unless the topic takes every record. Those without a key share a partition,
    /// and those of one partition share a batch if they fit. Only trouble with a disk, which the
    /// receipts tell of, can leave a part stored.
    ///
    /// `held` is the request's own, so that its turn serves for the batches too. Keep it until the
    /// receipts resolve. The quota is charged for what the records take beyond `charged_bytes`.
    pub async fn submit_all<'a>(
        &self,
        topic: &str,
        records: impl Iterator<Item = Record<'a>> + Clone,
        held: &mut Reservation,
        charged_bytes: usize,
    ) -> Result<Receipts, RequestRefusal> {
        let (topic, now_ms) = (self.writable_topic(topic).await?, wall_clock_ms());
        let (mut count, mut bytes) = (0, 0);
        for (index, record) in records.clone().enumerate() {
            if index == RECORDS_MAX {
                return Err(Refusal::TooMany.into());
            }
            let checked =
                self.with_entry(record, now_ms, |entry| entry.check(&topic).map(|()| entry.bytes));
            bytes += checked.map_err(|cause| RequestRefusal { index: Some(index), cause })?;
            count = index + 1;
            if count % 8192 == 0 {
                tokio::task::yield_now().await;
            }
        }
        let limit = self.broker.config().limits.request_size;
        if bytes > limit {
            let setting = "limits.request_size";
            return Err(Refusal::TooLarge { size: bytes, limit, setting }.into());
        }
        self.charge_more(bytes.saturating_sub(charged_bytes));
        held.wait_to_grow(bytes, bytes).await;
        // Counted here until the batches count it, or other requests would be given the same room.
        held.grow(bytes);

        let sharing = Sharing::of(&topic, bytes);
        let (sticky, mut receipts) =
            (self.gatherer.sticky_partition(&topic, bytes), Vec::with_capacity(count));
        let mut unyielded = 0;
        for record in records {
            if unyielded > UNYIELDED_BYTES {
                held.resize(held.bytes() - std::mem::take(&mut unyielded));
                tokio::task::yield_now().await;
            }
            let partition =
                record.key.map_or(sticky, |key| partition_for_key(key, topic.partition_count()));
            receipts.push(self.with_entry(record, now_ms, |entry| {
                unyielded += entry.bytes;
                self.gatherer.push(&topic, partition, entry, sharing)
            }));
        }
        held.resize(held.bytes() - unyielded);
        self.note_records(count, bytes);
        Ok(Receipts::new(receipts))
    }

    /// The topic, unless it is missing. A door can ask this before it reads a body.
    pub fn check_writable(&self, name: &str) -> Result<Option<Arc<Topic>>, Refusal> {
        let known = self.broker.shared.catalog.load().by_name(name).cloned();
        if known.is_none() {
            catalog::check_name(name)?;
        }
        if !self.broker.authorize(&self.caller, Operation::Write, Resource::topic(name)) {
            return Err(Refusal::Denied);
        }
        if known.as_ref().map_or(name == catalog::OFFSETS_TOPIC, |topic| topic.is_internal()) {
            return Err(catalog::NameError::Internal.into());
        }
        Ok(known)
    }

    /// Creates it if it is missing, as Metadata would.
    pub async fn writable_topic(&self, name: &str) -> Result<Arc<Topic>, Refusal> {
        match self.check_writable(name)? {
            Some(topic) => Ok(topic),
            // Boxed, so that it adds nothing to the size of every connection's task.
            None => Box::pin(self.create_topic(name, false)).await,
        }
    }

    /// Whether [`Self::submit`] would take the record now, given a disk that does. It creates nothing.
    pub async fn check_storable(&self, name: &str, record: Record<'_>) -> Result<(), Refusal> {
        let topic = match self.check_writable(name)? {
            Some(topic) => topic,
            None => match self.create_topic(name, true).await {
                Err(cause) if cause.is_retriable() => return Ok(()),
                planned => planned?,
            },
        };
        self.with_entry(record, wall_clock_ms(), |entry| entry.check(&topic))
    }

    async fn create_topic(&self, name: &str, is_trial: bool) -> Result<Arc<Topic>, Refusal> {
        let (broker, caller) = (&self.broker, &self.caller);
        if !broker.config().topic_defaults.auto_create {
            return Err(Refusal::UnknownTopic);
        }
        if !broker.may(caller, Operation::Create, Resource::CLUSTER)
            && !broker.authorize(caller, Operation::Create, Resource::topic(name))
        {
            return Err(Refusal::Denied);
        }
        let created =
            broker.create_topics(caller, vec![NewTopic::named(name)], is_trial).await.pop();
        // Another client may have been first.
        match (broker.catalog().by_name(name), created) {
            (Some(topic), _) => Ok(topic.clone()),
            (None, Some(Ok(planned))) if is_trial => Ok(planned),
            (
                None,
                Some(Err(CatalogError::AlreadyExists(_) | CatalogError::Storage(_)) | Ok(_)),
            )
            | (None, None) => Err(Refusal::Unavailable(AppendError::UnknownPartition)),
            (None, Some(Err(error))) => Err(Refusal::NotCreated(error)),
        }
    }

    /// Gives `work` the record as it is to be stored.
    fn with_entry<T>(&self, record: Record<'_>, now_ms: i64, work: impl FnOnce(&Entry) -> T) -> T {
        let (host, principal) = (self.host(), self.caller.principal());
        let is_own = |(name, _): &&Header| ![header::SENDER, header::USER].contains(name);
        let mut headers = SmallVec::<[Header; 12]>::from_iter(
            record.headers.iter().filter(is_own).map(|&(name, value)| (name, value)),
        );
        headers.push((header::SENDER, Some(host.as_bytes())));
        if let Principal::User(name) | Principal::Subject(name) = &principal {
            headers.push((header::USER, Some(name.as_bytes())));
        }
        work(&Entry {
            key: record.key,
            value: record.value,
            headers: &headers,
            timestamp: now_ms,
            bytes: Builder::first_record_bytes(record.key, record.value, &headers),
            protocol: self.protocol,
        })
    }

    fn note_records(&self, count: usize, bytes: usize) {
        let mut usage = self.caller.usage.borrow_mut();
        usage.records_in += count as u64;
        usage.bytes_in += bytes as u64;
    }
}

impl Entry<'_> {
    fn check(&self, Topic { settings, .. }: &Topic) -> Result<(), Refusal> {
        let (size, limit) = (HEADER_LEN + self.bytes, settings.max_message_bytes);
        if size > limit {
            return Err(Refusal::TooLarge { size, limit, setting: "max.message.bytes" });
        }
        if settings.compact && self.key.is_none() {
            return Err(Refusal::Unfit("it has no key, which a compacted topic requires".into()));
        }
        Ok(())
    }
}
