//! One client's connection. Consecutive Produce requests overlap, as do consecutive OffsetCommits.
//! Any other request starts when those before it have completed. All are answered in order.

mod debt;
mod in_flight;
mod requests;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use tokio::time::{Instant, sleep_until};

use super::control::groups::commit;
use super::fetch_session::Sessions;
use super::frame_size::{Expected, PREFIX_LEN, Requests};
use super::produce;
use super::retried::AwaitedRetries;
use super::sasl::Sasl;
use crate::broker::{Broker, Caller, Principal, Reservation};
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
    entrance: Entrances,
    sasl: Sasl,
    login_deadline: Instant,
    patience: Patience,
    /// What the client is told without an `advertise` setting.
    arrival: (String, u16),
    advertised: (String, u16),
    client_id: Vec<u8>,
    /// At most one of these two holds anything.
    produces: VecDeque<produce::InFlight>,
    commits: VecDeque<commit::InFlight>,
    retries: AwaitedRetries,
    sessions: Sessions,
    /// Replies that have not been sent.
    out: BytesMut,
    /// What it costs while idle. `held` covers that, the two queues, `retries` and a large `out`.
    own_bytes: usize,
    held: Reservation,
}

/// Serves a client until either side closes.
pub async fn serve(broker: Rc<Broker>, tcp: std::net::TcpStream, entrance: Entrances) {
    let Ok(address) = tcp.peer_addr() else { return };
    let caller = broker.connect(address);
    // Boxed, so that it adds nothing to the size of every connection's task.
    match Box::pin(Connection::open(&broker, &caller, tcp, entrance)).await {
        Ok(mut opened) => opened.0.run_to_end(&mut opened.1).await,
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
    ) -> io::Result<Box<(Connection, Option<Stream>)>> {
        let terms = entrance.load_full();
        let Entered { stream, arrival, login_deadline, held } =
            terms.enter(broker, caller, tcp).await?;
        let connection = Connection {
            broker: broker.clone(),
            caller: caller.clone(),
            sasl: if terms.listener.sasl.is_empty() { Sasl::Off } else { Sasl::Greeting },
            login_deadline,
            patience: Patience::new(Instant::now()),
            entrance,
            advertised: arrival.clone(),
            arrival,
            client_id: Vec::new(),
            produces: VecDeque::new(),
            commits: VecDeque::new(),
            retries: AwaitedRetries::default(),
            sessions: Sessions::default(),
            out: BytesMut::new(),
            own_bytes: held.bytes(),
            held,
        };
        Ok(Box::new((connection, Some(stream))))
    }

    async fn run_to_end(&mut self, socket: &mut Option<Stream>) {
        let Some(stream) = socket else { return };
        match self.run(stream).await {
            Ok(()) | Err(Closed::LoginFailed) => {}
            Err(Closed::Io(error)) if is_farewell(&error) => {}
            Err(cause) => {
                self.report(format_args!("the connection is closed: {cause}"));
                // Requests that came before a bad one are still owed their replies.
                if let Closed::Malformed(_) = cause {
                    let _ = self.finish_in_flight(stream).await;
                }
            }
        }
        *socket = None;
        // Batches keep their memory until they are durable, even if their sender has gone.
        while self.in_flight() > 0 {
            let _ = self.complete_some().await;
        }
    }

    async fn run(&mut self, stream: &mut Stream) -> Result<(), Closed> {
        let framing = Requests { expects: self.sasl.expects(), produce_bytes_max: 0 };
        let (mut frames, caller) =
            (Frames::new(&self.broker.shared.memory, framing), self.caller.clone());
        let Some(first_look) = self.review(false)? else { return Ok(()) };
        // It is moved on only when it rings, which costs a busy connection nothing.
        let mut alarm = Box::pin(sleep_until(first_look));
        loop {
            frames.framing.produce_bytes_max = self.broker.shared.config.load().limits.request_size;
            frames.framing.expects = self.sasl.expects();
            while self.may_hear()?
                && let Some((mut frame, memory)) = frames.take()?
            {
                frame.advance(PREFIX_LEN);
                let frame = frame.freeze();
                let throttle = match frames.framing.expects {
                    Expected::Requests => self.handle(stream, &mut frames, frame, memory).await?,
                    _ => Box::pin(self.handle_stranger(stream, &mut frames, frame, memory)).await?,
                };
                self.patience.hear(Instant::now(), throttle);
                frames.framing.expects = self.sasl.expects();
            }
            if let Some(until) = self.patience.unheard_until() {
                frames.tighten();
                if until < alarm.deadline() {
                    alarm.as_mut().reset(until);
                }
            }
            let (idle, may_hear) = (self.in_flight() == 0, self.may_hear()?);
            tokio::select! {
                biased;
                completed = self.complete_some(), if !idle => {
                    self.flush(stream).await?;
                    completed?;
                }
                open = frames.fill(stream, idle), if may_hear => {
                    if !open? {
                        return self.finish_in_flight(stream).await;
                    }
                }
                () = &mut alarm => match self.review(frames.take_activity())? {
                    Some(next) => alarm.as_mut().reset(next),
                    None => return Ok(()),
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
        Ok(self.in_flight() < IN_FLIGHT_MAX && self.patience.unheard_until().is_none())
    }

    /// When a client that has not logged in must have done so.
    fn time_to_log_in(&self) -> Result<Option<Instant>, Closed> {
        match self.caller.principal() {
            Principal::Stranger if Instant::now() >= self.login_deadline => {
                Err(Closed::Unwelcome(LOGIN_TOO_SLOW))
            }
            Principal::Stranger => Ok(Some(self.login_deadline)),
            _ => Ok(None),
        }
    }

    /// When to look again, or `None` if the connection has been idle for too long.
    fn review(&mut self, is_receiving: bool) -> Result<Option<Instant>, Closed> {
        let (deadline, is_busy) = (self.time_to_log_in()?, is_receiving || self.in_flight() > 0);
        let next =
            self.patience.review(Instant::now(), is_busy, self.broker.config().limits.idle_time);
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
