//! Uplinks, from one weirlog to another.

mod holds;
mod positions;
mod records;
mod restored;
mod settings;
mod status;
mod wire;

use std::ops::ControlFlow;

use weirlog::client::Aborted;
use weirlog::node::admin::{self, Request};
use weirlog::node::status::UplinkStatus;
use weirlog::record::{self, Header};

use crate::common::*;
use wire::Wire;

/// The other cluster. Uplinks reach it through its wire.
struct Centre {
    broker: Broker,
    wire: Wire,
}

impl Centre {
    fn start() -> Centre {
        Centre::with("")
    }

    fn with(more: &str) -> Centre {
        let (wire, open) = (Wire::new(), "[[listener]]\naddress = '127.0.0.1:0'\n");
        let config = format!("{more}\n{open}{open}advertise = '{}'\n", wire.address);
        let broker = Broker::builder().shards(1).config(config).own_listeners().start();
        let centre = Centre { broker, wire };
        centre.mend();
        centre
    }

    fn mend(&self) {
        self.wire.lead_to(&self.broker.addresses()[1]);
    }

    /// For every topic whose name starts with `t`.
    fn uplink(&self, more: &str) -> String {
        format!(
            "[[uplink]]\nbootstrap = '{}'\ntopics = ['t*']\nlinger = 0\n{more}\n",
            self.wire.address
        )
    }

    fn site(&self, more: &str) -> Broker {
        Broker::builder().shards(2).config(self.uplink(more)).start()
    }

    /// Of partition 0.
    fn values(&self, topic: &str) -> String {
        values(&committed(&self.broker, topic, 0))
    }

    #[track_caller]
    fn await_values(&self, site: &Broker, topic: &str, expected: &str) {
        drained(site);
        assert_eq!(self.values(topic), expected);
    }
}

fn status(site: &Broker) -> UplinkStatus {
    let all: Vec<_> = admin::ask(&site.admin_socket(), &Request::Uplinks).unwrap().unwrap();
    all.into_iter().next().unwrap()
}

#[track_caller]
fn status_when(site: &Broker, holds: impl Fn(&UplinkStatus) -> bool) -> UplinkStatus {
    wait_for_some(|| Some(status(site)).filter(&holds))
}

#[track_caller]
fn drained(site: &Broker) -> UplinkStatus {
    status_when(site, |status| status.backlog_records == 0 && status.condition() == "up")
}

/// One batch for each word, to partition 0.
fn write(site: &Broker, topic: &Topic, words: &str) {
    let mut c = site.connect();
    words.split(' ').for_each(|word| _ = c.produce(topic, 0, batch(&[word])));
}

/// All of a record but its offset.
#[derive(Clone, Debug, PartialEq)]
struct Read {
    timestamp: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

fn values(records: &[Read]) -> String {
    let text =
        |one: &Read| String::from_utf8_lossy(one.value.as_deref().unwrap_or(b"-")).into_owned();
    Vec::from_iter(records.iter().map(text)).join(" ")
}

/// The batches that a reader of committed records gets, once a commit's markers are written.
pub fn committed_batches(broker: &Broker, topic: &str, partition: i32) -> Vec<Vec<u8>> {
    let (mut c, topic, mut all) = (broker.connect(), Topic::named(topic), Vec::new());
    let transactions = kafka_protocol::messages::ListTransactionsRequest::default()
        .with_state_filters(vec![text("PrepareCommit")]);
    wait_for(|| c.call(0, &transactions).transaction_states.is_empty());
    let mut next = c.log_start(&topic, partition);
    loop {
        let request = fetch_request(&topic, &[(partition, next)]).with_isolation_level(1);
        let data = c.call(BY_NAME, &request).responses.remove(0).partitions.remove(0);
        assert_eq!(data.error_code, 0);
        if next >= data.last_stable_offset {
            return all;
        }
        let aborted = data.aborted_transactions.iter().flatten();
        let mut aborted = Aborted::new(aborted.map(|one| (one.first_offset, one.producer_id.0)));
        for batch in record::batches(&data.records.unwrap()) {
            let header = Header::parse(batch).unwrap();
            all.extend((!aborted.covers(batch) && !header.is_control()).then(|| batch.to_vec()));
            next = header.next_offset();
        }
    }
}

fn committed(broker: &Broker, topic: &str, partition: i32) -> Vec<Read> {
    let (mut all, owned) = (Vec::new(), |field: Option<&[u8]>| field.map(<[u8]>::to_vec));
    for batch in committed_batches(broker, topic, partition) {
        let read = record::for_each_record(&batch, |one| {
            let headers =
                one.headers().map(|(name, value)| (name.to_vec(), owned(value))).collect();
            all.push(Read {
                timestamp: one.timestamp,
                key: owned(one.key),
                value: owned(one.value),
                headers,
            });
            ControlFlow::Continue(())
        });
        read.unwrap();
    }
    all
}

/// A command that speaks Kafka's protocol.
#[track_caller]
fn command(broker: &Broker, words: &str) -> String {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_weirlog"));
    let output = command.args(words.split(' ')).args(["-b", broker.address()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn await_log(broker: &Broker, words: &str) {
    wait_for(|| broker.stderr().contains(words));
}
