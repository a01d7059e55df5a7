//! A node with three disks, of which one is missing and one is catching up.

use super::fixture::{Rig, copy, status};
use crate::broker::DiskState;
use crate::node::status::{CopiesStatus, CopyRun, CopyState, DiskStatus, Status};
use crate::stats::Counter;

fn degraded() -> Status {
    let mut status = status("");
    status.disks[0] = DiskStatus { copies_in_sync: 70, sole_copies: 3, ..status.disks[0].clone() };
    let missing = DiskStatus {
        number: Some(1),
        path: "/mnt/b/weirlog".into(),
        state: DiskState::Missing,
        trouble: Some("it has failed".into()),
        copies_arriving: 68,
        ..DiskStatus::default()
    };
    let new =
        DiskStatus { number: Some(2), path: "/mnt/c/weirlog".into(), ..status.disks[0].clone() };
    status.disks.extend([missing, new]);
    status.partitions[0]
        .copies
        .extend([copy(1, CopyState::Out, None), copy(2, CopyState::CatchingUp, Some(50_000))]);
    for topic in &mut status.topics {
        (topic.copies_asked, topic.copies_held, topic.under_replicated) = (3, 1, 1);
    }
    let (topic, to) = ("orders".into(), "/mnt/c/weirlog".into());
    status.copies = CopiesStatus {
        under_replicated: 3,
        offline: 1,
        offline_listed: vec![("sensors".into(), 2)],
        catching_up: 1,
        bytes_left: 54_000_000,
        listed: vec![CopyRun {
            topic,
            partition: 0,
            from: None,
            to,
            done_bytes: 36_000_000,
            total_bytes: 90_000_000,
        }],
        scrubs_left: 0,
    };
    status.counters.insert(Counter::MendedBytes.name().into(), 4096);
    status
}

#[test]
fn copies_show_on_the_pages_of_disks_topics_and_partitions() {
    for (name, keys) in [("disks", "2j"), ("topics", "4"), ("partitions", "4\n")] {
        insta::assert_snapshot!(name, Rig::new(degraded(), 80, 24).press(keys).screen());
    }
}

#[test]
fn a_broker_that_has_not_started_can_be_shown_on_every_page() {
    let Status { disks, advice, time_ms, .. } = degraded();
    let waiting =
        Status { waiting: Some("waiting".into()), disks, advice, time_ms, ..Status::default() };
    let mut rig = Rig::new(waiting, 80, 24);
    assert!(rig.press("345678").press("2").screen().contains("MISSING"));
}
