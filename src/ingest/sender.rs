//! One client of a door: who it is, whether it is still welcome, and what the operator sees of it.

use std::cell::{Cell, Ref, RefCell};
use std::fmt::{Display, Write};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::gather::Gatherer;
use crate::auth::{Direction, Login, LoginError};
use crate::broker::{Broker, Caller, Principal, Reservation};
use crate::config::{Mechanism, Protocol};
use crate::door::{self, Entered, Entrance, Entrances, LOGIN_TOO_SLOW, Stream};
use crate::stats::{DoorCounter, EventKind};

/// It is listed among the clients until this is dropped.
pub struct Sender {
    pub broker: Rc<Broker>,
    pub caller: Rc<Caller>,
    pub protocol: Protocol,
    /// When `limits.login_time` ends.
    pub login_deadline: Instant,
    entrance: Entrances,
    session_ends: Cell<Option<Instant>>,
    client_id: RefCell<Vec<u8>>,
    /// Its IP address, as its records' header gives it.
    host: RefCell<String>,
    pub(super) gatherer: Rc<Gatherer>,
    _held: Reservation,
}

impl Sender {
    /// It is anonymous. Its client id is the protocol's name.
    pub(super) fn new(broker: Rc<Broker>, address: SocketAddr, entrance: Entrances) -> Sender {
        let (caller, protocol) = (broker.connect(address), entrance.load().listener.protocol);
        caller.usage.borrow_mut().protocol = protocol;
        let sender = Sender {
            caller,
            protocol,
            login_deadline: Instant::now(),
            entrance,
            session_ends: Cell::new(None),
            client_id: RefCell::default(),
            host: RefCell::default(),
            gatherer: Gatherer::of(&broker),
            _held: broker.shared.memory.reservation(),
            broker,
        };
        sender.set_client_id(protocol.name().as_bytes());
        sender.set_host(address.ip());
        sender
    }

    /// `None` if it has not come through TLS's handshake.
    pub(super) async fn admit(
        broker: Rc<Broker>,
        tcp: std::net::TcpStream,
        entrance: Entrances,
    ) -> Option<(Rc<Sender>, Stream)> {
        let mut sender = Sender::new(broker, tcp.peer_addr().ok()?, entrance);
        let entered = sender.entrance().enter(&sender.broker, &sender.caller, tcp).await;
        match entered {
            Ok(Entered { stream, login_deadline, held, .. }) => {
                (sender.login_deadline, sender._held) = (login_deadline, held);
                return Some((Rc::new(sender), stream));
            }
            Err(error) if door::is_farewell(&error) => {}
            Err(error) => sender.broker.note_failed_login(&sender.caller, error),
        }
        None
    }

    /// Its listener, as that stands now.
    pub fn entrance(&self) -> Arc<Entrance> {
        self.entrance.load_full()
    }

    /// Whether its listener asks for a name and a password. If not, any that come are ignored.
    pub fn needs_password(&self) -> bool {
        !self.entrance.load().listener.sasl.is_empty()
    }

    /// Takes milliseconds, and half a second to fail. The operator is told of a failure, and the
    /// client must not be told its cause. Whoever it was before, it is then a stranger.
    pub async fn log_in(&self, name: &[u8], password: &[u8]) -> Result<(), LoginError> {
        self.caller.set_principal(Principal::Stranger);
        let message = [&[][..], name, password].join(&0);
        self.broker.log_in(&self.caller, Login::new(Mechanism::Plain), &message).await?;
        let lifetime = self.broker.config().security.session_lifetime;
        self.session_ends.set(lifetime.map(|lifetime| Instant::now() + lifetime));
        Ok(())
    }

    /// For before each message or request. The error says why the connection must close.
    pub fn check_welcome(&self) -> Result<(), &'static str> {
        match self.caller.principal() {
            _ if self.caller.is_revoked() => Err("its user has been deleted"),
            Principal::Anonymous if self.entrance.load().listener.authenticates() => {
                Err("its listener now authenticates")
            }
            Principal::Stranger if Instant::now() >= self.login_deadline => Err(LOGIN_TOO_SLOW),
            Principal::User(_) if self.has_outlived_login() => {
                Err("it has not logged in again within security.session_lifetime")
            }
            _ => Ok(()),
        }
    }

    pub fn has_outlived_login(&self) -> bool {
        self.session_ends.get().is_some_and(|end| Instant::now() >= end)
    }

    /// Resolves when a silent client must be closed: its user is deleted, or its time to log in is
    /// over. One such future serves for the whole connection.
    pub async fn unwelcome(&self) -> &'static str {
        if self.caller.principal() == Principal::Stranger {
            tokio::select! {
                () = Box::pin(sleep_until(self.login_deadline)) => {}
                () = self.caller.revoked() => {}
            }
            if let Err(cause) = self.check_welcome() {
                return cause;
            }
        }
        self.caller.revoked().await;
        "its user has been deleted"
    }

    /// For quotas and the dashboard.
    pub fn set_client_id(&self, id: &[u8]) {
        self.caller.usage.borrow_mut().set_id(id);
        self.client_id.replace(id[..id.len().min(crate::auth::NAME_BYTES_MAX)].into());
    }

    pub(super) fn set_host(&self, address: IpAddr) {
        // In place, since a UDP port does this for each message.
        let mut host = self.host.borrow_mut();
        host.clear();
        let _ = write!(host, "{}", address.to_canonical());
    }

    pub(super) fn host(&self) -> Ref<'_, String> {
        self.host.borrow()
    }

    /// Counts a message or request, at its own size or that of its records if they are larger.
    /// Returns the [`Self::debt`] that this leaves.
    pub fn charge(&self, bytes: usize) -> Duration {
        self.caller.usage.borrow_mut().requests += 1;
        self.charge_more(bytes)
    }

    pub(super) fn charge_more(&self, bytes: usize) -> Duration {
        self.broker.charge(&self.caller, &self.client_id.borrow(), Direction::Produce, bytes as u64)
    }

    /// How long its quota leaves it unheard. After [`Broker::QUOTA_WAIT_MAX`] there may be more.
    pub fn debt(&self) -> Duration {
        self.charge_more(0)
    }

    pub fn count(&self, counter: DoorCounter, amount: u64) {
        self.broker.stats().door(self.protocol).add(counter, amount);
    }

    /// A message or request was not stored, and the client is told so.
    pub fn note_refused(&self, cause: impl Display) {
        self.count(DoorCounter::Refused, 1);
        self.report(format_args!("refused: {cause}"));
    }

    /// Messages were not stored, and the client cannot be told.
    pub fn note_dropped(&self, count: u64, cause: impl Display) {
        self.count(DoorCounter::Dropped, count);
        self.tell(EventKind::Lost, format_args!("messages are lost: {cause}"));
    }

    /// Tells the operator of any other trouble with this client.
    pub fn report(&self, what: impl Display) {
        self.tell(EventKind::Refused, what);
    }

    fn tell(&self, kind: EventKind, what: impl Display) {
        let mut usage = self.caller.usage.borrow_mut();
        usage.note_refusal(&what);
        let (door, id, host) = (self.protocol.name(), &usage.id, self.host());
        let id = if id == door { String::new() } else { format!(" {id:?}") };
        self.broker.stats().report(kind, format_args!("{door} client{id} at {host}: {what}"));
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.broker.disconnect(&self.caller);
    }
}
