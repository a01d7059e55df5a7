//! One producer connection of the load generator.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use kafka_protocol::messages::ProduceRequest;

use super::frames::Frames;
use super::meter::Meter;
use super::payload::Template;
use super::socket::Socket;
use super::workload::{Acks, Workload};
use crate::client::{Connection, ProducerId, Topic, next_sequence};

struct Sent {
    correlation_id: i32,
    intended: Instant,
    bytes: u64,
}

pub struct Writer {
    pub socket: Socket,
    workload: Workload,
    frames: Frames,
    templates: Rc<[Template]>,
    producer: Option<ProducerId>,
    /// The partitions that it writes to in turn, each with its next sequence number.
    partitions: Vec<(i32, i32)>,
    batches_sent: usize,
    requests_sent: i32,
    in_flight: VecDeque<Sent>,
    /// When the next request of a paced workload is due, and the time between its requests.
    pace: Option<(Instant, Duration)>,
    scratch: BytesMut,
}

impl Writer {
    pub fn new(
        connection: Connection,
        workload: &Workload,
        topic: &Topic,
        partitions: &[i32],
        templates: Rc<[Template]>,
        producer: Option<ProducerId>,
    ) -> Result<Writer> {
        let batches = workload.batches_per_request;
        ensure!(
            partitions.len() >= batches as usize,
            "{batches} batches a request need that many partitions for each connection, not {}",
            partitions.len()
        );
        let version = connection.version::<ProduceRequest>()?;
        Ok(Writer {
            socket: Socket::new(connection.into_socket()?),
            workload: *workload,
            frames: Frames::new(version, workload.acks as i16, &topic.name, topic.id, batches)?,
            templates,
            producer,
            partitions: partitions.iter().map(|&partition| (partition, 0)).collect(),
            batches_sent: 0,
            requests_sent: 0,
            in_flight: VecDeque::with_capacity(workload.in_flight as usize),
            pace: None,
            scratch: BytesMut::new(),
        })
    }

    pub fn pace(&mut self, first: Instant, interval: Duration) {
        self.pace = Some((first, interval));
    }

    pub fn read_replies(&mut self, meter: &mut Meter) -> Result<()> {
        self.socket.receive()?;
        let now = Instant::now();
        self.socket.for_each_frame(|frame| {
            let sent = self.in_flight.pop_front().context("the broker answered no request")?;
            self.frames.read_reply(frame, sent.correlation_id, |partition, offset| {
                meter.on_offset(partition, offset, sent.intended);
            })?;
            meter.on_acknowledged(sent.bytes, Some(sent.intended), now);
            Ok(())
        })
    }

    /// Queues every request that may go now and sends them in one write.
    /// Returns whether to call again without waiting for the socket, as `acks=0` needs.
    pub fn send(&mut self, meter: &mut Meter, now: Instant) -> Result<bool> {
        while self.in_flight.len() < self.workload.in_flight as usize {
            let intended = self.pace.map_or(now, |(due, _)| due);
            if intended > now || !meter.may_send(intended, now) {
                break;
            }
            self.pace = self.pace.map(|(due, interval)| (due + interval, interval));
            let bytes = self.queue_request(meter.unix_ms(now));
            meter.on_sent(bytes, now);
            self.in_flight.push_back(Sent { correlation_id: self.requests_sent, intended, bytes });
        }
        self.socket.flush()?;
        let done = self.workload.acks == Acks::None
            && self.socket.is_flushed()
            && !self.in_flight.is_empty();
        if done {
            self.in_flight.drain(..).for_each(|sent| meter.on_acknowledged(sent.bytes, None, now));
        }
        Ok(done)
    }

    /// Returns the size of the request's batches.
    fn queue_request(&mut self, now_ms: i64) -> u64 {
        let turns =
            self.batches_sent..self.batches_sent + self.workload.batches_per_request as usize;
        self.batches_sent = turns.end;
        self.requests_sent = self.requests_sent.wrapping_add(1) & i32::MAX;
        let template = |turn: usize| &self.templates[turn % self.templates.len()];
        let sizes = turns.clone().map(|turn| template(turn).size());
        let out = &mut self.scratch;
        self.frames.open(out, self.requests_sent, sizes.clone());
        let partition_count = self.partitions.len();
        for turn in turns {
            let batch = template(turn);
            let (partition, sequence) = &mut self.partitions[turn % partition_count];
            self.frames.before_batch(out, *partition, batch.size());
            batch.put_header(out, now_ms, self.producer.map(|producer| (producer, *sequence)));
            *sequence = next_sequence(*sequence, self.workload.records_per_batch() as usize);
            self.socket.queue(out.split().freeze());
            self.socket.queue(batch.records.clone());
            self.frames.after_batch(out);
        }
        self.frames.close(out);
        self.socket.queue(out.split().freeze());
        sizes.sum::<usize>() as u64
    }
}
