//! What an MQTT client sends, and the records of its sessions.

use super::{Parser, join, split};
use crate::broker::sessions::table::{Change, Name, Stamp, Table};
use crate::ingest::mqtt::packet::{self, Packet, kind};
use crate::ingest::mqtt::reply::put_packet;
use crate::log::LogId;

pub(super) const PACKETS: Parser = Parser { parse: packets, seeds: packet_seeds };
pub(super) const SESSIONS: Parser = Parser { parse: sessions, seeds: session_seeds };

fn packets(mut bytes: &[u8]) -> bool {
    let mut next = || bytes.split_off(..packet::size(bytes).ok()??);
    let Some(first) = next() else { return false };
    let Ok(connect) = packet::connect(first) else { return false };
    let (version, mut messages) = (packet::version(first).unwrap(), Vec::from_iter(connect.will));
    while let Some(frame) = next() {
        match packet::parse(frame, version) {
            Ok(Packet::Publish(packet_id, message)) => {
                assert_eq!(packet_id == 0, message.qos == 0);
                assert!(frame.ends_with(message.payload));
                messages.push(message);
            }
            Ok(_) => {}
            Err(_) => return false,
        }
    }
    for message in messages {
        assert!(message.qos <= 2 && !message.topic.contains(['+', '#', '\0']));
        assert!(message.properties.iter().eq(message.keep().view().properties.iter()));
    }
    true
}

fn packet_seeds() -> Vec<Vec<u8>> {
    let stream = |packets: &[(u8, &[u8])]| {
        let mut out = Vec::new();
        packets.iter().for_each(|(first, rest)| put_packet(&mut out, *first, &[rest]));
        out
    };
    let third = stream(&[
        (kind::CONNECT, b"\0\x04MQTT\x04\xee\0\x3c\0\x01c\0\x01w\0\x03bye\0\x03ann\0\x01p"),
        (kind::PUBLISH, b"\0\x03a/bpayload"),
        (kind::PUBLISH | 5, b"\0\x01a\0\x07"),
        (kind::PUBREL, b"\0\x07"),
        (kind::SUBSCRIBE, b"\0\x08\0\x01#\x01\0\x01+\0"),
        (kind::PINGREQ, b""),
        (kind::DISCONNECT, b""),
    ]);
    let fifth = stream(&[
        (
            kind::CONNECT,
            b"\0\x04MQTT\x05\x04\0\0\x08\x11\0\0\0\x09\x21\0\x14\0\0\x05\x18\0\0\0\x02\0\x01w\0\0",
        ),
        (
            kind::PUBLISH | 2,
            b"\0\x01a\0\x01\x10\x23\0\x01\x26\0\x01k\0\x01v\x09\0\x01\xff\x01\x01hi",
        ),
        (kind::PUBREL, b"\0\x07\x92\x04\x1f\0\x01r"),
        (kind::SUBSCRIBE, b"\0\x08\x03\x0b\x80\x01\0\x01#\x01"),
        (kind::UNSUBSCRIBE, b"\0\x09\0\0\x01#"),
        (kind::DISCONNECT, b"\x04\x05\x11\0\0\0\0"),
    ]);
    vec![third, fifth]
}

/// Whatever replays can be saved, and expires.
fn sessions(bytes: &[u8]) -> bool {
    let (mut table, mut again) = (Table::default(), Table::default());
    if !split(bytes).all(|record| table.replay(record).is_ok()) {
        return false;
    }
    table.snapshot().iter().for_each(|record| again.replay(record).unwrap());
    assert_eq!(table.snapshot(), again.snapshot());
    table.part_all(0);
    table.expire(i64::MAX);
    assert!(table.snapshot().is_empty());
    true
}

fn session_seeds() -> Vec<Vec<u8>> {
    let name = || Name { user: Some("ann".into()), client_id: "pump".into() };
    let (mut table, stamp) =
        (Table::default(), Stamp { log: LogId::MIN, producer_id: 3, epoch: 1, last_sequence: 9 });
    table.change(Change::Open { name: name(), expiry_s: 60, is_fresh: true });
    table.change(Change::Intend(stamp, vec![(name(), 1, 7), (name(), 2, 8)]));
    let snapshot = table.snapshot();
    table.change(Change::Settle { stamp, has_landed: true });
    table.change(Change::Release(name(), 1));
    table.change(Change::Part { name: name(), expiry_s: 5, at_ms: 100 });
    table.change(Change::End(name()));
    vec![join(&table.unstored), join(&snapshot)]
}
