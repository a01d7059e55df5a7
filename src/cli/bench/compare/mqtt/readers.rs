//! The one reader that counts messages, on a thread of its own, until its broker ends.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{JoinHandle, spawn};

use anyhow::{Result, ensure};

use super::PATIENCE;
use super::publishers::{PAYLOAD_BYTES, QOS_1, connect};
use crate::client::{Client, ClientError, Security, fetch_request};
use crate::ingest::mqtt::packet::{self, kind};
use crate::ingest::mqtt::reply::{field, put_packet};
use crate::record::{self, Header};

const READ_BYTES: usize = 1 << 20;

/// A Kafka consumer, which sees only what is durable.
pub fn consume(address: SocketAddr, count: Arc<AtomicU64>) -> JoinHandle<Result<()>> {
    let read = async move || {
        let address = address.to_string();
        let mut client = Client::connect(&address, &Security::default(), PATIENCE).await?;
        let topic = client.topic("mqtt", true).await?;
        loop {
            let position = [(0, count.load(Relaxed) as i64)].into_iter();
            let mut request = fetch_request(&topic, position, PATIENCE / 2);
            // Its one partition may fill the reply.
            request.topics[0].partitions[0].partition_max_bytes = request.max_bytes;
            let reply = client.call(&address, |_| request).await?;
            for answer in reply.responses.into_iter().flat_map(|topic| topic.partitions) {
                ClientError::check(answer.error_code, None, || "read the topic".into())?;
                let records = answer.records.unwrap_or_default();
                let batches = record::batches(&records).filter_map(Header::parse);
                batches.for_each(|batch| count.store(batch.next_offset() as u64, Relaxed));
            }
        }
    };
    spawn(move || crate::cli::runtime()?.block_on(read()))
}

pub fn subscribe(
    address: SocketAddr,
    qos: u8,
    count: Arc<AtomicU64>,
) -> Result<JoinHandle<Result<()>>> {
    let (mut tcp, mut out, mut reply) = (connect(address, "reader")?, Vec::new(), [0; 5]);
    put_packet(&mut out, kind::SUBSCRIBE, &[&[0, 1], &field(b"bench/#"), &[qos]]);
    tcp.write_all(&out)?;
    tcp.read_exact(&mut reply)?;
    ensure!(reply == [kind::SUBACK, 3, 0, 1, qos], "the broker answered SUBSCRIBE with {reply:x?}");
    Ok(spawn(move || {
        let (mut buffer, mut filled) = (vec![0; READ_BYTES], 0);
        loop {
            let length = tcp.read(&mut buffer[filled..])?;
            ensure!(length > 0, "the broker closed its connection");
            let (mut rest, mut messages) = (&buffer[..filled + length], 0);
            out.clear();
            while let Some(message) = packet::size(rest)?.and_then(|size| rest.split_off(..size)) {
                let is_ours = message[0] == kind::PUBLISH | (qos * QOS_1);
                ensure!(is_ours && message.len() > PAYLOAD_BYTES + 2, "it was sent {message:x?}");
                if qos > 0 {
                    let end = message.len() - PAYLOAD_BYTES;
                    put_packet(&mut out, kind::PUBACK, &[&message[end - 2..end]]);
                }
                messages += 1;
            }
            let taken = filled + length - rest.len();
            buffer.copy_within(taken..filled + length, 0);
            filled = filled + length - taken;
            count.fetch_add(messages, Relaxed);
            tcp.write_all(&out)?;
        }
    }))
}
