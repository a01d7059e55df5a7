//! Devices publish at MQTT's QoS 2 through reconnects, power cuts and disks that fill or fail. Every
//! message is stored once, and in order.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::time::sleep;

use super::bay::{Bay, STALL_TIMEOUT};
use super::operator::empty_disks;
use super::{KIB, Node, run, seeds};
use crate::broker::{AppendError, OnceMessage, Seat, SessionError};
use crate::disk::sim::{Image, SimulatedDisk};
use crate::record;
use crate::stats::{Counter, EventKind};

const DEVICES: usize = 3;
const PARTITIONS: i32 = 2;
/// Few, so that each is soon used again.
const PACKET_IDS: u16 = 3;
const CUTS_IN_A_LIFE: usize = 30;

/// What a client keeps.
#[derive(Clone, Default)]
struct Device {
    has_session: bool,
    /// Its messages are numbered from 0.
    sent: u32,
    /// A packet id, and its message until that has had its PUBREC.
    unfinished: VecDeque<(u16, Option<u32>)>,
}

struct Fleet<'a> {
    disk: &'a SimulatedDisk,
    devices: RefCell<Vec<Device>>,
    /// The devices as they were, each time after so many file operations.
    past: RefCell<Vec<(usize, Vec<Device>)>>,
}

impl<'a> Fleet<'a> {
    fn new(disk: &'a SimulatedDisk, devices: Vec<Device>) -> Fleet<'a> {
        Fleet { disk, past: vec![(0, devices.clone())].into(), devices: devices.into() }
    }

    fn change(&self, index: usize, change: impl FnOnce(&mut Device)) {
        change(&mut self.devices.borrow_mut()[index]);
        let operations = self.disk.state().history.len();
        self.past.borrow_mut().push((operations, self.devices.borrow().clone()));
    }

    fn after(&self, operations: usize) -> Vec<Device> {
        self.past.borrow().iter().rfind(|(then, _)| *then <= operations).unwrap().1.clone()
    }

    /// Returns whether each device has finished `more` new messages, and all from before.
    async fn publish(&self, node: &Node, more: u32, seed: u64) -> bool {
        let each = async |index: usize| {
            let (mut rng, goal) =
                (Rng::with_seed(seed + index as u64), self.devices.borrow()[index].sent + more);
            for _ in 0..200 {
                match self.connection(node, index, goal, &mut rng).await {
                    Ok(true) => return true,
                    Ok(false) => {}
                    Err(_) => sleep(Duration::from_millis(300)).await,
                }
            }
            false
        };
        join_all((0..DEVICES).map(each)).await.into_iter().all(|is_done| is_done)
    }

    /// It may break off at any time, with messages on their way.
    async fn connection(
        &self,
        node: &Node,
        index: usize,
        goal: u32,
        rng: &mut Rng,
    ) -> Result<bool, SessionError> {
        let broker = &node.brokers[rng.usize(..node.brokers.len())];
        // Long, so that the state log is soon replaced by a snapshot.
        let (caller, id) = (broker.connect(node.caller.address), index.to_string().repeat(600));
        let seat = broker.join_session(&caller, &id, false, 3600).await?.seat;
        self.change(index, |device| {
            assert!(seat.is_resumed || !device.has_session, "a session is lost");
            device.has_session = true;
        });
        loop {
            self.change(index, |device| device.fill_window(goal));
            let (unfinished, mut replies) =
                (self.devices.borrow()[index].unfinished.clone(), Vec::new());
            if unfinished.is_empty() {
                return Ok(true);
            }
            for &(packet_id, number) in &unfinished {
                // As a client that has no patience.
                if rng.u8(..8) == 0 {
                    drop(send(node, &seat, index, packet_id, number).await);
                }
                replies.push(send(node, &seat, index, packet_id, number).await);
            }
            for (reply, (packet_id, number)) in replies.into_iter().zip(unfinished) {
                if rng.u8(..12) == 0 {
                    sleep(Duration::from_micros(rng.u64(..3000))).await;
                    return Ok(false);
                }
                reply.await.unwrap()?;
                self.change(index, |device| {
                    device.unfinished.pop_front();
                    device.unfinished.extend(number.map(|_| (packet_id, None)));
                });
            }
        }
    }

    async fn check(&self, node: &Node) {
        let (topic, mut stored) = (node.topic("t"), BTreeMap::<_, Vec<u32>>::new());
        for partition in 0..PARTITIONS {
            let mut next = 0;
            while let (bytes, end) = node.read(&topic, partition, next, 64 * KIB).await.unwrap()
                && next < end
            {
                for batch in record::batches(&bytes) {
                    let visit = |record: record::Record| {
                        let number =
                            u32::from_be_bytes(*record.value.unwrap().first_chunk().unwrap());
                        stored.entry((record.key.unwrap()[0], partition)).or_default().push(number);
                        next = record.offset + 1;
                        ControlFlow::Continue(())
                    };
                    record::for_each_record(batch, visit).unwrap();
                }
            }
        }
        let mut sent = BTreeMap::<_, Vec<u32>>::new();
        for (index, device) in (0..).zip(self.devices.borrow().iter()) {
            (0..device.sent)
                .for_each(|n| sent.entry((index, partition_of(n))).or_default().push(n));
        }
        assert_eq!(stored, sent);
    }
}

impl Device {
    fn fill_window(&mut self, goal: u32) {
        for packet_id in 1..=PACKET_IDS {
            if self.sent < goal && self.unfinished.iter().all(|used| used.0 != packet_id) {
                self.unfinished.push_back((packet_id, Some(self.sent)));
                self.sent += 1;
            }
        }
    }
}

fn partition_of(number: u32) -> i32 {
    number as i32 / 2 % PARTITIONS
}

async fn send(
    node: &Node,
    seat: &Seat,
    index: usize,
    packet_id: u16,
    number: Option<u32>,
) -> crate::broker::Reply<Result<(), SessionError>> {
    let Some(number) = number else {
        return node.broker().release_packet_id(seat, packet_id).await;
    };
    // Some skip the journal.
    let value = number.to_be_bytes().repeat(if number % 7 == 3 { 3200 } else { 10 });
    let message = OnceMessage {
        topic: node.topic("t"),
        partition: partition_of(number),
        // All alike, so that only a durable release tells a new message from an old one.
        digest: 0,
        timestamp: 0,
        key: Some(vec![index as u8]),
        bytes: value.len() + 20,
        value: Some(value),
        headers: Vec::new(),
    };
    node.broker().publish_once(seat, packet_id, message).await
}

fn with_topic(seed: u64) -> Image {
    let disk = SimulatedDisk::new(Image::default(), seed);
    run(&disk, seed, 1, async |node| drop(node.create("t", PARTITIONS).await)).unwrap();
    disk.state().image.clone()
}

fn finish_and_check(image: Image, devices: Vec<Device>, seed: u64, rng: &mut Rng) {
    let disk = SimulatedDisk::new(image, rng.u64(..));
    disk.state().keeps_no_history = true;
    let (fleet, shards) = (Fleet::new(&disk, devices), rng.usize(1..=2));
    let finish = async |node: &Node| {
        assert!(fleet.publish(node, PACKET_IDS.into(), rng.u64(..1 << 60)).await, "seed {seed}");
        fleet.check(node).await
    };
    run(&disk, seed, shards, finish).unwrap();
}

#[test]
fn a_message_is_stored_once_wherever_the_power_restarts() {
    for seed in 0..seeds(2) {
        let (mut rng, mut image) = (Rng::with_seed(seed), with_topic(seed));
        let mut devices = vec![Device::default(); DEVICES];
        for _ in 0..2 {
            let disk = SimulatedDisk::new(image, rng.u64(..));
            let (fleet, shards) = (Fleet::new(&disk, devices), rng.usize(1..=3));
            let work = async |node: &Node| fleet.publish(node, 16, rng.u64(..1 << 60)).await;
            assert_eq!(run(&disk, seed, shards, work), Ok(true));
            let history = std::mem::take(&mut disk.state().history);
            let cut = |rng: &mut Rng| {
                let index = rng.usize(..history.len());
                let is_kill = rng.u8(..4) == 0;
                let image =
                    if is_kill { history[index].clone() } else { history[index].cut_power(rng) };
                (image, fleet.after(index + 1))
            };
            for _ in 0..CUTS_IN_A_LIFE {
                let (image, devices) = cut(&mut rng);
                finish_and_check(image, devices, seed, &mut rng);
            }
            (image, devices) = cut(&mut rng);
        }
    }
}

#[test]
fn a_message_is_stored_once_though_the_disk_fills_or_fails() {
    let mut refused = 0;
    for seed in 0..seeds(12) {
        let (mut rng, disk) = (Rng::with_seed(seed), SimulatedDisk::new(with_topic(seed), seed));
        let (fleet, fails) = (Fleet::new(&disk, vec![Device::default(); DEVICES]), seed % 2 == 0);
        let trouble = async {
            let operations = rng.usize(20..60);
            while disk.state().history.len() < operations {
                sleep(Duration::from_millis(1)).await;
            }
            disk.state().syncs_before_failure = fails.then_some(0);
            disk.state().full = !fails;
            sleep(Duration::from_secs(5)).await;
            disk.state().full = false;
        };
        let work = async |node: &Node| {
            let is_done = join(fleet.publish(node, 40, seed), trouble).await.0;
            refused += node.events(EventKind::DiskFull).len();
            is_done
        };
        assert_eq!(run(&disk, seed, 2, work), Ok(!fails), "seed {seed}");
        let image = disk.state().image.cut_power(&mut rng);
        finish_and_check(image, fleet.devices.take(), seed, &mut rng);
    }
    assert!(refused > 0);
}

#[test]
fn a_message_in_doubt_waits_for_its_disk_and_is_not_overtaken() {
    for restarts in [false, true] {
        let (dirs, images) = empty_disks(2);
        let bay = Bay::with(0, dirs, images);
        let connect = async |node: &Node| {
            let caller = node.broker().connect(node.caller.address);
            node.broker().join_session(&caller, "pump", false, 3600).await.unwrap().seat
        };
        let publish = async |node: &Node, seat: &Seat, number: u32| {
            send(node, seat, 0, number as u16 + 1, Some(number)).await.await.unwrap()
        };
        let resend = async |node: &Node| {
            sleep(Duration::from_secs(20)).await;
            let seat = connect(node).await;
            assert_eq!(
                [publish(node, &seat, 0).await, publish(node, &seat, 1).await],
                [Ok(()), Ok(())]
            );
            node.read(&node.topic("t"), 0, 0, KIB).await.unwrap().1
        };
        let stall = async |node: &Node| {
            node.create_with("t", 1, &[("weirlog.disks", "b")]).await;
            let (seat, disk) = (connect(node).await, bay.disk("/b"));
            let hang = async {
                // The batch has been accepted, and is not yet durable.
                while node.broker().shared.stats.iter().all(|it| it.get(Counter::BatchesIn) == 0) {
                    sleep(Duration::from_millis(1)).await;
                }
                disk.state().stalled = true;
            };
            let outcome = join(publish(node, &seat, 0), hang).await.0;
            assert_eq!(outcome, Err(AppendError::DiskStalled.into()));
            sleep(2 * STALL_TIMEOUT).await;
            assert_eq!(publish(node, &seat, 1).await, Err(SessionError::Halted));
            assert_eq!(publish(node, &connect(node).await, 0).await, Err(SessionError::InDoubt));
            disk.state().stalled = restarts;
            if restarts { None } else { Some(resend(node).await) }
        };
        let end = bay.run(2, &[], stall).unwrap();
        let again = || Bay::with(0, dirs, bay.images()).run(1, &[], resend).unwrap();
        assert_eq!(end.unwrap_or_else(again), 2);
    }
}

#[test]
fn a_session_expires_or_is_wiped_for_good() {
    let disk = SimulatedDisk::new(Image::default(), 1);
    let join = async |node: &Node, id, is_clean, expiry_s| {
        node.broker().join_session(&node.caller, id, is_clean, expiry_s).await.unwrap().seat
    };
    let first = async |node: &Node| {
        for (id, expiry_s) in [("brief", 5), ("long", 500), ("wiped", 500)] {
            let seat = join(node, id, false, expiry_s).await;
            node.broker().part_session(&seat, expiry_s).await;
        }
        sleep(Duration::from_secs(6)).await;
        assert!(!join(node, "wiped", true, 0).await.is_stored);
    };
    run(&disk, 0, 2, first).unwrap();
    let image = disk.state().image.cut_power(&mut Rng::with_seed(1));
    let second = async |node: &Node| {
        join_all(
            ["brief", "long", "wiped"].map(async |id| join(node, id, false, 0).await.is_resumed),
        )
        .await
    };
    assert_eq!(run(&SimulatedDisk::new(image, 2), 0, 1, second), Ok(vec![false, true, false]));
}

#[test]
fn a_resent_message_is_not_acknowledged_while_too_few_copies_have_it() {
    let (dirs, images) = empty_disks(2);
    let bay = Bay::with(0, dirs, images);
    let publish = async |node: &Node| {
        let seat = node.broker().join_session(&node.caller, "a", false, 3600).await.unwrap().seat;
        send(node, &seat, 0, 1, Some(0)).await.await.unwrap()
    };
    let work = async |node: &Node| {
        let topic = node.create_with("t", 1, &[("min.insync.replicas", "2")]).await;
        let disk = bay.disk("/a");
        let fail = async {
            // The batch has been accepted, and is not yet durable.
            while node.broker().shared.stats.iter().all(|it| it.get(Counter::BatchesIn) == 0) {
                sleep(Duration::from_millis(1)).await;
            }
            disk.state().stalled = true;
        };
        let outcome = join(publish(node), fail).await.0;
        assert_eq!(outcome, Err(AppendError::TooFewCopiesTookIt.into()));
        sleep(2 * STALL_TIMEOUT).await;
        assert_eq!(publish(node).await, Err(SessionError::InDoubt));
        disk.state().stalled = false;
        node.settled().await;
        sleep(STALL_TIMEOUT).await;
        assert_eq!(publish(node).await, Ok(()));
        assert_eq!(node.read(&topic, 0, 0, KIB).await.unwrap().1, 1);
    };
    bay.run(1, &[], work).unwrap();
}
