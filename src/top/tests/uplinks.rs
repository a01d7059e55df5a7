//! A node with an uplink.

use jiff::tz::{TimeZone, offset};
use ratatui::layout::Size;

use super::fixture::{Rig, status};
use crate::node::status::{HeldPartition, LinkState, UplinkStatus};
use crate::top::data::Data;
use crate::top::state::App;

#[test]
fn an_uplink_shows_its_backlog_and_what_holds_it() {
    let (mut status, cause) = (status(""), "the record at offset 7 is too large\x1b[2J");
    let held = HeldPartition {
        topic: "video".into(),
        partition: 2,
        cause: cause.into(),
        is_refused: true,
        is_local: false,
        refused_offset: Some(7),
        refused_records: 1,
        since_ms: status.time_ms,
    };
    status.uplinks = vec![UplinkStatus {
        name: "central".into(),
        bootstrap: "kafka.example:9092".into(),
        state: LinkState::Up,
        backlog_records: 9000,
        backlog_bytes: 48_000_000,
        backlog_seconds: 7500.0,
        drain_seconds: Some(96.0),
        out_rate: 500_000.0,
        last_error: Some(cause.into()),
        last_error_ms: Some(status.time_ms),
        held_partitions: 1,
        held: vec![held],
        ..UplinkStatus::default()
    }];
    let mut rig = Rig::new(status, 80, 24);
    insta::assert_snapshot!("overview", rig.screen());
    insta::assert_snapshot!("topics", rig.press("4→").screen());
}

#[test]
fn its_times_of_day_are_local() {
    let (mut status, noon_ms) = (status(""), 1_800_014_400_000);
    status.uplinks = vec![UplinkStatus {
        last_error: Some("no route".into()),
        last_error_ms: Some(noon_ms),
        lost_ms: Some(noon_ms + 60_000),
        ..UplinkStatus::default()
    }];
    let mut rig = Rig::new(status, 120, 40);
    rig.app = App::new(Data::new(TimeZone::fixed(offset(2))), Size::new(120, 40));
    let screen = rig.poll().press("4→").screen();
    assert!(screen.contains("14:00:00 no route") && screen.contains(" 14:01:00"), "{screen}");
}
