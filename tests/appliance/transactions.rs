//! What status and metrics tell of transactions, and of the groups that read behind them.

use serde_json::{Value, json};

use crate::common::*;
use crate::metrics::{CONFIG, Endpoint, commit};

#[test]
fn an_open_transaction_is_shown_with_the_groups_that_have_read_up_to_it() {
    let broker = Broker::builder().shards(2).config(CONFIG).start();
    let (mut c, endpoint) = (broker.connect(), Endpoint::of(&broker));
    let topic = c.create_topic("t", 2, &[]);
    let [mut oldest, mut next, _idle] = ["oldest", "next", "idle"]
        .map(|id| Transactor::start(broker.address(), id, Protocol::Second));
    next.write(&topic, 0, "committed");
    next.commit();
    oldest.write(&topic, 1, "open");
    oldest.write(&topic, 0, "open");
    next.write(&topic, 0, "open");
    for (group, offset) in [("behind", 0), ("before the marker", 1), ("at it", 2), ("past it", 3)] {
        commit(&mut c, group, &topic, 0, offset);
    }
    let all = endpoint.scrape_when("groups_held_back", 2.0);
    assert_eq!([all["transactional_ids"], all["transactions_open"]], [3.0, 2.0]);

    let status = broker.status();
    let [first, second] = [0, 1].map(|index| &status["transactions"]["listed"][index]);
    assert_eq!(
        (&first["id"], &first["producer_id"]),
        (&json!("oldest"), &json!(oldest.producer_id))
    );
    assert_eq!(first["partitions"], json!([["t", 0], ["t", 1]]));
    assert_eq!(first["holds_back"], json!(["at it", "before the marker"]));
    assert_eq!((&second["id"], &second["holds_back"]), (&json!("next"), &json!([])));
    let summary = broker.run(&["status"]).unwrap();
    assert!(summary.contains("2 open of 3 transactional ids, 2 groups held back"), "{summary}");
    assert!(summary.contains("2 partitions, holds back at it and 1 more"), "{summary}");

    wait_for(|| endpoint.scrape()["transaction_oldest_seconds"] > 0.0);
    oldest.abort();
    let held = |status: Value| status["transactions"]["listed"][0]["holds_back_count"] == 3;
    wait_for(|| held(broker.status()));
    next.commit();
    assert_eq!(endpoint.scrape_when("transactions_open", 0.0)["groups_held_back"], 0.0);
}

#[test]
fn markers_and_aborted_records_at_the_end_are_no_lag_even_after_a_restart() {
    let mut broker = Broker::start();
    let topic = broker.connect().create_topic("t", 1, &[]);
    let mut t = Transactor::start(broker.address(), "t", Protocol::Original);
    t.write(&topic, 0, "committed");
    t.commit();
    t.write(&topic, 0, "aborted");
    t.abort();
    commit(&mut t.c, "g", &topic, 0, 1);
    commit(&mut t.c, "late", &topic, 0, 0);
    let lag = |broker: &Broker, group| {
        let words = ["group", "describe", group, "--json", "-b", broker.address()];
        let described: Value = serde_json::from_str(&broker.run(&words).unwrap()).unwrap();
        described["partitions"][0]["lag"].clone()
    };
    for end in [Broker::kill, Broker::stop] {
        end(&mut broker);
        broker.restart();
        assert_eq!([lag(&broker, "g"), lag(&broker, "late")], [0, 1]);
    }
    assert_eq!(broker.status()["totals"]["lag_records"], 1);
    broker.connect().produce(&topic, 0, batch(&["plain"]));
    assert_eq!(lag(&broker, "g"), 4);
}

#[test]
fn a_last_marker_that_is_deleted_is_no_loss() {
    let broker = Broker::start();
    let topic = broker.connect().create_topic("t", 1, &[]);
    let mut t = Transactor::start(broker.address(), "t", Protocol::Second);
    t.write(&topic, 0, "value");
    t.offset("g", &topic, 1);
    t.commit();
    let cut = t.c.call(2, &delete_records_request(&topic, &[(0, LATEST)]));
    assert_eq!(cut.topics[0].partitions[0].low_watermark, 2);
    let group = wait_for_some(|| broker.status()["groups"].get(0).cloned());
    assert_eq!([&group["lag_records"], &group["deleted_unread_records"]], [0, 0]);
}
