//! The end of a connection, and what becomes of the packets that it has not heard.

use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::join;
use tokio::time::{Instant, sleep_until, timeout};

use super::connection::Connection;
use super::packet::{self, Packet};
use super::reason::{Reason, Refusal};
use super::will::Parting;
use super::{End, Packets, hang_up};
use crate::broker::{Ousting, Reply, SessionError};
use crate::door::{Frames, Stream};

/// How long a connection that is taken over goes on with what has arrived. Its successor waits.
const HEARING_TIME_MAX: Duration = Duration::from_secs(2);
/// How long it then takes to count the rest.
const COUNTING_TIME_MAX: Duration = Duration::from_millis(500);

/// Another connection's claim to the session. That one waits until this is dropped.
pub enum Takeover {
    Awaited(Reply<Ousting>),
    /// With the end of its hearing, and no word if the broker is stopping.
    Begun(Box<(Instant, Option<Ousting>)>),
}

impl Takeover {
    pub fn end() -> End {
        Refusal::new(Reason::TakenOver, SessionError::TakenOver).into()
    }

    pub fn has_begun(&self) -> bool {
        matches!(self, Takeover::Begun(_))
    }

    pub fn is_overdue(&self) -> bool {
        matches!(self, Takeover::Begun(begun) if begun.0 <= Instant::now())
    }

    pub fn resumes_session(&self) -> bool {
        matches!(self, Takeover::Begun(begun) if begun.1.as_ref().is_some_and(|it| it.is_resumed))
    }

    /// Resolves when it begins, or if it has, when it is overdue. It is safe to cancel.
    pub async fn advance(&mut self) {
        match self {
            Takeover::Awaited(word) => {
                let ousting = word.await.ok();
                *self = Takeover::Begun(Box::new((Instant::now() + HEARING_TIME_MAX, ousting)));
            }
            // Boxed, so that it adds nothing to the size of every connection's task.
            Takeover::Begun(begun) => Box::pin(sleep_until(begun.0)).await,
        }
    }

    pub async fn begun(&mut self) {
        if !self.has_begun() {
            self.advance().await;
        }
    }

    pub async fn overdue(&mut self) {
        self.begun().await;
        self.advance().await;
    }
}

/// What had arrived, and is not stored.
#[derive(Default)]
struct Rest {
    /// Messages of QoS 0. The client knows that any others were not acknowledged.
    lost: u64,
    has_messages: bool,
    /// As a DISCONNECT says: whether to keep the will, and the session's expiry.
    farewell: Option<(bool, Option<u32>)>,
}

impl Connection {
    pub async fn finish(
        mut self: Box<Self>,
        mut stream: Stream,
        frames: Frames<Packets>,
        end: End,
        takeover: Takeover,
    ) -> End {
        let end = self.pass_over_rest(&mut stream, frames, end).await;
        self.finish_in_flight().await;
        end.refusal().into_iter().for_each(|refusal| self.replies.disconnect(refusal));
        let Connection { sender, replies, is_writing, seat, expiry_s, will, .. } = *self;
        let last_words = if is_writing { BytesMut::new() } else { replies.out };
        let parting = Parting { sender: sender.clone(), seat, expiry_s, takeover };
        join(parting.leave(will), hang_up(&sender, stream, last_words)).await;
        end
    }

    async fn pass_over_rest(
        &mut self,
        stream: &mut Stream,
        mut frames: Frames<Packets>,
        end: End,
    ) -> End {
        if matches!(end, End::Left) {
            return end;
        }
        let mut rest = Rest::default();
        let _ = timeout(COUNTING_TIME_MAX, self.read_rest(stream, &mut frames, &mut rest)).await;
        self.note_lost(rest.lost, &end);
        let is_blameless = end
            .refusal()
            .is_none_or(|it| matches!(it.reason, Reason::TakenOver | Reason::ConnectTime));
        match rest.farewell.filter(|_| is_blameless) {
            Some((keeps_will, expiry_s)) => {
                let left = self.disconnect(keeps_will, expiry_s);
                if rest.has_messages { end } else { left }
            }
            None => end,
        }
    }

    async fn read_rest(&self, stream: &mut Stream, frames: &mut Frames<Packets>, rest: &mut Rest) {
        while let Ok(frame) = frames.take() {
            let Some((frame, _memory)) = frame else {
                if stream.backlog().is_ok_and(|bytes| bytes > 0)
                    && frames.fill(stream, true).await.is_ok_and(|is_open| is_open)
                {
                    continue;
                }
                return;
            };
            match packet::parse(&frame, self.replies.version) {
                Ok(Packet::Publish(_, message)) => {
                    rest.lost += u64::from(message.qos == 0);
                    rest.has_messages = true;
                }
                Ok(Packet::Disconnect { keeps_will, expiry_s }) => {
                    rest.farewell = Some((keeps_will, expiry_s));
                    return;
                }
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }

    pub fn note_lost(&self, count: u64, end: &End) {
        match end {
            _ if count == 0 => {}
            End::Refused(cause) | End::Reported(cause) => self.sender.note_dropped(count, cause),
            End::Io(cause) => self.sender.note_dropped(count, cause),
            End::Left => {}
        }
    }
}
