//! The real binary on a real disk: kills, damage, the system calls it uses, and failures to start.

#[path = "../common/mod.rs"]
mod common;

mod clocks;
mod damage;
mod full_disk;
mod io_paths;
mod kills;
mod limits;
mod many_segments;
mod startup;
mod upgrade;
mod verify;

use common::Broker;

/// The same bytes for the same id, which they begin with.
fn value(id: u64, size: usize) -> Vec<u8> {
    let mut value = vec![0; size.max(8)];
    fastrand::Rng::with_seed(id).fill(&mut value);
    value[..8].copy_from_slice(&id.to_be_bytes());
    value
}

fn counter(broker: &Broker, name: &str) -> u64 {
    broker.status()["counters"][name].as_u64().expect("the counter exists")
}

fn events(broker: &Broker, kind: &str) -> Vec<String> {
    let status = broker.status();
    let chosen = status["events"].as_array().unwrap().iter().filter(|event| event["kind"] == kind);
    chosen.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
}
