//! A connected client. Its messages overlap, and are acknowledged in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::join;
use rustc_hash::FxHashSet;
use tokio::time::{Instant, sleep_until};

use super::in_flight::InFlight;
use super::packet::{self, Packet};
use super::reason::{Reason, Refusal};
use super::reply::Replies;
use super::route::Routing;
use super::will::{self, Will};
use super::{End, Packets, hang_up};
use crate::broker::{Ousting, Reply, Reservation, Seat, SessionError};
use crate::door::{Frames, Patience, Stream, send};
use crate::ingest::Sender;

/// Messages in flight on one connection. Past it, the connection is not read.
pub const IN_FLIGHT_MAX: usize = 1024;
const OUT_BYTES_KEPT: usize = 256;

pub struct Connection {
    pub sender: Rc<Sender>,
    pub replies: Replies,
    /// A packet may be half sent, so nothing can follow it.
    pub is_writing: bool,
    pub client_id: Box<str>,
    pub seat: Seat,
    pub ousted: Option<Reply<Ousting>>,
    pub expiry_s: u32,
    pub will: Option<Box<Will>>,
    /// `None` is `limits.idle_time`.
    pub silence_max: Option<Duration>,
    pub patience: Patience,
    /// The topic of each alias, from 1. An empty one is not set.
    pub aliases: Vec<Box<str>>,
    /// The packet ids of QoS 2, unless the session is stored.
    pub unreleased: FxHashSet<u16>,
    pub in_flight: VecDeque<InFlight>,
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
    ) -> End {
        self.count_memory();
        let (sender, mut ousted) = (self.sender.clone(), self.ousted.take());
        let watch = ousted.as_mut().expect("it runs once");
        let (end, ousting) = tokio::select! {
            biased;
            ousting = watch => {
                ousted = None;
                (Refusal::new(Reason::TakenOver, SessionError::TakenOver).into(), ousting.ok())
            }
            Err(end) = self.run(&mut stream, &mut frames) => (end, None),
            () = sender.caller.revoked() => {
                (Refusal::of(Reason::NotAuthorized, "its user has been deleted").into(), None)
            }
        };
        drop(frames);
        self.ousted = ousted;
        // Boxed, so that it adds nothing to the size of every connection's task.
        Box::pin(self.finish(stream, end, ousting)).await
    }

    async fn finish(
        mut self: Box<Self>,
        stream: Stream,
        end: End,
        ousting: Option<Ousting>,
    ) -> End {
        self.finish_in_flight().await;
        end.refusal().into_iter().for_each(|refusal| self.replies.disconnect(refusal));
        let Connection { sender, replies, is_writing, seat, ousted, expiry_s, will, .. } = *self;
        let last_words = if is_writing { BytesMut::new() } else { replies.out };
        let parting = will::Parting { sender: sender.clone(), seat, expiry_s, ousted, ousting };
        join(parting.leave(will), hang_up(&sender, stream, last_words)).await;
        end
    }

    async fn run(
        &mut self,
        stream: &mut Stream,
        frames: &mut Frames<Packets>,
    ) -> Result<std::convert::Infallible, End> {
        // It is moved on only when it rings, which costs a busy connection nothing.
        let mut alarm = Box::pin(sleep_until(self.review(false)?));
        frames.framing.publish_bytes_max = Some(self.sender.broker.config().limits.request_size);
        loop {
            if !frames.unread().is_empty() {
                self.hear(stream, frames).await?;
            }
            self.flush(stream).await?;
            if let Some(until) = self.patience.unheard_until() {
                frames.tighten();
                if until < alarm.deadline() {
                    alarm.as_mut().reset(until);
                }
            }
            let (idle, may_hear) = (self.in_flight.is_empty(), self.may_hear());
            tokio::select! {
                biased;
                completed = poll_fn(|context| self.poll_complete(context)), if !idle => completed?,
                open = frames.fill(stream, idle), if may_hear => {
                    if !open? {
                        return Err(End::Left);
                    }
                }
                () = &mut alarm => alarm.as_mut().reset(self.review(frames.take_activity())?),
            }
        }
    }

    fn may_hear(&self) -> bool {
        self.in_flight.len() < IN_FLIGHT_MAX && self.patience.unheard_until().is_none()
    }

    /// Deals with the packets that have come.
    async fn hear(&mut self, stream: &Stream, frames: &mut Frames<Packets>) -> Result<(), End> {
        self.sender.check_welcome().map_err(|cause| Refusal::of(Reason::NotAuthorized, cause))?;
        let routing = Routing::of(&self.sender);
        frames.framing.publish_bytes_max = Some(routing.config.limits.request_size);
        while self.may_hear()
            && let Some((frame, memory)) = frames.take()?
        {
            let mut throttle = Duration::ZERO;
            match packet::parse(&frame, self.replies.version)? {
                Packet::Publish(packet_id, message) => {
                    throttle = self.sender.charge(frame.len());
                    if self.stores_once(&message) != self.is_storing_once {
                        Box::pin(self.change_path(stream)).await?;
                    }
                    self.publish(packet_id, message, memory, &routing).await?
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
            self.patience.hear(Instant::now(), throttle);
        }
        Ok(())
    }

    /// A message must not overtake those that have gone the other way.
    async fn change_path(&mut self, stream: &Stream) -> Result<(), End> {
        while !self.in_flight.is_empty() {
            poll_fn(|context| self.poll_complete(context)).await?;
        }
        self.is_storing_once = !self.is_storing_once;
        self.flush(stream).await
    }

    fn disconnect(&mut self, keeps_will: bool, expiry_s: Option<u32>) -> End {
        if self.expiry_s == 0 && expiry_s > Some(0) {
            let cause = "only CONNECT can make a session outlast its connection";
            return Refusal::of(Reason::Protocol, cause).into();
        }
        let longest_s = self.sender.broker.config().mqtt.session_expiry.as_secs() as u32;
        self.expiry_s = expiry_s.unwrap_or(self.expiry_s).min(longest_s);
        self.will.take_if(|_| !keeps_will);
        End::Left
    }

    async fn flush(&mut self, stream: &Stream) -> Result<(), End> {
        let out = &mut self.replies.out;
        if !out.is_empty() {
            self.is_writing = true;
            send::bytes(&self.sender.broker, stream, out).await?;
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
        // While it waits for us, it may be that it is not read.
        let is_busy = is_receiving || !self.in_flight.is_empty();
        let next = self.patience.review(Instant::now(), is_busy, time);
        next.ok_or(Refusal::of(Reason::KeepAlive, cause))
    }
}
