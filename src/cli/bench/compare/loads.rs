//! The rows of a comparison that put a workload on a topic, and the restart that follows them.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::super::report::{Figure, Report};
use super::super::target::Target;
use super::super::usage;
use super::super::workload::{Length, Preset, Workload};
use super::Args;
use super::cases::{self, Case, Shown};
use super::contender::Contender;
use super::rows::{Row, Set};
use super::table::Table;
use super::warm_memory::WarmMemory;
use crate::cli::note;

/// Untimed load at the start of each run, in which connections fill their pipelines.
const LEAD_IN: Duration = Duration::from_millis(300);
const CEILING_P99_MS: f64 = 250.0;
const CEILING_RETENTION_BYTES: u64 = 4 << 30;
/// A topic is used for the next run too until it holds this much.
const KEPT_BYTES_MAX: u64 = 1 << 30;
/// What each broker holds when it is killed.
const STORED_AT_CRASH: [(Preset, u64); 5] = [
    (Preset::Fleet, 64 << 20),
    (Preset::Stream, 512 << 20),
    (Preset::Bulk, 1 << 30),
    (Preset::Lz4, 256 << 20),
    (Preset::Wide, 192 << 20),
];

pub struct Comparison<'a> {
    args: &'a Args,
    memory: &'a mut WarmMemory,
    table: &'a mut Table,
}

/// One broker's runs of one workload.
struct Series<'a> {
    contender: &'a Contender,
    title: &'a str,
    workload: Workload,
    target: Option<Target>,
}

impl<'a> Comparison<'a> {
    pub fn new(args: &'a Args, memory: &'a mut WarmMemory, table: &'a mut Table) -> Comparison<'a> {
        Comparison { args, memory, table }
    }

    pub async fn run(&mut self, contenders: &mut [Contender]) -> Result<()> {
        let args = self.args;
        let wanted = Preset::value_variants().iter().filter(|&&it| args.wants(Row::Workload(it)));
        let named: Vec<Case> = wanted.map(|&preset| cases::named(preset)).collect();
        if !named.is_empty() {
            self.rows(contenders, &named, self.length()).await?;
        }
        for contender in contenders.iter() {
            let peak = usage::peak_resident_mib(contender.pid()?)?;
            self.table.add("peak resident MiB", contender.kind, peak, None);
        }
        for contender in contenders.iter_mut().filter(|_| args.wants(Row::Set(Set::Restart))) {
            let label = format!("restart, {}", contender.kind.title());
            let seconds = self.restart(contender).await.context(label.clone())?.as_secs_f64();
            note(format_args!("{label}: {} s", Figure(seconds)));
            self.table.add("start after kill -9, s", contender.kind, seconds, None);
        }
        Ok(())
    }

    pub fn length(&self) -> Length {
        Length::new(LEAD_IN, self.args.duration, self.args.max_bytes)
    }

    pub async fn rows(
        &mut self,
        contenders: &[Contender],
        cases: &[Case],
        length: Length,
    ) -> Result<()> {
        let Args { warm_up, runs, .. } = *self.args;
        // Small requests compile the request path soonest, and the JDK's fast ciphers too.
        self.row(contenders, &cases::named(Preset::Fleet), warm_up * 3, 0, length).await?;
        for case in cases {
            self.row(contenders, case, warm_up, runs, length).await?;
        }
        Ok(())
    }

    async fn row(
        &mut self,
        contenders: &[Contender],
        case: &Case,
        warm_up: Duration,
        runs: u32,
        length: Length,
    ) -> Result<()> {
        let workload = self.args.adapt(case.workload);
        let new = |contender| Series::new(contender, &case.title, workload);
        let mut all: Vec<Series> = contenders.iter().map(new).collect();
        for series in &mut all {
            let time = series.contender.kind.warm_up(warm_up);
            if !time.is_zero() {
                note(format_args!("{}: warming up for {time:?}", series.label()));
                self.warm_up(series, time, runs == 0).await.context(series.label())?;
            }
        }
        for run in 1..=runs {
            for series in &mut all {
                let report = self.timed_run(series, length, run == runs).await?;
                for shown in case.shown {
                    let title = format!("{} {}", case.title, shown.unit());
                    if let Some(value) = shown.read(&report) {
                        let busy = Some(report.client_busy);
                        self.table.add(&title, series.contender.kind, value, busy);
                    }
                }
            }
        }
        Ok(())
    }

    /// The highest rate that keeps the p99 to a reader in bounds: the rate flat out, less a tenth
    /// of it at a time.
    pub async fn ceiling(&mut self, contenders: &[Contender]) -> Result<()> {
        let title = format!("highest MB/s with a p99 to the reader under {CEILING_P99_MS} ms");
        let at = |rate| Workload {
            retention_bytes: Some(CEILING_RETENTION_BYTES),
            ..cases::sized(rate, 1)
        };
        let length = Length { bytes_max: u64::MAX, ..self.length() };
        let flat_out = Case { title: "flat out, 1 reader:".into(), workload: at(None), shown: &[] };
        self.row(contenders, &cases::named(Preset::Fleet), self.args.warm_up * 3, 0, length)
            .await?;
        self.row(contenders, &flat_out, self.args.warm_up, 0, length).await?;
        for contender in (0..self.args.runs).flat_map(|_| contenders) {
            let mut run = async |rate| {
                let series = &mut Series::new(contender, "ceiling", at(rate));
                self.timed_run(series, length, true).await
            };
            let (most, mut held) = (run(None).await?.mb_per_s, 0.0);
            for tenths in (1..=9).rev() {
                let report = run(Some((most * 1e5) as u64 * tenths)).await?;
                if Shown::ReaderP99.read(&report).is_some_and(|p99| p99 < CEILING_P99_MS) {
                    held = report.mb_per_s;
                    break;
                }
            }
            self.table.add(&title, contender.kind, held, None);
        }
        Ok(())
    }

    async fn warm_up(
        &mut self,
        series: &mut Series<'_>,
        time: Duration,
        is_last: bool,
    ) -> Result<()> {
        series.contender.resume()?;
        let mut left = time;
        // The byte limit may cut it into several runs.
        while left > LEAD_IN || left == time {
            let length = Length::new(Duration::ZERO, left.max(LEAD_IN), self.args.max_bytes);
            series.open().await?;
            left = left.saturating_sub(Duration::from_secs_f64(series.run(length).await?.seconds));
            series.close(false).await?;
        }
        series.close(is_last).await?;
        series.contender.pause()
    }

    async fn timed_run(
        &mut self,
        series: &mut Series<'_>,
        length: Length,
        is_last: bool,
    ) -> Result<Report> {
        series.contender.resume()?;
        series.open().await.context(series.label())?;
        series.contender.settle()?;
        self.memory.settle()?;
        let report = series.run(length).await.context(series.label())?;
        note(format_args!("{}: {}", series.label(), summary(&report)));
        series.close(is_last).await?;
        series.contender.pause()?;
        Ok(report)
    }

    async fn restart(&mut self, contender: &mut Contender) -> Result<Duration> {
        contender.resume()?;
        let mut targets = Vec::new();
        for (preset, _) in STORED_AT_CRASH {
            targets.push(contender.new_target(self.args.adapt(preset.workload())).await?);
        }
        for (target, (_, bytes)) in targets.iter_mut().zip(STORED_AT_CRASH) {
            target.fill(bytes.min(self.args.max_bytes)).await?;
        }
        let time = contender.crash_and_recover(&mut targets).await?;
        contender.pause()?;
        Ok(time)
    }
}

impl<'a> Series<'a> {
    fn new(contender: &'a Contender, title: &'a str, workload: Workload) -> Series<'a> {
        Series { contender, title, workload, target: None }
    }

    fn label(&self) -> String {
        format!("{} {}", self.title, self.contender.kind.title())
    }

    async fn open(&mut self) -> Result<()> {
        let target = match self.target.take() {
            Some(target) => target,
            None => self.contender.new_target(self.workload).await?,
        };
        // Another broker's turn may have pushed them out of memory.
        self.target.insert(target).touch_indexes().await
    }

    async fn run(&mut self, length: Length) -> Result<Report> {
        self.target.as_mut().context("it has no topic")?.run(length).await
    }

    /// Deletes the topic if it is not needed again or has grown large.
    async fn close(&mut self, is_last: bool) -> Result<()> {
        let grows = self.workload.replay_bytes.is_none();
        match self
            .target
            .take_if(|target| is_last || (grows && target.stored_bytes > KEPT_BYTES_MAX))
        {
            Some(target) => self.contender.delete(target).await,
            None => Ok(()),
        }
    }
}

fn summary(report: &Report) -> String {
    let mut text = format!("{} MB/s for {} s", Figure(report.mb_per_s), Figure(report.seconds));
    if let Some(latency) = report.reader_latency_ms.as_ref().or(report.ack_latency_ms.as_ref()) {
        text += &format!(", p99 {} ms", Figure(latency.p99));
    }
    if let Some(broker) = &report.broker {
        text += &format!(
            ", {} CPU s/GiB, broker {:.0}%",
            Figure(broker.cpu_s_per_gib),
            broker.busy * 100.0
        );
    }
    text += &format!(", client {:.0}%", report.client_busy * 100.0);
    if report.mb_per_s_each_second.len() > 2 && report.workload.rate.is_none() {
        text += &format!(", each second {:.0?}", report.mb_per_s_each_second);
    }
    text
}
