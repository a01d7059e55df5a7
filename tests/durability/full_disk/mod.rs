//! Running out of space: of the budget in the config file here, and of a real disk in `ext4`.

mod ext4;
mod rider;
mod site;

use std::fs;

use crate::common::*;
use crate::events;
use rider::Rider;
use site::Site;

const BUDGET: usize = 64 << 20;

fn with_budget() -> Builder {
    Broker::builder().config(format!("[storage]\nmax_size = {BUDGET}"))
}

/// Fills it three times, and makes room in another way each time.
fn fill_by_producing(builder: Builder, capacity: usize) {
    let mut site = Site::start(builder);
    let [deleted, cut, expired] =
        ["a", "b", "c"].map(|name| site.ballast(name, capacity / 5).topic);
    site.write_until_refused();
    site.check_all_but_writes();
    for end in [Broker::kill, Broker::stop] {
        site.restart(end, || ());
        site.write_until_refused();
        site.check_all_but_writes();
    }
    site.delete_topic(&deleted);
    site.await_writes();

    site.write_until_refused();
    site.c.delete_before(&cut, 0, LATEST);
    site.await_writes();

    site.write_until_refused();
    site.c.change_setting(&expired, "retention.ms", "1");
    site.await_writes();
    assert!((capacity / 2..capacity).contains(&site.written()), "{} fit", site.written());
}

fn drop_oldest(builder: Builder, capacity: usize, segment_bytes: &str) {
    let mut site = Site::start(builder);
    let neighbour = site.ballast("neighbour", capacity / 4);
    let settings = [("weirlog.disk.full", "drop_oldest"), ("segment.bytes", segment_bytes)];
    let topic = site.c.create_topic("telemetry", 1, &settings);
    let mut telemetry = Rider::new(&mut site.c, &topic, 0);
    for written in [capacity, 2 * capacity] {
        while telemetry.acknowledged_bytes < written {
            wait_for(|| telemetry.push(&mut site.c));
        }
        assert_ne!(events(&site.broker, "dropped"), [""; 0]);
        site.restart(Broker::kill, || ());
    }
    // With room to spare, nothing is dropped under the reader.
    neighbour.verify(&mut site.c, 0);
    site.delete_topic(&neighbour.topic);
    site.await_writes();
    let start = site.c.log_start(&topic, 0);
    assert!(start > 0);
    telemetry.verify(&mut site.c, start);
}

#[test]
fn a_spent_budget_stops_only_writes_and_they_resume_by_themselves() {
    fill_by_producing(with_budget(), BUDGET);
}

#[test]
fn a_topic_that_drops_its_oldest_keeps_taking_writes_and_its_neighbour_loses_nothing() {
    drop_oldest(with_budget(), BUDGET, "4194304");
}

#[test]
fn so_does_one_whose_only_segment_is_the_active_one() {
    drop_oldest(with_budget(), BUDGET, "1073741824");
}

#[test]
fn too_little_free_space_stops_only_writes() {
    let mut site = Site::start(Broker::builder().config(""));
    let keep_free = |site: &Site, size: &str| {
        fs::write(site.broker.config_path(), format!("[storage]\nkeep_free = {size:?}")).unwrap();
        site.broker.run(&["reload"]).unwrap();
    };
    site.await_writes();
    keep_free(&site, "1000TiB");
    site.write_until_refused();
    for end in [Broker::kill, Broker::stop] {
        site.check_all_but_writes();
        site.restart(end, || ());
        assert!(!site.push());
    }
    keep_free(&site, "4MiB");
    site.await_writes();
}
