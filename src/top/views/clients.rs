//! Who is connected, and how each uses the broker.

use std::borrow::Cow;
use std::cmp::Reverse;

use ratatui::text::Span;

use super::Canvas;
use crate::broker::ClientUsage;
use crate::config::Protocol;
use crate::node::status::ClientStatus;
use crate::stats::Counter;
use crate::text::counted;
use crate::top::data::Data;
use crate::top::format::{Unit::*, share};
use crate::top::look::*;
use crate::top::table::{Cell, Facts, Table, Value, number, text};

const SKEW_NOTABLE_MS: u64 = 60_000;

fn batch_bytes(usage: &ClientUsage) -> Option<f64> {
    (usage.batches > 0).then(|| usage.bytes_in as f64 / usage.batches as f64)
}

fn acks(usage: &ClientUsage) -> Option<String> {
    usage.acks.map(|acks| if acks == -1 { "all".into() } else { acks.to_string() })
}

fn known<'a>(word: Option<impl Into<Cow<'a, str>>>) -> Cell<'a> {
    word.map_or(Cell(Value::Missing, PLAIN), text)
}

pub fn connections(data: &Data) -> Table<'_> {
    // Among those that write nothing, readers come first and closed connections last.
    let mut rows = Vec::from_iter(&data.status.clients);
    rows.sort_by_key(|ClientStatus { usage, .. }| {
        (usage.closed_ms.is_some(), Reverse(usage.bytes_out))
    });
    let mut table =
        Table::of("Clients", rows, |client| (&client.usage.address, client.usage.connected_ms))
            .left("CLIENT ID", 11, |ClientStatus { usage, .. }| {
                match (usage.refusals, usage.closed_ms) {
                    (1.., _) => text(format!("{} (refused)", usage.id)).styled(WARN),
                    (0, Some(_)) => text(format!("{} (closed)", usage.id)).styled(FAINT),
                    (0, None) => text(&usage.id),
                }
            });
    if !data.status.doors.is_empty() {
        table = table.left("DOOR", 6, |client| text(client.usage.protocol.name()));
    }
    let is_secured = data.status.security.is_in_use();
    if is_secured {
        table = table.left("USER", 8, |client| known(client.usage.user.as_deref()));
    }
    table = table
        .left("ADDRESS", 15, |client| text(&client.usage.address))
        .right("IN", 9, |client| number(ByteRate, client.bytes_in_rate))
        .largest_first()
        .right("OUT", 9, |client| number(ByteRate, client.bytes_out_rate));
    if is_secured {
        table = table.right("THROTTLED", 9, |client| {
            let held_ms = Some(client.usage.throttled_ms).filter(|&ms| ms > 0);
            number(Seconds, held_ms.map(|ms| ms as f64 / 1000.0)).styled(WARN)
        });
    }
    table
        .right("BATCH", 7, |client| number(Bytes, batch_bytes(&client.usage)))
        .left("CODEC", 6, |client| known(client.usage.codec.map(|codec| codec.name())))
        .optional_if(is_secured)
        .right("ACKS", 4, |client| known(acks(&client.usage)))
        .optional_if(is_secured)
        .right("SKEW", 6, |client| {
            let skew_ms = client.usage.skew_ms;
            let is_notable = skew_ms.is_some_and(|ms| ms.unsigned_abs() >= SKEW_NOTABLE_MS);
            number(Skew, skew_ms.map(|ms| ms as f64 / 1000.0)).styled_if(is_notable, WARN)
        })
        .optional()
        .right("REQUESTS", 9, |client| number(Rate, client.requests_rate))
        .optional()
        .left("SOFTWARE", 16, |client| text(&client.usage.software))
        .optional()
        .right("REFUSED", 8, |client| number(Count, client.usage.refusals as f64).styled(WARN))
        .optional()
        .facts(|client| facts(data, client))
        .or_else("No client is connected.")
}

/// Nothing, on a broker without TLS, users or quotas.
pub fn draw_protection(canvas: &mut Canvas) {
    let status = &canvas.data.status;
    if !status.security.is_in_use() {
        return;
    }
    let listeners = status.security.listeners.iter();
    let facts = listeners.map(|one| ("Listener", format!("{}: {}", one.address, one.describe())));
    let [failed, denied] =
        [Counter::FailedLogins, Counter::Denials].map(|it| status.counter(it) as usize);
    let state = format!(" {}, {} ", counted(failed, "failed login"), counted(denied, "denial"));
    let style = if failed + denied > 0 { WARN } else { FAINT };
    canvas.notice("Protection", Span::styled(state, style), &facts.collect());
}

fn facts(data: &Data, client: &ClientStatus) -> Facts {
    let usage = &client.usage;
    let software = match (&*usage.software, usage.protocol) {
        ("", Protocol::Kafka) => "unnamed software",
        ("", protocol) => protocol.name(),
        (software, _) => software,
    };
    let (verb, time_ms) =
        usage.closed_ms.map_or(("connected", usage.connected_ms), |ms| ("closed", ms));
    let ago = Seconds.show(data.age(time_ms).round());
    let mut facts = vec![("Client", format!("{}, {software}, {verb} {ago} ago", usage.id))];
    if let Some(why) = &usage.last_refusal {
        facts.push(("Refused", format!("{why} ({} in all)", usage.refusals)));
    }
    facts.extend(usage.user.clone().map(|user| ("User", user)));
    if usage.throttled_ms > 0 {
        let time = Seconds.show(usage.throttled_ms as f64 / 1000.0);
        facts.push(("Quota", format!("held back for {time} in all")));
    }
    if usage.batches > 0 {
        let writes = format!(
            "{} batches/s of {} records, {} in all; clock skew {}",
            Count.show(client.batches_rate),
            Count.show(usage.records_in as f64 / usage.batches as f64),
            Bytes.show(usage.bytes_in as f64),
            usage.skew_ms.map_or("unknown".into(), |ms| Skew.show(ms as f64 / 1000.0)),
        );
        facts.push(("Writes", writes));
    } else if usage.records_in > 0 {
        let (records, bytes) = (usage.records_in as usize, Bytes.show(usage.bytes_in as f64));
        facts.push(("Writes", format!("{}, {bytes} in all", counted(records, "record"))));
    }
    if let Some(min_bytes) = usage.fetch_min_bytes {
        let reads = format!(
            "{} fetches/s, {} empty, {} in all; fetch.min.bytes {min_bytes}",
            Count.show(client.fetches_rate),
            Percent.show(share(usage.empty_fetches, usage.fetches)),
            Bytes.show(usage.bytes_out as f64),
        );
        facts.push(("Reads", reads));
    }
    facts.push(("From", format!("{}, on shard {}", usage.address, client.shard)));
    facts
}
