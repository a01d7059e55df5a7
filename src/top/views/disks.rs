//! Disks: the kernel's figures beside our own, and the space that is left.

use ratatui::style::Color;

use super::overview::latency;
use crate::node::status::{DiskRates, DiskStatus, KernelRates, Sample};
use crate::top::data::Data;
use crate::top::format::{Unit::*, counted, share};
use crate::top::look::*;
use crate::top::table::{Facts, Table, meter, number, text};
use crate::top::widgets::chart::Card;

const FULL_SOON_S: u64 = 24 * 3600;

pub fn table(data: &Data) -> Table<'_> {
    let rates = |index: usize| data.history.last()?.disks.get(index);
    let kernel = move |index| rates(index)?.kernel.as_ref();
    Table::of("Disks", data.status.disks.iter().enumerate(), |(_, disk)| (&disk.path, 0))
        .left("PATH", 12, |(_, disk)| text(&disk.path))
        .left("DEVICE", 7, |(_, disk)| text(disk.device.as_deref().unwrap_or("-")))
        .left("STATE", 6, |(_, disk)| match (disk.failed, disk.full) {
            (true, _) => text("FAILED").styled(BAD),
            (_, true) => text("FULL").styled(BAD),
            _ => text("ok").styled(GOOD),
        })
        .right("USED", 13, |(_, disk)| {
            meter(share(disk.total_bytes.saturating_sub(disk.free_bytes), disk.total_bytes))
        })
        .right("ROOM", 8, |(_, disk)| number(Bytes, disk.room_bytes as f64))
        .right("FULL IN", 8, |(_, disk)| {
            let is_soon = disk.full_in_s.is_some_and(|seconds| seconds < FULL_SOON_S);
            number(Seconds, disk.full_in_s.map(|seconds| seconds as f64)).styled_if(is_soon, WARN)
        })
        .right("IOPS", 6, move |(index, _)| number(Count, kernel(index).map(operations)))
        .right("BUSY", 5, move |(index, _)| {
            number(Percent, kernel(index).map(|rates| rates.busy_percent))
        })
        .right("OUR WRITES", 11, move |(index, _)| {
            number(Rate, rates(index).map(|rates| rates.own_writes))
        })
        .optional()
        .right("SYNC P99", 9, |(_, disk)| number(Micros, disk.sync.p99_us as f64))
        .optional()
        .facts(move |(index, disk)| facts(disk, rates(index), data.status.dropped_bytes()))
        .or_else("No disks.")
}

fn operations(rates: &KernelRates) -> f64 {
    rates.reads + rates.writes
}

fn facts(disk: &DiskStatus, rates: Option<&DiskRates>, dropped_bytes: u64) -> Facts {
    let kernel = match rates.and_then(|rates| rates.kernel.as_ref()) {
        Some(kernel) => format!(
            "{} writes/s ({}), {} reads/s ({}), {} flushes/s",
            Count.show(kernel.writes),
            ByteRate.show(kernel.written_bytes),
            Count.show(kernel.reads),
            ByteRate.show(kernel.read_bytes),
            Count.show(kernel.flushes),
        ),
        None => "has no figures: this file system has no block device of its own".into(),
    };
    let own = format!(
        "{} writes/s ({}), {} open, {} mapped",
        Count.show(rates.map_or(0.0, |rates| rates.own_writes)),
        ByteRate.show(rates.map_or(0.0, |rates| rates.own_bytes)),
        counted(disk.open_segments, "segment"),
        disk.mapped_indexes,
    );
    let file_system = disk.file_system.as_deref().unwrap_or("unknown");
    let [free, total, room, dropped] =
        [disk.free_bytes, disk.total_bytes, disk.room_bytes, dropped_bytes]
            .map(|bytes| Bytes.show(bytes as f64));
    let space = format!("{free} free in {total} of {file_system} at {}", disk.path);
    let budget = format!("{room} until producers are refused; {dropped} dropped for room");
    vec![("Kernel", kernel), ("weirlog", own), ("Space", space), ("Budget", budget)]
}

/// A sample's figure for one disk, or its sum over all.
fn sum(sample: &Sample, disk: Option<usize>, figure: impl Fn(&DiskRates) -> f64) -> f64 {
    let chosen =
        sample.disks.iter().enumerate().filter(|(index, _)| disk.is_none_or(|disk| disk == *index));
    chosen.fold(0.0, |sum, (_, rates)| sum + figure(rates))
}

fn latest(data: &Data, disk: Option<usize>, figure: impl Fn(&DiskRates) -> f64) -> f64 {
    data.history.last().map_or(0.0, |sample| sum(sample, disk, figure))
}

fn has_device(data: &Data, disk: Option<usize>) -> bool {
    latest(data, disk, |rates| f64::from(rates.kernel.is_some())) > 0.0
}

/// The kernel's count where there is one, and else our own.
pub fn iops(data: &Data) -> Card {
    let figure = |rates: &DiskRates| rates.kernel.as_ref().map_or(rates.own_writes, operations);
    let own = Rate.show(latest(data, None, |rates| rates.own_writes));
    let note =
        if has_device(data, None) { format!("weirlog {own}") } else { "our writes only".into() };
    Card::new("Disk IOPS", Color::LightBlue, Rate, data.series(|sample| sum(sample, None, figure)))
        .note(note)
}

/// Two rows of charts for one disk.
pub fn cards(data: &Data, disk: usize) -> [Vec<Card>; 2] {
    let disk = Some(disk);
    let own = |title, unit, figure: fn(&DiskRates) -> f64| {
        Card::new(title, Color::Green, unit, data.series(|sample| sum(sample, disk, figure)))
    };
    let kernel = |title, colour, unit, figure: fn(&KernelRates) -> f64| {
        let figure = |rates: &DiskRates| rates.kernel.as_ref().map_or(0.0, figure);
        match has_device(data, disk) {
            true => Card::new(title, colour, unit, data.series(|sample| sum(sample, disk, figure))),
            false => Card::new(title, colour, unit, Vec::new()).note("no block device"),
        }
    };
    let device = vec![
        kernel("Device IOPS", Color::LightBlue, Rate, operations),
        kernel("Device bytes", Color::LightBlue, ByteRate, |rates| {
            rates.read_bytes + rates.written_bytes
        }),
        kernel("Utilisation", Color::Yellow, Percent, |rates| rates.busy_percent).up_to(100.0),
        kernel("Queue depth", Color::Magenta, Count, |rates| rates.queue_depth),
    ];
    let ours = vec![
        own("Our writes", Rate, |rates| rates.own_writes),
        own("Our bytes", ByteRate, |rates| rates.own_bytes),
        Card::new(
            "Sync median",
            Color::LightRed,
            Micros,
            data.series(|sample| sample.sync.p50_us as f64),
        ),
        latency(data, "Sync p99", |sample| sample.sync).note(""),
    ];
    [device, ours]
}
