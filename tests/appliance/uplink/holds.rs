//! What has not gone is kept, or else counted.

use std::fs;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

use super::wire::Fault;
use super::*;
use crate::metrics::{CONFIG, Endpoint};

#[test]
fn retention_deletion_and_compaction_wait_for_the_uplink_even_across_a_start() {
    let centre = Centre::start();
    centre.wire.cut();
    let mut site = centre.site("");
    let mut c = site.connect();
    let brief = c.create_topic("t", 1, &[("retention.ms", "1")]);
    let settings =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("delete.retention.ms", "0")];
    let keyed = c.create_topic("t-keyed", 1, &settings);
    write(&site, &brief, "a b");
    c.produce(&keyed, 0, pairs("k=1 k=2 k"));
    site.kill();
    site.restart();
    let mut c = site.connect();
    c.await_cleanup();
    assert!(
        site.run(&["topic", "compact", "t-keyed"]).unwrap().contains("an uplink has not forwarded")
    );
    let refused = c.call(2, &delete_records_request(&brief, &[(0, 1)]));
    assert_eq!(refused.topics[0].partitions[0].error_code, ResponseError::PolicyViolation.code());
    assert_eq!(c.log_start(&brief, 0), 0);

    centre.mend();
    site.run(&["reload"]).unwrap();
    centre.await_values(&site, "t", "a b");
    assert_eq!(centre.values("t-keyed"), "1 2 -");
    wait_for(|| c.log_start(&brief, 0) == 2 && !c.listing(&keyed, 0).contains('='));

    centre.wire.cut();
    write(&site, &brief, "c");
    site.reload_with(String::new()).unwrap();
    wait_for(|| c.log_start(&brief, 0) == 3);
    assert!(site.run(&["uplink", "status"]).unwrap().contains("There is no uplink"));
}

#[test]
fn what_a_full_disk_or_a_deletion_takes_is_counted_and_shown() {
    let centre = Centre::start();
    centre.wire.cut();
    let mut site = centre.site(&format!("{CONFIG}[storage]\nmax_size = '4MiB'"));
    let mut c = site.connect();
    let (ring, doomed) = (
        c.create_topic("t", 1, &[("weirlog.disk.full", "drop_oldest")]),
        c.create_topic("t2", 1, &[]),
    );
    write(&site, &doomed, "a b c");
    command(&site, "topic delete t2 --yes");
    let records = batch(&[[7; 100_000]]);
    for _ in 0..50 {
        wait_for(|| c.try_produce(&ring, 0, records.clone()).error_code == 0);
    }
    let behind = status_when(&site, |status| {
        status.lost_records > 3 && status.lost_records + status.backlog_records == 53
    });
    assert_eq!(behind.backlog_bytes, behind.backlog_records * records.len() as u64);
    assert!(behind.backlog_seconds > 0.0 && behind.drain_seconds.is_none());
    await_log(&site, "3 record(s) of t2 will never go, as the topic was deleted");
    await_log(&site, "of t will never go, as the disk was nearly full");

    site.restart();
    centre.mend();
    let (lost, arrived) = (drained(&site).lost_records, committed(&centre.broker, "t", 0).len());
    assert_eq!(lost + arrived as u64, 53);
    let all = Endpoint::of(&site).scrape_when(r#"uplink_backlog_bytes{uplink="default"}"#, 0.0);
    assert_eq!(all[r#"uplink_lost_records_total{uplink="default"}"#], lost as f64);
    assert!(site.run(&["uplink", "status"]).unwrap().contains(&format!("LOST {lost} records")));
    let summary = site.run(&["status"]).unwrap();
    assert!(
        summary.contains("uplink default has lost") && summary.contains("uplinks    default to"),
        "{summary}"
    );
}

/// It is stopped, and has `a`, two damaged records and `d`.
fn damaged_site(centre: &Centre) -> Broker {
    centre.wire.cut();
    let mut site = centre.site("");
    let topic = site.connect().create_topic("t", 1, &[]);
    write(&site, &topic, "a");
    site.connect().produce(&topic, 0, batch(&["b", "c"]));
    write(&site, &topic, "d");
    site.stop();
    let path = site.files_of(&topic, 0, "log").remove(0);
    let mut bytes = fs::read(&path).unwrap();
    bytes[batch(&["a"]).len() + record::HEADER_LEN] ^= 1;
    fs::write(path, bytes).unwrap();
    centre.mend();
    site
}

#[test]
fn all_before_damage_goes_and_a_skip_passes_and_counts_it() {
    let centre = Centre::start();
    let mut site = damaged_site(&centre);
    site.restart();
    let held = status_when(&site, |status| status.held_partitions == 1).held.remove(0);
    assert_eq!((held.refused_offset, held.refused_records, held.is_local), (Some(1), 2, true));
    assert_eq!(centre.values("t"), "a");
    // Upstream's position is then one that the log cannot bear out.
    centre.wire.arm(Fault::Reply(ApiKey::EndTxn));
    assert!(site.run(&["uplink", "skip", "t", "0", "--yes"]).unwrap().contains("2 records"));
    centre.await_values(&site, "t", "a d");
    let status = status(&site);
    assert_eq!((status.lost_records, status.twin_ms), (2, None));
}

#[test]
fn what_a_repair_gives_up_is_counted_once() {
    let centre = Centre::start();
    let mut site = damaged_site(&centre);
    let mut repair = std::process::Command::new(env!("CARGO_BIN_EXE_weirlog"));
    assert!(
        repair.args(["verify", "--repair"]).arg(site.data_dir()).output().unwrap().status.success()
    );
    site.restart();
    centre.await_values(&site, "t", "a d");
    await_log(&site, "offsets 1 to 2 of t-0 will never go, as a repair");
    site.restart();
    assert_eq!(drained(&site).lost_records, 2);
}

#[test]
fn a_topic_that_is_deleted_while_its_disk_is_missing_counts_as_a_loss() {
    let (centre, disks) = (Centre::start(), Disks::new());
    centre.wire.cut();
    let mut site = disks.broker("abc", &centre.uplink("")).start();
    write(&site, &site.connect().create_topic("t", 1, &[("weirlog.disks", "c")]), "a");
    site.stop();
    disks.unmount("c");
    site.restart();
    command(&site, "topic delete t --yes");
    site.kill();
    site.restart();
    let shown = site.run(&["uplink", "status"]).unwrap();
    assert!(shown.contains("LOST 0 records and any backlog in 1 unreadable"), "{shown}");
}
