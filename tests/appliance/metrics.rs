//! The metrics endpoint, the errors of each API, and the summary of `weirlog status`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    CreateTopicsRequest, GroupId, HeartbeatRequest, JoinGroupRequest, OffsetCommitRequest,
};
use regex::Regex;

use crate::common::*;

pub const CONFIG: &str = "[metrics]\naddress = \"127.0.0.1:0\"\n";

/// The address of a broker's metrics.
pub struct Endpoint(String);

impl Endpoint {
    pub fn of(broker: &Broker) -> Endpoint {
        Endpoint(wait_for_some(|| broker.status()["metrics_address"].as_str().map(str::to_owned)))
    }

    /// All that comes back before the connection closes.
    fn exchange(&self, request: &str) -> String {
        let (mut stream, mut reply) = (TcpStream::connect(&self.0).unwrap(), Vec::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // A refusal may reset the connection.
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_end(&mut reply);
        String::from_utf8(reply).unwrap()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let reply = self.exchange(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        let (head, body) = reply.split_once("\r\n\r\n").expect("a reply");
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    /// By name and labels, without the prefix. Every line must be well formed, and no series repeated.
    pub fn scrape(&self) -> BTreeMap<String, f64> {
        let label = r#"[a-z_]+="(?:[^"\\\p{Cc}]|\\["\\n])*""#;
        let sample = format!(r"^weirlog_([a-z_]+(?:\{{{label}(?:,{label})*\}})?) (\S+)$");
        let (sample, mut series) = (Regex::new(&sample).unwrap(), BTreeMap::new());
        for line in self.get("/metrics").1.lines().filter(|line| !line.starts_with("# ")) {
            let (_, [name, value]) = sample.captures(line).expect(line).extract();
            assert!(series.insert(name.to_owned(), value.parse().unwrap()).is_none(), "{line}");
        }
        series
    }

    /// Topics and groups lag by a survey.
    pub fn scrape_when(&self, series: &str, value: f64) -> BTreeMap<String, f64> {
        wait_for_some(|| Some(self.scrape()).filter(|all| all.get(series) == Some(&value)))
    }
}

pub fn commit_request(
    group: &str,
    topic: &Topic,
    partition: i32,
    offset: i64,
) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default()
        .with_partition_index(partition)
        .with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(vec![partition]);
    OffsetCommitRequest::default().with_group_id(GroupId(text(group))).with_topics(vec![topic])
}

/// Returns the error code.
pub fn commit(c: &mut Connection, group: &str, topic: &Topic, partition: i32, offset: i64) -> i16 {
    c.call(8, &commit_request(group, topic, partition, offset)).topics[0].partitions[0].error_code
}

/// Under strace, with one kind of system call tampered with.
fn tampered(calls: &str, how: &str, more: &[&str]) -> Builder {
    let (trace, inject) = (format!("trace={calls}"), format!("inject={calls}:{how}"));
    let strace = ["strace", "-f", "-o", "/dev/null", "-e", &trace, "-e", &inject];
    Broker::builder().config(CONFIG).wrapper(strace.iter().chain(more))
}

#[test]
fn the_figures_are_those_of_what_was_done() {
    let broker = Broker::builder().config(CONFIG).shards(2).start();
    let (mut c, endpoint, batch) = (broker.connect(), Endpoint::of(&broker), batch(&["a", "b"]));
    let topic = c.create_topic("t", 3, &[]);
    (0..5).for_each(|_| _ = c.produce(&topic, 1, batch.clone()));
    c.try_produce(&topic, 9, batch.clone());
    c.fetch(&topic, 1, 4);
    assert_eq!(commit(&mut c, "g", &topic, 1, 3), 0);

    let all = endpoint.scrape_when(r#"group_lag_records{group="g"}"#, 7.0);
    for (series, expected) in [
        ("records_in_total", 10),
        ("records_out_total", 6),
        ("bytes_in_total", 5 * batch.len()),
        ("connections", 1),
        ("config_in_effect", 1),
        ("lag_records", 7),
        (r#"shard_up{shard="1"}"#, 1),
        (r#"topic_partitions{topic="t"}"#, 3),
        (r#"topic_size_bytes{topic="t"}"#, 5 * batch.len()),
        (r#"requests_total{api="Produce"}"#, 6),
        (r#"request_errors_total{api="Produce"}"#, 1),
        (r#"request_duration_seconds_count{api="Produce"}"#, 6),
        (r#"request_duration_seconds_bucket{api="Produce",le="+Inf"}"#, 6),
    ] {
        assert_eq!(all[series], expected as f64, "{series}");
    }
    assert!(all["sync_duration_seconds_count"] >= 5.0 && all["sync_duration_seconds_sum"] > 0.0);
    let disk = |name: &str| all[&format!("disk_{name}{{disk={:?}}}", broker.data_dir())];
    assert!(disk("failed") == 0.0 && disk("free_bytes") <= disk("size_bytes"));
}

#[test]
fn hostile_names_stay_text_and_series_are_bounded() {
    let broker = Broker::builder().config(CONFIG).start();
    let (mut c, endpoint) = (broker.connect(), Endpoint::of(&broker));
    let topic = c.create_topic("t", 1, &[]);
    c.produce(&topic, 0, batch(&["a", "b"]));
    let long = |end: &str| "é".repeat(10_000) + end;
    let names =
        ["a\"} 1\nweirlog_forged{b=\"\\", "\x1b[2J\0\r", "\x07[2J\0\r", &long("1"), &long("2")];
    names.iter().for_each(|name| assert_eq!(commit(&mut c, name, &topic, 0, 0), 0));
    (0..1100).for_each(|group| c.send(8, &commit_request(&format!("{group}"), &topic, 0, 2)));
    (0..1100).for_each(|_| drop(c.receive::<OffsetCommitRequest>()));

    let all = endpoint.scrape_when("groups", 1105.0);
    let lags = || all.iter().filter(|(series, _)| series.starts_with("group_lag_records"));
    assert_eq!(all[r#"group_lag_records{group="a\"} 1\nweirlog_forged{b=\"\\"}"#], 2.0);
    assert_eq!((lags().count(), lags().filter(|(_, lag)| **lag == 2.0).count()), (1000, 5));
    assert!(all.keys().all(|series| series.len() < 350));
    let summary = broker.run(&["status"]).unwrap();
    assert!(summary.contains(r"\u{1b}[2J") && summary.len() < 4000, "{summary}");
    assert!(!summary.contains(|c: char| c.is_control() && c != '\n'));
}

#[test]
fn the_assets_and_the_manual_name_only_metrics_that_exist() {
    let broker = Broker::builder().config(CONFIG).start();
    let page = Endpoint::of(&broker).get("/metrics").1;
    let dashboard = include_str!("../../assets/grafana-dashboard.json");
    serde_json::from_str::<serde_json::Value>(dashboard).unwrap();
    let alerts = include_str!("../../assets/prometheus-alerts.yml");
    let metric = Regex::new(r"weirlog_\w+").unwrap();
    for text in [dashboard, alerts, include_str!("../../docs/monitoring.md")] {
        let names = Vec::from_iter(metric.find_iter(text));
        assert!(!names.is_empty());
        for name in names.iter().map(|name| name.as_str()) {
            let declared = match name.strip_suffix("_bucket") {
                Some(histogram) => format!("# TYPE {histogram} histogram"),
                None => format!("# TYPE {name} "),
            };
            assert!(page.contains(&declared), "there is no {name}");
        }
    }
}

#[test]
fn a_reload_opens_and_closes_the_address() {
    let broker = Broker::builder().config("").start();
    assert!(broker.status()["metrics_address"].is_null());
    fs::write(broker.config_path(), CONFIG).unwrap();
    let endpoint = Endpoint::of(&broker);
    assert_eq!(["/health", "/ready"].map(|path| endpoint.get(path).0), [200, 200]);
    fs::write(broker.config_path(), CONFIG.replace("127.0.0.1", "0.0.0.0")).unwrap();
    endpoint.scrape_when("config_in_effect", 0.0);
    let summary = broker.run(&["status"]).unwrap();
    assert!(summary.contains("NOT IN EFFECT") && summary.contains("only on loopback"), "{summary}");
    fs::write(broker.config_path(), "# No metrics.\n").unwrap();
    wait_for(|| broker.status()["metrics_address"].is_null());
    assert!(TcpStream::connect(&endpoint.0).is_err());
}

#[test]
fn bad_requests_are_refused_and_silent_clients_are_dropped() {
    let broker = Broker::builder().config(CONFIG).start();
    let endpoint = Endpoint::of(&broker);
    let huge = format!("GET /health HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(20_000));
    for (request, status) in [
        ("GET /health?probe HTTP/1.0\r\n\r\n", " 200 "),
        ("GET / HTTP/1.1\r\n\r\n", " 404 "),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 0\r\n\r\n", " 405 "),
        ("\0\0\0\x08 not HTTP\r\n\r\n", " 400 "),
        (&huge, " 431 "),
    ] {
        let reply = endpoint.exchange(request);
        assert_eq!(reply.get(8..13), Some(status), "{reply}");
    }
    let silent = Vec::from_iter((0..40).map(|_| TcpStream::connect(&endpoint.0).unwrap()));
    wait_for(|| broker.stderr().contains("a metrics client was refused"));
    broker.connect().create_topic("unaffected", 1, &[]);
    for mut stream in silent {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    wait_for(|| endpoint.exchange("GET /health HTTP/1.0\r\n\r\n").ends_with("ok\n"));
}

#[test]
fn a_hung_shard_is_neither_healthy_nor_ready() {
    let broker = tampered("sendfile", "delay_enter=100s", &[]).shards(2).start();
    let (mut c, endpoint) = (broker.connect(), Endpoint::of(&broker));
    let topic = c.create_topic("t", 1, &[]);
    (0..3).for_each(|_| _ = c.produce(&topic, 0, batch(&[[0; 600_000]])));
    assert_eq!(endpoint.get("/health"), (200, "ok\n".into()));
    c.send(BY_NAME, &fetch_request(&topic, &[(0, 0)]));
    wait_for(|| endpoint.get("/health") == (503, "shard 0 does not answer\n".into()));
    assert_eq!(endpoint.get("/ready").0, 503);
    assert_eq!(endpoint.scrape_when(r#"shard_up{shard="1"}"#, 1.0)[r#"shard_up{shard="0"}"#], 0.0);
}

#[test]
fn a_full_or_failed_disk_is_healthy_but_not_ready() {
    for (error, state, series) in [("ENOSPC", "is full", "full"), ("EIO", "has failed", "failed")] {
        let mut first = Broker::start();
        let topic = first.connect().create_topic("t", 1, &[]);
        first.stop();
        let log = first.data_dir().join(format!("logs/{}-0", topic.id.simple()));
        let only = ["-P", log.to_str().unwrap()];
        let builder = tampered("?mkdir,mkdirat", &format!("error={error}"), &only);
        let broker = builder.data_dir(first.data_dir()).start();
        let (mut c, endpoint) = (broker.connect(), Endpoint::of(&broker));
        assert_eq!(endpoint.get("/ready").0, 200);
        c.send(BY_NAME, &produce_request(&topic, &[(0, batch(&[[0; 600_000]]))]));
        let said = format!("the disk of {:?} {state}\n", broker.data_dir());
        wait_for(|| endpoint.get("/ready") == (503, said.clone()));
        assert_eq!(endpoint.get("/health").0, 200);
        endpoint.scrape_when(&format!("disk_{series}{{disk={:?}}}", broker.data_dir()), 1.0);
        wait_for(|| broker.run(&["status"]).unwrap().contains(&series.to_uppercase()));
    }
}

#[test]
fn errors_count_for_their_api_and_client_and_ordinary_steps_do_not() {
    let broker = Broker::start();
    let mut c = broker.connect();
    let (topic, group) = (c.create_topic("t", 1, &[]), || GroupId(text("g")));
    let join = JoinGroupRequest::default()
        .with_group_id(group())
        .with_session_timeout_ms(30_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("range"))]);
    assert_eq!(c.call(5, &join).error_code, ResponseError::MemberIdRequired.code());
    assert_eq!(commit(&mut c, "other", &topic, 0, 0), 0);

    c.call(4, &HeartbeatRequest::default().with_group_id(group()).with_member_id(text("nobody")));
    c.call(9, &list_offsets_request(&topic, &[(0, LATEST), (8, LATEST), (9, LATEST)]));
    c.fetch(&topic, 0, 99);
    commit(&mut c, "other", &topic, 9, 0);
    c.call(7, &CreateTopicsRequest::default().with_topics(vec![new_topic("t", 1, &[])]));
    let status =
        wait_for_some(|| Some(broker.status()).filter(|s| s["clients"][0]["refusals"] == 5));
    let failed = status["apis"].as_array().unwrap().iter().filter(|api| api["errors"] != 0);
    assert_eq!(
        Vec::from_iter(failed.map(|api| (api["name"].as_str().unwrap(), api["errors"].clone()))),
        ["Fetch", "ListOffsets", "OffsetCommit", "Heartbeat", "CreateTopics"]
            .map(|n| (n, 1.into()))
    );
    let last = status["clients"][0]["last_refusal"].as_str().unwrap();
    assert!(last.starts_with("CreateTopics: TopicAlreadyExists ("), "{last}");
}

#[test]
fn the_summary_has_the_totals_the_lag_and_the_latest_events() {
    let broker = Broker::builder().shards(1).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 2, &[]);
    c.produce(&topic, 0, batch(&["a", "b", "c"]));
    commit(&mut c, "late", &topic, 0, 1);
    commit(&mut c, "done", &topic, 0, 3);
    let summary = wait_for_some(|| {
        broker.run(&["status"]).ok().filter(|summary| summary.contains("2, with 1 lagging"))
    });
    for part in ["1 shard on", "1 topic, 2 partitions", "late: 2 records", "no file", "topic t"] {
        assert!(summary.contains(part), "{part} is not in {summary}");
    }
}
