//! One client's connection. Consecutive Produce requests overlap, as do consecutive OffsetCommits.
//! Any other request starts when those before it have completed. All are answered in order.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use tokio::net::TcpStream;

use super::control::groups::commit;
use super::fetch_session::Sessions;
use super::frames::Frames;
use super::{Context, control, fetch, produce, send};
use crate::broker::{Broker, Caller, Reservation};
use crate::stats::EventKind;
use crate::wire::{self, Malformed, RequestHeader};

/// Requests in flight on one connection. Past it, the connection is not read.
const IN_FLIGHT_MAX: usize = 1024;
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
}

struct Connection {
    broker: Rc<Broker>,
    caller: Rc<Caller>,
    /// The address in the config of the listener that accepted it.
    listener: SocketAddr,
    local: SocketAddr,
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
pub async fn serve(broker: Rc<Broker>, stream: std::net::TcpStream, listener: SocketAddr) {
    let (Ok(local), Ok(address), Ok(mut stream)) =
        (stream.local_addr(), stream.peer_addr(), TcpStream::from_std(stream))
    else {
        return;
    };
    let mut connection = Connection {
        broker: broker.clone(),
        caller: broker.connect(address),
        listener,
        local,
        advertised: (local.ip().to_canonical().to_string(), local.port()),
        client_id: Vec::new(),
        produces: VecDeque::new(),
        commits: VecDeque::new(),
        sessions: Sessions::default(),
        out: BytesMut::new(),
    };

    match connection.run(&mut stream).await {
        Ok(()) => {}
        Err(Closed::Io(error))
            if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {}
        Err(cause) => {
            connection.report(format_args!("the connection is closed: {cause}"));
            // Requests that came before a bad one are still owed their replies.
            if let Closed::Malformed(_) = cause {
                let _ = connection.finish_in_flight(&stream).await;
            }
        }
    }
    // Batches keep their memory until they are durable, even if their sender has gone.
    while connection.in_flight() > 0 {
        let _ = connection.complete_some().await;
    }
    broker.disconnect(&connection.caller);
}

impl Connection {
    async fn run(&mut self, stream: &mut TcpStream) -> Result<(), Closed> {
        let mut frames = Frames::new(&self.broker.shared.memory);
        loop {
            frames.produce_bytes_max = self.broker.shared.config.load().limits.request_size;
            while self.in_flight() < IN_FLIGHT_MAX
                && let Some((frame, memory)) = frames.next()?
            {
                self.handle(stream, frame, memory).await?;
            }
            let (idle, has_room) = (self.in_flight() == 0, self.in_flight() < IN_FLIGHT_MAX);
            tokio::select! {
                biased;
                completed = self.complete_some(), if !idle => {
                    self.flush(stream).await?;
                    completed?;
                }
                open = frames.fill(stream, idle), if has_room => {
                    if !open? {
                        return self.finish_in_flight(stream).await;
                    }
                }
            }
        }
    }

    async fn handle(
        &mut self,
        stream: &TcpStream,
        mut frame: Bytes,
        memory: Reservation,
    ) -> Result<(), Closed> {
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
        if api.key == ApiKey::Produce {
            if !self.commits.is_empty() {
                self.finish_in_flight(stream).await?;
            }
            let request = produce::begin(&self.context(&header), &header, frame, memory).await?;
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
        stream: &TcpStream,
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
        stream: &TcpStream,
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
        let pieces = if header.api_key == ApiKey::Fetch as i16 {
            fetch::answer(&context, &mut sessions, &header, body, &mut memory, hung_up(stream))
                .await?
        } else {
            tokio::select! {
                biased;
                answered = control::answer(&context, &header, body, &mut out) => answered?,
                // A round can last minutes, too long to keep a dead connection.
                () = hung_up(stream), if may_park => {
                    return Err(io::Error::from(ErrorKind::ConnectionReset).into());
                }
            }
            memory.resize(out.capacity());
            vec![crate::log::Piece::Memory(out.freeze())]
        };
        self.sessions = sessions;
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

    /// Without an `advertise` setting, the client is told the address on which it arrived.
    fn follow_listener(&mut self) {
        let config = self.broker.shared.config.load();
        if let Some(listener) =
            config.listeners.iter().find(|listener| listener.address == self.listener)
        {
            let arrival = || (self.local.ip().to_canonical().to_string(), self.local.port());
            self.advertised = listener.advertise.clone().unwrap_or_else(arrival);
        }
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

    async fn finish_in_flight(&mut self, stream: &TcpStream) -> Result<(), Closed> {
        while self.in_flight() > 0 {
            let completed = self.complete_some().await;
            self.flush(stream).await?;
            completed?;
        }
        Ok(())
    }

    async fn flush(&mut self, stream: &TcpStream) -> io::Result<()> {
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

/// Resolves if the client closes its side without having sent anything more.
async fn hung_up(stream: &TcpStream) {
    if stream.peek(&mut [0]).await.is_ok_and(|length| length > 0) {
        pending().await
    }
}
