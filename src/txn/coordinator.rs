//! The transactional ids of one state log: their records and their deadlines.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::transaction::Transaction;
use super::*;

/// For each transaction.
const GROUPS_MAX: usize = 100;
const EVICTED_IDLE_MS_MIN: i64 = 3_600_000;

/// A record is an id and one of these. Its encoding counts variants, so new ones go last.
#[derive(Serialize, Deserialize)]
enum Change {
    /// With the participants that are new. A transaction that is not open has none.
    Set(Transaction, Vec<Participant>),
    Forgotten,
}

struct Entry {
    transaction: Transaction,
    participants: BTreeSet<Participant>,
    /// It may be early, so that a busy producer seldom moves it.
    deadline_ms: Option<i64>,
    /// For each [`Repeatable`], the newest connection that has carried one.
    connections: [u64; 2],
}

pub struct Coordinator {
    entries: HashMap<String, Entry>,
    deadlines: BTreeSet<(i64, String)>,
    /// The number of ids in all coordinators.
    census: Arc<AtomicUsize>,
    records: Vec<Vec<u8>>,
}

impl Coordinator {
    pub fn new(census: Arc<AtomicUsize>) -> Coordinator {
        Coordinator {
            entries: HashMap::new(),
            deadlines: BTreeSet::new(),
            census,
            records: Vec::new(),
        }
    }

    /// Applies a stored record. [`Self::reschedule`] must follow the last.
    pub fn replay(&mut self, record: &[u8]) -> Result<(), postcard::Error> {
        let (id, change) = postcard::from_bytes(record)?;
        self.apply(id, change);
        Ok(())
    }

    /// Works out every deadline anew, at start and when settings have changed.
    pub fn reschedule(&mut self, env: &Env) {
        for id in Vec::from_iter(self.entries.keys().cloned()) {
            self.schedule(&id, env);
        }
    }

    /// Records that hold the effect of all those before them.
    pub fn snapshot(&self) -> Vec<Vec<u8>> {
        let whole = |entry: &Entry| {
            Change::Set(entry.transaction, entry.participants.iter().cloned().collect())
        };
        self.entries.iter().map(|(id, entry)| encode(id, &whole(entry))).collect()
    }

    /// The records that follow a restore: each id takes a producer id from `new_ids`.
    pub fn succession(&self, new_ids: impl Iterator<Item = i64>) -> Vec<Vec<u8>> {
        let renew = |((id, entry), new_id): ((&String, &Entry), i64)| {
            encode(id, &Change::Set(entry.transaction.restored(new_id), Vec::new()))
        };
        self.entries.iter().zip(new_ids).map(renew).collect()
    }

    pub fn take_records(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.records)
    }

    /// Whether a call that can begin an epoch needs [`Env::new_producer_id`].
    pub fn needs_producer_id(&self, id: &str, may_create: bool) -> bool {
        self.entries.get(id).map_or(may_create, |entry| entry.transaction.is_exhausted())
    }

    /// `None` if a transaction had to be aborted first. The call is then to be made again.
    pub fn init(
        &mut self,
        id: &str,
        timeout_ms: i32,
        claimed: Option<Producer>,
        env: &Env,
    ) -> Result<Option<Producer>, TxnError> {
        if id.is_empty() {
            return Err(TxnError::EmptyId);
        }
        if !(1..=env.settings.max_timeout.as_millis() as i64).contains(&timeout_ms.into()) {
            return Err(TxnError::InvalidTimeout);
        }
        let next = match self.entries.get_mut(id) {
            Some(entry) => {
                let next = entry.transaction.init(timeout_ms, claimed, env)?;
                entry.connections = [0; 2];
                next
            }
            None => {
                self.make_room(env)?;
                Transaction::new(timeout_ms, env)
            }
        };
        self.store(id, Change::Set(next, Vec::new()), env);
        Ok((next.phase == Phase::Empty).then_some(next.producer))
    }

    /// Adds participants, and begins a transaction if none is going on.
    pub fn add(
        &mut self,
        id: &str,
        claimed: Producer,
        participants: &[Participant],
        env: &Env,
    ) -> Result<(), TxnError> {
        let entry = self.find(id)?;
        let next = entry.transaction.ongoing(claimed, true, env)?;
        let new = BTreeSet::from_iter(
            participants.iter().filter(|&new| !entry.participants.contains(new)),
        );
        let groups = entry.participants.range(Participant::Group(String::new())..).count();
        if groups + new.iter().filter(|new| matches!(new, Participant::Group(_))).count()
            > GROUPS_MAX
        {
            return Err(TxnError::TooManyGroups);
        }
        if !new.is_empty() || entry.transaction.phase != Phase::Ongoing {
            self.store(id, Change::Set(next, new.into_iter().cloned().collect()), env);
        }
        Ok(())
    }

    /// Whether each participant is in the transaction that is going on.
    pub fn verify(
        &self,
        id: &str,
        claimed: Producer,
        participants: &[Participant],
        env: &Env,
    ) -> Result<Vec<bool>, TxnError> {
        let entry = self.find(id)?;
        match entry.transaction.ongoing(claimed, false, env) {
            Ok(_) | Err(TxnError::NotAdded) => {
                Ok(participants.iter().map(|asked| entry.participants.contains(asked)).collect())
            }
            Err(error) => Err(error),
        }
    }

    /// Returns what the producer goes on as.
    pub fn end(
        &mut self,
        id: &str,
        claimed: Producer,
        verdict: Verdict,
        protocol: Protocol,
        env: &Env,
    ) -> Result<Producer, TxnError> {
        let before = self.find(id)?.transaction;
        let Some(next) = before.end(claimed, verdict, protocol, env)? else {
            return Ok(before.producer);
        };
        self.store(id, Change::Set(next, Vec::new()), env);
        Ok(next.producer)
    }

    /// A producer repeats a request on a new connection. The first copy may still come, and under the
    /// original protocol would pass for one of the next transaction. Connections are numbered as they open.
    pub fn check_connection(
        &mut self,
        id: &str,
        claimed: Producer,
        kind: Repeatable,
        connection: u64,
    ) -> Result<(), TxnError> {
        let Some(entry) =
            self.entries.get_mut(id).filter(|entry| entry.transaction.producer == claimed)
        else {
            return Ok(());
        };
        let newest = &mut entry.connections[kind as usize];
        if connection < *newest && entry.transaction.phase == Phase::Ongoing {
            return Err(TxnError::OldConnection);
        }
        *newest = connection.max(*newest);
        Ok(())
    }

    /// Aborts the transaction of `claimed`, if it is going on, for an operator.
    pub fn force_abort(&mut self, id: &str, claimed: Producer, env: &Env) -> Result<(), TxnError> {
        let transaction = self.find(id)?.transaction;
        if transaction.phase == Phase::Ongoing {
            transaction.ongoing(claimed, false, env)?;
            self.store(id, Change::Set(transaction.abort(env), Vec::new()), env);
        }
        Ok(())
    }

    /// The markers that the id is owed: their verdict, their producer and their places.
    pub fn owed_markers(&self, id: &str) -> Option<(Verdict, Producer, Vec<Participant>)> {
        let entry = self.entries.get(id)?;
        let Phase::Decided(verdict, producer) = entry.transaction.phase else { return None };
        Some((verdict, producer, entry.participants.iter().cloned().collect()))
    }

    /// Nobody need wait for its record: without it, a start only finds that no marker is missing.
    pub fn complete(&mut self, id: &str, env: &Env) {
        if let Some(mut transaction) = self.entries.get(id).map(|entry| entry.transaction)
            && let Phase::Decided(verdict, _) = transaction.phase
        {
            transaction.phase = Phase::Complete(verdict);
            self.store(id, Change::Set(transaction, Vec::new()), env);
        }
    }

    pub fn next_deadline(&self) -> Option<i64> {
        self.deadlines.first().map(|&(deadline_ms, _)| deadline_ms)
    }

    /// Each of these is owed a call of [`Self::expire`], or else of [`Self::look_again`].
    pub fn take_due(&mut self, now_ms: i64) -> Vec<String> {
        let later = self.deadlines.split_off(&(now_ms + 1, String::new()));
        let due = std::mem::replace(&mut self.deadlines, later).into_iter().map(|(_, id)| id);
        due.inspect(|id| self.entries.get_mut(id).expect("it has a deadline").deadline_ms = None)
            .collect()
    }

    /// Forgets an id that has long been unused, or aborts a transaction that has timed out and says so.
    pub fn expire(&mut self, id: &str, env: &Env) -> bool {
        let Some(transaction) = self.entries.get(id).map(|entry| entry.transaction) else {
            return false;
        };
        let is_due = transaction.deadline_ms(env) <= env.now_ms;
        match transaction.phase {
            Phase::Ongoing if is_due => {
                self.store(id, Change::Set(transaction.abort(env), Vec::new()), env)
            }
            Phase::Empty | Phase::Complete(_) if is_due => self.store(id, Change::Forgotten, env),
            _ => self.schedule(id, env),
        }
        is_due && transaction.phase == Phase::Ongoing
    }

    /// Makes the id due at `at_ms`, unless it is sooner.
    pub fn look_again(&mut self, id: &str, at_ms: i64) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        if entry.deadline_ms.is_none_or(|known| at_ms < known) {
            entry
                .deadline_ms
                .replace(at_ms)
                .map(|known| self.deadlines.remove(&(known, id.to_owned())));
            self.deadlines.insert((at_ms, id.to_owned()));
        }
    }

    pub fn id_count(&self) -> usize {
        self.entries.len()
    }

    pub fn describe(&self, id: &str, now_ms: i64) -> Option<Description> {
        self.entries.get_key_value(id).map(|(id, entry)| entry.describe(id, now_ms))
    }

    /// Those for which `wanted` is true of the producer and the phase.
    pub fn list(
        &self,
        now_ms: i64,
        wanted: impl Fn(Producer, Phase) -> bool,
    ) -> impl Iterator<Item = Description> {
        let chosen = self
            .entries
            .iter()
            .filter(move |(_, e)| wanted(e.transaction.producer, e.transaction.phase));
        chosen.map(move |(id, entry)| entry.describe(id, now_ms))
    }

    /// So that applications which take a new id at every start cannot lock others out for a week.
    fn make_room(&mut self, env: &Env) -> Result<(), TxnError> {
        if self.census.load(Relaxed) < env.settings.max_ids {
            return Ok(());
        }
        let idle = self
            .entries
            .iter()
            .filter_map(|(id, entry)| Some((entry.transaction.idle_ms(env)?, id)));
        let (_, id) = idle
            .max()
            .filter(|&(idle_ms, _)| idle_ms >= EVICTED_IDLE_MS_MIN)
            .ok_or(TxnError::TooManyIds)?;
        self.store(&id.clone(), Change::Forgotten, env);
        Ok(())
    }

    fn find(&self, id: &str) -> Result<&Entry, TxnError> {
        self.entries.get(id).ok_or(if id.is_empty() {
            TxnError::EmptyId
        } else {
            TxnError::UnknownProducer
        })
    }

    fn store(&mut self, id: &str, change: Change, env: &Env) {
        self.records.push(encode(id, &change));
        // Whoever decides also writes the markers.
        let is_decision =
            matches!(change, Change::Set(Transaction { phase: Phase::Decided(..), .. }, _));
        self.apply(id, change);
        if !is_decision {
            self.schedule(id, env);
        }
    }

    fn schedule(&mut self, id: &str, env: &Env) {
        if let Some(entry) = self.entries.get(id) {
            self.look_again(id, entry.transaction.deadline_ms(env));
        }
    }

    /// State changes no other way, live and at start-up alike.
    fn apply(&mut self, id: &str, change: Change) {
        match (change, self.entries.get_mut(id)) {
            (Change::Set(transaction, added), Some(entry)) => {
                if !(transaction.phase.is_open() && entry.transaction.phase.is_open()) {
                    entry.participants.clear();
                }
                entry.participants.extend(added);
                entry.transaction = transaction;
            }
            (Change::Set(transaction, added), None) => {
                let participants = added.into_iter().collect();
                self.entries.insert(
                    id.into(),
                    Entry { transaction, participants, deadline_ms: None, connections: [0; 2] },
                );
                self.census.fetch_add(1, Relaxed);
            }
            (Change::Forgotten, Some(entry)) => {
                entry
                    .deadline_ms
                    .map(|deadline_ms| self.deadlines.remove(&(deadline_ms, id.to_owned())));
                self.entries.remove(id);
                self.census.fetch_sub(1, Relaxed);
            }
            (Change::Forgotten, None) => {}
        }
    }
}

impl Entry {
    fn describe(&self, id: &str, now_ms: i64) -> Description {
        let Transaction { producer, phase, timeout_ms, started, .. } = self.transaction;
        let started = started.map(|(wall_ms, steady_ms)| (wall_ms, (now_ms - steady_ms).max(0)));
        Description {
            id: id.into(),
            producer,
            phase,
            timeout_ms,
            started,
            participants: self.participants.iter().cloned().collect(),
        }
    }
}

fn encode(id: &str, change: &Change) -> Vec<u8> {
    postcard::to_stdvec(&(id, change)).expect("stored types have a known length")
}
