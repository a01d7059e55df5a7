//! Many MQTT 3.1.1 connections on one thread. Each publishes at QoS 1 as fast as it is acknowledged.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::PATIENCE;
use crate::cli::bench::engine::{self, EVENTS_MAX, WATCH_INTERVAL};
use crate::cli::interrupt;
use crate::ingest::mqtt::packet::kind;
use crate::ingest::mqtt::reply::{field, put_packet};

pub const PAYLOAD_BYTES: usize = 100;
pub const QOS_1: u8 = 1 << 1;
const ACK_LEN: usize = 4;

struct Publisher {
    /// It blocks, but is read only when it has bytes, and is written less than it holds.
    tcp: TcpStream,
    packet: Vec<u8>,
    sent: u64,
    acknowledged: u64,
}

pub struct Publishers {
    all: Vec<Publisher>,
    epoll: OwnedFd,
    window: u64,
    buffer: Vec<u8>,
}

/// With a clean session, and no keep-alive.
pub fn connect(address: SocketAddr, client_id: &str) -> Result<TcpStream> {
    let (mut tcp, mut packet, mut reply) = (TcpStream::connect(address)?, Vec::new(), [0; ACK_LEN]);
    tcp.set_nodelay(true)?;
    tcp.set_read_timeout(Some(PATIENCE))?;
    put_packet(
        &mut packet,
        kind::CONNECT,
        &[b"\0\x04MQTT\x04\x02\0\0", &field(client_id.as_bytes())],
    );
    tcp.write_all(&packet)?;
    tcp.read_exact(&mut reply)?;
    ensure!(reply == [kind::CONNACK, 2, 0, 0], "the broker answered CONNECT with {reply:x?}");
    Ok(tcp)
}

fn packet_id(count: u64) -> [u8; 2] {
    ((count % u64::from(u16::MAX)) as u16 + 1).to_be_bytes()
}

impl Publisher {
    fn fill_window(&mut self, window: u64, out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        while self.sent < self.acknowledged + window {
            out.extend_from_slice(&self.packet);
            let end = out.len() - PAYLOAD_BYTES;
            out[end - 2..end].copy_from_slice(&packet_id(self.sent));
            self.sent += 1;
        }
        Ok(self.tcp.write_all(out)?)
    }

    fn read_acks(&mut self, window: u64, acks: &mut Vec<u8>) -> Result<()> {
        acks.resize(window as usize * ACK_LEN, 0);
        let length = self.tcp.read(acks)?;
        ensure!(length > 0, "the broker closed a connection");
        acks.truncate(length.next_multiple_of(ACK_LEN));
        self.tcp.read_exact(&mut acks[length..])?;
        for ack in acks.chunks(ACK_LEN) {
            let [high, low] = packet_id(self.acknowledged);
            ensure!(ack == [kind::PUBACK, 2, high, low], "the broker answered with {ack:x?}");
            self.acknowledged += 1;
        }
        Ok(())
    }
}

impl Publishers {
    /// Each has sent its first messages when this returns.
    pub fn connect(address: SocketAddr, count: u32, window: u16) -> Result<Publishers> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let open = |index: u32| {
            interrupt::check()?;
            let tcp = connect(address, &format!("device-{index}"))
                .with_context(|| format!("cannot open connection {}", index + 1))?;
            epoll::add(
                &epoll,
                &tcp,
                EventData::new_u64(index.into()),
                EventFlags::IN | EventFlags::ET,
            )?;
            let (topic, mut packet) = (field(format!("bench/{index}").as_bytes()), Vec::new());
            let payload =
                Vec::from_iter((0..PAYLOAD_BYTES).map(|_| fastrand::alphanumeric() as u8));
            put_packet(&mut packet, kind::PUBLISH | QOS_1, &[&topic, &[0; 2], &payload]);
            Ok(Publisher { tcp, packet, sent: 0, acknowledged: 0 })
        };
        let (mut all, mut buffer) = ((0..count).map(open).collect::<Result<Vec<_>>>()?, Vec::new());
        all.iter_mut().try_for_each(|each| each.fill_window(window.into(), &mut buffer))?;
        Ok(Publishers { all, epoll, window: window.into(), buffer })
    }

    pub fn run(&mut self, time: Duration) -> Result<()> {
        let (end, mut events) = (Instant::now() + time, Vec::with_capacity(EVENTS_MAX));
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            interrupt::check()?;
            engine::wait(&self.epoll, &mut events, left.min(WATCH_INTERVAL))?;
            for event in events.drain(..) {
                let publisher = &mut self.all[event.data.u64() as usize];
                publisher.read_acks(self.window, &mut self.buffer)?;
                publisher.fill_window(self.window, &mut self.buffer)?;
            }
        }
        Ok(())
    }
}
