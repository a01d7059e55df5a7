//! The results of a comparison, as a Markdown table.

use std::fmt;

use super::super::readings::{Metric, Reading};
use super::super::report::{Figure, Report, median};
use super::super::workload::Preset;
use super::contender::Kind;

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Rate(Preset),
    Cpu(Preset),
    TlsRate(Preset),
    TlsCpu(Preset),
    ReaderP99(Preset),
    PeakResident,
    Restart,
    Other(Metric),
}

impl Measure {
    fn of(preset: Preset, has_tls: bool) -> Vec<Measure> {
        match preset {
            _ if has_tls => vec![Measure::TlsRate(preset), Measure::TlsCpu(preset)],
            Preset::Bulk | Preset::Replay => vec![Measure::Rate(preset), Measure::Cpu(preset)],
            Preset::Tail => vec![Measure::ReaderP99(preset), Measure::Cpu(preset)],
            Preset::Light => vec![Measure::ReaderP99(preset)],
            _ => vec![Measure::Rate(preset)],
        }
    }

    fn read(self, report: &Report) -> Option<f64> {
        match self {
            Measure::Rate(_) | Measure::TlsRate(_) => Some(report.mb_per_s),
            Measure::Cpu(_) | Measure::TlsCpu(_) => {
                report.broker.as_ref().map(|broker| broker.cpu_s_per_gib)
            }
            Measure::ReaderP99(_) => report.reader_latency_ms.as_ref().map(|latency| latency.p99),
            Measure::PeakResident | Measure::Restart | Measure::Other(_) => None,
        }
    }

    fn title(self) -> String {
        match self {
            Measure::Rate(preset) => format!("`{}` MB/s", preset.name()),
            Measure::Cpu(preset) => format!("`{}` CPU s/GiB", preset.name()),
            Measure::TlsRate(preset) => format!("`{}` over TLS, MB/s", preset.name()),
            Measure::TlsCpu(preset) => format!("`{}` over TLS, CPU s/GiB", preset.name()),
            Measure::ReaderP99(preset) => format!("`{}` p99 to the reader, ms", preset.name()),
            Measure::PeakResident => "peak resident MiB".into(),
            Measure::Restart => "start after kill -9, s".into(),
            Measure::Other(metric) => metric.title.into(),
        }
    }
}

struct Sample {
    measure: Measure,
    kind: Kind,
    value: f64,
    client_busy: Option<f64>,
}

pub struct Table {
    kinds: Vec<Kind>,
    samples: Vec<Sample>,
}

impl Table {
    pub fn new(kinds: Vec<Kind>) -> Table {
        Table { kinds, samples: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    pub fn add(&mut self, measure: Measure, kind: Kind, value: f64) {
        self.samples.push(Sample { measure, kind, value, client_busy: None });
    }

    pub fn add_reading(&mut self, kind: Kind, &Reading { metric, value, client_busy }: &Reading) {
        self.samples.push(Sample { measure: Measure::Other(metric), kind, value, client_busy });
    }

    pub fn add_run(&mut self, kind: Kind, report: &Report, has_tls: bool) {
        let client_busy = Some(report.client_busy);
        for measure in Measure::of(report.workload.preset, has_tls) {
            self.samples.extend(measure.read(report).map(|value| Sample {
                measure,
                kind,
                value,
                client_busy,
            }));
        }
    }

    fn sorted(
        &self,
        measure: Measure,
        kind: Kind,
        pick: impl Fn(&Sample) -> Option<f64>,
    ) -> Vec<f64> {
        let matching =
            self.samples.iter().filter(|each| each.measure == measure && each.kind == kind);
        let mut values: Vec<f64> = matching.filter_map(pick).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    /// The brokers that weirlog is compared with.
    fn peers(&self) -> impl Iterator<Item = Kind> {
        let has_weirlog = self.kinds.contains(&Kind::Weirlog);
        self.kinds.iter().copied().filter(move |&kind| has_weirlog && kind != Kind::Weirlog)
    }

    fn row(&self, measure: Measure) -> Vec<String> {
        let values = |kind| self.sorted(measure, kind, |sample| Some(sample.value));
        let mut cells = vec![measure.title()];
        cells.extend(self.kinds.iter().map(|&kind| {
            let values = values(kind);
            let middle = median(&values).map(|value| Figure(value).to_string()).unwrap_or_default();
            match values[..] {
                [low, .., high] => format!("{middle} ({} to {})", Figure(low), Figure(high)),
                _ => middle,
            }
        }));
        cells.extend(self.peers().map(|peer| {
            match (median(&values(Kind::Weirlog)), median(&values(peer))) {
                (Some(ours), Some(theirs)) if theirs > 0.0 => format!("{}x", Figure(ours / theirs)),
                _ => String::new(),
            }
        }));
        let busy = self
            .kinds
            .iter()
            .filter_map(|&kind| median(&self.sorted(measure, kind, |each| each.client_busy)));
        cells
            .push(busy.map(|busy| format!("{:.0}%", busy * 100.0)).collect::<Vec<_>>().join(" / "));
        cells
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut titles = vec!["row".to_string()];
        titles.extend(self.kinds.iter().map(|kind| kind.title().into()));
        titles.extend(self.peers().map(|peer| format!("weirlog / {}", peer.title())));
        titles.push("client busy".into());
        writeln!(out, "| {} |\n|{}", titles.join(" | "), "---|".repeat(titles.len()))?;
        let mut printed = Vec::new();
        for sample in &self.samples {
            if !printed.contains(&sample.measure) {
                printed.push(sample.measure);
                writeln!(out, "| {} |", self.row(sample.measure).join(" | "))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_medians_their_spread_and_their_ratio() {
        let mut table = Table::new(vec![Kind::Weirlog, Kind::Kafka]);
        for (ours, theirs) in [(900.0, 31.0), (90.0, 29.5), (93.0, 40.0)] {
            table.add(Measure::Rate(Preset::Fleet), Kind::Weirlog, ours);
            table.add(Measure::Rate(Preset::Fleet), Kind::Kafka, theirs);
        }
        let row = "| `fleet` MB/s | 93.0 (90.0 to 900) | 31.0 (29.5 to 40.0) | 3.00x |  |";
        assert_eq!(table.to_string().lines().nth(2), Some(row));
    }
}
