//! The batches that a shard is forming, in a lane for each partition that has any.
//!
//! A lane's task starts behind the connections that are ready to run, so an idle broker adds no
//! delay. While its batches are on their way to the disk, the next ones gather.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::task::spawn_local;

use super::receipt::Fate;
use super::{Header, Receipt, Stored};
use crate::broker::{AppendError, Broker, Caller, Reservation};
use crate::catalog::Topic;
use crate::config::Protocol;
use crate::ingest::Refusal;
use crate::log::LogId;
use crate::record::{Builder, Codec, HEADER_LEN};
use crate::stats::DoorCounter;

/// A batch that several senders share. Consumers take a batch whole.
const SHARED_BYTES_MAX: usize = 256 << 10;
/// Records without a key go to one partition until they add up to this, as in the Java client.
const STICKY_BYTES: usize = 16 << 10;
/// The most that a record takes more for not being first: its two deltas, and so its length.
const DELTAS_BYTES_MAX: usize = 14;

thread_local! {
    static GATHERER: RefCell<Weak<Gatherer>> = const { RefCell::new(Weak::new()) };
}

/// A record as it is to be stored.
pub(super) struct Entry<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
    pub timestamp: i64,
    /// As the first of a batch.
    pub bytes: usize,
    pub protocol: Protocol,
}

/// How one message, or all of one request, joins batches.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    /// No two submissions have the same.
    serial: u64,
    bytes: usize,
    is_alone: bool,
}

impl Sharing {
    pub fn of(topic: &Topic, bytes: usize) -> Sharing {
        thread_local!(static SERIAL: Cell<u64> = const { Cell::new(0) });
        let serial = SERIAL.replace(SERIAL.get() + 1);
        Sharing { serial, bytes, is_alone: bytes > shared_bytes_max(topic) }
    }
}

/// The other half is for a topic's codec, which can make a batch larger.
fn shared_bytes_max(topic: &Topic) -> usize {
    SHARED_BYTES_MAX.min(topic.settings.max_message_bytes.saturating_sub(HEADER_LEN) / 2)
}

struct Batch {
    topic: Arc<Topic>,
    records: Builder,
    /// Of the latest submission to join.
    latest: Sharing,
    ticket: Ticket,
}

/// What is kept of a batch until it is durable.
struct Ticket {
    fate: Rc<Fate>,
    /// Records and their bytes, by protocol.
    counts: [(u64, u64); Protocol::ALL.len()],
    held: Reservation,
}

impl Batch {
    fn takes(&self, topic: &Arc<Topic>, entry: &Entry, sharing: Sharing) -> bool {
        let used = self.records.plain_bytes() + DELTAS_BYTES_MAX;
        if sharing.serial == self.latest.serial {
            // A codec adds a little to what it cannot compress.
            let limit = topic.settings.max_message_bytes;
            let margin = topic.settings.codec.map_or(0, |_| limit / 64 + 64);
            return HEADER_LEN + used + entry.bytes + margin <= limit;
        }
        // Its records were checked against the settings of its own version of the topic.
        Arc::ptr_eq(&self.topic, topic)
            && !(sharing.is_alone || self.latest.is_alone)
            && used + sharing.bytes <= shared_bytes_max(topic)
    }
}

pub struct Gatherer {
    broker: Rc<Broker>,
    /// Each record has been authorised for its own sender.
    caller: Caller,
    /// A partition is here for as long as its task runs.
    lanes: RefCell<FxHashMap<LogId, Vec<Batch>>>,
    /// A random number, and the bytes that have gone by it.
    sticky: Cell<(u32, usize)>,
}

impl Gatherer {
    /// The shard's own, which lives as long as it has senders or batches.
    pub fn of(broker: &Rc<Broker>) -> Rc<Gatherer> {
        GATHERER.with_borrow_mut(|known| {
            known.upgrade().filter(|it| Rc::ptr_eq(&it.broker, broker)).unwrap_or_else(|| {
                let gatherer = Rc::new(Gatherer {
                    broker: broker.clone(),
                    caller: Caller::internal(),
                    lanes: RefCell::default(),
                    sticky: Cell::new((fastrand::u32(..), 0)),
                });
                *known = Rc::downgrade(&gatherer);
                gatherer
            })
        })
    }

    pub(super) fn sticky_partition(&self, topic: &Topic, bytes: usize) -> i32 {
        let (choice, gone) = self.sticky.get();
        self.sticky.set(match gone + bytes {
            STICKY_BYTES.. => (fastrand::u32(..), 0),
            gone => (choice, gone),
        });
        (choice % topic.partition_count() as u32) as i32
    }

    pub(super) fn push(
        self: &Rc<Self>,
        topic: &Arc<Topic>,
        partition: i32,
        entry: &Entry,
        sharing: Sharing,
    ) -> Receipt {
        let (log, mut lanes) = (LogId { topic: topic.id, partition }, self.lanes.borrow_mut());
        let lane = lanes.entry(log).or_insert_with(|| {
            spawn_local(self.clone().drain(log));
            Vec::new()
        });
        if !lane.last().is_some_and(|batch| batch.takes(topic, entry, sharing)) {
            let ticket = Ticket {
                fate: Rc::default(),
                counts: Default::default(),
                held: self.broker.shared.memory.reservation(),
            };
            let records = Builder::new(Codec::None);
            lane.push(Batch { topic: topic.clone(), records, latest: sharing, ticket });
        }
        let Batch { records, latest, ticket, .. } = lane.last_mut().expect("it has one now");
        let index = records.len() as u32;
        records.push(entry.timestamp, entry.key, entry.value, entry.headers);
        *latest = sharing;
        ticket.held.resize(size_of::<Batch>() + records.capacity());
        let (count, bytes) = &mut ticket.counts[entry.protocol as usize];
        (*count, *bytes) = (*count + 1, *bytes + entry.bytes as u64);
        Receipt::new(ticket.fate.clone(), index, entry.bytes)
    }

    async fn drain(self: Rc<Self>, log: LogId) {
        while let Some(batches) = self.take_batches(log) {
            self.store(log, batches).await;
        }
    }

    /// Closes the lane if it has none.
    fn take_batches(&self, log: LogId) -> Option<Vec<Batch>> {
        let mut lanes = self.lanes.borrow_mut();
        let batches = std::mem::take(lanes.get_mut(&log)?);
        if batches.is_empty() {
            lanes.remove(&log);
            return None;
        }
        Some(batches)
    }

    async fn store(&self, log: LogId, batches: Vec<Batch>) {
        let mut appending = self.broker.begin_append(&self.caller, batches.len());
        let mut tickets = Vec::with_capacity(batches.len());
        for Batch { topic, records, ticket, .. } in batches {
            appending.add(&topic, log.partition, records.finish(), true).await;
            tickets.push(ticket);
        }
        let mut outcomes = appending.dispatch().await.await.into_iter();
        for ticket in tickets {
            let outcome = outcomes.next().unwrap_or(Err(AppendError::Stopping));
            self.conclude(log, ticket, outcome.map(|done| done.base_offset).map_err(Refusal::from));
        }
    }

    fn conclude(&self, log: LogId, ticket: Ticket, outcome: Result<i64, Refusal>) {
        for (&(_, protocol), (records, bytes)) in Protocol::ALL.iter().zip(ticket.counts) {
            if records > 0 && outcome.as_ref().err().is_none_or(Refusal::is_stored) {
                let counters = self.broker.stats().door(protocol);
                counters.add(DoorCounter::Records, records);
                counters.add(DoorCounter::Bytes, bytes);
            }
        }
        ticket.fate.decide(outcome.map(|offset| Stored { partition: log.partition, offset }));
    }
}
