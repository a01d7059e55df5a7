//! Who may connect: the limits on connections, and the kernel's buffers for those that are let in.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Limits;

/// Up to this many, the kernel sizes buffers as it likes, which a few fast or distant clients need.
const UNCAPPED_MAX: usize = 128;
/// The kernel doubles these. A connection begins with a window that needs the first.
const RECEIVE_BYTES_MIN: usize = 64 << 10;
const SEND_BYTES_MIN: usize = 32 << 10;

#[derive(Default)]
pub struct Places(Arc<Mutex<Taken>>);

#[derive(Default)]
struct Taken {
    count: usize,
    bytes: usize,
    by_address: HashMap<IpAddr, usize>,
}

/// One connection's, until this is dropped.
pub struct Place {
    taken: Arc<Mutex<Taken>>,
    address: IpAddr,
    bytes: usize,
    /// For `SO_RCVBUF` and `SO_SNDBUF`.
    pub buffers: Option<(usize, usize)>,
}

impl Places {
    pub fn count(&self) -> usize {
        self.0.lock().count
    }

    /// For a connection that costs `bytes` while idle. The error names the limit that refuses it.
    pub fn take(&self, address: IpAddr, bytes: usize, limits: &Limits) -> Result<Place, String> {
        let (address, mut taken) = (address.to_canonical(), self.0.lock());
        if taken.count >= limits.connections {
            return Err(format!("limits.connections is {}", limits.connections));
        }
        if let Some(limit) = limits.connections_per_address
            && taken.by_address.get(&address).is_some_and(|&count| count >= limit)
        {
            return Err(format!("limits.connections_per_address is {limit}"));
        }
        // The rest of their half is for their requests.
        if taken.bytes + bytes > limits.memory / 16 * 7 {
            return Err(format!("limits.memory has no room for over {} connections", taken.count));
        }
        (taken.count, taken.bytes) = (taken.count + 1, taken.bytes + bytes);
        *taken.by_address.entry(address).or_default() += 1;
        let share = limits.memory / 2 / taken.count;
        let buffers = (taken.count > UNCAPPED_MAX)
            .then(|| (share.max(RECEIVE_BYTES_MIN), share.max(SEND_BYTES_MIN)));
        Ok(Place { taken: self.0.clone(), address, bytes, buffers })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        (taken.count, taken.bytes) = (taken.count - 1, taken.bytes - self.bytes);
        if let Some(count @ 2..) = taken.by_address.remove(&self.address) {
            taken.by_address.insert(self.address, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_one_count_under_both_its_spellings_and_leaves_no_trace() {
        let (places, limits) =
            (Places::default(), Limits { connections_per_address: Some(1), ..Limits::default() });
        let take = |address: &str| places.take(address.parse().unwrap(), 1, &limits);
        let held = [take("192.0.2.1").unwrap(), take("192.0.2.2").unwrap()];
        assert!(take("::ffff:192.0.2.1").is_err());
        drop(held);
        assert!(places.0.lock().by_address.is_empty() && take("192.0.2.1").is_ok());
    }

    #[test]
    fn buffers_shrink_as_connections_grow_until_memory_has_no_room() {
        let (places, limits) = (Places::default(), Limits::default());
        let take = || places.take([192, 0, 2, 1].into(), 16 << 10, &limits);
        let held = Vec::from_iter(std::iter::from_fn(|| take().ok()));
        let buffers = [127, 255, 7167].map(|index| held[index].buffers);
        assert_eq!(buffers, [None, Some((512 << 10, 512 << 10)), Some((64 << 10, 32 << 10))]);
        assert!(take().is_err_and(|cause| cause.starts_with("limits.memory")));
    }
}
