//! Scrolling back through the week.

use super::fixture::{NOW_MS, Rig, event, status};
use crate::node::history::{DiskFigures, GroupLag, Point};
use crate::stats::EventKind;

/// The box was off for two hours a day ago, and its clock began at 1970 before that.
pub fn points(mark: &str) -> Vec<Point> {
    let point = |serial: u64| {
        let back = 2015 - serial as i64;
        let end_ms = NOW_MS - back * 300_000 - if back > 288 { 7_200_000 } else { 0 };
        let lag_records = (serial % 100 * 50) as i64;
        Point {
            serial,
            end_ms: if serial == 1000 { 300_000 } else { end_ms },
            seconds: 300,
            starts: u32::from(back == 288),
            bytes_in: 3_000_000,
            rebalances: u64::from(serial.is_multiple_of(40)),
            lag_records,
            groups: vec![GroupLag {
                id: format!("billing{mark}"),
                records: lag_records,
                seconds: 9,
            }],
            disks: vec![DiskFigures {
                room_bytes: Some(back as u64 * 1_000_000),
                ..Default::default()
            }],
            events: Vec::from_iter((serial == 500).then(|| event(EventKind::Damage, "rot", 0, 1))),
            ..Point::default()
        }
    };
    (0..2016).map(point).collect()
}

#[test]
fn rows_and_charts_scroll_back_together() {
    let mut rig = Rig::new(status(""), 80, 24);
    let screen = rig.press("w[[[[").screen();
    assert!(rig.selected_row().contains("started after 2h00m"), "{screen}");
    assert_eq!(screen.matches("288 MB").count(), 3, "in a chart, its row and its facts: {screen}");
    assert!(rig.press("]").selected_row().contains("216 MB"));
    assert!(rig.press("G").selected_row().contains("2.02 GB"));
    assert!(rig.press("/went back\n").selected_row().contains("1970-01-01 00:05"));
    assert!(rig.press("\x1b→").selected_row().contains("rot") && rig.screen().contains("1.51 GB"));
    assert!(rig.press("\x1b").screen().contains("Needs attention"));
}
