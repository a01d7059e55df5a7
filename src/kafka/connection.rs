//! One client's connection. Consecutive Produce requests overlap, as do consecutive OffsetCommits.
//! Any other request starts when those before it have completed. All are answered in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use tokio::net::TcpStream;
use tokio::time::{sleep_until, timeout_at};

use super::control::groups::commit;
use super::entrance::{Entered, Entrance};
use super::fetch_session::Sessions;
use super::frames::{Expected, Frames};
use super::sasl::Sasl;
use super::stream::Stream;
use super::{Context, control, fetch, produce, send};
use crate::broker::{Broker, Caller, Principal, Reservation};
use crate::stats::EventKind;
use crate::wire::{self, Malformed, RequestHeader};

/// Requests in flight on one connection. Past it, the connection is not read.
const IN_FLIGHT_MAX: usize = 1024;
const LOGIN_TOO_SLOW: &str = "it has not shaken hands and logged in within limits.login_time";
/// A decoded request and its reply take up to this many times the request's size.
const DECODED_FACTOR: usize = 32;
const CLIENT_ID_BYTES_KEPT: usize = 1024;
const CLIENT_ID_BYTES_LOGGED: usize = 128;
/// Requests this small, about a catalog this small, are answered even past the memory limit.
const SMALL_BYTES_MAX: usize = 4 << 10;
const SMALL_CATALOG_MAX: usize = 1000;
/// A larger reply buffer is not kept between requests.
const OUT_BYTES_KEPT: usize = 4 << 10;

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
    entrance: Arc<ArcSwap<Entrance>>,
    sasl: Sasl,
    login_deadline: tokio::time::Instant,
    /// For its quota.
    unheard_until: Option<tokio::time::Instant>,
    /// What the client is told without an `advertise` setting.
    arrival: (String, u16),
    advertised: (String, u16),
    client_id: Vec<u8>,
    /// At most one of these two holds anything.
    produces: VecDeque<produce::InFlight>,
    commits: VecDeque<commit::InFlight>,
    sessions: Sessions,
    /// Replies that have not been sent.
    out: BytesMut,
}

/// Serves a client until either side closes.
pub async fn serve(broker: Rc<Broker>, tcp: std::net::TcpStream, entrance: Arc<ArcSwap<Entrance>>) {
    let (Ok(local), Ok(address), Ok(tcp)) =
        (tcp.local_addr(), tcp.peer_addr(), TcpStream::from_std(tcp))
    else {
        return;
    };
    let (caller, terms) = (broker.connect(address), entrance.load_full());
    let login_deadline = tokio::time::Instant::now() + broker.config().limits.login_time;
    // Boxed, so that it adds nothing to the size of every connection's task.
    let entered = Box::pin(timeout_at(login_deadline, terms.enter(tcp, local))).await;
    let Entered { mut stream, principal, host } =
        match entered.unwrap_or_else(|_| Err(io::Error::other(LOGIN_TOO_SLOW))) {
            Ok(entered) => entered,
            Err(error) => {
                if !is_farewell(&error) {
                    broker.note_failed_login(&caller, error);
                }
                return broker.disconnect(&caller);
            }
        };
    caller.set_principal(principal);
    let mut connection = Connection {
        broker: broker.clone(),
        caller,
        sasl: if terms.listener.sasl.is_empty() { Sasl::Off } else { Sasl::Greeting },
        login_deadline,
        unheard_until: None,
        entrance,
        advertised: (host.clone(), local.port()),
        arrival: (host, local.port()),
        client_id: Vec::new(),
        produces: VecDeque::new(),
        commits: VecDeque::new(),
        sessions: Sessions::default(),
        out: BytesMut::new(),
    };
    drop(terms);
    match connection.run(&mut stream).await {
        Ok(()) | Err(Closed::LoginFailed) => {}
        Err(Closed::Io(error)) if is_farewell(&error) => {}
        Err(cause) => {
            connection.report(format_args!("the connection is closed: {cause}"));
            // Requests that came before a bad one are still owed their replies.
            if let Closed::Malformed(_) = cause {
                let _ = connection.finish_in_flight(&stream).await;
            }
        }
    }
    stream.say_farewell();
    drop(stream);
    // Batches keep their memory until they are durable, even if their sender has gone.
    while connection.in_flight() > 0 {
        let _ = connection.complete_some().await;
    }
    broker.disconnect(&connection.caller);
}

impl Connection {
    async fn run(&mut self, stream: &mut Stream) -> Result<(), Closed> {
        let (mut frames, caller) = (Frames::new(&self.broker.shared.memory), self.caller.clone());
        // It is moved on only when it rings, which costs a busy connection nothing.
        let (mut alarm, mut heard) =
            (Box::pin(sleep_until(self.first_alarm())), tokio::time::Instant::now());
        loop {
            frames.produce_bytes_max = self.broker.shared.config.load().limits.request_size;
            frames.expects = self.sasl.expects();
            while self.may_hear()?
                && let Some((frame, memory)) = frames.next()?
            {
                self.handle(stream, frame, memory).await?;
                (frames.expects, heard) = (self.sasl.expects(), tokio::time::Instant::now());
            }
            if let Some(until) = self.unheard_until.filter(|&until| until < alarm.deadline()) {
                alarm.as_mut().reset(until);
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
                () = &mut alarm => match self.next_alarm(&mut heard)? {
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
        Ok(self.in_flight() < IN_FLIGHT_MAX && self.unheard_until.is_none())
    }

    fn first_alarm(&self) -> tokio::time::Instant {
        let idle_ends = tokio::time::Instant::now() + self.broker.config().limits.idle_time;
        idle_ends.min(self.login_deadline)
    }

    /// `None` if the connection has been idle for too long.
    fn next_alarm(
        &mut self,
        heard: &mut tokio::time::Instant,
    ) -> Result<Option<tokio::time::Instant>, Closed> {
        let now = tokio::time::Instant::now();
        if self.caller.principal() == Principal::Stranger {
            return Err(Closed::Unwelcome(LOGIN_TOO_SLOW));
        }
        if self.in_flight() > 0 || self.unheard_until.is_some() {
            *heard = now;
        }
        self.unheard_until.take_if(|until| *until <= now);
        let idle_ends = *heard + self.broker.config().limits.idle_time;
        Ok((idle_ends > now).then(|| self.unheard_until.unwrap_or(idle_ends)))
    }

    fn hold_back(&mut self, throttle: Duration) {
        self.unheard_until = (!throttle.is_zero()).then(|| tokio::time::Instant::now() + throttle);
    }

    /// Without a header, the body is a bare SASL message.
    async fn log_in(
        &mut self,
        stream: &Stream,
        header: Option<RequestHeader>,
        body: Bytes,
    ) -> Result<(), Closed> {
        self.finish_in_flight(stream).await?;
        let (who, out, started) = ((&*self.broker, &*self.caller), &mut self.out, Instant::now());
        let outcome = match &header {
            None => self.sasl.token(who, &body, out).await,
            Some(header) if header.api_key == ApiKey::SaslHandshake as i16 => {
                self.sasl.handshake(who, &self.entrance.load().listener.sasl, header, body, out)?
            }
            Some(header) => self.sasl.authenticate(who, header, body, out).await?,
        };
        header.inspect(|header| {
            self.broker.stats().requests(header.api_key).record(started.elapsed())
        });
        self.flush(stream).await?;
        outcome.or(Err(Closed::LoginFailed))
    }

    async fn handle(
        &mut self,
        stream: &Stream,
        mut frame: Bytes,
        memory: Reservation,
    ) -> Result<(), Closed> {
        if self.sasl.expects() == Expected::Token {
            return Box::pin(self.log_in(stream, None, frame)).await;
        }
        if self.caller.is_anonymous() && self.entrance.load().listener.authenticates() {
            return Err(Closed::Unwelcome("its listener now authenticates"));
        }
        let mut header = wire::request_header(&mut frame)?;
        let client_id = header.client_id.take().unwrap_or_default();
        self.note_request(&client_id[..client_id.len().min(CLIENT_ID_BYTES_KEPT)]);
        drop(client_id);
        let api = wire::api::find(header.api_key).expect("frames of other APIs are refused");
        // A client finds our versions by asking at its own newest.
        let known = (api.advertised_min..=*api.versions.end()).contains(&header.version);
        if !known && api.key != ApiKey::ApiVersions {
            return Err(Malformed(format!(
                "{} version {} is not served",
                api.name, header.version
            ))
            .into());
        }
        if matches!(api.key, ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) {
            return Box::pin(self.log_in(stream, Some(header), frame)).await;
        }
        self.sasl.admits(api.key)?;
        if api.key == ApiKey::Produce {
            if !self.commits.is_empty() {
                self.finish_in_flight(stream).await?;
            }
            let request = produce::begin(&self.context(&header), &header, frame, memory).await?;
            self.hold_back(request.throttle);
            self.produces.push_back(request);
            return Ok(());
        }
        if api.key == ApiKey::OffsetCommit {
            // Boxed, so that it adds nothing to the size of every connection's task.
            return Box::pin(self.begin_commit(stream, header, frame, memory)).await;
        }
        // A request may wait for long, and should not keep the read buffer meanwhile.
        let body = Bytes::copy_from_slice(&std::mem::take(&mut frame));
        Box::pin(self.handle_alone(stream, header, body, memory)).await
    }

    async fn begin_commit(
        &mut self,
        stream: &Stream,
        header: RequestHeader,
        body: Bytes,
        mut memory: Reservation,
    ) -> Result<(), Closed> {
        let must_wait = body.len() > SMALL_BYTES_MAX && !memory.may_grow();
        // A commit in flight may have the turn to overdraw that this one would wait for.
        if must_wait || !self.produces.is_empty() {
            self.finish_in_flight(stream).await?;
        }
        if must_wait {
            memory.wait_to_grow().await;
        }
        let request = commit::begin(&self.context(&header), &header, body, memory).await?;
        self.commits.push_back(request);
        Ok(())
    }

    async fn handle_alone(
        &mut self,
        stream: &Stream,
        header: RequestHeader,
        body: Bytes,
        mut memory: Reservation,
    ) -> Result<(), Closed> {
        self.finish_in_flight(stream).await?;
        let started = Instant::now();
        if header.api_key != ApiKey::Fetch as i16 {
            self.follow_listener();
        }
        let is_any = |keys: &[ApiKey]| keys.iter().any(|&key| key as i16 == header.api_key);
        let lists_topics = is_any(&[
            ApiKey::Metadata,
            ApiKey::DescribeTopicPartitions,
            ApiKey::DescribeConfigs,
            ApiKey::DescribeLogDirs,
            ApiKey::ListConfigResources,
        ]);
        let may_park = is_any(&[ApiKey::JoinGroup, ApiKey::SyncGroup]);
        if body.len() > SMALL_BYTES_MAX
            || (lists_topics && self.broker.catalog().partition_count() > SMALL_CATALOG_MAX)
        {
            memory.wait_to_grow().await;
        }
        if may_park {
            // It waits for other clients, whose requests may need the turn.
            memory.end_overdraft();
        } else {
            memory.grow(body.len() * DECODED_FACTOR);
        }
        let (mut sessions, mut out) = (std::mem::take(&mut self.sessions), BytesMut::new());
        let context = self.context(&header);
        let (pieces, throttle) = if header.api_key == ApiKey::Fetch as i16 {
            fetch::answer(
                &context,
                &mut sessions,
                &header,
                body,
                &mut memory,
                hung_up(stream, &self.caller),
            )
            .await?
        } else {
            tokio::select! {
                biased;
                answered = control::answer(&context, &header, body, &mut out) => answered?,
                // A round can last minutes, too long to keep a dead connection.
                () = hung_up(stream, &self.caller), if may_park => {
                    return Err(io::Error::from(ErrorKind::ConnectionReset).into());
                }
            }
            memory.resize(out.capacity());
            (vec![crate::log::Piece::Memory(out.freeze())], Duration::ZERO)
        };
        self.sessions = sessions;
        self.hold_back(throttle);
        self.broker.stats().requests(header.api_key).record(started.elapsed());
        memory.end_needless_overdraft();
        Ok(send::pieces(&self.broker, stream, pieces).await?)
    }

    fn note_request(&mut self, client_id: &[u8]) {
        let mut usage = self.caller.usage.borrow_mut();
        usage.requests += 1;
        if self.client_id != client_id {
            self.client_id = client_id.to_vec();
            usage.id =
                String::from_utf8_lossy(&client_id[..client_id.len().min(CLIENT_ID_BYTES_LOGGED)])
                    .into_owned();
        }
    }

    fn follow_listener(&mut self) {
        self.advertised
            .clone_from(self.entrance.load().listener.advertise.as_ref().unwrap_or(&self.arrival));
    }

    fn context(&self, header: &RequestHeader) -> Context<'_> {
        let (host, port) = (self.advertised.0.as_str(), self.advertised.1);
        let Connection { broker, caller, client_id, .. } = self;
        Context { broker, caller, client_id, version: header.version, host, port }
    }

    fn in_flight(&self) -> usize {
        self.produces.len() + self.commits.len()
    }

    /// Waits for the oldest request in flight, and takes with it all that are complete behind it.
    async fn complete_some(&mut self) -> Result<(), Closed> {
        poll_fn(|context| {
            let mut progress = Poll::Pending;
            while let Some(oldest) = self.produces.front_mut()
                && let Poll::Ready(completed) =
                    oldest.poll(context, self.broker.stats(), &mut self.out)
            {
                self.produces.pop_front();
                progress = Poll::Ready(Ok(()));
                if let Some(failure) = completed.failure {
                    self.broker.stats().add_error(ApiKey::Produce as i16);
                    self.report(failure);
                    if completed.unanswered {
                        return Poll::Ready(Err(Closed::Unanswerable));
                    }
                }
            }
            while let Some(oldest) = self.commits.front_mut()
                && let Poll::Ready(written) =
                    oldest.poll(context, self.broker.stats(), &self.caller, &mut self.out)
            {
                self.commits.pop_front();
                written?;
                progress = Poll::Ready(Ok(()));
            }
            progress
        })
        .await
    }

    async fn finish_in_flight(&mut self, stream: &Stream) -> Result<(), Closed> {
        while self.in_flight() > 0 {
            let completed = self.complete_some().await;
            self.flush(stream).await?;
            completed?;
        }
        Ok(())
    }

    async fn flush(&mut self, stream: &Stream) -> io::Result<()> {
        send::bytes(&self.broker, stream, &self.out).await?;
        self.out.clear();
        if self.out.capacity() > OUT_BYTES_KEPT {
            self.out = BytesMut::new();
        }
        Ok(())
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

/// A client may go at any time without it being a fault.
fn is_farewell(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}

/// Ends a request's wait early.
async fn hung_up(stream: &Stream, caller: &Caller) {
    tokio::select! { () = stream.hung_up() => {}, () = caller.revoked() => {} }
}
