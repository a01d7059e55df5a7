//! Black-box tests of the Kafka protocol, over raw connections to the real binary.
//!
//! With `WEIRLOG_TEST_KAFKA=HOST:PORT` they run against a one-node Apache Kafka with node id 1
//! instead, which shows that they expect Kafka's own answers. Tests that need a broker of their
//! own (restarts, configuration, hostile input, intended differences) then return at once.

#[macro_use]
#[path = "../common/messages.rs"]
mod messages;
#[path = "../common/mod.rs"]
mod common;

mod access;
mod alter_configs;
mod bad_input;
mod batches;
mod cluster;
mod compaction;
mod connections;
mod create_topics;
mod delete_and_grow;
mod delete_records;
mod describe_configs;
mod fetch;
mod fetch_sessions;
mod groups;
mod idempotence;
mod leaders;
mod listeners;
mod log_dirs;
mod metadata;
mod moving;
mod offsets;
mod peer;
mod produce;
mod recompression;
mod replicas;
mod restarts;
mod retention;
mod storage_faults;
mod transactions;
