//! Disks: the kernel's figures beside our own, and the space that is left.

use ratatui::style::Color;

use crate::broker::DiskState;
use crate::node::status::{DiskRates, DiskStatus, KernelRates, Sample};
use crate::text::counted;
use crate::top::data::Data;
use crate::top::format::{Unit::*, share};
use crate::top::look::*;
use crate::top::table::{Facts, Table, meter, number, text};
use crate::top::widgets::chart::Card;

const FULL_SOON_S: u64 = 24 * 3600;

pub fn table<'a>(data: &'a Data) -> Table<'a> {
    let rates = |disk: &DiskStatus| data.history.last()?.rates_of(disk);
    let kernel = move |disk: &DiskStatus| rates(disk)?.kernel.as_ref();
    let if_open = |disk: &DiskStatus, figure: u64| disk.state.is_open().then_some(figure as f64);
    let mut table = Table::of("Disks", &data.status.disks, |disk| (&disk.path, 0));
    if data.status.disks.len() > 1 {
        table = table.right("#", 2, |disk| number(Exact, disk.number.map(|number| number as f64)));
    }
    table
        .left("PATH", 12, |disk| text(&disk.path))
        .left("DEVICE", 7, |disk| text(disk.device.as_deref().unwrap_or("-")))
        .left("STATE", 8, |disk| {
            text(disk.condition()).styled(match disk.state {
                DiskState::Online if !disk.full => GOOD,
                DiskState::Draining | DiskState::Unused => WARN,
                _ => BAD,
            })
        })
        .right("USED", 13, |disk| match disk.state.is_open() {
            true => {
                meter(share(disk.total_bytes.saturating_sub(disk.free_bytes), disk.total_bytes))
            }
            false => number(Percent, None),
        })
        .right("ROOM", 8, move |disk| number(Bytes, if_open(disk, disk.room_bytes)))
        .right("FULL IN", 7, |disk| {
            let is_soon = disk.full_in_s.is_some_and(|seconds| seconds < FULL_SOON_S);
            number(Seconds, disk.full_in_s.map(|seconds| seconds as f64)).styled_if(is_soon, WARN)
        })
        .right("IOPS", 5, move |disk| number(Count, kernel(disk).map(operations)))
        .right("BUSY", 5, move |disk| number(Percent, kernel(disk).map(|rates| rates.busy_percent)))
        .optional()
        .right("OUR WRITES", 11, move |disk| {
            number(Rate, rates(disk).map(|rates| rates.own_writes))
        })
        .optional()
        .right("SYNC P99", 9, move |disk| number(Micros, if_open(disk, disk.sync.p99_us)))
        .optional()
        .facts(move |disk| {
            let mut facts = Facts::from_iter(disk.trouble.clone().map(|why| ("Trouble", why)));
            facts.extend((data.status.disks.len() > 1).then(|| ("Copies", copies(disk))));
            if disk.state.is_open() {
                facts.extend(figures(disk, rates(disk), data.status.dropped_bytes()));
            }
            facts
        })
        .or_else("No disks.")
}

fn copies(disk: &DiskStatus) -> String {
    let DiskStatus { copies_in_sync, copies_arriving, copies_leaving, sole_copies, .. } = disk;
    format!(
        "{copies_in_sync} in sync ({sole_copies} with no other), {copies_arriving} arriving, {copies_leaving} leaving"
    )
}

fn operations(rates: &KernelRates) -> f64 {
    rates.reads + rates.writes
}

fn figures(disk: &DiskStatus, rates: Option<&DiskRates>, dropped_bytes: u64) -> Facts {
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
fn sum(sample: &Sample, disk: Option<&DiskStatus>, figure: impl Fn(&DiskRates) -> f64) -> f64 {
    match disk {
        Some(disk) => sample.rates_of(disk).map_or(0.0, figure),
        None => sample.disks.iter().fold(0.0, |sum, rates| sum + figure(rates)),
    }
}

fn latest(data: &Data, disk: Option<&DiskStatus>, figure: impl Fn(&DiskRates) -> f64) -> f64 {
    data.history.last().map_or(0.0, |sample| sum(sample, disk, figure))
}

fn has_device(data: &Data, disk: Option<&DiskStatus>) -> bool {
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
pub fn cards(data: &Data, disk: &DiskStatus) -> [Vec<Card>; 2] {
    let disk = Some(disk);
    let own = |title, colour, unit, figure: fn(&DiskRates) -> f64| {
        Card::new(title, colour, unit, data.series(|sample| sum(sample, disk, figure)))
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
        own("Our writes", Color::Green, Rate, |rates| rates.own_writes),
        own("Our bytes", Color::Green, ByteRate, |rates| rates.own_bytes),
        own("Sync median", Color::LightRed, Micros, |rates| rates.sync.p50_us as f64),
        own("Sync p99", Color::LightRed, Micros, |rates| rates.sync.p99_us as f64),
    ];
    [device, ours]
}
