//! Figures that were read elsewhere, as a page in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::record::crc32c;
use crate::stats::Times;
use crate::text::clipped;

/// Any topic's name fits.
const LABEL_BYTES_MAX: usize = 255;
/// Shorter times share the first bucket.
const FIRST_BOUND_US: u64 = 64;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Default)]
pub struct Page(Vec<Family>);

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Labels, Value)>,
}

#[derive(Debug)]
enum Value {
    Counter(f64),
    Gauge(f64),
    /// The sum, and each bucket's bound with its own count.
    Histogram(f64, Vec<(f64, u64)>),
}

impl Page {
    pub fn gauges(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let series = series.into_iter().map(|(labels, value)| (labels, Value::Gauge(value)));
        self.0.push(Family { name, help, kind: MetricType::Gauge, series: series.collect() });
    }

    /// The page adds `_total` to the name.
    pub fn counters(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let series = series.into_iter().map(|(labels, value)| (labels, Value::Counter(value)));
        self.0.push(Family { name, help, kind: MetricType::Counter, series: series.collect() });
    }

    pub fn histograms<'a>(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, &'a Times)>,
    ) {
        let series = series.into_iter().map(|(labels, times)| (labels, histogram(times)));
        self.0.push(Family { name, help, kind: MetricType::Histogram, series: series.collect() });
    }

    pub fn encode(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("weirlog"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, kind, series } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in series {
                let mut one = family.encode_family(labels)?;
                match value {
                    Value::Counter(count) => one.encode_counter::<NoLabelSet, _, u64>(count, None),
                    Value::Gauge(level) => one.encode_gauge(level),
                    Value::Histogram(sum, buckets) => {
                        let count = buckets.iter().map(|(_, count)| count).sum();
                        one.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
                    }
                }?;
            }
        }
        Ok(())
    }
}

fn histogram(times: &Times) -> Value {
    let (mut buckets, mut gathered) = (Vec::new(), 0);
    let mut doublings = times.doublings().peekable();
    while let Some((bound_us, count)) = doublings.next() {
        gathered += count;
        if bound_us >= FIRST_BOUND_US {
            // The last also holds all longer times.
            let bound = doublings.peek().map_or(f64::INFINITY, |_| bound_us as f64 / 1e6);
            buckets.push((bound, std::mem::take(&mut gathered)));
        }
    }
    Value::Histogram(times.sum_us as f64 / 1e6, buckets)
}

/// A user's text as a label's value. The library escapes quotes, backslashes and newlines, and the
/// format has no escape for other control characters. Text that has to change gets a checksum of the
/// original, which keeps it apart from its like.
pub fn label(text: &str) -> String {
    let kept = clipped(text, LABEL_BYTES_MAX).replace(|c: char| c.is_control() && c != '\n', "?");
    if kept == text { kept } else { format!("{kept}#{:08x}", crc32c(text.as_bytes())) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::stats::Latency;

    #[test]
    fn buckets_add_up_and_the_longest_time_has_no_finite_bound() {
        let (latency, mut page) = (Latency::default(), Page::default());
        for us in [1, 63, 64, 1000, 3_600_000_000] {
            latency.record(Duration::from_micros(us));
        }
        page.histograms("wait_seconds", "", [(Labels::new(), &Times::read([&latency]))]);
        let text = page.encode();
        let lines: Vec<_> =
            text.lines().filter_map(|line| line.strip_prefix("weirlog_wait_seconds_")).collect();
        assert_eq!(lines[..2], [r#"bucket{le="6.4e-05"} 2"#, r#"bucket{le="0.000128"} 3"#]);
        assert_eq!(
            lines[lines.len() - 4..],
            [r#"bucket{le="33.554432"} 4"#, r#"bucket{le="+Inf"} 5"#, "sum 3600.001128", "count 5"]
        );
    }
}
