//! A coordinator on its shard: stores its records, delivers its replies and keeps its deadlines.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::spawn_local;
use uuid::Uuid;

use super::alarm::Alarm;
use super::offsets_topic::Feeder;
use super::{AppendError, Broker};
use crate::auth::{Operation, Resource};
use crate::catalog::Snapshot;
use crate::group::{Coordinator, Effects, Env, GroupError, Rebalance, Reply, Ticket, Topics};
use crate::log::LogId;
use crate::shard::{Commit, Copies, Shard, StateLog};
use crate::stats::{Counter, EventKind};

pub fn unavailable(error: AppendError) -> GroupError {
    GroupError::CoordinatorNotAvailable(error.to_string())
}

/// What a call asks of the log.
#[derive(Clone, Copy)]
pub struct Needs {
    /// It is refused while the log takes no records.
    writes: bool,
    rests_on: RestsOn,
}

#[derive(Clone, Copy)]
enum RestsOn {
    Nothing,
    Membership,
    Everything,
}

impl Needs {
    pub const NOTHING: Needs = Needs { writes: false, rests_on: RestsOn::Nothing };
    pub const READ_MEMBERS: Needs = Needs { writes: false, rests_on: RestsOn::Membership };
    pub const CHANGE_MEMBERS: Needs = Needs { writes: true, rests_on: RestsOn::Membership };
    pub const READ_ALL: Needs = Needs { writes: false, rests_on: RestsOn::Everything };
    pub const CHANGE_ALL: Needs = Needs { writes: true, rests_on: RestsOn::Everything };
}

type Parked = oneshot::Sender<(Reply, Result<Commit, AppendError>)>;

pub struct GroupLog {
    coordinator: RefCell<Coordinator>,
    log: StateLog,
    /// Records of timeouts that came while the log took none.
    backlog: RefCell<Vec<Vec<u8>>>,
    /// The end of the last record that was about more than offsets.
    membership_end: Cell<i64>,
    parked: RefCell<FxHashMap<Ticket, Parked>>,
    next_ticket: Cell<Ticket>,
    alarm: Alarm,
    members_held: RefCell<super::Reservation>,
    /// There are offsets for the offsets topic.
    pub news: Notify,
    /// The id of the last such topic to have been given them all.
    pub fed: watch::Sender<Uuid>,
}

impl GroupLog {
    pub fn new(
        shard: &Rc<Shard>,
        log: i32,
        coordinator: Coordinator,
        memory: &std::sync::Arc<super::Memory>,
    ) -> Rc<GroupLog> {
        Rc::new(GroupLog {
            members_held: memory.reservation().into(),
            coordinator: RefCell::new(coordinator),
            log: StateLog::open(shard.clone(), LogId::groups(log)),
            backlog: RefCell::default(),
            membership_end: Cell::new(0),
            parked: RefCell::default(),
            next_ticket: Cell::new(0),
            alarm: Alarm::default(),
            news: Notify::new(),
            fed: watch::Sender::default(),
        })
    }

    pub fn start(self: &Rc<Self>, broker: &Rc<Broker>, number: i32) {
        self.run(broker, Coordinator::resume);
        spawn_local(self.clone().keep_deadlines(broker.clone()));
        spawn_local(Feeder { broker: broker.clone(), log: self.clone(), partition: number }.run());
    }

    /// `work` runs at once. Its result comes when what it rests on is durable.
    pub fn call<T, W>(
        &self,
        broker: &Broker,
        needs: Needs,
        work: W,
    ) -> impl Future<Output = Result<T, GroupError>> + use<T, W>
    where
        W: FnOnce(&mut Coordinator, Env) -> Result<T, GroupError>,
    {
        let outcome = self.change(broker, needs, work);
        async move {
            let (result, commit) = outcome.map_err(unavailable)?;
            commit.await.map_err(unavailable)?;
            result
        }
    }

    /// As [`Self::call`], for a caller that waits for the commit itself.
    pub fn change<T>(
        &self,
        broker: &Broker,
        needs: Needs,
        work: impl FnOnce(&mut Coordinator, Env) -> T,
    ) -> Result<(T, Commit), AppendError> {
        if needs.writes {
            self.log.admits()?;
        }
        Ok((self.run(broker, work), self.commit(needs.rests_on)?))
    }

    /// `work` runs at once, and it or a later call answers the ticket.
    pub fn park<W>(
        &self,
        broker: &Broker,
        work: W,
    ) -> impl Future<Output = Result<Reply, GroupError>> + use<W>
    where
        W: FnOnce(&mut Coordinator, Ticket, Env),
    {
        let parked = self.log.admits().map(|()| {
            let (ticket, (sender, receiver)) =
                (self.next_ticket.replace(self.next_ticket.get() + 1), oneshot::channel());
            self.parked.borrow_mut().insert(ticket, sender);
            self.run(broker, |coordinator, env| work(coordinator, ticket, env));
            receiver
        });
        let reply = async move {
            let (reply, commit) = parked?.await.or(Err(AppendError::Stopping))?;
            commit?.await.map(|()| reply)
        };
        async move { reply.await.map_err(unavailable) }
    }

    fn commit(&self, rests_on: RestsOn) -> Result<Commit, AppendError> {
        let end = match rests_on {
            RestsOn::Nothing => return Ok(self.log.commit(0)),
            RestsOn::Membership => self.membership_end.get(),
            RestsOn::Everything => self.log.end(),
        };
        if !self.backlog.borrow().is_empty() {
            self.log.admits()?;
        }
        Ok(self.log.commit(end))
    }

    fn run<T>(&self, broker: &Broker, work: impl FnOnce(&mut Coordinator, Env) -> T) -> T {
        let (catalog, config) = (broker.shared.catalog.load(), broker.shared.config.load());
        let mut coordinator = self.coordinator.borrow_mut();
        coordinator.is_full = !broker.shared.member_memory.has_room();
        let result = work(
            &mut coordinator,
            Env {
                now: broker.clock.now(),
                topics: &**catalog,
                settings: &config.groups,
                given: catalog.given(),
            },
        );
        let Effects { records, membership_changed, replies, rebalances, crowded_out } =
            coordinator.take_effects();
        self.members_held.borrow_mut().resize(coordinator.member_bytes());
        for (group, cause) in crowded_out {
            broker.stats().report(
                EventKind::Refused,
                format_args!("group {}: {cause}", crate::config::quoted(&group)),
            );
        }
        self.store(records, membership_changed, || coordinator.snapshot(&**catalog));
        for (ticket, reply) in replies {
            if let Some(waiting) = self.parked.borrow_mut().remove(&ticket) {
                let _ = waiting.send((reply, self.commit(RestsOn::Membership)));
            }
        }
        for (group, rebalance) in rebalances {
            broker.stats().add(Counter::Rebalances, 1);
            broker.stats().report(EventKind::Rebalance, describe(&group, &rebalance));
        }
        self.alarm.ring_by(coordinator.next_deadline());
        if coordinator.has_news() {
            self.news.notify_one();
        }
        result
    }

    fn store(
        &self,
        records: Vec<Vec<u8>>,
        membership_changed: bool,
        snapshot: impl FnOnce() -> Vec<Vec<u8>>,
    ) {
        let mut backlog = self.backlog.borrow_mut();
        let was_behind = !backlog.is_empty();
        backlog.extend(records);
        if backlog.is_empty() || self.log.append(&backlog, Copies::One).is_err() {
            return;
        }
        backlog.clear();
        if membership_changed || was_behind {
            self.membership_end.set(self.log.end());
        }
        self.log.snapshot_if_due(snapshot);
    }

    async fn keep_deadlines(self: Rc<Self>, broker: Rc<Broker>) {
        loop {
            self.alarm.rings(|ms| broker.clock.instant(ms)).await;
            self.run(&broker, Coordinator::expire);
        }
    }
}

fn describe(group: &str, rebalance: &Rebalance) -> String {
    let Rebalance { causes, cause_count, paused_ms, moved_count, .. } = rebalance;
    let cause = causes.first().map(ToString::to_string).unwrap_or_default();
    let more =
        if *cause_count > 1 { format!(", and {} more", cause_count - 1) } else { String::new() };
    format!(
        "group {group:?} rebalanced as {cause}{more}: {moved_count} partition(s) moved, paused {paused_ms} ms"
    )
}

impl Topics for Snapshot {
    fn version(&self) -> u64 {
        Snapshot::version(self)
    }

    fn find(&self, name: &str) -> Option<(Uuid, i32)> {
        self.by_name(name).map(|topic| (topic.id, topic.partition_count()))
    }

    fn name(&self, id: Uuid) -> Option<&str> {
        self.by_id(id).map(|topic| &*topic.name)
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.topics().map(|topic| &*topic.name))
    }

    fn shows(&self, name: &str, user: &str, host: std::net::IpAddr) -> bool {
        self.access().acls.allow(user, host, Operation::Describe, Resource::topic(name))
    }
}
