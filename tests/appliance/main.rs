//! What an operator meets, on the real binary.

#[path = "../common/mod.rs"]
mod common;

mod reload;
mod status;
