//! Sends one request over and over on each of many connections, one at a time on each. A request
//! is encoded once, and a reply is decoded only if it differs from the last good one.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use hdrhistogram::Histogram;
use kafka_protocol::protocol::Request;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::super::engine::{EVENTS_MAX, WATCH_INTERVAL, wait};
use super::super::report::CpuTimes;
use super::super::socket::Socket;
use super::Plan;
use crate::cli::interrupt;
use crate::client::{ClientError, Connection, decode_response, encode_request};

/// Wherever a request holds this number, it is sent with its own count on its connection.
pub const STAMP: i64 = i64::from_be_bytes(*b"\x7f\xffSTAMP\xff");

pub struct Run {
    pub per_second: f64,
    pub p99_ms: f64,
    /// In cores.
    pub client_busy: f64,
    pub broker_busy: Option<f64>,
}

struct Line {
    socket: Socket,
    version: i16,
    frame: BytesMut,
    stamp_positions: Vec<usize>,
    sent: i64,
    /// When each request that is not answered yet was due. Only the first has been sent.
    due: VecDeque<Instant>,
}

type Check<R> = fn(<R as Request>::Response) -> Result<(), ClientError>;

pub struct Load<R: Request> {
    lines: Vec<Line>,
    epoll: OwnedFd,
    check: Check<R>,
    good_reply: Option<Bytes>,
    broker_pid: Option<i32>,
    stall_max: Duration,
}

impl Line {
    fn send(&mut self) -> Result<()> {
        self.sent += 1;
        for &at in &self.stamp_positions {
            self.frame[at..at + size_of::<i64>()].copy_from_slice(&self.sent.to_be_bytes());
        }
        // One small request always fits an empty send buffer.
        self.socket.send(&self.frame)
    }

    fn request(&mut self) -> Result<()> {
        self.due.push_back(Instant::now());
        if self.due.len() == 1 { self.send() } else { Ok(()) }
    }
}

impl<R: Request> Load<R> {
    pub fn new(
        plan: &Plan,
        requests: impl Iterator<Item = (Connection, R)>,
        check: Check<R>,
    ) -> Result<Load<R>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let mut lines = Vec::new();
        for (token, (connection, request)) in (0..).zip(requests) {
            let (version, mut frame) = (connection.version::<R>()?, BytesMut::new());
            encode_request(&mut frame, 0, version, &request)?;
            let stamp_positions = memchr::memmem::find_iter(&frame, &STAMP.to_be_bytes()).collect();
            let socket = Socket::new(connection.into_socket()?);
            epoll::add(
                &epoll,
                &socket.link.tcp,
                EventData::new_u64(token),
                EventFlags::IN | EventFlags::ET,
            )?;
            lines.push(Line { socket, version, frame, stamp_positions, sent: 0, due: [].into() });
        }
        let (broker_pid, stall_max) = (plan.broker_pid, plan.broker.timeout);
        Ok(Load { lines, epoll, check, good_reply: None, broker_pid, stall_max })
    }

    pub fn last_stamps(&self) -> impl Iterator<Item = i64> {
        self.lines.iter().map(|line| line.sent)
    }

    /// Sends for `length`, and then waits for the last replies. With an `interval`, the
    /// connections take even turns within it. Without, each sends as soon as it is answered.
    pub fn run(&mut self, length: Duration, interval: Option<Duration>) -> Result<Run> {
        let mut latencies_us = Histogram::<u64>::new(3)?;
        let mut events = Vec::with_capacity(EVENTS_MAX);
        let count = self.lines.len();
        let step = interval.map_or(Duration::ZERO, |interval| interval / count as u32);
        let cpu_before = CpuTimes::now(self.broker_pid)?;
        let started = Instant::now();
        let (end, mut last_reply) = (started + length, started);
        let (mut turn, mut turn_due, mut waiting) = (0, Some(started), 0);
        loop {
            let now = Instant::now();
            interrupt::check()?;
            while let Some(due) = turn_due.filter(|&due| due <= now) {
                last_reply = if waiting == 0 { now } else { last_reply };
                self.lines[turn % count].request()?;
                (turn, waiting) = (turn + 1, waiting + 1);
                let goes_on = if interval.is_some() { due + step < end } else { turn < count };
                turn_due = goes_on.then_some(due + step);
            }
            if waiting == 0 && now >= end {
                break;
            }
            let stall_max = self.stall_max;
            ensure!(
                waiting == 0 || now - last_reply < stall_max,
                "the broker has not answered for {stall_max:?}"
            );
            let next = turn_due.or((now < end).then_some(end));
            wait(
                &self.epoll,
                &mut events,
                next.map_or(WATCH_INTERVAL, |at| WATCH_INTERVAL.min(at - now)),
            )?;
            for event in events.drain(..) {
                let index = event.data.u64() as usize;
                let Some(due) = self.receive(index)? else { continue };
                last_reply = Instant::now();
                latencies_us.record((last_reply - due).as_micros() as u64)?;
                if interval.is_none() && last_reply < end {
                    self.lines[index].request()?;
                } else {
                    waiting -= 1;
                }
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        let cpu = CpuTimes::now(self.broker_pid)?.since(&cpu_before);
        Ok(Run {
            per_second: latencies_us.len() as f64 / seconds,
            p99_ms: latencies_us.value_at_quantile(0.99) as f64 / 1000.0,
            client_busy: cpu.client.as_secs_f64() / seconds,
            broker_busy: cpu.broker.map(|cpu| cpu.as_secs_f64() / seconds),
        })
    }

    /// If a whole reply has come, checks it and returns when its request was due.
    fn receive(&mut self, index: usize) -> Result<Option<Instant>> {
        let line = &mut self.lines[index];
        let mut answered = None;
        line.socket.receive()?;
        line.socket.for_each_frame(|frame| {
            if self.good_reply.as_deref() != Some(frame) {
                let reply = Bytes::copy_from_slice(frame);
                (self.check)(decode_response::<R>(reply.clone(), 0, line.version)?)?;
                self.good_reply = Some(reply);
            }
            let due = line.due.pop_front().filter(|_| answered.is_none());
            answered = Some(due.context("the broker sent a reply to no request")?);
            Ok(())
        })?;
        if answered.is_some() && !line.due.is_empty() {
            line.send()?;
        }
        Ok(answered)
    }
}
