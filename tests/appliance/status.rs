//! The figures of `weirlog status --json`, against what was done.

use serde_json::{Value, json};
use weirlog::record::{Builder, Codec};

use crate::common::*;

fn status_when(broker: &Broker, condition: impl Fn(&Value) -> bool) -> Value {
    wait_for_some(|| Some(broker.status()).filter(&condition))
}

#[test]
fn topics_clients_and_history_add_up() {
    let mut broker = Broker::builder().shards(2).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 3, &[]);
    let mut builder = Builder::new(Codec::Zstd);
    (0..10).for_each(|_| builder.push(now_ms() + 3_600_000, None, Some(&[7; 1000]), &[]));
    let batch = builder.finish();
    (0..4).for_each(|count| assert_eq!(c.produce(&topic, 1, batch.clone()), count * 10));
    c.fetch(&topic, 1, 10);
    c.try_produce(&topic, 9, batch.clone());
    let status = status_when(&broker, |status| {
        status["clients"][0]["refusals"] == 1 && status["history"][0].is_object()
    });

    let (size, client) = (4 * batch.len(), &status["clients"][0]);
    let fields =
        |of: &Value, names: &[&str]| Value::from_iter(names.iter().map(|&name| of[name].clone()));
    assert_eq!(
        fields(&status["topics"][0], &["name", "records", "size_bytes"]),
        json!(["t", 40, size])
    );
    assert!(status["topics"][0]["compression_ratio"].as_f64() > Some(20.0));
    assert_eq!(
        fields(&status["partitions"][1], &["index", "end_offset", "segments"]),
        json!([1, 40, 1])
    );
    assert_eq!(
        fields(client, &["id", "batches", "codec", "acks", "bytes_out"]),
        json!(["tests", 4, "zstd", -1, size / 4 * 3])
    );
    assert!((3_000_000..=3_600_000).contains(&client["skew_ms"].as_i64().unwrap()));
    assert!(client["last_refusal"].as_str().unwrap().contains("partition 9"));
    assert_eq!(
        fields(&status["counters"], &["records_in", "records_out", "bytes_in"]),
        json!([40, 30, size])
    );
    assert_eq!(
        fields(&status["apis"][0], &["name", "requests", "errors"]),
        json!(["Produce", 5, 1])
    );
    assert_eq!(status["process"]["connections"], 1);
    wait_for(|| {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", broker.pid())).unwrap();
        broker.status()["process"]["maps"] == maps.lines().count()
    });

    // A partition that nobody has touched since the start has its figures too.
    broker.restart();
    assert_eq!(broker.status()["topics"][0]["size_bytes"], size);
}

#[test]
fn uncompressed_batches_have_a_ratio_of_one_and_shards_share_their_events() {
    let broker = Broker::builder().shards(2).start();
    let topic = broker.connect().create_topic("t", 1, &[]);
    for mut c in [broker.connect(), broker.connect()] {
        c.produce(&topic, 0, batch(&["small"]));
        c.try_produce(&topic, 9, batch(&["small"]));
    }
    let status = broker.status();
    let refusals =
        status["events"].as_array().unwrap().iter().filter(|event| event["kind"] == "refused");
    assert_eq!(refusals.map(|event| &event["count"]).collect::<Vec<_>>(), [2]);
    assert_eq!(status["topics"][0]["compression_ratio"], 1.0);
}
