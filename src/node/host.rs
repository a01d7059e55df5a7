//! What the machine allows this process.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::config::Limits;

/// Descriptors that a shard needs besides segments and connections: its ring, journal and pipes.
const DESCRIPTORS_PER_SHARD: usize = 24;

pub fn cores() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Fewer than `cores` under a CPU quota.
pub fn usable_core_count(cores: &[usize]) -> usize {
    std::thread::available_parallelism().map_or(cores.len(), usize::from)
}

/// Threads that this one starts inherit the core.
pub fn pin_to(core: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

/// Raises the descriptor limit as far as allowed, and lowers `limits` to what then fits.
/// Says so if it lowered them.
pub fn fit_descriptors(limits: &mut Limits, shards: usize) -> Option<String> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let allowed = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let spare = allowed.saturating_sub(DESCRIPTORS_PER_SHARD * (shards + 1));
    // A segment that is written past the page cache has two.
    let connections = limits
        .connections
        .min(spare.saturating_sub(2 * limits.open_segments).max(spare / 2))
        .max(1);
    let segments = limits.open_segments.min((spare.saturating_sub(connections) / 2).max(1));
    let lowered = (connections, segments) != (limits.connections, limits.open_segments);
    (limits.connections, limits.open_segments) = (connections, segments);
    lowered.then(|| format!("the limit of {allowed} open files allows {connections} connections and {segments} open segments"))
}
