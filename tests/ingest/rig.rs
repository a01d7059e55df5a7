//! A broker with doors, and what a Kafka consumer then reads.

use std::ops::ControlFlow;

use serde_json::Value;
use weirlog::record;

use crate::common::*;

/// A `[[listener]]` on a free port. `more` holds further keys.
pub fn listener(protocol: &str, more: &str) -> String {
    format!("[[listener]]\naddress = \"127.0.0.1:0\"\nprotocol = \"{protocol}\"\n{more}\n")
}

/// With two shards, and an anonymous listener for Kafka's protocol besides those of `config`.
pub fn start(config: impl Into<String>) -> Broker {
    Broker::builder().shards(2).config(config).start()
}

/// A record as a consumer gets it.
#[derive(Clone, Debug, PartialEq)]
pub struct Consumed {
    pub partition: i32,
    pub offset: i64,
    /// The offset at which its batch begins.
    pub batch: i64,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Consumed {
    pub fn text(&self) -> &str {
        str::from_utf8(self.value.as_deref().expect("it has a value")).unwrap()
    }

    pub fn key_text(&self) -> Option<&str> {
        Some(str::from_utf8(self.key.as_deref()?).unwrap())
    }

    /// The last of that name.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().rfind(|(known, _)| known == name)?;
        Some(str::from_utf8(value.as_deref()?).unwrap())
    }
}

impl Broker {
    /// Its entry in the status, or null.
    pub fn door_status(&self, protocol: &str) -> Value {
        let status = self.status();
        let mut doors = status["doors"].as_array().unwrap().iter();
        doors.find(|door| door["protocol"] == protocol).cloned().unwrap_or_default()
    }

    /// The address of the protocol's first listener. A restart takes a new port.
    pub fn door(&self, protocol: &str) -> String {
        self.door_status(protocol)["addresses"][0].as_str().expect("it listens").into()
    }

    /// All of a topic, partition after partition. Nothing, if there is no such topic.
    pub fn consume(&self, topic: &str) -> Vec<Consumed> {
        let (mut kafka, topic, mut all) = (self.connect(), Topic::named(topic), Vec::new());
        let (mut partition, mut next) = (0, 0);
        loop {
            let request = fetch_request(&topic, &[(partition, next)]).with_max_wait_ms(0);
            let data = kafka.call(12, &request).responses.remove(0).partitions.remove(0);
            if data.error_code == kafka_protocol::ResponseError::UnknownTopicOrPartition.code() {
                return all;
            }
            assert_eq!(data.error_code, 0);
            let bytes = data.records.unwrap_or_default();
            record::batches(&bytes).for_each(|batch| unpack(partition, batch, &mut all));
            (partition, next) = match all.last().filter(|_| !bytes.is_empty()) {
                Some(last) => (partition, last.offset + 1),
                None => (partition + 1, 0),
            };
        }
    }

    /// For senders that are not acknowledged. There must then be no more than `count`.
    #[track_caller]
    pub fn await_records(&self, topic: &str, count: usize) -> Vec<Consumed> {
        let all = wait_for_some(|| Some(self.consume(topic)).filter(|all| all.len() >= count));
        assert_eq!(all.len(), count);
        all
    }

    /// `weirlog WORDS`, which must succeed.
    #[track_caller]
    pub fn admin(&self, words: &str) -> String {
        self.run(&Vec::from_iter(words.split(' '))).unwrap()
    }
}

fn unpack(partition: i32, batch: &[u8], all: &mut Vec<Consumed>) {
    assert!(record::crc_matches(batch));
    let base = record::Header::parse(batch).unwrap().base_offset();
    let owned = |bytes: Option<&[u8]>| bytes.map(<[u8]>::to_vec);
    let read = record::for_each_record(batch, |record| {
        let headers = record.headers();
        all.push(Consumed {
            partition,
            offset: record.offset,
            batch: base,
            timestamp: record.timestamp,
            key: owned(record.key),
            value: owned(record.value),
            headers: headers
                .map(|(name, value)| (String::from_utf8(name.into()).unwrap(), owned(value)))
                .collect(),
        });
        ControlFlow::Continue(())
    });
    read.unwrap();
}
