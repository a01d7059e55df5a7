//! What an operator meets, on the real binary.

#[path = "../common/mod.rs"]
mod common;

mod doctor;
mod metrics;
mod reload;
mod retention;
mod status;
mod systemd;
mod top;
mod transactions;
