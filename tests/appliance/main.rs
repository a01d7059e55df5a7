//! What an operator meets, on the real binary.

#[path = "../common/mod.rs"]
mod common;

mod backup;
mod disks;
mod doctor;
mod history;
mod metrics;
mod operations;
mod provision;
mod reload;
mod retention;
mod security;
mod start;
mod status;
mod systemd;
mod top;
mod transactions;
mod uplink;
mod verify;
