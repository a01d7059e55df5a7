//! Holds a producer back for all that it owes its quota, however long that takes.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::Interest;
use tokio::time::{Instant, timeout};

use super::{Closed, Connection};
use crate::auth::Direction;
use crate::broker::{Broker, Reservation};
use crate::door::Stream;

/// How soon a wait ends when its quota is raised, its client has gone or memory is short.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
const HAS_LEFT: &str = "it left while far over its quota, and what it sent meanwhile is not stored";
const CANNOT_WAIT: &str = "it is far over its quota, and limits.memory has no room for its request";

impl Connection {
    pub(super) fn debt(&self) -> Duration {
        self.broker.charge_in_full(&self.caller, &self.state.client_id, Direction::Produce, 0)
    }

    /// Waits out the present debt, but not what others who share the quota add to it meanwhile.
    /// `unheard` is the memory of a request that has been read, and waits too.
    pub(super) async fn await_debt(
        &self,
        stream: &Stream,
        unheard: Option<&Reservation>,
    ) -> Result<(), Closed> {
        let paid_at = Instant::now() + self.debt();
        loop {
            let left = paid_at.saturating_duration_since(Instant::now()).min(self.debt());
            let holds_others_up =
                unheard.is_some_and(|held| held.has_turn() || held.memory().is_nearly_full());
            match (left > Broker::QUOTA_WAIT_MAX, holds_others_up) {
                (true, true) => return Err(Closed::Unwelcome(CANNOT_WAIT)),
                (true, false) if has_left(stream) => return Err(Closed::Unwelcome(HAS_LEFT)),
                (false, _) if holds_others_up || left.is_zero() => return Ok(()),
                _ => {}
            }
            if timeout(left.min(LOOK_PERIOD), self.caller.revoked()).await.is_ok() {
                self.may_hear()?;
            }
        }
    }
}

/// Whether or not there are requests that have not been read.
fn has_left(stream: &Stream) -> bool {
    let ready = stream.tcp.ready(Interest::READABLE).now_or_never();
    ready.is_some_and(|ready| !ready.is_ok_and(|ready| !ready.is_read_closed()))
}
