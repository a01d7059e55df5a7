//! A disk that fails, fills or hangs.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Node, batch, run};
use crate::broker::AppendError;
use crate::catalog::TopicRef;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::group::{Beat, Commit, Identity, Offset};
use crate::stats::EventKind;

#[test]
fn after_one_failed_sync_nothing_more_is_acknowledged() {
    // The larger batch skips the journal.
    for size in [100, 20_000] {
        let disk = SimulatedDisk::new(Image::default(), 1);
        let fail = async |node: &Node| {
            let topic = node.create("t", 2).await;
            for partition in 0..2 {
                node.append(&topic, partition, batch(1, size, None)).await.unwrap();
            }
            sleep(Duration::from_secs(2)).await;
            disk.state().syncs_before_failure = Some(0);
            for partition in [0, 0, 1] {
                let refused = node.append(&topic, partition, batch(2, size, None)).await;
                assert_eq!(refused, Err(AppendError::DiskFailed));
            }
            assert_eq!(node.read_all(&topic, 0).await, Ok(vec![Some(1)]));
            assert!(!node.events(EventKind::DiskFailed).is_empty());
        };
        run(&disk, 0, 2, fail).unwrap();
        let image = disk.state().image.cut_power(&mut fastrand::Rng::with_seed(1));
        let read = async |node: &Node| node.read_all(&node.topic("t"), 0).await.unwrap()[0];
        assert_eq!(run(&SimulatedDisk::new(image, 2), 0, 2, read), Ok(Some(1)));
    }
}

#[test]
fn a_full_disk_refuses_producers_serves_readers_and_recovers_by_itself() {
    [2000, 20_000].into_iter().for_each(fill_the_disk);
}

fn fill_the_disk(batch_bytes: usize) {
    let disk = SimulatedDisk::new(Image::default(), 3);
    let fill = async |node: &Node| {
        let (topic, doomed) = (node.create("t", 1).await, node.create("doomed", 1).await);
        node.append(&doomed, 0, batch(0, 20_000, None)).await.unwrap();
        sleep(Duration::from_secs(2)).await;
        disk.state().full = true;
        let mut stored = Vec::new();
        let refusal = loop {
            match node.append(&topic, 0, batch(stored.len() as u64, batch_bytes, None)).await {
                Ok(_) => stored.push(Some(stored.len() as u64)),
                Err(error) => break error,
            }
        };
        assert_eq!(refusal, AppendError::DiskFull);
        sleep(Duration::from_secs(10)).await;
        assert!(node.events(EventKind::Node).is_empty(), "it claims to take records again");
        assert!(!stored.is_empty() && node.read_all(&topic, 0).await == Ok(stored.clone()));

        node.broker()
            .delete_topics(&node.caller, vec![TopicRef::Id(doomed.id)])
            .await
            .remove(0)
            .unwrap();
        sleep(Duration::from_secs(3)).await;
        let id = doomed.id.simple().to_string();
        assert!(!disk.state().image.files().any(|(path, _)| path.to_str().unwrap().contains(&id)));

        disk.state().full = false;
        sleep(Duration::from_secs(3)).await;
        assert_eq!(node.append(&topic, 0, batch(99, 10, None)).await, Ok(2 * stored.len() as i64));
        assert!(node.events(EventKind::DiskFailed).is_empty());
    };
    run(&disk, 0, 1, fill).unwrap();
}

#[test]
fn while_a_sync_hangs_readers_are_served_and_see_only_durable_records() {
    let disk = SimulatedDisk::new(Image::default(), 4);
    let hang = async |node: &Node| {
        let topic = node.create("t", 1).await;
        node.append(&topic, 0, batch(1, 100, Some((7, 0)))).await.unwrap();
        disk.state().stalled = true;
        // The second is a retry, which must wait for its original.
        for _ in 0..2 {
            let append = node.append(&topic, 0, batch(2, 100, Some((7, 2))));
            assert!(timeout(Duration::from_secs(5), append).await.is_err());
        }
        assert_eq!(node.read_all(&topic, 0).await, Ok(vec![Some(1)]));
        disk.state().stalled = false;
        assert_eq!(node.append(&topic, 0, batch(2, 100, Some((7, 2)))).await, Ok(2));
    };
    run(&disk, 0, 2, hang).unwrap();
}

#[test]
fn heartbeats_are_answered_while_a_commit_waits_for_a_hanging_disk() {
    let disk = SimulatedDisk::new(Image::default(), 5);
    let hang = async |node: &Node| {
        let (topic, broker) = (node.create("t", 1).await, node.broker());
        let mut beat =
            Beat { member_id: "m".into(), topics: Some(["t".into()].into()), ..Beat::default() };
        beat.epoch = broker.consumer_heartbeat("g".into(), beat.clone()).await.unwrap().epoch;
        disk.state().stalled = true;
        let identity = Identity { member_id: "m".into(), instance_id: None, epoch: beat.epoch };
        let offsets =
            vec![((topic.id, 0), Offset { offset: 1, leader_epoch: -1, metadata: String::new() })];
        let commit = Commit { identity, knows_member_epochs: true, offsets, ..Commit::default() };
        let mut commit = broker.begin_commit("g".into(), commit).await;
        for _ in 0..20 {
            assert!(timeout(Duration::from_secs(3), &mut commit).await.is_err());
            broker.consumer_heartbeat("g".into(), beat.clone()).await.unwrap();
        }
        assert!(timeout(Duration::from_secs(3), node.committed("g", topic.id)).await.is_err());
        disk.state().stalled = false;
        assert_eq!((commit.await, node.committed("g", topic.id).await), (Ok(()), Some(1)));
    };
    run(&disk, 0, 2, hang).unwrap();
}

#[test]
fn offsets_can_be_committed_on_a_full_disk() {
    let disk = SimulatedDisk::new(Image::default(), 6);
    let fill = async |node: &Node| {
        let topic = node.create("t", 1).await;
        sleep(Duration::from_secs(2)).await;
        disk.state().full = true;
        while node.append(&topic, 0, batch(1, 2000, None)).await.is_ok() {
            sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(node.commit("g", topic.id, 2, 0).await, Ok(()));
    };
    run(&disk, 0, 1, fill).unwrap();
}

#[test]
fn at_the_limit_quiet_producers_of_other_partitions_make_way() {
    let work = async |node: &Node| {
        let mut config = crate::config::Config::clone(&node.broker().config());
        config.limits.producer_ids = 12;
        node.broker().shared.reconfigure(config).await;
        let topic = node.create("t", 2).await;
        let write = async |partition, producer| {
            node.append(&topic, partition, batch(1, 10, Some((producer, 0)))).await
        };
        for producer in 0..12 {
            write(i32::from(producer >= 8), producer).await.unwrap();
        }
        assert_eq!(write(1, 12).await, Err(AppendError::TooManyProducers));
        node.broker().shared.clock.pass(node.broker().shard.now_ms() + 16 * 60_000);
        assert_eq!(write(1, 12).await, Ok(8));
    };
    run(&SimulatedDisk::new(Image::default(), 7), 0, 1, work).unwrap();
}
