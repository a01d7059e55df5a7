//! Charges bytes to client quotas, whose sharers may be on any shard.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Broker, Caller};
use crate::auth::{Bucket, Direction, Sharers};
use crate::stats::Counter;

/// Kafka's name for a client that has not logged in.
const ANONYMOUS: &str = "ANONYMOUS";

#[derive(Default)]
pub(super) struct Buckets(Mutex<HashMap<Sharers, Arc<Mutex<Bucket>>>>);

/// A bucket, and its bytes a second.
type Quota = (Arc<Mutex<Bucket>>, u64);

/// A caller's quotas, which hold for one version of the catalog and one client id.
#[derive(Default)]
pub(super) struct Resolved {
    as_of: Option<(u64, Vec<u8>)>,
    /// By [`Direction`].
    quotas: [Option<Quota>; 2],
}

impl Buckets {
    fn get(&self, sharers: Sharers, now_ms: i64) -> Arc<Mutex<Bucket>> {
        let mut all = self.0.lock();
        // A client may take a new id for every connection.
        if all.len() == all.capacity() {
            all.retain(|_, bucket| {
                Arc::strong_count(bucket) > 1 || !bucket.lock().is_drained(now_ms)
            });
            let kept = all.len();
            all.reserve(kept);
        }
        all.entry(sharers).or_default().clone()
    }
}

impl Broker {
    /// For one wait, so that a client that has gone, or whose quota has, is not kept for long.
    pub const QUOTA_WAIT_MAX: Duration = Duration::from_secs(20);

    fn quota(&self, caller: &Caller, client_id: &[u8], direction: Direction) -> Option<Quota> {
        let catalog = self.shared.catalog.load();
        let quotas = Some(&catalog.access().quotas).filter(|quotas| !quotas.is_empty())?;
        let mut resolved = caller.quotas.borrow_mut();
        if resolved
            .as_of
            .as_ref()
            .is_none_or(|(version, id)| (*version, &id[..]) != (catalog.version(), client_id))
        {
            let user = caller.principal().name().cloned().unwrap_or_else(|| ANONYMOUS.into());
            let find = |direction| {
                let (sharers, rate) =
                    quotas.find(&user, &String::from_utf8_lossy(client_id), direction)?;
                Some((self.shared.buckets.get(sharers, self.shard.now_ms()), rate))
            };
            *resolved = Resolved {
                as_of: Some((catalog.version(), client_id.into())),
                quotas: [Direction::Produce, Direction::Fetch].map(find),
            };
        }
        resolved.quotas[direction as usize].clone()
    }

    /// Bytes a second.
    pub fn quota_rate(
        &self,
        caller: &Caller,
        client_id: &[u8],
        direction: Direction,
    ) -> Option<u64> {
        self.quota(caller, client_id, direction).map(|(_, rate)| rate)
    }

    /// Returns how long the caller's door must now leave it unheard, before it asks again.
    pub fn charge(
        &self,
        caller: &Caller,
        client_id: &[u8],
        direction: Direction,
        bytes: u64,
    ) -> Duration {
        self.charge_in_full(caller, client_id, direction, bytes).min(Self::QUOTA_WAIT_MAX)
    }

    /// Returns all that the caller now owes.
    pub fn charge_in_full(
        &self,
        caller: &Caller,
        client_id: &[u8],
        direction: Direction,
        bytes: u64,
    ) -> Duration {
        let Some((bucket, rate)) = self.quota(caller, client_id, direction) else {
            return Duration::ZERO;
        };
        let wait_ms = bucket.lock().take(bytes, rate, self.shard.now_ms());
        if bytes > 0 && wait_ms > 0 {
            self.stats().add(Counter::ThrottledRequests, 1);
            caller.usage.borrow_mut().throttled_ms += wait_ms;
        }
        Duration::from_millis(wait_ms)
    }
}
