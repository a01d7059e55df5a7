//! The commands as clients of protected listeners, and what the broker shows of them.

use std::process::Stdio;

use serde_json::json;

use super::*;
use crate::common::{wait_for, wait_for_some};
use crate::metrics::{CONFIG, Endpoint};

const AS_PUMP: &str = "--tls-ca ca.pem --tls-cert pump.pem --tls-key pump.key";

#[test]
fn records_pass_over_each_mechanism_and_over_mutual_tls() {
    let site = Site::start("[security]\nsuper_users = [\"ann\", \"CN=pump\"]");
    let line =
        String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(300_000)) + "\n";
    for mechanism in ["plain", "SCRAM-SHA-256", "scram_sha_512"] {
        outcome(&mut site.as_ann(&format!("produce t --sasl {mechanism}")), &line).unwrap();
    }
    let read = outcome(&mut site.client(Door::Mutual, &format!("consume t {AS_PUMP}")), "");
    assert!(read.unwrap() == line.repeat(3));
    let mut trusting_the_system =
        site.client(Door::Sasl, "topic list --tls --user ann --password-file password");
    outcome(trusting_the_system.env("SSL_CERT_FILE", "ca.pem"), "").unwrap();

    let load = "--connections 2 --partitions 2 --readers 1 --batch-size 400KiB --rate 4MB";
    let bench = format!("bench {load} --warm-up 0 -d 1s --json");
    let report: Value =
        serde_json::from_str(&outcome(&mut site.as_ann(&bench), "").unwrap()).unwrap();
    assert!(report["reader_latency_ms"].is_object(), "{report}");
}

#[test]
fn a_connection_that_fails_names_the_cause() {
    let site = Site::start("");
    let stranger = Files::new();
    stranger.issue("pump", 3000);
    let [other_ca, cert, key] =
        ["ca.pem", "pump.pem", "pump.key"].map(|it| stranger.path(it).display().to_string());
    for (door, flags, cause) in [
        (Door::Sasl, "--timeout 30s", "it speaks TLS"),
        (Door::Open, "--tls-ca ca.pem", "does it speak TLS?"),
        (Door::Open, "--user ann --password-file password", "it takes no logins"),
        (Door::Sasl, &format!("--tls-ca {other_ca}"), "no trusted authority"),
        (Door::Sasl, "--tls-ca ca.pem", "needs a login: pass --user, and --sasl with one of PLAIN"),
        (Door::Sasl, "--tls-ca password", "holds no PEM certificate"),
        (Door::Mutual, "--tls-ca ca.pem", "asks for a client certificate"),
        (
            Door::Mutual,
            &format!("--tls-ca ca.pem --tls-cert {cert} --tls-key {key}"),
            "cannot use TLS",
        ),
        (
            Door::Mutual,
            "--tls-ca ca.pem --tls-cert pump.pem --tls-key broker.key",
            "is not the key",
        ),
    ] {
        assert_fails(outcome(&mut site.client(door, &format!("topic list {flags}")), ""), cause);
    }
    let by_address = format!("topic list {AS_PUMP} -b 127.0.0.1:{}", site.ports[2]);
    assert_fails(outcome(&mut site.command(&by_address), ""), "not valid for name");
}

#[test]
fn a_connection_outlasts_its_certificate_and_logs_in_again() {
    let site = Site::start(&format!(
        "[security]\nsuper_users = [\"ann\"]\nsession_lifetime = \"1s\"\n{CONFIG}"
    ));
    let endpoint = Endpoint::of(&site.broker);
    let mut producer = site.as_ann("produce t").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = producer.stdin.take().unwrap();
    let mut write_one = || {
        let before = endpoint.scrape()["records_in_total"];
        writeln!(input, "record").unwrap();
        endpoint.scrape_when("records_in_total", before + 1.0)
    };
    let before = write_one();

    site.files.issue("broker", 2001);
    site.admin("reload").unwrap();
    let after = wait_for_some(|| {
        Some(write_one()).filter(|it| it["logins_total"] > before["logins_total"])
    });
    assert_eq!(after["connections_opened_total"], before["connections_opened_total"]);
    let expiry =
        format!("certificate_expiry_timestamp_seconds{{file={:?}}}", site.files.path("broker.pem"));
    assert_eq!(after[&expiry], 978_307_200.0);
    assert_eq!(after[r#"advice{code="certificate_expiry",severity="critical"}"#], 1.0);
    assert_fails(outcome(&mut site.as_ann("topic list"), ""), "expired");
    assert!(site.admin("status").unwrap().contains("broker.pem: EXPIRED at 2001-01-01"));
    drop(input);
    assert!(producer.wait().unwrap().success());
}

#[test]
fn the_status_shows_users_throttling_failures_and_an_exposed_key() {
    let site = Site::start("");
    assert_eq!(site.broker.status()["security"]["exposed_keys"], json!([]));
    for (name, mode) in [("", 0o755), ("broker.key", 0o644)] {
        fs::set_permissions(site.files.path(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    site.admin("acl add ann --producer --topic t").unwrap();
    site.admin("quota set --user ann --produce 100kB").unwrap();
    outcome(&mut site.as_ann("produce t"), &"x".repeat(110_000)).unwrap();
    outcome(&mut site.as_ann("consume t"), "").unwrap_err();
    let wrong = "topic list --tls-ca ca.pem --user ann";
    outcome(site.client(Door::Sasl, wrong).env("WEIRLOG_PASSWORD", "x"), "").unwrap_err();

    let is_held = |client: &Value| client["user"] == "ann" && client["throttled_ms"] != 0;
    wait_for(|| site.broker.status()["clients"].as_array().unwrap().iter().any(is_held));
    let summary = site.admin("status").unwrap();
    for part in [
        ": no TLS, no login: all is allowed",
        ": TLS, SASL PLAIN or SCRAM-SHA-256 or SCRAM-SHA-512",
        ": mutual TLS",
        "1 user, 3 ACLs, 1 quota",
        "1 failed login, 1 denial, 1 throttled request",
    ] {
        assert!(summary.contains(part), "{part} is not in {summary}");
    }
    let is_exposed = |advice: &Value| advice["code"] == "key_exposed";
    wait_for(|| site.broker.status()["advice"].as_array().unwrap().iter().any(is_exposed));
}
