//! The results of a comparison, as a Markdown table.

use std::fmt;

use super::super::readings::Reading;
use super::super::report::{Figure, median};
use super::contender::Kind;
use crate::cli::note;

struct Sample {
    title: String,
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

    pub fn add(&mut self, title: &str, kind: Kind, value: f64, client_busy: Option<f64>) {
        self.samples.push(Sample { title: title.into(), kind, value, client_busy });
    }

    /// Also tells of each, since the table comes only at the end.
    pub fn add_readings(&mut self, kind: Kind, readings: &[Reading]) {
        for Reading { metric, value, client_busy } in readings {
            note(format_args!("{}: {} ({})", kind.title(), Figure(*value), metric.title));
            self.add(&metric.title, kind, *value, *client_busy);
        }
    }

    fn sorted(&self, title: &str, kind: Kind, pick: impl Fn(&Sample) -> Option<f64>) -> Vec<f64> {
        let matching = self.samples.iter().filter(|each| each.title == title && each.kind == kind);
        let mut values: Vec<f64> = matching.filter_map(pick).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    /// The brokers that weirlog is compared with.
    fn peers(&self) -> impl Iterator<Item = Kind> {
        let has_weirlog = self.kinds.contains(&Kind::Weirlog);
        self.kinds.iter().copied().filter(move |&kind| has_weirlog && kind != Kind::Weirlog)
    }

    fn row(&self, title: &str) -> Vec<String> {
        let values = |kind| self.sorted(title, kind, |sample| Some(sample.value));
        let mut cells = vec![title.to_owned()];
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
            .filter_map(|&kind| median(&self.sorted(title, kind, |each| each.client_busy)));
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
            if !printed.contains(&&sample.title) {
                printed.push(&sample.title);
                writeln!(out, "| {} |", self.row(&sample.title).join(" | "))?;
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
            table.add("`fleet` MB/s", Kind::Weirlog, ours, None);
            table.add("`fleet` MB/s", Kind::Kafka, theirs, None);
        }
        let row = "| `fleet` MB/s | 93.0 (90.0 to 900) | 31.0 (29.5 to 40.0) | 3.00x |  |";
        assert_eq!(table.to_string().lines().nth(2), Some(row));
    }
}
