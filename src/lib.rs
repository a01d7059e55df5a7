//! A Kafka-compatible log appliance for one Linux machine. `docs/architecture.md` is the map.

pub mod auth;
pub mod backup;
pub mod broker;
pub mod catalog;
pub mod cli;
pub mod client;
pub mod config;
pub mod disk;
pub mod door;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod group;
pub mod ingest;
pub mod kafka;
pub mod log;
pub mod node;
pub mod placement;
pub mod provision;
pub mod record;
pub mod shard;
pub mod stats;
mod text;
pub mod top;
pub mod txn;
pub mod uplink;
pub mod wire;
