//! The status topic, as the other end hears it.

use kafka_protocol::messages::DeleteTopicsRequest;
use serde_json::Value;

use super::*;

const TOPIC: &str = "weirlog-status";

fn reports(broker: &Broker, topic: &str) -> Vec<Value> {
    wait_for(|| command(broker, "topic list").contains(topic));
    let parse = |one: &Read| {
        assert_eq!(one.key.as_deref(), Some("plant 7".as_bytes()));
        serde_json::from_slice(one.value.as_ref().unwrap()).unwrap()
    };
    committed(broker, topic, 0).iter().map(parse).collect()
}

fn await_alert(centre: &Centre, topic: &str, code: &str) -> Value {
    let has_it = |report: &Value| {
        report["alerts"].as_array().unwrap().iter().any(|alert| alert["code"] == code)
    };
    wait_for_some(|| reports(&centre.broker, topic).into_iter().find(has_it))
}

#[test]
fn a_full_disk_is_heard_of_ahead_of_the_backlog_that_fills_it() {
    let centre = Centre::start();
    centre.wire.cut();
    let keys = "prefix = 'p.'\npriority = 't'\nrate = '16KiB'\n[storage]\nmax_size = '4MiB'\n";
    let site = centre.site(keys);
    let mut c = site.connect();
    let (topic, records) = (c.create_topic("t", 1, &[]), batch(&[[7; 1000]; 8]));
    wait_for(|| (0..50).any(|_| c.try_produce(&topic, 0, records.clone()).error_code != 0));
    assert!(!command(&site, "topic list").contains(TOPIC), "it is off by default");

    centre.mend();
    let status = "[status]\nsite = 'plant 7'\ninterval = '1s'";
    site.reload_with(centre.uplink(&format!("{keys}{status}"))).unwrap();
    let report = await_alert(&centre, "p.weirlog-status", "disk_full");
    assert_eq!([&report["condition"], &report["disks"][0]["state"]], ["critical", "full"]);
    let later = |one: &Value| one["time_ms"].as_i64() > report["time_ms"].as_i64();
    wait_for(|| reports(&centre.broker, "p.weirlog-status").iter().any(later));
    assert!(super::status(&site).backlog_bytes > 2 << 20);
    assert_ne!(c.try_produce(&Topic::named(TOPIC), 0, records).error_code, 0);
}

#[test]
fn old_reports_make_way_during_an_outage_and_an_alert_does_not_wait_for_the_interval() {
    let centre = Centre::start();
    let site = centre.site("[status]\nsite = 'plant 7'\ninterval = '24h'");
    wait_for(|| !reports(&centre.broker, TOPIC).is_empty());
    drained(&site);
    centre.wire.cut();
    let (mut c, topic) = (site.connect(), Topic::named(TOPIC));
    // These stand for the reports of days.
    let mut builder = record::Builder::new(record::Codec::None);
    builder.push(
        now_ms(),
        Some(b"plant 7"),
        Some(format!("{:60000}", r#"{"alerts":[]}"#).as_bytes()),
        &[],
    );
    let old = builder.finish();
    (0..20).for_each(|_| _ = c.produce(&topic, 0, old.clone()));
    wait_for(|| c.log_start(&topic, 0) > 10);

    centre.mend();
    site.reload_with("shards = 'many'".into()).unwrap_err();
    await_alert(&centre, TOPIC, "config_not_applied");
    assert_eq!(drained(&site).lost_records, 0);
    assert!(!site.stderr().contains("no longer here"));
}

#[test]
fn a_topic_that_was_there_before_loses_nothing_by_being_named() {
    let centre = Centre::start();
    centre.wire.cut();
    let site = centre.site("");
    let mut c = site.connect();
    let topic = c.create_topic("t", 1, &[("retention.ms", "1")]);
    write(&site, &topic, "a");
    site.reload_with(centre.uplink("[status]\nsite = 's'\ntopic = 't'")).unwrap();
    await_log(&site, "the status topic t can grow without bound");
    c.await_cleanup();
    assert_eq!(c.log_start(&topic, 0), 0);
}

#[test]
fn a_report_that_cannot_be_written_is_tried_again_soon_with_its_events() {
    let limit = "[limits]\npartitions = 1\n";
    let site = Broker::builder().shards(1).config(limit).start();
    let (mut c, status) = (site.connect(), "[status]\nsite = 'plant 7'\ninterval = '24h'");
    let topic = c.create_topic("t", 1, &[]);
    site.reload_with("token = x # private".into()).unwrap_err();
    site.reload_with(format!("{limit}{status}")).unwrap();
    await_log(&site, "cannot write to the status topic");
    c.call(5, &DeleteTopicsRequest::default().with_topic_names(vec![topic.name]));
    let report = wait_for_some(|| reports(&site, TOPIC).into_iter().next()).to_string();
    assert!(report.contains("is not valid TOML") && !report.contains("private"), "{report}");
}
