//! `bench`.

use serde_json::{Value, json};

use crate::common::wait_for;
use crate::{Setup, column};

impl Setup {
    fn bench(&self, words: &str) -> Value {
        self.json(&format!("bench {words} --warm-up 0 --pid {}", self.0.pid()))
    }
}

#[test]
fn bench_writes_what_it_reports() {
    let setup = Setup::new(1);
    for (topic, flags) in [("a", "--idempotent"), ("b", "--acks 0"), ("c", "--acks 1 -z zstd")] {
        let shape = "wide --connections 2 --partitions 6 --batches-per-request 3";
        let report =
            setup.bench(&format!("{shape} -d 1h --max-bytes 200KB --topic {topic} {flags}"));
        let counted =
            report["records_per_s"].as_f64().unwrap() * report["seconds"].as_f64().unwrap();
        // Each partition gets one batch of four records before the run.
        assert_eq!(setup.consume(topic).lines().count(), counted.round() as usize + 6 * 4);
        assert!(report["broker"]["peak_resident_mib"].as_f64().unwrap() > 1.0);
    }
}

#[test]
fn only_a_heavy_load_gets_huge_pages() {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|part| part.parse().ok()));
    let has_them = std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
    let setup = Setup::new(1);
    let are_allowed = || setup.0.process_figure("THP_enabled:") == Some(1);
    assert!(!are_allowed());
    if has_them && version >= vec![6u32, 18] {
        wait_for(|| {
            setup.bench("bulk -d 1h --max-bytes 64MB");
            are_allowed()
        });
        wait_for(|| !are_allowed());
    }
}

#[test]
fn bench_readers_follow_and_replay() {
    let setup = Setup::new(1);
    let report = setup.bench("light --rate 2MB --readers 2 -d 1h --max-bytes 500KB");
    assert!(report["reader_latency_ms"]["p99"].as_f64().unwrap() > 0.0);
    let report = setup.bench("replay --partitions 4 --replay-size 1MB -d 1s");
    assert!(report["read_mb_per_s"].as_f64().unwrap() > 0.0);
    assert_eq!(report["requests_per_s"], 0.0);
}

#[test]
fn group_benchmarks_give_their_figures_and_leave_nothing_behind() {
    let setup = Setup::new(1);
    for (words, figures) in [
        ("first-record", &["classic_ms", "consumer_ms"][..]),
        ("commits -d 300ms", &["commits_per_s", "p99_ms", "broker_cpu_us"]),
        ("heartbeats -d 300ms", &["heartbeats_per_s", "paced_p99_ms", "paced_broker_percent"]),
    ] {
        let report = setup.bench(&format!("{words} --groups 5"));
        assert!(figures.iter().all(|name| report[name].as_f64() > Some(0.0)), "{report}");
    }
    assert_eq!(setup.json("group list"), json!([]));
    assert_eq!(column(&setup.json("topic list"), "topic"), json!(["t"]));
}

#[test]
fn the_compaction_benchmark_gives_its_figures_and_leaves_nothing_behind() {
    let setup = Setup::new(1);
    let words = "bench compaction --log-size 2MiB --keys 10000 -d 200ms --pid";
    let report = setup.json(&format!("{words} {}", setup.0.pid()));
    let figures = ["seconds", "p99_ms", "quiet_p99_ms", "peak_resident_mib"];
    assert!(figures.iter().all(|name| report[name].as_f64() > Some(0.0)), "{report}");
    assert_eq!(column(&setup.json("topic list"), "topic"), json!(["t"]));
}

#[test]
fn the_admin_benchmark_gives_its_figures_and_leaves_nothing_behind() {
    let setup = Setup::new(1);
    let report = setup.json("bench admin --partitions 3");
    let figures = ["create_ms", "metadata_ms", "offsets_by_time_ms", "describe_group_ms"];
    assert!(figures.iter().all(|name| report[name].as_f64() > Some(0.0)), "{report}");
    assert_eq!(setup.json("group list"), json!([]));
    assert_eq!(column(&setup.json("topic list"), "topic"), json!(["t"]));
}

#[test]
fn the_transactions_benchmark_gives_its_figures_in_either_protocol() {
    let setup = Setup::new(1);
    for protocol in ["newest", "original", "v2"] {
        let report =
            setup.bench(&format!("transactions --producers 9 -d 200ms --protocol {protocol}"));
        let figures = ["transactions_per_s", "p50_ms", "p99_ms", "broker_cpu_us"];
        assert!(figures.iter().all(|name| report[name].as_f64() > Some(0.0)), "{report}");
    }
    assert_eq!(column(&setup.json("topic list"), "topic"), json!(["t"]));
}
