//! Five minutes of the node, and how seconds and events add up to them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::node::status::{DiskStatus, GroupStatus, Sample, UplinkStatus};
use crate::stats::{Event, EventKind, Urgency};
use crate::text::clipped;

/// Of running time.
pub const POINT_SECONDS: u32 = 300;
const GROUPS_MAX: usize = 3;
const NAME_BYTES_MAX: usize = 80;
const EVENTS_PER_KIND_MAX: usize = 8;
const MESSAGE_BYTES_MAX: usize = 400;

/// Figures are the worst of any second, unless they say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Point {
    /// Points are in the order of this, whatever the clock did.
    pub serial: u64,
    pub end_ms: i64,
    pub clock_synchronised: bool,
    /// That the broker ran.
    pub seconds: u32,
    /// These five are sums.
    pub starts: u32,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub errors: u64,
    pub rebalances: u64,
    pub produce_p99_us: u64,
    pub lag_records: i64,
    pub lag_seconds: u64,
    /// Those that lagged most, the worst first.
    pub groups: Vec<GroupLag>,
    pub uplink_backlog_bytes: u64,
    pub disks: Vec<DiskFigures>,
    pub events: Vec<Event>,
    pub events_left_out: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupLag {
    pub id: String,
    pub records: i64,
    pub seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskFigures {
    pub number: usize,
    /// Its last state other than online.
    pub trouble: Option<String>,
    /// `None` if it was never open.
    pub room_bytes: Option<u64>,
    pub stored_bytes: u64,
    pub iops: u64,
    pub busy_percent: u8,
    pub sync_p99_us: u64,
}

fn raise<T: Ord + Copy>(peak: &mut T, value: T) {
    *peak = value.max(*peak);
}

impl Point {
    pub fn note_second(&mut self, sample: &Sample, disks: &[DiskStatus], uplinks: &[UplinkStatus]) {
        for (sum, rate) in [
            (&mut self.bytes_in, sample.bytes_in),
            (&mut self.bytes_out, sample.bytes_out),
            (&mut self.errors, sample.errors),
            (&mut self.rebalances, sample.rebalances as f64),
        ] {
            *sum = sum.saturating_add(rate.round() as u64);
        }
        raise(&mut self.produce_p99_us, sample.produce.p99_us);
        raise(&mut self.lag_records, sample.lag_records);
        raise(&mut self.lag_seconds, sample.lag_seconds as u64);
        raise(&mut self.uplink_backlog_bytes, uplinks.iter().map(|one| one.backlog_bytes).sum());
        for (number, disk) in disks.iter().filter_map(|disk| Some((disk.number?, disk))) {
            let known = self.disks.iter().position(|figures| figures.number == number);
            let place = known.unwrap_or_else(|| {
                self.disks.push(DiskFigures { number, ..DiskFigures::default() });
                self.disks.len() - 1
            });
            self.disks[place].note(disk, sample);
        }
    }

    pub fn note_groups<'a>(&mut self, groups: impl IntoIterator<Item = &'a GroupStatus>) {
        for group in groups.into_iter().filter(|group| group.lag_records > 0) {
            self.note_lag(&group.listing.id, group.lag_records, group.lag_seconds as u64);
        }
    }

    pub(super) fn note_lag(&mut self, id: &str, records: i64, seconds: u64) {
        let id = clipped(id, NAME_BYTES_MAX);
        match self.groups.iter_mut().find(|known| known.id == id) {
            Some(known) => {
                raise(&mut known.records, records);
                raise(&mut known.seconds, seconds);
            }
            None => self.groups.push(GroupLag { id: id.into(), records, seconds }),
        }
        self.groups.sort_by_key(|group| Reverse((group.seconds, group.records)));
        self.groups.truncate(GROUPS_MAX);
    }

    /// Returns whether the point had no such event yet.
    pub fn note_event(&mut self, mut event: Event) -> bool {
        event.message = clipped(&event.message, MESSAGE_BYTES_MAX).into();
        let of_kind = self.events.iter().filter(|known| known.kind == event.kind).count();
        let is_same =
            |known: &&mut Event| (known.kind, &known.message) == (event.kind, &event.message);
        if let Some(known) = self.events.iter_mut().find(is_same) {
            (known.count, known.time_ms) = (known.count.saturating_add(event.count), event.time_ms);
            return false;
        }
        match of_kind < EVENTS_PER_KIND_MAX {
            true => self.events.push(event),
            false => self.events_left_out = self.events_left_out.saturating_add(event.count),
        }
        true
    }

    /// Gives up the least telling event, so that a flood of one kind cannot push out another.
    /// Without events it gives up a disk. Returns whether there was anything to give up.
    pub(super) fn shrink(&mut self) -> bool {
        let mut counts = BTreeMap::<EventKind, usize>::new();
        let worth = |(place, event): (usize, &Event)| {
            let nth = counts.entry(event.kind).and_modify(|count| *count += 1).or_default();
            (Reverse(*nth), event.kind.urgency(), place)
        };
        let Some((.., place)) = self.events.iter().enumerate().map(worth).min() else {
            return self.disks.pop().is_some() || self.groups.pop().is_some();
        };
        self.events_left_out = self.events_left_out.saturating_add(self.events.remove(place).count);
        true
    }

    pub(super) fn shift(&mut self, by_ms: i64) {
        let times = self.events.iter_mut().map(|event| &mut event.time_ms);
        times.chain([&mut self.end_ms]).for_each(|time| *time = time.saturating_add(by_ms));
    }

    /// The first of the most urgent, unless all is routine.
    pub fn worst_event(&self) -> Option<&Event> {
        let worst = self.events.iter().min_by_key(|event| Reverse(event.kind.urgency()));
        worst.filter(|event| event.kind.urgency() > Urgency::Info)
    }
}

impl DiskFigures {
    fn note(&mut self, disk: &DiskStatus, sample: &Sample) {
        if disk.condition() != "online" {
            self.trouble = Some(disk.condition().into());
        }
        if disk.state.is_open() {
            self.room_bytes = Some(disk.room_bytes.min(self.room_bytes.unwrap_or(u64::MAX)));
            raise(&mut self.stored_bytes, disk.stored_bytes);
        }
        let Some(rates) = sample.rates_of(disk) else { return };
        let kernel = rates.kernel.as_ref();
        let iops = kernel.map_or(rates.own_writes, |kernel| kernel.reads + kernel.writes);
        raise(&mut self.iops, iops.round() as u64);
        raise(&mut self.busy_percent, kernel.map_or(0, |kernel| kernel.busy_percent as u8));
        raise(&mut self.sync_p99_us, rates.sync.p99_us);
    }
}

/// Tells which events have happened since it last looked, without going by the clock's order.
#[derive(Clone, Default)]
pub struct Fresh(HashMap<(EventKind, String), (u64, i64)>);

impl Fresh {
    /// Each comes with the count of its new occurrences.
    pub fn among(&mut self, mut events: Vec<Event>) -> Vec<Event> {
        let seen = std::mem::take(&mut self.0);
        events.retain_mut(|event| {
            let key = (event.kind, event.message.clone());
            let (count, time_ms) = seen.get(&key).copied().unwrap_or_default();
            self.0.insert(key, (event.count, event.time_ms));
            let is_new = event.count > count || event.time_ms != time_ms;
            event.count = event.count.saturating_sub(count).max(1);
            is_new
        });
        events
    }
}
