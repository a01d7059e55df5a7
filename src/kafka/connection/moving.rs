//! Takes a connection to another shard, between two requests. Its client notices nothing.

use std::rc::Rc;

use futures_util::future::{FutureExt, LocalBoxFuture};

use super::{Connection, Frames, Opened, State};
use crate::broker::{Broker, Caller};
use crate::door::{Detached, Stream};
use crate::stats::EventKind;

pub(super) struct Departure {
    shard: u16,
    socket: Detached,
}

impl Connection {
    /// Only while nothing is in flight and every reply has been sent.
    pub(super) fn try_to_leave(&self, stream: &mut Stream, frames: &Frames) -> Option<Departure> {
        let shard = self.state.affinity.better_shard()?;
        // Neither a request that has begun to arrive nor a fetch session would come along.
        if !frames.unread().is_empty() || self.caller.usage.borrow().fetches > 0 {
            return None;
        }
        Some(Departure { shard, socket: stream.detach().ok()? })
    }
}

/// Boxed, so that it adds nothing to the size of every connection's task.
pub(super) fn leave(opened: Opened, departure: Departure) -> LocalBoxFuture<'static, ()> {
    let (Connection { broker, caller, mut state, .. }, _) = *opened;
    let (Departure { shard, socket }, caller) = (departure, broker.release(&caller));
    state.affinity.move_to(shard);
    state.held.resize(state.own_bytes + state.retries.bytes());
    let arrive = move |there: Rc<Broker>| {
        let opened = arrive(&there, caller, state, socket);
        async {
            if let Some(opened) = opened {
                // Boxed, or the task would hold room for it twice.
                Box::pin(Connection::serve(opened)).await;
            }
        }
    };
    async move { drop(broker.shared.send(shard, arrive).await) }.boxed_local()
}

fn arrive(broker: &Rc<Broker>, caller: Caller, state: State, socket: Detached) -> Option<Opened> {
    let caller = broker.adopt(caller);
    let stream = socket.attach().inspect_err(|error| {
        let message = format_args!("a connection is closed, as it cannot change shards: {error}");
        broker.stats().report(EventKind::Refused, message);
        broker.disconnect(&caller);
    });
    Some(Connection::new(broker, &caller, state, stream.ok()?))
}
