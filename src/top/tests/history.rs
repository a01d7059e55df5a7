//! How answers add up, and that what they add up to is bounded.

use jiff::tz::TimeZone;

use super::fixture::{NOW_MS, event, sample};
use crate::node::status::{Scope, Status};
use crate::stats::EventKind::{Damage, Refused};
use crate::top::data::{Data, EVENTS_KEPT, RECORDS_KEPT, SAMPLES_KEPT};
use crate::top::feed::Cursor;
use crate::top::tail::{Record, Target};

fn later() -> Scope {
    Scope { after_ms: 1, ..Scope::default() }
}

#[test]
fn samples_that_come_twice_count_once_and_a_full_answer_replaces_all() {
    let mut data = Data::new(TimeZone::UTC);
    let seconds = |range: std::ops::Range<i64>| Status {
        history: range.map(sample).collect(),
        ..Status::default()
    };
    data.take_status(later(), seconds(0..500));
    data.take_status(later(), seconds(499..700));
    assert_eq!((data.history.len(), data.history[0].time_ms), (SAMPLES_KEPT, sample(100).time_ms));
    data.take_status(Scope::default(), seconds(0..2));
    assert_eq!(data.history.len(), 2);
}

#[test]
fn a_repeated_event_moves_up_and_a_flood_leaves_other_kinds_alone() {
    let mut data = Data::new(TimeZone::UTC);
    let mut take = |events| data.take_status(later(), Status { events, ..Status::default() });
    take(vec![event(Damage, "old", 9, 1), event(Damage, "again", 8, 1)]);
    take((0..1000).map(|n| event(Refused, &n.to_string(), 5, 1)).collect());
    take(vec![event(Damage, "again", 0, 2)]);
    let last = data.events.last().unwrap();
    assert_eq!((last.message.as_str(), last.count), ("again", 2));
    assert_eq!((data.events.len(), data.events[0].message.as_str()), (EVENTS_KEPT + 2, "old"));
}

#[test]
fn the_cursor_starts_over_after_a_failure_a_restart_or_a_step_of_the_clock() {
    let at = |pid, time_ms| Some(Status { pid, time_ms, ..Status::default() });
    for (answer, after_ms) in [
        (at(7, NOW_MS + 1000), NOW_MS + 999),
        (None, 0),
        (at(8, NOW_MS + 1000), 0),
        (at(7, NOW_MS - 1000), 0),
    ] {
        let mut cursor = Cursor::default();
        cursor.advance(at(7, NOW_MS).as_ref());
        cursor.advance(answer.as_ref());
        assert_eq!(cursor.after_ms, after_ms);
    }
}

#[test]
fn only_the_latest_records_are_kept_each_once() {
    let mut data = Data::new(TimeZone::UTC);
    let target = Target { topic: "t".into(), partition: 0, from: None };
    let record =
        |offset| Record { offset, time_ms: 0, key: None, value: None, headers: Vec::new() };
    for first in (0..1000).step_by(50) {
        data.take_records(target.clone(), Ok((first..first + 100).map(record).collect()));
    }
    let offsets = data.records_of(&target).unwrap().kept.iter().map(|record| record.offset);
    assert!(offsets.eq(1050 - RECORDS_KEPT as i64..1050));
}
