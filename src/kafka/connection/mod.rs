//! One client's connection. Consecutive Produce requests overlap, as do consecutive OffsetCommits.
//! Any other request starts when those before it have completed. All are answered in order.

mod debt;
mod in_flight;
mod moving;
mod requests;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use tokio::time::{Instant, sleep_until};

use self::moving::Departure;
use super::control::groups::commit;
use super::fetch_session::Sessions;
use super::frame_size::{Expected, PREFIX_LEN, Requests};
use super::produce;
use super::retried::AwaitedRetries;
use super::sasl::Sasl;
use crate::broker::{Affinity, Broker, Caller, Principal, Reservation};
use crate::door::{self, Entered, Entrances, LOGIN_TOO_SLOW, Patience, Stream, is_farewell};
use crate::stats::EventKind;
use crate::wire::Malformed;

/// Requests in flight on one connection. Past it, the connection is not read.
const IN_FLIGHT_MAX: usize = 1024;

type Frames = door::Frames<Requests>;

#[derive(Debug, thiserror::Error)]
enum Closed {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a produce with acks=0 failed")]
    Unanswerable,
    #[error("{0}")]
    Unwelcome(&'static str),
    #[error("its login failed")]
    LoginFailed,
}

struct Connection {
    broker: Rc<Broker>,
    caller: Rc<Caller>,
    /// At most one of these two holds anything.
    produces: VecDeque<produce::InFlight>,
    commits: VecDeque<commit::InFlight>,
    sessions: Sessions,
    /// Replies that have not been sent.
    out: BytesMut,
    state: State,
}

/// What a connection keeps when it moves to another shard.
struct State {
    entrance: Entrances,
    sasl: Sasl,
    login_deadline: Instant,
    patience: Patience,
    /// What the client is told without an `advertise` setting.
    arrival: (String, u16),
    advertised: (String, u16),
    client_id: Vec<u8>,
    retries: AwaitedRetries,
    affinity: Affinity,
    /// What it costs while idle. `held` covers that, the two queues, `retries` and a large `out`.
    own_bytes: usize,
    held: Reservation,
    _place: Box<dyn Send>,
}

/// With its socket, until that is closed.
type Opened = Box<(Connection, Option<Stream>)>;

/// Serves a client until either side closes, or another shard takes over. `place` is kept for as
/// long as the connection is.
pub async fn serve(
    broker: Rc<Broker>,
    tcp: std::net::TcpStream,
    entrance: Entrances,
    place: Box<dyn Send>,
) {
    let Ok(address) = tcp.peer_addr() else { return };
    let caller = broker.connect(address);
    // Boxed, so that it adds nothing to the size of every connection's task.
    match Box::pin(Connection::open(&broker, &caller, tcp, entrance, place)).await {
        Ok(opened) => return Connection::serve(opened).await,
        Err(error) if is_farewell(&error) => {}
        Err(error) => broker.note_failed_login(&caller, error),
    }
    broker.disconnect(&caller);
}

impl Connection {
    async fn open(
        broker: &Rc<Broker>,
        caller: &Rc<Caller>,
        tcp: std::net::TcpStream,
        entrance: Entrances,
        place: Box<dyn Send>,
    ) -> io::Result<Opened> {
        let terms = entrance.load_full();
        let Entered { stream, arrival, login_deadline, held } =
            terms.enter(broker, caller, tcp).await?;
        let state = State {
            sasl: if terms.listener.sasl.is_empty() { Sasl::Off } else { Sasl::Greeting },
            login_deadline,
            patience: Patience::new(Instant::now()),
            entrance,
            advertised: arrival.clone(),
            arrival,
            client_id: Vec::new(),
            retries: AwaitedRetries::default(),
            affinity: broker.affinity(),
            own_bytes: held.bytes(),
            held,
            _place: place,
        };
        Ok(Connection::new(broker, caller, state, stream))
    }

    fn new(broker: &Rc<Broker>, caller: &Rc<Caller>, state: State, stream: Stream) -> Opened {
        let connection = Connection {
            broker: broker.clone(),
            caller: caller.clone(),
            produces: VecDeque::new(),
            commits: VecDeque::new(),
            sessions: Sessions::default(),
            out: BytesMut::new(),
            state,
        };
        Box::new((connection, Some(stream)))
    }

    async fn serve(mut opened: Opened) {
        let (connection, socket) = &mut *opened;
        let Some(stream) = socket else { return };
        match connection.run(stream).await {
            Ok(Some(departure)) => return moving::leave(opened, departure).await,
            Ok(None) | Err(Closed::LoginFailed) => {}
            Err(Closed::Io(error)) if is_farewell(&error) => {}
            Err(cause) => {
                connection.report(format_args!("the connection is closed: {cause}"));
                // Requests that came before a bad one are still owed their replies.
                if let Closed::Malformed(_) = cause {
                    let _ = connection.finish_in_flight(stream).await;
                }
            }
        }
        *socket = None;
        // Batches keep their memory until they are durable, even if their sender has gone.
        while connection.in_flight() > 0 {
            let _ = connection.complete_some().await;
        }
        connection.broker.disconnect(&connection.caller);
    }

    async fn run(&mut self, stream: &mut Stream) -> Result<Option<Departure>, Closed> {
        let framing = Requests { expects: self.state.sasl.expects(), produce_bytes_max: 0 };
        let (mut frames, caller) =
            (Frames::new(&self.broker.shared.memory, framing), self.caller.clone());
        let Some(first_look) = self.review(false)? else { return Ok(None) };
        // It is moved on only when it rings, which costs a busy connection nothing.
        let mut alarm = Box::pin(sleep_until(first_look));
        loop {
            frames.framing.produce_bytes_max = self.broker.shared.config.load().limits.request_size;
            frames.framing.expects = self.state.sasl.expects();
            while self.may_hear()?
                && let Some((mut frame, memory)) = frames.take()?
            {
                frame.advance(PREFIX_LEN);
                let frame = frame.freeze();
                let throttle = match frames.framing.expects {
                    Expected::Requests => self.handle(stream, &mut frames, frame, memory).await?,
                    _ => Box::pin(self.handle_stranger(stream, &mut frames, frame, memory)).await?,
                };
                self.state.patience.hear(Instant::now(), throttle);
                frames.framing.expects = self.state.sasl.expects();
            }
            if let Some(until) = self.state.patience.unheard_until() {
                frames.tighten();
                if until < alarm.deadline() {
                    alarm.as_mut().reset(until);
                }
            }
            let (idle, may_hear) = (self.in_flight() == 0, self.may_hear()?);
            if idle && let Some(departure) = self.try_to_leave(stream, &frames) {
                return Ok(Some(departure));
            }
            tokio::select! {
                biased;
                completed = self.complete_some(), if !idle => {
                    self.flush(stream).await?;
                    completed?;
                }
                open = frames.fill(stream, idle), if may_hear => {
                    if !open? {
                        return self.finish_in_flight(stream).await.map(|()| None);
                    }
                }
                () = &mut alarm => match self.review(frames.take_activity())? {
                    Some(next) => alarm.as_mut().reset(next),
                    None => return Ok(None),
                },
                () = caller.revoked() => {}
            }
        }
    }

    /// Whether another request may begin now.
    fn may_hear(&self) -> Result<bool, Closed> {
        if self.caller.is_revoked() {
            return Err(Closed::Unwelcome("its user has been deleted"));
        }
        Ok(self.in_flight() < IN_FLIGHT_MAX && self.state.patience.unheard_until().is_none())
    }

    /// When a client that has not logged in must have done so.
    fn time_to_log_in(&self) -> Result<Option<Instant>, Closed> {
        match self.caller.principal() {
            Principal::Stranger if Instant::now() >= self.state.login_deadline => {
                Err(Closed::Unwelcome(LOGIN_TOO_SLOW))
            }
            Principal::Stranger => Ok(Some(self.state.login_deadline)),
            _ => Ok(None),
        }
    }

    /// When to look again, or `None` if the connection has been idle for too long.
    fn review(&mut self, is_receiving: bool) -> Result<Option<Instant>, Closed> {
        let (deadline, is_busy) = (self.time_to_log_in()?, is_receiving || self.in_flight() > 0);
        let next = self.state.patience.review(
            Instant::now(),
            is_busy,
            self.broker.config().limits.idle_time,
        );
        Ok(next.map(|next| deadline.map_or(next, |deadline| deadline.min(next))))
    }

    fn report(&self, what: impl std::fmt::Display) {
        let mut usage = self.caller.usage.borrow_mut();
        usage.note_refusal(&what);
        let (id, host) = (&usage.id, self.caller.address.ip());
        self.broker
            .stats()
            .report(EventKind::Refused, format_args!("client {id:?} at {host}: {what}"));
    }
}
