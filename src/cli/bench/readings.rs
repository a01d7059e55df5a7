//! The figures of a benchmark that is not a plain workload.

use std::collections::BTreeMap;

use anyhow::Result;

use super::report::Figure;
use crate::cli::output;

#[derive(Clone, Copy, PartialEq)]
pub struct Metric {
    /// In JSON.
    pub key: &'static str,
    pub title: &'static str,
}

pub struct Reading {
    pub metric: Metric,
    pub value: f64,
    /// In cores.
    pub client_busy: Option<f64>,
}

pub fn print(benchmark: &str, readings: &[Reading], as_json: bool) -> Result<()> {
    if as_json {
        let pairs = readings.iter().map(|each| (each.metric.key, each.value));
        return output::json(&pairs.collect::<BTreeMap<_, _>>());
    }
    let rows = readings.iter().map(|each| {
        let busy = each.client_busy.map(|busy| format!("{:.0}%", busy * 100.0));
        vec![each.metric.title.into(), Figure(each.value).to_string(), output::maybe(busy)]
    });
    output::table(&[benchmark, ">", ">client busy"], rows)
}
