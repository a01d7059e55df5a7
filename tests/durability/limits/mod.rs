//! The limits on what clients may hold: counts, time and memory.

mod counts;
mod memory;
mod siege;
mod time;
mod tls;

use kafka_protocol::protocol::Request;

use crate::common::{BY_NAME, Broker, Topic, batch, produce_request, request_frame, wait_for};
use crate::events;

const MIB: usize = 1 << 20;
const POLICY_VIOLATION: i16 = 44;

fn with_limits(lines: &str) -> Broker {
    Broker::builder().shards(1).config(format!("[limits]\n{lines}\n")).start()
}

fn set_limits(broker: &Broker, lines: &str) {
    std::fs::write(broker.config_path(), format!("[limits]\n{lines}\n")).unwrap();
    broker.run(&["reload"]).unwrap();
}

#[track_caller]
fn await_refusal(broker: &Broker, words: &str) {
    wait_for(|| events(broker, "refused").iter().any(|event| event.contains(words)));
}

fn process_figure(broker: &Broker, name: &str) -> usize {
    broker.status()["process"][name].as_u64().expect("the figure exists") as usize
}

/// With its length.
fn framed<R: Request>(version: i16, request: &R) -> Vec<u8> {
    let frame = request_frame(version, 1, Some("limits"), request);
    [&(frame.len() as i32).to_be_bytes()[..], &frame].concat()
}

fn framed_produce(topic: &Topic, partition: i32, value_bytes: usize) -> Vec<u8> {
    framed(BY_NAME, &produce_request(topic, &[(partition, batch(&[vec![7; value_bytes]]))]))
}

/// The start of a Produce request of `size` bytes.
fn announcement(size: usize, sent: usize) -> Vec<u8> {
    [&(size as i32).to_be_bytes()[..], &vec![0; sent]].concat()
}
