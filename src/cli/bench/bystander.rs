//! A light paced producer on another topic. It has a thread of its own, because Tokio's timers are
//! coarser than the latencies that it measures.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use hdrhistogram::Histogram;
use jiff::Timestamp;

use super::{interrupt, payload};
use crate::cli::args::BrokerArgs;
use crate::client::Topic;
use crate::record::{Builder, Codec};

const INTERVAL: Duration = Duration::from_millis(5);
const VALUE_BYTES: usize = 1024;

/// Stops when dropped.
pub struct Bystander {
    running: Sender<()>,
    thread: JoinHandle<Result<f64>>,
}

impl Bystander {
    pub fn start(broker: &BrokerArgs, topic: &Topic) -> Bystander {
        let broker = broker.clone();
        let ((running, stop), topic) = (mpsc::channel(), topic.clone());
        let work = move || {
            // The load beside it may come from the same core.
            crate::disk::wake_promptly();
            crate::cli::runtime()?.block_on(produce(&broker, topic, &stop))
        };
        Bystander { running, thread: std::thread::spawn(work) }
    }

    /// The p99 in ms, from when each request was due until it was acknowledged.
    pub fn finish(self) -> Result<f64> {
        drop(self.running);
        self.thread.join().map_err(|_| anyhow!("the paced producer failed"))?
    }
}

/// Its p99 over `length` with nothing else going on.
pub async fn quiet_p99(broker: &BrokerArgs, topic: &Topic, length: Duration) -> Result<f64> {
    let run = async |length| {
        let bystander = Bystander::start(broker, topic);
        let _elapsed = tokio::time::timeout(length, interrupt::arrived()).await;
        interrupt::check()?;
        bystander.finish()
    };
    // Untimed, since the first writes of a topic are slower.
    run(length / 10).await?;
    run(length).await
}

async fn produce(broker: &BrokerArgs, mut topic: Topic, stop: &Receiver<()>) -> Result<f64> {
    let mut client = broker.connect().await?;
    let value = payload::value(VALUE_BYTES, &mut fastrand::Rng::with_seed(1));
    let mut latencies_us = Histogram::<u64>::new(3)?;
    let (mut due, mut stopped) = (Instant::now(), None);
    // What was due before the stop is still sent, or a stall at the end would count only once.
    while stopped.is_none_or(|stopped| due < stopped) {
        let mut builder = Builder::new(Codec::None);
        builder.push(Timestamp::now().as_millisecond(), None, Some(&value), &[]);
        client.produce(&mut topic, BTreeMap::from([(0, builder.finish())])).await?;
        latencies_us.record(due.elapsed().as_micros() as u64)?;
        due += INTERVAL;
        let pause = due.saturating_duration_since(Instant::now());
        if stop.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected) {
            stopped.get_or_insert_with(Instant::now);
        }
    }
    Ok(latencies_us.value_at_quantile(0.99) as f64 / 1000.0)
}
