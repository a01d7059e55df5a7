//! The figures of a benchmark that is not a plain workload.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Result;

use super::report::Figure;
use crate::cli::output;

#[derive(Clone, PartialEq)]
pub struct Metric {
    /// In JSON.
    pub key: &'static str,
    pub title: Cow<'static, str>,
}

impl Metric {
    pub const fn new(key: &'static str, title: &'static str) -> Metric {
        Metric { key, title: Cow::Borrowed(title) }
    }
}

pub struct Reading {
    pub metric: Metric,
    pub value: f64,
    /// In cores.
    pub client_busy: Option<f64>,
}

impl Reading {
    pub fn new(metric: Metric, value: f64) -> Reading {
        Reading { metric, value, client_busy: None }
    }

    /// For a table that has the same figure under several conditions.
    pub fn under(mut self, conditions: &str) -> Reading {
        self.metric.title = format!("{conditions}: {}", self.metric.title).into();
        self
    }
}

pub fn print(benchmark: &str, readings: &[Reading], as_json: bool) -> Result<()> {
    if as_json {
        let pairs = readings.iter().map(|each| (each.metric.key, each.value));
        return output::json(&pairs.collect::<BTreeMap<_, _>>());
    }
    let rows = readings.iter().map(|each| {
        let busy = each.client_busy.map(|busy| format!("{:.0}%", busy * 100.0));
        vec![each.metric.title.to_string(), Figure(each.value).to_string(), output::maybe(busy)]
    });
    output::table(&[benchmark, ">", ">client busy"], rows)
}
