//! What producers and consumers could do more cheaply, by client id and by topic.

use std::collections::BTreeMap;

use super::{Recent, advice, size, span, worst_of};
use crate::config::quoted;
use crate::node::status::Severity::Hint;
use crate::node::status::{Advice, ClientStatus, PartitionStatus, Status};
use crate::record::Codec;
use crate::text::counted;

const MIB: f64 = bytesize::MIB as f64;
/// A batch or a fetch reply under this is mostly overhead.
const SMALL_BYTES: f64 = 1024.0;
/// A connection with fewer batches or fetches a second has little to gather by waiting.
const CONNECTION_RATE_MIN: f64 = 100.0;
const BATCHES_RATE_HIGH: f64 = 1000.0;
const FETCHES_RATE_HIGH: f64 = 500.0;
const UNCOMPRESSED_RATE_HIGH: f64 = 5.0 * MIB;
const HOT_BYTES_RATE: f64 = 2.0 * MIB;
const HOT_RECORDS_RATE: f64 = 5000.0;
/// Against the mean of the topic's other partitions.
const HOT_FACTOR: f64 = 4.0;
const AHEAD_MS: i64 = 60_000;
/// Old stamps are usual in a replay or after an outage. Only a clock that was never set is this old.
const BEHIND_MS: i64 = 365 * 86_400_000;
/// Devices often connect, send and leave.
const CLOSED_COUNTS_MS: i64 = 60_000;

pub fn find(status: &Status, recent: &Recent) -> Vec<Advice> {
    // That profile pays for time with small batches and small fetches.
    let wants_latency = status.config.profile == "latency";
    let records = recent.sustained(|sample| sample.records_in);
    let bytes = recent.sustained(|sample| sample.bytes_in);
    let mut all = Vec::new();
    if records >= BATCHES_RATE_HIGH && !wants_latency {
        let is_busy = |client: &ClientStatus| is_chatty(client.batches_rate, client.bytes_in_rate);
        all.extend(by_id(status, is_busy, small_batches));
    }
    if recent.sustained(|sample| sample.requests) >= FETCHES_RATE_HIGH {
        let is_busy = |client: &ClientStatus| {
            is_chatty(client.fetches_rate, client.bytes_out_rate)
                && (!wants_latency || polls_in_vain(client))
        };
        all.extend(by_id(status, is_busy, tiny_fetches));
    }
    if bytes >= UNCOMPRESSED_RATE_HIGH {
        let is_plain = |client: &ClientStatus| {
            client.usage.codec == Some(Codec::None) && client.bytes_in_rate > 0.0
        };
        all.extend(by_id(status, is_plain, uncompressed));
    }
    if bytes >= HOT_BYTES_RATE || records >= HOT_RECORDS_RATE {
        let topics = status.partitions.chunk_by(|a, b| a.topic == b.topic);
        all.extend(worst_of(topics.filter_map(hot_partition)));
    }
    let is_skewed = |client: &ClientStatus| {
        client.usage.skew_ms.is_some_and(|skew| skew >= AHEAD_MS || skew <= -BEHIND_MS)
            && client.usage.closed_ms.is_none_or(|ms| status.time_ms - ms < CLOSED_COUNTS_MS)
    };
    all.extend(by_id(status, is_skewed, |fleet| wrong_clock(fleet, status)));
    all
}

/// The chosen connections of one client id. Never empty.
struct Fleet<'a>(Vec<&'a ClientStatus>);

impl Fleet<'_> {
    fn name(&self) -> String {
        format!("client {}", quoted(&self.0[0].usage.id))
    }

    fn origin(&self) -> String {
        match self.0.as_slice() {
            [only] => format!("from {}", only.usage.address),
            all => format!(
                "over {}, one from {}",
                counted(all.len(), "connection"),
                all[0].usage.address
            ),
        }
    }

    fn sum(&self, rate: fn(&ClientStatus) -> f64) -> f64 {
        self.0.iter().map(|client| rate(client)).sum()
    }
}

fn by_id(
    status: &Status,
    is_chosen: impl Fn(&ClientStatus) -> bool,
    judge: impl Fn(&Fleet) -> Option<(f64, Advice)>,
) -> Vec<Advice> {
    let mut fleets = BTreeMap::<&str, Vec<_>>::new();
    for client in status.clients.iter().filter(|client| is_chosen(client)) {
        fleets.entry(&client.usage.id).or_default().push(client);
    }
    worst_of(fleets.into_values().filter_map(|clients| judge(&Fleet(clients))))
}

fn is_chatty(rate: f64, bytes_rate: f64) -> bool {
    rate >= CONNECTION_RATE_MIN && bytes_rate < rate * SMALL_BYTES
}

fn polls_in_vain(client: &ClientStatus) -> bool {
    client.usage.empty_fetches * 2 > client.usage.fetches
}

fn small_batches(fleet: &Fleet) -> Option<(f64, Advice)> {
    let rate = fleet.sum(|client| client.batches_rate);
    (rate >= BATCHES_RATE_HIGH).then(|| {
        let each = size(fleet.sum(|client| client.bytes_in_rate) / rate);
        let item = advice(
            "small_batches",
            Hint,
            format!("{} sends many small batches", fleet.name()),
            format!("{rate:.0} batches a second of {each} each, {}", fleet.origin()),
            "raise its linger.ms to 20 and batch.size to 65536 or more, and do not flush after \
             each record",
        );
        (rate, item)
    })
}

fn tiny_fetches(fleet: &Fleet) -> Option<(f64, Advice)> {
    let rate = fleet.sum(|client| client.fetches_rate);
    (rate >= FETCHES_RATE_HIGH).then(|| {
        let each = size(fleet.sum(|client| client.bytes_out_rate) / rate);
        let least = fleet.0[0].usage.fetch_min_bytes.unwrap_or(1);
        let remedy = if least < 1 {
            "raise its fetch.min.bytes to 1 or more, so that an empty fetch waits"
        } else if polls_in_vain(fleet.0[0]) || f64::from(least) >= SMALL_BYTES {
            "its fetches end before they fill: raise fetch.max.wait.ms (fetch.wait.max.ms in \
             librdkafka) to 500"
        } else {
            "raise its fetch.min.bytes to 16384; fetch.max.wait.ms then bounds the delay"
        };
        let origin = fleet.origin();
        let item = advice(
            "tiny_fetches",
            Hint,
            format!("{} makes many tiny fetches", fleet.name()),
            format!(
                "{rate:.0} fetches a second of {each} each with fetch.min.bytes={least}, {origin}"
            ),
            remedy,
        );
        (rate, item)
    })
}

fn uncompressed(fleet: &Fleet) -> Option<(f64, Advice)> {
    let rate = fleet.sum(|client| client.bytes_in_rate);
    (rate >= UNCOMPRESSED_RATE_HIGH).then(|| {
        let item = advice(
            "uncompressed",
            Hint,
            format!("{} sends much uncompressed data", fleet.name()),
            format!("{}/s, or {} a day, {}", size(rate), size(rate * 86_400.0), fleet.origin()),
            "set its compression.type to lz4 or zstd, unless the records are already compressed \
             or encrypted",
        );
        (rate, item)
    })
}

fn wrong_clock(fleet: &Fleet, status: &Status) -> Option<(f64, Advice)> {
    let skews = fleet.0.iter().filter_map(|client| client.usage.skew_ms);
    let skew_ms = skews.max_by_key(|skew| skew.unsigned_abs())?;
    let seconds = skew_ms.unsigned_abs() as f64 / 1000.0;
    let side = if skew_ms > 0 { "ahead of" } else { "behind" };
    let doubt = match status.process.clock_synchronised {
        true => "",
        false => "; this machine's clock is not synchronised, and may be the wrong one",
    };
    let item = advice(
        "client_clock",
        Hint,
        format!("{} seems to have a wrong clock", fleet.name()),
        format!(
            "its records are stamped {} {side} this machine, {}{doubt}",
            span(seconds),
            fleet.origin()
        ),
        "set its clock by NTP and stamp in milliseconds, or set the topic's \
         message.timestamp.type to LogAppendTime",
    );
    Some((seconds, item))
}

fn hot_partition(topic: &[PartitionStatus]) -> Option<(f64, Advice)> {
    let hot = topic.iter().max_by(|a, b| a.bytes_rate.total_cmp(&b.bytes_rate))?;
    let others = topic.len().checked_sub(1).filter(|&others| others > 0)?;
    let total: f64 = topic.iter().map(|partition| partition.bytes_rate).sum();
    let is_busy = hot.bytes_rate >= HOT_BYTES_RATE || hot.records_rate >= HOT_RECORDS_RATE;
    let is_uneven = hot.bytes_rate >= HOT_FACTOR * (total - hot.bytes_rate) / others as f64;
    (is_busy && is_uneven).then(|| {
        let item = advice(
            "hot_partition",
            Hint,
            format!("partition {} of {} is hot", hot.index, quoted(&hot.topic)),
            format!(
                "it is one of {} and takes {:.0}% of the bytes: {}/s in {:.0} records a second",
                topic.len(),
                100.0 * hot.bytes_rate / total,
                size(hot.bytes_rate),
                hot.records_rate
            ),
            "use a key with more values, or no key where order does not matter; check for a fixed \
             partition or partitioner.class in the producer",
        );
        (hot.bytes_rate, item)
    })
}
