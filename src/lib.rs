//! A Kafka-compatible log appliance for one Linux machine. `docs/architecture.md` is the map.

pub mod catalog;
pub mod cli;
pub mod client;
pub mod config;
pub mod record;
pub mod wire;
