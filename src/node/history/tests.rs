//! Weeks of a node, by a clock of the test's own and on the simulated disk.

use std::path::Path;

use super::point::{Fresh, POINT_SECONDS, Point};
use super::recorder::{Now, Recorder};
use super::ring::{FILE_NAME, Ring, SLOT_BYTES, SLOTS, seal, unseal};
use crate::disk::sim::{Image, SimulatedDisk};
use crate::log::Wall;
use crate::node::status::{DiskStatus, Sample};
use crate::stats::{Event, EventKind};

const EPOCH_MS: i64 = 1_800_000_000_000;
const POINT_MS: i64 = POINT_SECONDS as i64 * 1000;

fn now(steady_ms: i64, lead_ms: i64, synchronised: bool) -> Now {
    Now { steady_ms, wall: Wall { ms: steady_ms + lead_ms, synchronised } }
}

fn event(kind: EventKind, message: impl ToString, time_ms: i64) -> Event {
    Event { kind, message: message.to_string(), time_ms, count: 1 }
}

fn noise(rng: &mut fastrand::Rng) -> String {
    (0..600).map(|_| rng.char(..)).collect()
}

fn ring_of(serials: impl IntoIterator<Item = u64>) -> Ring {
    let mut ring = Ring::default();
    serials.into_iter().for_each(|serial| ring.put(&Point { serial, ..Point::default() }));
    ring
}

#[test]
fn over_a_week_stays_in_a_bounded_file_with_one_write_for_each_point() {
    let mut recorder = Recorder::new(Ring::default(), now(0, EPOCH_MS, true));
    let minutes = 1..=9 * 24 * 60;
    let writes = minutes.filter(|n| recorder.advance(now(n * 60_000, EPOCH_MS, true), Vec::new()));
    assert_eq!(writes.count(), 9 * 288);
    let disk = SimulatedDisk::new(Image::default(), 0);
    disk.state().keeps_no_history = true;
    recorder.to_write().write(&Ring::default(), &*disk).unwrap();
    let points = Ring::read(&*disk).unwrap().points();
    assert_eq!(points.len() as u64, SLOTS);
    assert!(points.is_sorted_by_key(|point| point.end_ms));
    assert!(points[points.len() - 1].end_ms - points[0].end_ms > 7 * 86_400_000);
    assert!(SLOTS as usize * SLOT_BYTES < 5 << 20);
}

#[test]
fn any_number_of_groups_disks_and_events_fit_a_slot_and_the_worst_stay() {
    let (mut rng, mut point) = (fastrand::Rng::with_seed(1), Point::default());
    (0..20_000).for_each(|n| point.note_lag(&format!("g{n}"), n, n as u64 % 9000));
    let disk = |number| DiskStatus { number: Some(number), ..DiskStatus::default() };
    point.note_second(&Sample::default(), &Vec::from_iter((0..32).map(disk)), &[]);
    (0..200).for_each(|_| _ = point.note_event(event(EventKind::Refused, noise(&mut rng), 0)));
    point.note_event(event(EventKind::Damage, "a flipped bit", 0));
    let sealed = seal(&point);
    let kept = unseal(&sealed).unwrap();
    assert!(sealed.len() <= SLOT_BYTES);
    assert_eq!((&*kept.groups[0].id, kept.groups.len(), kept.disks.len()), ("g17999", 3, 32));
    assert_eq!(kept.worst_event().unwrap().message, "a flipped bit");
    assert_eq!(kept.events.len() as u64 + kept.events_left_out, 201);
}

#[test]
fn a_power_cut_or_a_flipped_bit_costs_at_most_one_point() {
    let (before, mut after) = (ring_of(0..5), ring_of(0..5));
    let mut rng = fastrand::Rng::with_seed(2);
    let events = Vec::from_iter((0..2).map(|_| event(EventKind::Node, noise(&mut rng), 0)));
    after.put(&Point { serial: 4, events, ..Point::default() });
    let disk = SimulatedDisk::new(Image::default(), 0);
    before.write(&Ring::default(), &*disk).unwrap();
    let first = disk.state().history.len();
    after.write(&before, &*disk).unwrap();
    let images = disk.state().history.split_off(first);
    let read = |image| Ring::read(&*SimulatedDisk::new(image, 0)).unwrap();
    for image in images.iter().cycle().take(100) {
        assert_eq!(read(image.cut_power(&mut rng)).points()[..4], before.points()[..4]);
    }
    let mut last = images[images.len() - 1].cut_power(&mut rng);
    assert!(read(last.clone()) == after);
    last.damage(Path::new(FILE_NAME), |bytes| bytes[SLOT_BYTES + 30] ^= 1);
    let mut damaged = read(last);
    assert_eq!(damaged.points().len(), 4);
    damaged.merge(&before);
    assert!(damaged == after, "another disk's copy fills the gap");
}

#[test]
fn restarts_in_a_loop_take_no_more_room_than_the_time_that_they_ran() {
    let mut ring = ring_of(0..10);
    for run in 0..100 {
        let lead_ms = EPOCH_MS + run * 11_000;
        let mut recorder = Recorder::new(ring, now(0, lead_ms, true));
        let recovery = event(EventKind::Recovery, run, lead_ms);
        assert!(recorder.advance(now(6000, lead_ms, true), vec![recovery]));
        ring = recorder.to_write();
    }
    assert_eq!(Vec::from_iter(ring.points()[10..].iter().map(|point| point.starts)), [50, 50]);
}

#[test]
fn errors_hurry_only_one_write_in_each_point() {
    let mut recorder = Recorder::new(Ring::default(), now(0, EPOCH_MS, true));
    let mut second = |n: i64| {
        recorder.advance(now(n * 1000, EPOCH_MS, true), vec![event(EventKind::Damage, n, 0)])
    };
    assert_eq!(Vec::from_iter((1..=600).filter(|&n| second(n))), [1, 300, 301, 600]);
}

#[test]
fn a_step_of_the_clock_loses_nothing_and_a_synchronised_one_mends_the_dates() {
    let mut recorder = Recorder::new(Ring::default(), now(0, 0, false));
    recorder.advance(now(POINT_MS, 0, false), vec![event(EventKind::Topic, "t", POINT_MS)]);
    recorder.advance(now(2 * POINT_MS, 10 * EPOCH_MS, false), Vec::new());
    recorder.advance(now(3 * POINT_MS, EPOCH_MS, false), Vec::new());
    let ends = |ring: Ring| Vec::from_iter(ring.points().iter().map(|point| point.end_ms));
    assert_eq!(ends(recorder.to_write()).len(), 3);
    recorder.advance(now(4 * POINT_MS, EPOCH_MS, true), Vec::new());
    assert_eq!(ends(recorder.to_write()), [1, 2, 3, 4].map(|n| EPOCH_MS + n * POINT_MS));
    let points = recorder.ring().points();
    assert_eq!(points[0].events[0].time_ms, EPOCH_MS + POINT_MS);
    assert!(points[2].events[0].message.contains("stepped by -"));

    let without_battery = Recorder::new(recorder.to_write(), now(0, 0, false));
    assert_eq!(ends(without_battery.ring())[3..], [EPOCH_MS + 4 * POINT_MS, 0]);
}

#[test]
fn an_event_is_fresh_once_even_if_its_time_goes_back() {
    let mut fresh = Fresh::default();
    let mut look = |count, time_ms| {
        let found = fresh.among(vec![Event { count, ..event(EventKind::Lost, "x", time_ms) }]);
        found.first().map(|event| event.count)
    };
    assert_eq!([look(2, 9), look(2, 9), look(5, 1)], [Some(2), None, Some(3)]);
}
