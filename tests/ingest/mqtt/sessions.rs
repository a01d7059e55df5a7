//! Exactly once, take-over, keep-alive and wills.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::refusals::with_users;
use super::*;

fn with_will(hello: Hello, delay_s: u32) -> Hello {
    Hello { will: Some(("t", "gone", seconds(0x18, delay_s))), ..hello }
}

#[test]
fn a_resent_message_is_stored_once_across_reconnects_and_restarts() {
    for level in [4, 5] {
        let (mut broker, address) = with_door("");
        let mut clean = hello(level, "clean").connect(&address);
        ["0", "0"].into_iter().for_each(|payload| clean.publish(2, 1, "t", payload));
        let pump = |broker: &Broker| lasting(level, "pump").connect(&broker.door("mqtt"));
        let mut device = pump(&broker);
        assert!(!device.is_resumed());
        ["a", "a"].into_iter().for_each(|payload| device.publish(2, 1, "t", payload));
        pump(&broker).publish(2, 1, "t", "a");
        for shards in [1, 3] {
            if shards == 1 {
                broker.kill();
            }
            broker.restart_with_shards(shards);
            device = pump(&broker);
            assert!(device.is_resumed());
            device.publish(2, 1, "t", "a");
        }
        device.release(1);
        broker.kill();
        broker.restart();
        device = pump(&broker);
        device.release(1);
        // The same again, as a new message. Then one from a device that has forgotten its packet ids.
        ["a", "b"].into_iter().for_each(|payload| device.publish(2, 1, "t", payload));
        assert!(!hello(level, "pump").connect(&broker.door("mqtt")).is_resumed());
        pump(&broker).publish(2, 1, "t", "b");
        assert_eq!(texts(&broker.consume("mqtt")), ["0", "a", "a", "b", "b"]);
    }
}

#[test]
fn a_restored_session_holds_the_packet_ids_of_the_messages_in_the_backup() {
    let ((broker, address), disks) = (with_door(""), crate::common::Disks::new());
    let mut device = lasting(5, "pump").connect(&address);
    device.publish(2, 1, "t", "kept");
    broker.run(&["backup", &disks.text("backup")]).unwrap();
    device.publish(2, 2, "t", "lost");
    let mut restore = std::process::Command::new(env!("CARGO_BIN_EXE_weirlog"));
    restore.args(["restore", &disks.text("backup"), "--data-dir", &disks.text("a")]);
    assert!(restore.output().unwrap().status.success());
    let config = std::fs::read_to_string(broker.config_path()).unwrap();
    let new = Broker::builder().config(config).data_dir(disks.path("a")).start();
    let mut device = lasting(5, "pump").connect(&new.door("mqtt"));
    assert!(device.is_resumed());
    device.publish(2, 1, "t", "kept");
    device.publish(2, 2, "t", "lost");
    assert_eq!(texts(&new.consume("mqtt")), ["kept", "lost"]);
}

/// A device that resends as the standard says.
#[derive(Default)]
struct Outbox {
    sent: usize,
    /// A packet id, and its message until that has been acknowledged.
    unfinished: VecDeque<(u16, Option<usize>)>,
}

impl Outbox {
    /// Until it has finished `goal` messages, or the broker has gone.
    fn run(&mut self, mut device: Device, name: &str, qos: u8, goal: usize, acks: &AtomicUsize) {
        for &(id, number) in &self.unfinished {
            match number {
                Some(number) => device.post(qos, id, name, &number.to_string()),
                None => device.post_release(id),
            }
        }
        while self.sent < goal || !self.unfinished.is_empty() {
            let free = (1..=8).find(|id| self.unfinished.iter().all(|used| used.0 != *id));
            if let Some(id) = free.filter(|_| self.sent < goal) {
                device.post(qos, id, name, &self.sent.to_string());
                self.unfinished.push_back((id, Some(self.sent)));
                self.sent += 1;
                continue;
            }
            let Some((kind, id)) = device.receive() else { return };
            let (oldest, _) = self.unfinished.pop_front().unwrap();
            assert_eq!(id, oldest.to_be_bytes());
            if kind == PUBREC {
                device.post_release(oldest);
                self.unfinished.push_back((oldest, None));
            }
            acks.fetch_add(1, Relaxed);
        }
    }
}

/// `WEIRLOG_SEEDS=100` makes as many kills.
#[test]
fn after_kills_under_load_every_message_is_there_and_those_of_qos_2_once() {
    let kills = std::env::var("WEIRLOG_SEEDS").map_or(4, |kills| kills.parse().unwrap());
    let (mut broker, _) = with_door("[topic_defaults]\npartitions = 3");
    let (mut outboxes, qos) = (<[Outbox; 6]>::default(), |index| if index < 2 { 1 } else { 2 });
    for life in 0..=kills {
        let (address, acks) = (broker.door("mqtt"), &AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for (index, outbox) in outboxes.iter_mut().enumerate() {
                let name = index.to_string();
                let device = lasting(4 + index as u8 % 2, &name).connect(&address);
                let goal = if life == kills { outbox.sent + 8 } else { usize::MAX };
                scope.spawn(move || outbox.run(device, &name, qos(index), goal, acks));
            }
            if life < kills {
                wait_for(|| acks.load(Relaxed) > 500 + 37 * life);
                broker.kill();
                broker.restart_with_shards(1 + life % 3);
            }
        });
    }
    let all = broker.consume("mqtt");
    for (index, outbox) in outboxes.iter().enumerate() {
        let own = all.iter().filter(|record| record.key_text() == Some(&index.to_string()));
        let mut seen = BTreeSet::new();
        let numbers = own.map(|record| record.text().parse::<usize>().unwrap());
        let numbers =
            Vec::from_iter(numbers.filter(|&number| seen.insert(number) || qos(index) == 2));
        assert!(outbox.unfinished.is_empty());
        assert_eq!(numbers, Vec::from_iter(0..outbox.sent), "device {index}");
    }
}

#[test]
fn a_client_id_is_taken_over_on_any_shard_and_its_will_comes_before_its_successor() {
    let (broker, address) = with_door("");
    let mut last = with_will(hello(5, "pump"), 0).connect(&address);
    for level in [4, 5, 5] {
        let mut next = with_will(hello(level, "pump"), 0).connect(&address);
        next.publish(1, 1, "t", "back");
        std::mem::replace(&mut last, next).expect_close(0x8e);
    }
    let all = broker.consume("mqtt");
    assert_eq!(texts(&all), ["gone", "back"].repeat(3));
    assert_eq!([0, 1].map(|index| all[index].header("mqtt.will")), [Some("true"), None]);
}

#[test]
fn a_connection_that_is_taken_over_stores_or_counts_all_that_has_arrived() {
    let (broker, address) = with_door("");
    broker.connect().create_topic("mqtt", 1, &[]);
    broker.admin("quota set --client-id slow --produce 1B");
    for (id, stored, dropped) in [("pump", 1100, 0), ("slow", 1101, 1099)] {
        let mut old = with_will(hello(4, id), 0).connect(&address);
        old.send(&[old.message(0, 0, "t", &[], "old").repeat(1100), packet(0xe0, &[])].concat());
        // The old one waits out its debt, while the new one is let in.
        if id == "slow" {
            wait_for(|| broker.door_status("mqtt")["records"] == stored);
            broker.admin("quota set --client-id slow --produce 1GB");
            wait_for(|| hello(4, id).answer(&address) == 0);
        }
        hello(4, id).connect(&address).leave(&[]);
        assert_eq!(texts(&broker.consume("mqtt")), vec!["old"; stored]);
        assert_eq!(broker.door_status("mqtt")["dropped"], dropped);
    }
}

#[test]
fn a_user_can_neither_take_over_nor_push_out_the_session_of_another() {
    let (broker, address, password) = with_users("[mqtt]\nmax_sessions = 2");
    let of = |user, hello| Hello { login: Some([user, password]), ..hello };
    let mut ann = of("ann", lasting(5, "pump")).connect(&address);
    ann.publish(2, 1, "t", "same");
    let mut bob = of("bob", lasting(5, "pump")).connect(&address);
    assert!(!bob.is_resumed());
    bob.publish(2, 1, "t", "same");
    bob.release(1);
    ann.publish(2, 1, "t", "same");
    ann.release(1);
    assert_eq!(broker.consume("mqtt").len(), 2);

    ann.leave(&[]);
    assert_eq!(of("bob", lasting(5, "second")).answer(&address), 0x97);
    of("bob", hello(4, "needs no room")).connect(&address).publish(2, 1, "t", "");
    assert!(!of("ann", lasting(4, "second")).connect(&address).is_resumed());
    assert_eq!(of("bob", lasting(4, "second")).answer(&address), 3);
    bob.ping();
}

#[test]
fn a_will_follows_any_end_but_a_plain_disconnect() {
    let (broker, address) = with_door("");
    let connect = |level, id| with_will(hello(level, id), 0).connect(&address);
    let silent = Hello { keep_alive_s: 1, ..with_will(hello(5, "silent"), 0) }.connect(&address);
    let mut pinging = Hello { keep_alive_s: 1, ..hello(4, "pinging") }.connect(&address);
    connect(4, "polite").leave(&[]);
    connect(5, "polite").leave(&[0]);
    connect(5, "asks").leave(&[4]);
    drop(connect(4, "dropped"));
    connect(4, "rude").send(&[0, 0]);
    wait_for(|| {
        pinging.ping();
        broker.stderr().contains("keep-alive")
    });
    silent.expect_close(0x8d);
    pinging.ping();
    let all = broker.await_records("mqtt", 4);
    let ids = BTreeSet::from_iter(all.iter().filter_map(|record| record.header("mqtt.client_id")));
    assert_eq!(ids, BTreeSet::from(["asks", "dropped", "rude", "silent"]));
}

#[test]
fn a_delayed_will_waits_for_its_client_but_not_past_its_session() {
    let (broker, address) = with_door("[mqtt]\nsession_expiry = '30min'");
    let ids = |count| {
        let all = broker.await_records("mqtt", count);
        Vec::from_iter(all.iter().map(|record| record.header("mqtt.client_id").unwrap().to_owned()))
    };
    let connect = |id, delay_s| with_will(lasting(5, id), delay_s).connect(&address);
    let (first, second) = (connect("returns", 1000), connect("returns", 1000));
    assert!(holds(&second.connack, seconds(0x11, 1800)));
    first.expect_close(0x8e);
    second.leave(&[4]);
    lasting(5, "returns").connect(&address).leave(&[]);
    connect("wiped", 1000).leave(&[4]);
    hello(5, "wiped").connect(&address).leave(&[]);
    assert_eq!(ids(1), ["wiped"]);
    connect("ends", 1000).leave(&[vec![4, 5], seconds(0x11, 0)].concat());
    assert_eq!(ids(2)[1], "ends");
    assert!(!lasting(5, "ends").connect(&address).is_resumed());
    connect("late", 1).leave(&[4]);
    assert_eq!(ids(3)[2], "late");
}

#[test]
fn a_client_without_keep_alive_is_held_to_the_idle_time() {
    let (_broker, address) = with_door("[limits]\nidle_time = '300ms'");
    let mut patient = Hello { keep_alive_s: 600, ..hello(4, "patient") }.connect(&address);
    assert!(holds(&hello(5, "told").connect(&address).connack, [0x13, 0, 1]));
    hello(4, "silent").connect(&address).expect_close(0);
    patient.ping();
}

#[test]
fn wills_wait_only_within_their_share_of_the_memory() {
    let (broker, address) = with_door("[limits]\nmemory = '16MiB'");
    let payload = "x".repeat(60_000).leak();
    for n in 0..80 {
        let will = Some(("t", &*payload, seconds(0x18, 1000)));
        Hello { will, ..lasting(5, &n.to_string()) }.connect(&address).leave(&[4]);
    }
    let stored = wait_for_some(|| Some(broker.consume("mqtt").len()).filter(|&count| count > 0));
    assert!(stored < 40, "{stored}");
}
