//! The doors for MQTT, HTTP, OTLP and syslog, on the real binary.

#[path = "../common/mod.rs"]
mod common;

mod http;
mod listeners;
mod mqtt;
mod otlp;
mod rig;
mod syslog;
mod web;
