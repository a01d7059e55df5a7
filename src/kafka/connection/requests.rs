//! Passes each request to its handler, once there is memory for it.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use tokio::time::timeout_at;

use super::{Closed, Connection, Frames, State};
use crate::broker::{Broker, Caller, Reservation, STEP_BYTES};
use crate::door::{LOGIN_TOO_SLOW, Stream, send};
use crate::kafka::control::groups::commit;
use crate::kafka::frame_size::{Expected, decoded_bytes};
use crate::kafka::{Context, control, fetch, produce};
use crate::log::Piece;
use crate::wire::{self, Malformed, RequestHeader};

const CLIENT_ID_BYTES_KEPT: usize = 1024;
/// Requests this small, about a catalog this small, are answered even past the memory limit.
const SMALL_BYTES_MAX: usize = 4 << 10;
const SMALL_CATALOG_MAX: usize = 1000;

/// How long its quota holds the client back.
type Throttle = Duration;

impl Connection {
    /// Neither sending without a pause nor leaving replies unread puts off the time to log in.
    pub(super) async fn handle_stranger(
        &mut self,
        stream: &Stream,
        frames: &mut Frames,
        frame: Bytes,
        memory: Reservation,
    ) -> Result<Throttle, Closed> {
        let deadline = self.time_to_log_in()?;
        let handling = self.handle(stream, frames, frame, memory);
        let Some(deadline) = deadline else { return handling.await };
        timeout_at(deadline, handling).await.unwrap_or(Err(Closed::Unwelcome(LOGIN_TOO_SLOW)))
    }

    pub(super) async fn handle(
        &mut self,
        stream: &Stream,
        frames: &mut Frames,
        mut frame: Bytes,
        memory: Reservation,
    ) -> Result<Throttle, Closed> {
        // The rarer ways are boxed, so that they add nothing to the size of every connection's task.
        if self.state.sasl.expects() == Expected::Token {
            return Box::pin(self.log_in(stream, None, frame)).await;
        }
        let (key, header) = self.read_header(&mut frame)?;
        if matches!(key, ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) {
            return Box::pin(self.log_in(stream, Some(header), frame)).await;
        }
        self.state.sasl.admits(key)?;
        if key == ApiKey::Produce {
            if !self.commits.is_empty() {
                Box::pin(self.finish_in_flight(stream)).await?;
            }
            // A new connection is no way round the wait that the last one was given.
            let is_first = self.caller.usage.borrow().acks.is_none();
            if is_first && !self.debt().is_zero() {
                Box::pin(self.await_debt(stream, Some(&memory))).await?;
            }
            let (bytes, is_alone) = (frame.len(), self.produces.is_empty());
            let request = produce::begin(&self.context(&header), &header, frame, memory).await?;
            self.state.affinity.note_request(request.sole_shard, bytes, is_alone);
            let throttle = request.throttle;
            self.produces.push_back(request);
            if throttle <= Broker::QUOTA_WAIT_MAX {
                return Ok(throttle);
            }
            frames.tighten();
            Box::pin(self.finish_in_flight(stream)).await?;
            return Box::pin(self.await_debt(stream, None)).await.map(|()| Throttle::ZERO);
        }
        if key == ApiKey::OffsetCommit {
            return Box::pin(self.begin_commit(stream, header, frame, memory)).await;
        }
        // A request may wait for long, and should not keep the read buffer meanwhile.
        let body = Bytes::copy_from_slice(&std::mem::take(&mut frame));
        if self.state.held.memory().is_nearly_full() {
            frames.tighten();
        }
        Box::pin(self.handle_alone(stream, (key, header), body, memory)).await
    }

    fn read_header(&mut self, frame: &mut Bytes) -> Result<(ApiKey, RequestHeader), Closed> {
        if self.caller.is_anonymous() && self.state.entrance.load().listener.authenticates() {
            return Err(Closed::Unwelcome("its listener now authenticates"));
        }
        let mut header = wire::request_header(frame)?;
        let client_id = header.client_id.take().unwrap_or_default();
        self.note_request(&client_id[..client_id.len().min(CLIENT_ID_BYTES_KEPT)]);
        // Before a login, a frame is not judged by its key, since it may be a bare SASL message.
        let api = wire::api::find(header.api_key)
            .ok_or_else(|| Malformed(format!("API key {} is not served", header.api_key)))?;
        // A client finds our versions by asking at its own newest.
        let known = (api.advertised_min..=*api.versions.end()).contains(&header.version);
        if !known && api.key != ApiKey::ApiVersions {
            let (name, version) = (api.name, header.version);
            return Err(Malformed(format!("{name} version {version} is not served")).into());
        }
        Ok((api.key, header))
    }

    /// Without a header, the body is a bare SASL message.
    async fn log_in(
        &mut self,
        stream: &Stream,
        header: Option<RequestHeader>,
        body: Bytes,
    ) -> Result<Throttle, Closed> {
        self.finish_in_flight(stream).await?;
        let (who, out, started) = ((&*self.broker, &*self.caller), &mut self.out, Instant::now());
        let outcome = match &header {
            None => self.state.sasl.token(who, &body, out).await,
            Some(header) if header.api_key == ApiKey::SaslHandshake as i16 => self
                .state
                .sasl
                .handshake(who, &self.state.entrance.load().listener.sasl, header, body, out)?,
            Some(header) => self.state.sasl.authenticate(who, header, body, out).await?,
        };
        header.inspect(|header| {
            self.broker.stats().requests(header.api_key).record(started.elapsed())
        });
        self.flush(stream).await?;
        outcome.map(|()| Throttle::ZERO).or(Err(Closed::LoginFailed))
    }

    async fn begin_commit(
        &mut self,
        stream: &Stream,
        header: RequestHeader,
        body: Bytes,
        mut memory: Reservation,
    ) -> Result<Throttle, Closed> {
        let needed = decoded_bytes(body.len());
        let must_wait = body.len() > SMALL_BYTES_MAX && !memory.may_grow(needed, needed);
        // A commit in flight may have the turn that this one would wait for.
        if must_wait || !self.produces.is_empty() {
            self.finish_in_flight(stream).await?;
        }
        if must_wait {
            memory.wait_to_grow(needed, needed).await;
        }
        let request = commit::begin(&self.context(&header), &header, body, memory).await?;
        self.commits.push_back(request);
        Ok(Throttle::ZERO)
    }

    /// What a request must have room or a turn for. `None` if it is answered whatever others do.
    fn bytes_to_wait_for(&self, key: ApiKey, body: &[u8]) -> Option<usize> {
        use ApiKey::*;
        let needed = (body.len() > SMALL_BYTES_MAX).then(|| decoded_bytes(body.len()));
        let is_overrun = || self.state.held.memory().is_overrun();
        // These replies grow with what the broker holds.
        let listed = match key {
            Metadata
            | DescribeTopicPartitions
            | DescribeConfigs
            | DescribeLogDirs
            | ListConfigResources => match self.broker.catalog().partition_count() {
                ..=SMALL_CATALOG_MAX => is_overrun().then_some(SMALL_BYTES_MAX),
                _ => Some(STEP_BYTES),
            },
            DescribeGroups
            | ConsumerGroupDescribe
            | ListGroups
            | OffsetFetch
            | ListTransactions
            | DescribeProducers
            | DescribeAcls
            | DescribeClientQuotas
            | DescribeUserScramCredentials => is_overrun().then_some(STEP_BYTES),
            _ => None,
        };
        needed.max(listed)
    }

    async fn handle_alone(
        &mut self,
        stream: &Stream,
        (key, header): (ApiKey, RequestHeader),
        body: Bytes,
        mut memory: Reservation,
    ) -> Result<Throttle, Closed> {
        self.finish_in_flight(stream).await?;
        if !memory.memory().has_room() {
            // A client that does not read should wait for its reply to be made, and not hold it.
            if body.len() <= SMALL_BYTES_MAX {
                memory.end_turn();
            }
            send::until_writable(&self.broker, &stream.tcp).await?;
        }
        let started = Instant::now();
        if key != ApiKey::Fetch {
            self.follow_listener();
        }
        if let Some(bytes) = self.bytes_to_wait_for(key, &body) {
            memory.wait_to_grow(bytes, bytes).await;
        }
        let may_park = matches!(key, ApiKey::JoinGroup | ApiKey::SyncGroup);
        let was_crowded = memory.memory().is_nearly_full();
        if may_park {
            // It waits for other clients, whose requests may need the turn.
            memory.end_turn();
        } else {
            memory.grow(decoded_bytes(body.len()));
        }
        let is_overrun = was_crowded && memory.memory().is_overrun();
        let (mut sessions, mut out) = (std::mem::take(&mut self.sessions), BytesMut::new());
        let (context, hung_up) =
            (Context { is_overrun, ..self.context(&header) }, hung_up(stream, &self.caller));
        let (pieces, throttle) = if key == ApiKey::Fetch {
            fetch::answer(&context, &mut sessions, &header, body, &mut memory, hung_up).await?
        } else {
            tokio::select! {
                biased;
                // Boxed, so that a waiting fetch does not hold room for the largest handler.
                answered = Box::pin(control::answer(&context, &header, body, &mut out)) => answered?,
                // A round can last minutes, too long to keep a dead connection.
                () = hung_up, if may_park => return Err(io::Error::from(ErrorKind::ConnectionReset).into()),
            }
            memory.resize(out.capacity());
            (vec![Piece::Memory(out.freeze())], Throttle::ZERO)
        };
        self.sessions = sessions;
        self.broker.stats().requests(header.api_key).record(started.elapsed());
        memory.end_needless_turn();
        send::reply(&self.broker, stream, pieces, memory).await?;
        Ok(throttle)
    }

    fn note_request(&mut self, client_id: &[u8]) {
        let mut usage = self.caller.usage.borrow_mut();
        usage.requests += 1;
        if self.state.client_id != client_id {
            self.state.client_id = client_id.to_vec();
            usage.set_id(client_id);
        }
    }

    fn follow_listener(&mut self) {
        self.state.advertised.clone_from(
            self.state.entrance.load().listener.advertise.as_ref().unwrap_or(&self.state.arrival),
        );
    }

    fn context(&self, header: &RequestHeader) -> Context<'_> {
        let (host, port) = (self.state.advertised.0.as_str(), self.state.advertised.1);
        let Connection { broker, caller, state: State { client_id, entrance, .. }, .. } = self;
        Context {
            broker,
            caller,
            client_id,
            version: header.version,
            host,
            port,
            entrance,
            is_overrun: broker.shared.memory.is_overrun(),
        }
    }
}

/// Ends a request's wait early.
async fn hung_up(stream: &Stream, caller: &Caller) {
    tokio::select! { () = stream.hung_up() => {}, () = caller.revoked() => {} }
}
