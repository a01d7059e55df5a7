//! The requests that overlap, and their replies.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use bytes::BytesMut;
use kafka_protocol::messages::ApiKey;

use super::{Closed, Connection};
use crate::door::{Stream, send};
use crate::kafka::control::groups::commit;
use crate::kafka::produce;

/// A larger reply buffer is counted while it is sent, and not kept.
const OUT_BYTES_KEPT: usize = 4 << 10;

impl Connection {
    pub(super) fn in_flight(&self) -> usize {
        self.produces.len() + self.commits.len()
    }

    /// Waits for the oldest request in flight, and takes with it all that are complete behind it.
    pub(super) async fn complete_some(&mut self) -> Result<(), Closed> {
        poll_fn(|context| {
            let mut progress = Poll::Pending;
            while let Some(oldest) = self.produces.front_mut()
                && let Poll::Ready(completed) = oldest.poll(
                    context,
                    self.broker.stats(),
                    &mut self.state.retries,
                    &mut self.out,
                )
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

    pub(super) async fn finish_in_flight(&mut self, stream: &Stream) -> Result<(), Closed> {
        while self.in_flight() > 0 {
            let completed = self.complete_some().await;
            self.flush(stream).await?;
            completed?;
        }
        Ok(())
    }

    pub(super) async fn flush(&mut self, stream: &Stream) -> io::Result<()> {
        let is_large = self.out.capacity() > OUT_BYTES_KEPT;
        let queue_bytes = self.produces.capacity() * size_of::<produce::InFlight>()
            + self.commits.capacity() * size_of::<commit::InFlight>()
            + self.state.retries.bytes();
        self.state.held.resize(
            self.state.own_bytes + queue_bytes + if is_large { self.out.capacity() } else { 0 },
        );
        send::bytes(&self.broker, stream, &self.out).await?;
        self.out.clear();
        if is_large {
            self.out = BytesMut::new();
            self.state.held.resize(self.state.own_bytes + queue_bytes);
        }
        if queue_bytes > 0 && self.in_flight() == 0 && !self.state.held.memory().has_room() {
            (self.produces, self.commits, self.state.retries) = Default::default();
            self.state.held.resize(self.state.own_bytes);
        }
        Ok(())
    }
}
