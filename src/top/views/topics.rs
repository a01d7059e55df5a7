//! Topics, down to their partitions, down to their records.

use super::copies;
use crate::node::status::{Redundancy, TopicStatus};
use crate::top::data::Data;
use crate::top::format::{Unit::*, safe};
use crate::top::look::*;
use crate::top::state::Page;
use crate::top::table::{Builder, Cell, Facts, Table, Value, meter, number, text};
use crate::top::tail::{Excerpt, Record, Target};

const NO_TOPICS: &str = "No topics yet. Try: weirlog produce NAME";

fn named(data: &Data) -> Builder<'_, &TopicStatus> {
    Table::of("Topics", &data.status.topics, |topic| (&topic.name, 0))
        .left("TOPIC", 12, |topic| text(&*topic.name))
        .right("PARTS", 6, |topic| number(Exact, topic.partitions as f64))
        .right("SIZE", 8, |topic| number(Bytes, topic.size_bytes as f64))
}

/// The busiest, for the overview.
pub fn glance(data: &Data) -> Table<'_> {
    named(data)
        .right("IN", 10, |topic| number(ByteRate, topic.bytes_rate))
        .largest_first()
        .right("RECORDS/S", 10, |topic| number(Count, topic.records_rate))
        .or_else(NO_TOPICS)
}

pub fn topics(data: &Data) -> Table<'_> {
    let all: f64 = data.status.topics.iter().map(|topic| topic.bytes_rate).sum();
    let mut table = named(data);
    if data.status.disks.len() > 1 {
        table = table.left("COPIES", 6, held_of_asked);
    }
    table
        .right("RECORDS", 8, |topic| number(Count, topic.records as f64))
        .right("IN", 10, |topic| number(ByteRate, topic.bytes_rate))
        .right("RECORDS/S", 10, |topic| number(Count, topic.records_rate))
        .right("COMPRESSION", 12, |topic| number(Ratio, topic.compression_ratio))
        .optional()
        .right("DIRTY", 8, |topic| number(Bytes, topic.dirty_bytes as f64))
        .optional()
        .right("SHARE OF IN", 14, move |topic| {
            meter(topic.bytes_rate * 100.0 / all.max(1.0)).styled(ACCENT)
        })
        .optional()
        .opens(|topic| Page::Topic(topic.name.to_string()))
        .or_else(NO_TOPICS)
}

fn held_of_asked<'a>(topic: &TopicStatus) -> Cell<'a> {
    let worst = match (topic.offline, topic.under_replicated) {
        (0, 0) => Redundancy::Whole,
        (0, _) => Redundancy::UnderReplicated,
        _ => Redundancy::Offline,
    };
    text(format!("{} of {}", topic.copies_held, topic.copies_asked)).styled(copies::style(worst))
}

pub fn partitions<'a>(data: &'a Data, topic: &str) -> Table<'a> {
    let rows = data.status.partitions.iter().filter(|partition| *partition.topic == *topic);
    let all: f64 = rows.clone().map(|partition| partition.bytes_rate).sum();
    let table = Table::of("Partitions", rows, |partition| ("", partition.index.into()))
        .right("PART", 5, |partition| number(Exact, f64::from(partition.index)))
        .right("CORE", 5, |partition| number(Exact, partition.core as f64))
        .left("DISKS", 7, copies::disks)
        .right("START", 6, |partition| number(Exact, partition.start_offset as f64))
        .right("END", 9, |partition| number(Exact, partition.end_offset as f64))
        .right("SIZE", 8, |partition| number(Bytes, partition.size_bytes as f64))
        .right("SEGS", 5, |partition| number(Count, partition.segments as f64))
        .right("IN", 9, |partition| number(ByteRate, partition.bytes_rate))
        .right("RECORDS/S", 10, |partition| number(Count, partition.records_rate))
        .right("SHARE OF IN", 20, move |partition| {
            meter(partition.bytes_rate * 100.0 / all.max(1.0)).styled(ACCENT)
        })
        .optional()
        .opens(|partition| {
            let topic = partition.topic.to_string();
            Page::Records(Target { topic, partition: partition.index, from: None })
        });
    let has_several_disks = data.status.disks.len() > 1;
    if has_several_disks { table.facts(copies::of_partition) } else { table }
        .or_else("This topic no longer exists.")
}

pub fn records<'a>(data: &'a Data, target: &Target) -> Table<'a> {
    fn start(field: &Option<Excerpt>) -> Cell<'_> {
        Cell(field.as_ref().map_or(Value::Missing, |field| Value::Bytes(&field.start)), PLAIN)
    }
    let (found, wanted) = (data.records_of(target), target.from);
    let error = found.and_then(|records| records.error.as_ref());
    // Records that no longer arrive must not pass for live ones.
    let rows = found.filter(|_| error.is_none()).map_or(&[][..], |records| &records.kept);
    let title = match (wanted, rows.first()) {
        (None, _) => "Records, the newest first",
        (Some(offset), Some(first)) if first.offset > offset => {
            "Records after that offset, which is gone"
        }
        (Some(_), _) => "Records",
    };
    let mut table =
        Table::of(title, rows, |record| ("", record.offset)).right("OFFSET", 7, move |record| {
            number(Exact, record.offset as f64).styled_if(Some(record.offset) == wanted, WARN)
        });
    if wanted.is_none() {
        table = table.largest_first();
    }
    table
        .right("TIME", 8, |record| {
            number(Clock, (record.time_ms >= 0).then(|| data.local(record.time_ms)))
        })
        .right("SIZE", 7, |record| {
            number(Bytes, record.value.as_ref().map(|value| value.length as f64))
        })
        .left("KEY", 6, |record| start(&record.key).styled(ACCENT))
        .left("VALUE", 10, |record| start(&record.value))
        .facts(|record| record_facts(data, record))
        .or_else(match error {
            Some(error) => format!("Cannot read records: {error}. Trying again…"),
            None => "No records yet. They show here as they arrive.".into(),
        })
}

fn record_facts(data: &Data, record: &Record) -> Facts {
    let show = |field: Option<&Excerpt>| match field {
        None => "(null)".into(),
        Some(Excerpt { start, length }) if start.len() < *length => {
            format!("{}… ({} more bytes)", safe(start), length - start.len())
        }
        Some(whole) => safe(&whole.start),
    };
    let time = match record.time_ms {
        ..0 => "no timestamp".into(),
        ms => Date.show(data.local(ms)),
    };
    let mut facts =
        vec![("Offset", format!("{}, {time}", record.offset)), ("Key", show(record.key.as_ref()))];
    let header = |(name, value): &(Excerpt, Option<Excerpt>)| {
        ("Header", format!("{}: {}", show(Some(name)), show(value.as_ref())))
    };
    facts.extend(record.headers.iter().map(header));
    facts.push(("Value", show(record.value.as_ref())));
    facts
}
