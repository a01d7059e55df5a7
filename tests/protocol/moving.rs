//! A connection follows its writes to their shard.

use kafka_protocol::messages::*;
use serde_json::Value;

use crate::batches::Producer;
use crate::peer::*;

/// Enough requests in a row for a connection to move.
pub const STEADY: i32 = 70;

pub fn moves(broker: &Broker) -> u64 {
    broker.status()["counters"]["connections_moved_in"].as_u64().unwrap()
}

// Partitions are dealt out to the two shards in turn.
const NEAR: i32 = 0;
const FAR: i32 = 1;

/// The connection is on the shard of partition `NEAR`.
fn start(config: &str) -> Option<(Broker, Connection, Topic)> {
    let broker = own_broker(config)?;
    let mut c = broker.connect();
    // Not by `create_topic`, which fetches.
    let request = new!(CreateTopicsRequest, topics = vec![new_topic("t", 3, &[])]);
    let created = c.call(7, &request).topics.remove(0);
    let topic = Topic { name: created.name, id: created.topic_id };
    for _ in 0..STEADY {
        c.produce(&topic, 2, batch(&["a"]));
    }
    Some((broker, c, topic))
}

#[test]
fn a_connection_that_moves_to_and_fro_loses_nothing_and_is_counted_once() {
    let Some((broker, mut c, topic)) = start("[limits]\nconnections = 1") else {
        return;
    };
    let (producer, before) = (Producer::new(&mut c), moves(&broker));
    for round in 0..2 {
        for partition in [FAR, NEAR] {
            for n in round * STEADY..(round + 1) * STEADY {
                assert_eq!(c.produce(&topic, partition, producer.batch(n, 1)), i64::from(n));
            }
        }
    }
    assert_eq!(moves(&broker), before + 4);
    assert!(broker.connect().closes(), "it still has the only place");
    let batches = |status: &Value| status["clients"][0]["batches"].clone();
    let status = wait_for_some(|| Some(broker.status()).filter(|it| batches(it) == 5 * STEADY));
    assert_eq!(status["clients"].as_array().unwrap().len(), 1);
    let shard = status["clients"][0]["shard"].as_u64().unwrap() as usize;
    assert_eq!([shard, 1 - shard].map(|at| status["shards"][at]["connections"].clone()), [1, 0]);
    assert_eq!(status["counters"]["connections_opened"], 1);

    drop(c);
    wait_for(|| broker.status()["process"]["connections"] == 0);
    let mut reader = broker.connect();
    for partition in [FAR, NEAR] {
        assert_eq!(reader.fetch_all(&topic, partition).len(), 2 * STEADY as usize);
    }
}

#[test]
fn a_request_that_has_begun_to_arrive_holds_a_move_back() {
    let Some((broker, mut c, topic)) = start("") else { return };
    let before = moves(&broker);
    let request = produce_request(&topic, &[(FAR, batch(&["a"]))]);
    let frame = request_frame(BY_NAME, 7, None, &request);
    let bytes = [&(frame.len() as i32).to_be_bytes(), &frame[..]].concat();
    let (head, rest) = bytes.split_at(9);
    c.send_bytes(head);
    for offset in 0..=STEADY {
        let next = if offset < STEADY { head } else { &[] };
        c.send_bytes(&[rest, next].concat());
        let reply = c.read_reply::<ProduceRequest>(7, BY_NAME).unwrap();
        assert_eq!(reply.responses[0].partition_responses[0].base_offset, i64::from(offset));
    }
    wait_for(|| moves(&broker) == before + 1);
}

#[test]
fn a_connection_that_also_reads_stays() {
    let Some((broker, mut c, topic)) = start("") else { return };
    let before = moves(&broker);
    c.fetch(&topic, 2, 0);
    for _ in 0..STEADY {
        c.produce(&topic, FAR, batch(&["a"]));
    }
    assert_eq!(moves(&broker), before);
}
