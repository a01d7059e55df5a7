//! Fetch sessions, which belong to their connection. A poll costs only as much as the partitions
//! that have something to tell. A fetch without a session gets one that lasts for the request.

use std::collections::HashMap;
use std::sync::Arc;

use hashlink::LinkedHashSet;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FetchRequest, TopicName};
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::detached;
use crate::broker::{Memory, Reservation};
use crate::catalog::NAME_LEN_MAX;
use crate::shard::{Bounds, Mailbox, Watch};
use crate::wire::TopicKey;
use crate::wire::fetch::TOPIC_IDS_SINCE;

/// For each connection. Clients use one; opening another drops the one used longest ago.
const SESSIONS_MAX: usize = 4;
/// Past their share of memory, sessions do not grow, and a fetch of more partitions does not wait.
const SLOTS_ALWAYS_WAITING_MAX: usize = 256;
/// The same, once that share is overrun.
const SLOTS_ALWAYS_WAITING_MIN: usize = 4;
/// About what a partition in a session costs, besides its topic's name.
const SLOT_BYTES: usize = 320;
const NO_SESSION: i32 = 0;
const OPENING_EPOCH: i32 = 0;
const CLOSING_EPOCH: i32 = -1;

pub type SlotId = u64;

/// One partition of a session.
pub struct Slot {
    pub topic: TopicKey,
    pub index: i32,
    pub offset: i64,
    pub max_bytes: u64,
    pub leader_epoch: i32,
    pub watch: Arc<Watch>,
    /// What the client was last sent, unless that was an error.
    pub told: Option<Bounds>,
}

impl Slot {
    fn has_nothing_to_tell(&self, committed: bool) -> bool {
        let is_at_end = |told: Bounds| {
            (told.end_offset(committed)..=told.high_watermark).contains(&self.offset)
        };
        self.watch.is_armed() && self.told.is_some_and(is_at_end)
    }
}

pub struct Session {
    pub id: i32,
    pub mailbox: Arc<Mailbox>,
    /// It reads only what transactions have decided.
    pub committed: bool,
    next_epoch: i32,
    uses_ids: bool,
    slots: FxHashMap<SlotId, Slot>,
    by_partition: HashMap<(TopicKey, i32), SlotId>,
    next_slot: SlotId,
    /// The slots that may have something to tell, in the order in which to serve them.
    waiting: LinkedHashSet<SlotId>,
    memory: Reservation,
}

#[derive(Default)]
pub struct Sessions {
    /// The one used last comes last.
    open: Vec<Session>,
}

impl Sessions {
    /// Takes out the session that `request` opens or continues. [`Self::keep`] puts it back.
    pub fn take(
        &mut self,
        request: &FetchRequest,
        version: i16,
        memory: &Arc<Memory>,
    ) -> Result<Session, ResponseError> {
        let uses_ids = version >= TOPIC_IDS_SINCE;
        let found = self.open.iter().position(|session| session.id == request.session_id);
        let mut session = match (request.session_epoch, found) {
            (OPENING_EPOCH | CLOSING_EPOCH, _) => {
                found.map(|replaced| self.open.remove(replaced));
                let lasts = request.session_epoch == OPENING_EPOCH;
                Session::new(if lasts { fastrand::i32(1..) } else { NO_SESSION }, uses_ids, memory)
            }
            (_, None) => return Err(ResponseError::FetchSessionIdNotFound),
            (epoch, Some(found)) if self.open[found].next_epoch != epoch => {
                return Err(ResponseError::InvalidFetchSessionEpoch);
            }
            (_, Some(found)) if self.open[found].uses_ids != uses_ids => {
                return Err(ResponseError::FetchSessionTopicIdError);
            }
            (_, Some(found)) => self.open.remove(found),
        };
        let before = session.slots.len();
        session.update(request);
        let overgrown = session.slots.len() > before && !memory.has_room();
        if overgrown && before > 0 {
            return Err(ResponseError::FetchSessionIdNotFound);
        }
        if overgrown || session.slots.is_empty() {
            session.id = NO_SESSION;
        }
        Ok(session)
    }

    pub fn keep(&mut self, session: Session) {
        if session.id != NO_SESSION {
            self.open.drain(..self.open.len().saturating_sub(SESSIONS_MAX - 1));
            self.open.push(session);
        }
    }
}

impl Session {
    fn new(id: i32, uses_ids: bool, memory: &Arc<Memory>) -> Session {
        Session {
            id,
            mailbox: Arc::default(),
            committed: false,
            next_epoch: OPENING_EPOCH,
            uses_ids,
            slots: FxHashMap::default(),
            by_partition: HashMap::new(),
            next_slot: 0,
            waiting: LinkedHashSet::new(),
            memory: memory.reservation(),
        }
    }

    fn key(&self, name: &TopicName, id: Uuid) -> TopicKey {
        match self.uses_ids {
            true => TopicKey::Id(id),
            false => detached(&TopicKey::Name(name.0.clone().into_bytes())),
        }
    }

    fn update(&mut self, request: &FetchRequest) {
        let continued = self.next_epoch != OPENING_EPOCH;
        self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
        let committed = request.isolation_level == 1;
        if std::mem::replace(&mut self.committed, committed) != committed {
            self.waiting.extend(self.slots.keys().copied());
        }
        for topic in &request.topics {
            let key = self.key(&topic.topic, topic.topic_id);
            for asked in &topic.partitions {
                let id = *self
                    .by_partition
                    .entry((key.clone(), asked.partition))
                    .or_insert(self.next_slot);
                self.next_slot += 1;
                let slot = self.slots.entry(id).or_insert_with(|| Slot {
                    topic: key.clone(),
                    index: asked.partition,
                    offset: 0,
                    max_bytes: 0,
                    leader_epoch: -1,
                    watch: Watch::new(id, self.mailbox.clone()),
                    told: None,
                });
                if slot.leader_epoch != asked.current_leader_epoch {
                    (slot.leader_epoch, slot.told) = (asked.current_leader_epoch, None);
                }
                (slot.offset, slot.max_bytes) =
                    (asked.fetch_offset, asked.partition_max_bytes.max(0) as u64);
                self.waiting.replace(id);
            }
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| continued) {
            let key = self.key(&topic.topic, topic.topic_id);
            for &index in &topic.partitions {
                self.by_partition.remove(&(key.clone(), index)).map(|id| self.slots.remove(&id));
            }
        }
        let name_bytes = if self.uses_ids { 0 } else { NAME_LEN_MAX };
        self.memory.resize(self.slots.len() * (SLOT_BYTES + name_bytes));
    }

    pub fn may_wait(&self) -> bool {
        let memory = self.memory.memory();
        let few =
            if memory.is_overrun() { SLOTS_ALWAYS_WAITING_MIN } else { SLOTS_ALWAYS_WAITING_MAX };
        !self.slots.is_empty()
            && (self.id != NO_SESSION || self.slots.len() <= few || memory.has_room())
    }

    /// The slot must have come from this session during this request.
    pub fn slot(&mut self, id: SlotId) -> &mut Slot {
        self.slots.get_mut(&id).expect("slots leave only between requests")
    }

    /// The slots to read at the start of a request.
    pub fn take_waiting(&mut self) -> LinkedHashSet<SlotId> {
        let mut waiting = std::mem::take(&mut self.waiting);
        self.add_changed(&mut waiting);
        waiting.retain(|id| {
            self.slots.get(id).is_some_and(|slot| !slot.has_nothing_to_tell(self.committed))
        });
        waiting
    }

    /// Adds the slots whose partitions have had a commit since they were read to their end.
    pub fn add_changed(&self, slots: &mut LinkedHashSet<SlotId>) {
        for id in self.mailbox.take().into_iter().filter(|id| self.slots.contains_key(id)) {
            slots.replace(id);
        }
    }

    /// Has the next request look at a slot again, after those already waiting.
    pub fn look_again(&mut self, id: SlotId) {
        self.waiting.insert(id);
    }
}
