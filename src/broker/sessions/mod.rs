//! MQTT's sessions: which connection has each client id, and what outlasts a connection. One shard
//! keeps them all, in one state log.

mod rounds;
pub mod table;

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;

use super::alarm::Alarm;
use super::{AppendError, Broker, Caller, Reply};
use crate::log::LogId;
use crate::shard::{Commit, Copies, Shard, StateLog};
pub use rounds::OnceMessage;
use rounds::Step;
use table::{Change, Name, Table};

/// Where `shard_of` puts the state log.
pub(super) const SESSIONS_SHARD: u16 = 0;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SessionError {
    #[error("as many sessions, or bytes of their names, are stored as mqtt.max_sessions allows")]
    TooManySessions,
    #[error("the session holds too many packet ids that it has not released")]
    TooManyHeld,
    #[error("another connection has taken the session over")]
    TakenOver,
    #[error("an earlier message was not stored, and this one must not overtake it")]
    Halted,
    #[error("a disk is down, and the message is not known to be on enough copies")]
    InDoubt,
    #[error("no producer id can be had: {0}")]
    NoProducer(String),
    #[error(transparent)]
    Append(#[from] AppendError),
}

/// A connection's hold on its session. [`Broker::vacate_session`] must end it.
#[derive(Clone)]
pub struct Seat {
    name: Name,
    connection: u64,
    /// The session was there before.
    pub is_resumed: bool,
    /// Its packet ids are kept by [`Broker::publish_once`], and not by the connection.
    pub is_stored: bool,
}

/// Word to a connection that another has its session. That one waits until this is dropped.
pub struct Ousting {
    /// The session goes on.
    pub is_resumed: bool,
    _waiting: oneshot::Sender<()>,
}

pub struct Joined {
    pub seat: Seat,
    pub ousted: Reply<Ousting>,
    /// Resolves, with an error, once the session's last connection has finished.
    pub predecessor: Reply<()>,
}

struct Occupant {
    connection: u64,
    oust: oneshot::Sender<Ousting>,
    /// A message of its is to be sent again, so no later one is taken.
    is_halted: bool,
}

pub(super) struct Sessions {
    table: RefCell<Table>,
    log: StateLog,
    occupants: RefCell<HashMap<Name, Occupant>>,
    /// Each connection bounds what it has here.
    steps: RefCell<VecDeque<Step>>,
    has_steps: Notify,
    alarm: Alarm,
}

impl Sessions {
    pub fn new(shard: &Rc<Shard>, mut table: Table) -> Sessions {
        table.part_all(shard.now_ms());
        Sessions {
            table: RefCell::new(table),
            log: StateLog::open(shard.clone(), LogId::SESSIONS),
            occupants: RefCell::default(),
            steps: RefCell::default(),
            has_steps: Notify::new(),
            alarm: Alarm::default(),
        }
    }

    pub fn start(broker: &Rc<Broker>) {
        if broker.sessions.is_some() {
            spawn_local(broker.clone().expire_sessions());
            spawn_local(rounds::run(broker.clone()));
        }
    }

    /// Resolves when every change so far is durable. Those that the log refuses go before the next.
    fn store(&self) -> Result<Commit, AppendError> {
        let mut table = self.table.borrow_mut();
        self.alarm.ring_by(table.next_deadline());
        if table.unstored.is_empty() {
            return Ok(self.log.commit(self.log.end()));
        }
        self.log.admits()?;
        let commit = self.log.append(&table.unstored, Copies::One)?;
        table.unstored = Vec::new();
        self.log.snapshot_if_due(|| table.snapshot());
        Ok(commit)
    }

    /// For changes that nobody waits for.
    fn store_soon(&self) {
        let _ = self.store();
    }

    fn is_occupied_by(&self, seat: &Seat) -> bool {
        let occupants = self.occupants.borrow();
        occupants.get(&seat.name).is_some_and(|occupant| occupant.connection == seat.connection)
    }

    /// Also returns whether anything is to be stored.
    fn admit(
        &self,
        broker: &Broker,
        seat: &mut Seat,
        is_clean: bool,
        expiry_s: u32,
    ) -> Result<bool, SessionError> {
        let (mut table, name) = (self.table.borrow_mut(), seat.name.clone());
        table.expire(broker.shard.now_ms());
        seat.is_resumed = table.contains(&name) && !is_clean;
        seat.is_stored = seat.is_resumed || expiry_s > 0;
        if !seat.is_stored && !table.contains(&name) {
            return Ok(false);
        }
        self.log.admits()?;
        if !table.make_room(&name, broker.config().mqtt.max_sessions) {
            return Err(SessionError::TooManySessions);
        }
        table.change(match seat.is_stored {
            true => Change::Open { name, expiry_s, is_fresh: !seat.is_resumed },
            false => Change::End(name),
        });
        Ok(true)
    }

    fn occupy(&self, seat: Seat) -> Joined {
        let ((oust, ousted), (waiting, predecessor)) = (oneshot::channel(), oneshot::channel());
        let occupant = Occupant { connection: seat.connection, oust, is_halted: false };
        if let Some(last) = self.occupants.borrow_mut().insert(seat.name.clone(), occupant) {
            let _ = last.oust.send(Ousting { is_resumed: seat.is_resumed, _waiting: waiting });
        }
        Joined { seat, ousted, predecessor }
    }

    fn part(&self, broker: &Broker, seat: &Seat, expiry_s: u32) {
        if seat.is_stored && self.is_occupied_by(seat) {
            let (name, at_ms) = (seat.name.clone(), broker.shard.now_ms());
            self.table.borrow_mut().change(Change::Part { name, expiry_s, at_ms });
            self.store_soon();
        }
    }

    fn vacate(&self, seat: &Seat) {
        if self.is_occupied_by(seat) {
            self.occupants.borrow_mut().remove(&seat.name);
        }
    }
}

impl Broker {
    fn sessions(&self) -> &Sessions {
        self.sessions.as_ref().expect("this is the sessions' shard")
    }

    async fn tell_sessions(&self, work: impl FnOnce(&Broker, &Sessions) + Send + 'static) {
        let message = Box::new(move |broker: &Rc<Broker>| work(broker, broker.sessions()));
        let _ = self.shared.inboxes[usize::from(SESSIONS_SHARD)].send(message).await;
    }

    /// Gives the caller its user's session of this client id, and ousts whoever had it. A session is
    /// stored if it is to outlast its connection, or has. It must not be cancelled.
    pub async fn join_session(
        &self,
        caller: &Caller,
        client_id: &str,
        is_clean: bool,
        expiry_s: u32,
    ) -> Result<Joined, SessionError> {
        let user = caller.principal().name().cloned();
        let (name, connection) = (Name { user, client_id: client_id.into() }, caller.connection);
        let join = async move |broker: Rc<Broker>| {
            let mut seat = Seat { name, connection, is_resumed: false, is_stored: false };
            let sessions = broker.sessions();
            let must_store = sessions.admit(&broker, &mut seat, is_clean, expiry_s)?;
            let joined = sessions.occupy(seat);
            // Packet ids that a power cut brought back would have new messages taken for old ones.
            if must_store && let Err(error) = async { sessions.store()?.await }.await {
                sessions.part(&broker, &joined.seat, expiry_s);
                sessions.vacate(&joined.seat);
                return Err(error.into());
            }
            Ok(joined)
        };
        self.shared.ask(SESSIONS_SHARD, join).await?
    }

    /// The connection has ended, and its session expires from now. It can still be ousted.
    pub async fn part_session(&self, seat: &Seat, expiry_s: u32) {
        if seat.is_stored {
            let seat = seat.clone();
            self.tell_sessions(move |broker, all| all.part(broker, &seat, expiry_s)).await;
        }
    }

    pub async fn vacate_session(&self, seat: Seat) {
        self.tell_sessions(move |_, sessions| sessions.vacate(&seat)).await;
    }

    /// Stores the message unless the session holds it under this packet id. The reply comes when the
    /// two are durable. The caller has been authorised.
    pub async fn publish_once(
        &self,
        seat: &Seat,
        packet_id: u16,
        message: OnceMessage,
    ) -> Reply<Result<(), SessionError>> {
        self.take_step(seat.clone(), packet_id, Some(message)).await
    }

    /// The reply comes when the packet id is durably free for another message.
    pub async fn release_packet_id(
        &self,
        seat: &Seat,
        packet_id: u16,
    ) -> Reply<Result<(), SessionError>> {
        self.take_step(seat.clone(), packet_id, None).await
    }

    async fn take_step(
        &self,
        seat: Seat,
        packet_id: u16,
        message: Option<OnceMessage>,
    ) -> Reply<Result<(), SessionError>> {
        let (reply, outcome) = oneshot::channel();
        self.tell_sessions(move |_, sessions| {
            sessions.steps.borrow_mut().push_back(Step { seat, packet_id, message, reply });
            sessions.has_steps.notify_one();
        })
        .await;
        outcome
    }

    async fn expire_sessions(self: Rc<Self>) {
        let sessions = self.sessions();
        loop {
            sessions.table.borrow_mut().expire(self.shard.now_ms());
            sessions.store_soon();
            sessions.alarm.rings(|ms| self.shard.instant(ms)).await;
        }
    }
}
