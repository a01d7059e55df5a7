//! A connected client. Its messages overlap, and are acknowledged in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use rustc_hash::FxHashSet;
use tokio::time::{Instant, sleep_until};

use super::ending::Takeover;
use super::in_flight::InFlight;
use super::packet::{self, Message, Packet};
use super::reason::{Reason, Refusal};
use super::reply::Replies;
use super::route::Routing;
use super::will::Will;
use super::{End, Packets};
use crate::broker::{Broker, Reservation, Seat};
use crate::door::{Frames, Patience, Stream, send};
use crate::ingest::Sender;

/// Messages in flight on one connection. Past it, the connection is not read.
pub const IN_FLIGHT_MAX: usize = 1024;
/// Likewise, of their records.
const IN_FLIGHT_BYTES_MAX: usize = 1 << 20;
const OUT_BYTES_KEPT: usize = 256;

pub struct Connection {
    pub sender: Rc<Sender>,
    pub replies: Replies,
    /// A packet may be half sent, so nothing can follow it.
    pub is_writing: bool,
    pub client_id: Box<str>,
    pub seat: Seat,
    pub expiry_s: u32,
    pub will: Option<Box<Will>>,
    /// `None` is `limits.idle_time`.
    pub silence_max: Option<Duration>,
    pub patience: Patience,
    /// Its quota's debt may outlast the wait that it has been given.
    pub owes_more: bool,
    /// The topic of each alias, from 1. An empty one is not set.
    pub aliases: Vec<Box<str>>,
    /// The packet ids of QoS 2, unless the session is stored.
    pub unreleased: FxHashSet<u16>,
    pub in_flight: VecDeque<InFlight>,
    pub in_flight_bytes: usize,
    /// The messages in flight go through the session, and not the gatherer.
    pub is_storing_once: bool,
    /// One of them has not been stored, and the connection is closing.
    pub has_failed: bool,
    /// For itself, the aliases, the packet ids and the queue.
    pub held: Reservation,
}

impl Connection {
    pub async fn run_to_end(
        mut self: Box<Self>,
        mut stream: Stream,
        mut frames: Frames<Packets>,
        mut takeover: Takeover,
    ) -> End {
        self.count_memory();
        let sender = self.sender.clone();
        self.throttle(sender.debt());
        let end = tokio::select! {
            biased;
            Err(end) = self.run(&mut stream, &mut frames, &mut takeover) => end,
            () = sender.caller.revoked() => {
                Refusal::of(Reason::NotAuthorized, "its user has been deleted").into()
            }
        };
        // Boxed, so that it adds nothing to the size of every connection's task.
        Box::pin(self.finish(stream, frames, end, takeover)).await
    }

    async fn run(
        &mut self,
        stream: &mut Stream,
        frames: &mut Frames<Packets>,
        takeover: &mut Takeover,
    ) -> Result<std::convert::Infallible, End> {
        // It is moved on only when it rings, which costs a busy connection nothing.
        let mut alarm = Box::pin(sleep_until(self.review(false)?));
        frames.framing.publish_bytes_max = Some(self.sender.broker.config().limits.request_size);
        loop {
            let is_all_heard =
                frames.unread().is_empty() || self.hear(stream, frames, takeover).await?;
            self.flush(stream, takeover).await?;
            if takeover.has_begun()
                && (takeover.is_overdue() || (is_all_heard && stream.backlog()? == 0))
            {
                return Err(Takeover::end());
            }
            if let Some(until) = self.patience.unheard_until() {
                frames.pause();
                if until < alarm.deadline() {
                    alarm.as_mut().reset(until);
                }
            }
            let (idle, may_read) = (self.in_flight.is_empty(), is_all_heard && self.may_hear());
            tokio::select! {
                biased;
                () = takeover.advance() => {}
                completed = poll_fn(|context| self.poll_complete(context)), if !idle => completed?,
                open = frames.fill(stream, idle), if may_read => {
                    if !open? {
                        return Err(End::Left);
                    }
                    if frames.take_activity() {
                        self.patience.hear(Instant::now(), Duration::ZERO);
                    }
                }
                () = &mut alarm => alarm.as_mut().reset(self.review(frames.take_activity())?),
            }
        }
    }

    fn may_hear(&self) -> bool {
        let has_room = || {
            self.in_flight.len() < IN_FLIGHT_MAX
                && self.in_flight_bytes < IN_FLIGHT_BYTES_MAX
                && self.held.memory().has_room()
        };
        self.patience.unheard_until().is_none() && (self.in_flight.is_empty() || has_room())
    }

    fn throttle(&mut self, debt: Duration) {
        self.patience.hear(Instant::now(), debt);
        self.owes_more = debt == Broker::QUOTA_WAIT_MAX;
    }

    /// Deals with the packets that have come. Returns false if some may have to wait.
    async fn hear(
        &mut self,
        stream: &Stream,
        frames: &mut Frames<Packets>,
        takeover: &mut Takeover,
    ) -> Result<bool, End> {
        self.sender.check_welcome().map_err(|cause| match self.sender.has_outlived_login() {
            true => Refusal::of(Reason::ConnectTime, cause),
            false => Refusal::of(Reason::NotAuthorized, cause),
        })?;
        let routing = Routing::of(&self.sender);
        frames.framing.publish_bytes_max = Some(routing.config.limits.request_size);
        while self.may_hear() && !takeover.is_overdue() {
            let Some((frame, memory)) = frames.take()? else { return Ok(true) };
            let mut debt = Duration::ZERO;
            match packet::parse(&frame, self.replies.version)? {
                Packet::Publish(packet_id, message) => {
                    if self.stores_once(&message) != self.is_storing_once {
                        let changed = Box::pin(self.change_path(stream, takeover)).await;
                        changed.inspect_err(|end| self.note_unheard(&message, end))?;
                    }
                    let published = self.publish(packet_id, message, memory, &routing).await;
                    debt = published.inspect_err(|end| self.note_unheard(&message, end))?;
                }
                Packet::Release(packet_id) => self.release(packet_id).await,
                Packet::Subscribe { packet_id, filters } => {
                    self.sender.report("its subscription is refused: MQTT is only for publishing");
                    self.replies.refuse_subscriptions(packet_id, filters)
                }
                Packet::Unsubscribe { packet_id, filters } => {
                    self.replies.unsubscribed(packet_id, filters)
                }
                Packet::Ping => self.replies.pong(),
                Packet::Disconnect { keeps_will, expiry_s } => {
                    return Err(self.disconnect(keeps_will, expiry_s));
                }
            }
            self.throttle(debt);
        }
        Ok(frames.unread().is_empty())
    }

    fn note_unheard(&self, message: &Message<'_>, end: &End) {
        self.note_lost((message.qos == 0).into(), end);
    }

    /// A message must not overtake those that have gone the other way.
    async fn change_path(&mut self, stream: &Stream, takeover: &mut Takeover) -> Result<(), End> {
        while !self.in_flight.is_empty() {
            poll_fn(|context| self.poll_complete(context)).await?;
        }
        self.is_storing_once = !self.is_storing_once;
        self.flush(stream, takeover).await
    }

    pub fn disconnect(&mut self, keeps_will: bool, expiry_s: Option<u32>) -> End {
        if self.expiry_s == 0 && expiry_s > Some(0) {
            let cause = "only CONNECT can make a session outlast its connection";
            return Refusal::of(Reason::Protocol, cause).into();
        }
        let longest_s = self.sender.broker.config().mqtt.session_expiry.as_secs() as u32;
        self.expiry_s = expiry_s.unwrap_or(self.expiry_s).min(longest_s);
        self.will.take_if(|_| !keeps_will);
        End::Left
    }

    async fn flush(&mut self, stream: &Stream, takeover: &mut Takeover) -> Result<(), End> {
        let out = &mut self.replies.out;
        if !out.is_empty() {
            self.is_writing = true;
            tokio::select! {
                biased;
                sent = send::bytes(&self.sender.broker, stream, out) => sent?,
                () = takeover.overdue() => return Err(Takeover::end()),
            }
            self.is_writing = false;
            if out.capacity() > OUT_BYTES_KEPT { *out = BytesMut::new() } else { out.clear() }
        }
        Ok(())
    }

    /// When to look again.
    fn review(&mut self, is_receiving: bool) -> Result<Instant, Refusal> {
        let (time, cause) = match self.silence_max {
            Some(time) => (time, "it has been silent for one and a half times its keep-alive"),
            None => (
                self.sender.broker.config().limits.idle_time,
                "it has no keep-alive, and has been silent for limits.idle_time",
            ),
        };
        let now = Instant::now();
        if self.owes_more && self.patience.unheard_until().is_some_and(|until| until <= now) {
            self.throttle(self.sender.debt());
        }
        // While it waits for us, it may be that it is not read.
        let is_busy = is_receiving || !self.in_flight.is_empty();
        let next = self.patience.review(now, is_busy, time);
        next.ok_or(Refusal::of(Reason::KeepAlive, cause))
    }
}
