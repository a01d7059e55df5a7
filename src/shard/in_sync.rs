//! Which copies a partition writes to and waits for.
//!
//! A copy is attached while it is given the partition's batches, and the high watermark waits for it.
//! One that the roster may have in sync is detached only when a durable roster says otherwise.

use std::rc::Rc;

use super::Partition;
use super::lane::Lane;
use super::partition::{Outage, Replicas};
use super::replica::{Replica, Role};
use crate::log::{AppendError, DiskId, Seats, Segment};

impl Partition {
    pub(super) fn replicas(&self) -> Replicas {
        self.replicas.borrow().clone()
    }

    pub(super) fn replica_on(&self, disk: DiskId) -> Option<Rc<Replica>> {
        self.replicas.borrow().iter().find(|replica| replica.lane.store.disk == disk).cloned()
    }

    /// The copy that is read and compacted. Any that is in sync would do.
    pub(super) fn leader(&self) -> Rc<Replica> {
        let replicas = self.replicas.borrow();
        let mut in_sync = replicas.iter().filter(|replica| replica.is_in_sync());
        let first = in_sync.clone().next().expect("a copy is in sync");
        in_sync.find(|replica| !replica.lane.store.health.is_down()).unwrap_or(first).clone()
    }

    /// As in Kafka, no more are demanded than the partition has had.
    pub(super) fn has_in_sync(&self, least: u8) -> bool {
        let least = usize::from(least.min(self.seats.get().reached));
        least <= 1
            || self.replicas.borrow().iter().filter(|replica| replica.is_in_sync()).count() >= least
    }

    /// Whether a batch would be taken now. Without `min_in_sync` it is the broker's own.
    pub(super) fn admits(&self, min_in_sync: Option<u8>, now_ms: i64) -> Result<(), AppendError> {
        self.check_open()?;
        if let Some(outage) = self.held_up.get() {
            return Err(outage.into());
        }
        let (mut has_working_copy, mut is_hindered) = (false, false);
        for replica in self.replicas.borrow().iter() {
            match replica.lane.admits(min_in_sync.is_none()) {
                Ok(()) => has_working_copy |= replica.is_in_sync(),
                Err(_) if replica.role.get() < Role::CaughtUp => is_hindered = true,
                // The batch waits for it to be dropped.
                Err(AppendError::DiskFailed) => {}
                Err(error) => return Err(error),
            }
        }
        if is_hindered {
            self.detach_if(|replica| {
                replica.role.get() < Role::CaughtUp && replica.lane.admits(false).is_err()
            });
            self.advance(now_ms);
        }
        match min_in_sync {
            _ if !has_working_copy => Err(AppendError::DiskFailed),
            Some(least) if !self.has_in_sync(least) => Err(AppendError::TooFewCopies),
            _ => Ok(()),
        }
    }

    /// Starts a new segment in every copy, and gives the lane's copy all batches from there.
    pub(super) fn attach(self: &Rc<Self>, lane: &Rc<Lane>, now_ms: i64) -> Rc<Replica> {
        self.roll(now_ms);
        let (mut state, end) = (lane.store.log_state(self.id), self.sequencer.borrow().next_offset);
        state.sequencer.next_offset = end;
        if !self.leader().copy.borrow().segments().is_empty() {
            state.segments.push(Segment::new(end, now_ms));
        }
        let (replica, _) =
            Replica::new(Rc::downgrade(self), self.id, lane.clone(), state, Role::Joining);
        self.replicas.borrow_mut().push(replica.clone());
        replica
    }

    /// [`Self::advance`] must follow.
    pub(super) fn detach_if(&self, goes: impl Fn(&Replica) -> bool) {
        self.replicas.borrow_mut().retain(|replica| {
            let goes = goes(replica);
            if goes {
                replica.freeze(self);
            }
            !goes
        });
    }

    /// `seats` are durable. Unless it `is_sure`, later ones may be on some disk.
    pub(super) fn follow(&self, seats: Seats, is_sure: bool, now_ms: i64) {
        let is_seated = |replica: &Replica| seats.in_sync.contains(replica.lane.store.disk);
        if self.replicas.borrow().iter().any(|replica| is_seated(replica)) {
            self.seats.set(seats);
            self.replicas
                .borrow()
                .iter()
                .filter(|replica| is_seated(replica))
                .for_each(|replica| replica.role.set(Role::InSync));
            self.detach_if(|replica| {
                let store = &replica.lane.store;
                let is_useless = store.health.is_down() || !seats.wanted.contains(store.disk);
                match replica.role.get() {
                    Role::InSync => !is_seated(replica),
                    Role::CaughtUp => is_useless && is_sure,
                    Role::Joining | Role::Filled => is_useless,
                }
            });
            self.advance(now_ms);
        }
        let any = |holds: fn(&crate::log::Health) -> bool| {
            self.replicas.borrow().iter().any(|replica| holds(&replica.lane.store.health))
        };
        let stalled = any(|health| health.is_stalled()).then_some(Outage::Stalled);
        let outage = any(|health| health.has_failed()).then_some(Outage::Failed).or(stalled);
        self.close_if_all_failed();
        if self.held_up.replace(outage) != outage {
            self.wake();
        }
    }

    pub(super) fn close_if_all_failed(&self) {
        if self
            .replicas
            .borrow()
            .iter()
            .all(|replica| replica.role.get() < Role::CaughtUp || replica.lane.store.has_failed())
        {
            self.close(AppendError::DiskFailed);
        }
    }
}
