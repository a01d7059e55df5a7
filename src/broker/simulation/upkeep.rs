//! Retention and compaction where something is wrong, scarce or very large.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{KIB, Node, batch, run};
use crate::broker::AppendError;
use crate::catalog::Topic;
use crate::config::Config;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::record::{Builder, Codec};
use crate::shard::CleanerError;
use crate::stats::{Counter, EventKind};

const COMPACT: (&str, &str) = ("cleanup.policy", "compact");

/// Each record's time is its offset.
async fn write(node: &Node, topic: &Topic, first: i64, keys: impl IntoIterator<Item = u32>) {
    let mut builder = Builder::new(Codec::None);
    for (offset, key) in (first..).zip(keys) {
        builder.push(offset, Some(&key.to_be_bytes()), Some(b"v"), &[]);
    }
    assert_eq!(node.append(topic, 0, builder.finish()).await, Ok(first));
}

async fn offsets(node: &Node, topic: &Arc<Topic>) -> Vec<i64> {
    node.consume(topic, 64 * KIB).await.unwrap().records.into_keys().collect()
}

fn files(disk: &SimulatedDisk, topic: &Topic) -> Vec<std::path::PathBuf> {
    let (image, id) = (&disk.state().image, topic.id.simple().to_string());
    let is_segment = |path: &str| path.contains(&id) && path.ends_with(".log");
    image
        .files()
        .map(|(path, _)| path.to_owned())
        .filter(|path| is_segment(path.to_str().unwrap()))
        .collect()
}

/// The cleaner has 32 KiB here, which holds 500 keys and the fate of 65,000 records.
#[test]
fn far_more_keys_and_records_than_memory_holds_are_compacted_exactly() {
    const KEYS: u32 = 70_000;
    let disk = SimulatedDisk::new(Image::default(), 1);
    disk.state().keeps_no_history = true;
    let compact = async |node: &Node| {
        let settings =
            [COMPACT, ("internal.segment.bytes", "300000"), ("min.compaction.lag.ms", "20000")];
        let topic = node.create_with("t", 1, &settings).await;
        for first in (0..2 * KEYS).step_by(1000) {
            write(node, &topic, first.into(), (first..first + 1000).map(|number| number % KEYS))
                .await;
        }
        let held = node.broker().compact(&topic).await.remove(0).unwrap();
        assert_eq!((held.before.records, held.held_by_lag), (0, 2 * i64::from(KEYS)));
        sleep(Duration::from_secs(20)).await;
        node.broker().compact(&topic).await.remove(0).unwrap();
        assert!(offsets(node, &topic).await.into_iter().eq(i64::from(KEYS)..2 * i64::from(KEYS)));
    };
    run(&disk, 0, 1, compact).unwrap();
}

#[test]
fn a_damaged_partition_stops_no_other_and_loses_nothing() {
    let disk = SimulatedDisk::new(Image::default(), 2);
    let compact = async |node: &Node| {
        let settings = [COMPACT, ("segment.ms", "5000")];
        let (bad, good) = (
            node.create_with("bad", 1, &settings).await,
            node.create_with("good", 1, &settings).await,
        );
        for (topic, first) in [(&bad, 0), (&bad, 2), (&good, 0), (&good, 2)] {
            write(node, topic, first, [1, 2]).await;
        }
        sleep(Duration::from_secs(1)).await;
        let before = files(&disk, &bad);
        disk.state().image.damage(&before[0], |bytes| *bytes.last_mut().unwrap() ^= 1);
        sleep(Duration::from_secs(30)).await;
        assert_eq!(offsets(node, &good).await, [2, 3]);
        let (_, facts) = node.broker().census().await.cleaner.remove(0);
        let failure = facts.failure.unwrap();
        assert!(
            failure.cause.contains("offsets 2 to 3 are damaged") && failure.attempts == 3,
            "{failure:?}"
        );
        assert!(matches!(node.broker().compact(&bad).await[..], [Err(CleanerError::Run(_))]));
        assert_eq!(files(&disk, &bad), before);

        disk.state().image.damage(&before[0], |bytes| *bytes.last_mut().unwrap() ^= 1);
        sleep(Duration::from_secs(60)).await;
        assert_eq!(
            (offsets(node, &bad).await, node.broker().census().await.cleaner.len()),
            (vec![2, 3], 0)
        );
    };
    run(&disk, 0, 1, compact).unwrap();
}

#[test]
fn small_segments_merge_and_the_log_outlives_both_checkpoints() {
    let disk = SimulatedDisk::new(Image::default(), 3);
    let compact = async |node: &Node| {
        let topic = node.create_with("t", 1, &[COMPACT, ("segment.ms", "100")]).await;
        let gone = node.create_with("gone", 1, &[("retention.ms", "100")]).await;
        write(node, &gone, 0, [1, 2, 3]).await;
        for offset in 0..20 {
            write(node, &topic, offset, [offset as u32 % 15]).await;
            sleep(Duration::from_millis(200)).await;
        }
        node.broker().compact(&topic).await.remove(0).unwrap();
        assert_eq!(files(&disk, &topic).len(), 1);
        node.stop().await;
    };
    run(&disk, 0, 1, compact).unwrap();
    // Where a source of a compaction is still there, the later revision wins.
    let history = std::mem::take(&mut disk.state().history);
    for mut image in history.into_iter().rev().take(25) {
        ["checkpoint.a", "checkpoint.b"].iter().for_each(|name| image.lose(name.as_ref()));
        let check = async |node: &Node| {
            let (topic, gone) = (node.topic("t"), node.topic("gone"));
            assert!(offsets(node, &topic).await.ends_with(&Vec::from_iter(5..20)));
            write(node, &topic, 20, [1]).await;
            write(node, &gone, 3, [1]).await;
        };
        run(&SimulatedDisk::new(image, 4), 0, 1, check).unwrap();
    }
}

#[test]
fn the_io_budget_is_a_live_setting() {
    let compact = async |node: &Node| {
        let topic =
            node.create_with("t", 1, &[COMPACT, ("internal.segment.bytes", "9000000")]).await;
        for first in (0..40_000).step_by(500) {
            write(node, &topic, first, 0..500).await;
        }
        let (shared, config) = (&node.broker().shared, Config::clone(&node.broker().config()));
        shared.reconfigure(Config { compaction_rate: Some(4 * KIB), ..config.clone() }).await;
        let watch = async {
            sleep(Duration::from_secs(20)).await;
            let (done, total) = node.broker().census().await.cleaner[0].1.progress.unwrap();
            assert!(
                (40 * KIB..=100 * KIB).contains(&done) && total > 800 * KIB,
                "{done} of {total}"
            );
            shared.reconfigure(config).await;
            sleep(Duration::from_secs(10)).await;
            assert_eq!(node.events(EventKind::Compaction).len(), 1);
        };
        let (mut results, ()) = tokio::join!(node.broker().compact(&topic), watch);
        let done = results.remove(0).unwrap();
        assert_eq!((done.before.records, done.after.records), (40_000, 500));
    };
    run(&SimulatedDisk::new(Image::default(), 5), 0, 1, compact).unwrap();
}

#[test]
fn records_are_deleted_on_a_disk_with_no_byte_free() {
    let disk = SimulatedDisk::new(Image::default(), 6);
    let fill = async |node: &Node| {
        let (old, asked) = (
            node.create_with("old", 1, &[("retention.ms", "5000")]).await,
            node.create("asked", 1).await,
        );
        for id in 0..10 {
            node.append(&old, 0, batch(id, 9000, None)).await.unwrap();
            node.append(&asked, 0, batch(id, 9000, None)).await.unwrap();
        }
        sleep(Duration::from_secs(1)).await;
        disk.state().full = true;
        while node.append(&asked, 0, batch(0, 9000, None)).await.is_ok() {}
        let deleted = node.broker().delete_records(vec![(asked.clone(), 0, Some(17))]).await;
        assert_eq!((deleted, files(&disk, &asked).len()), (vec![Ok(17)], 1));
        sleep(Duration::from_secs(6)).await;
        assert_eq!((node.start_offset(&old).await, files(&disk, &old).len()), (20, 0));
    };
    run(&disk, 0, 1, fill).unwrap();
}

#[test]
fn a_deletion_that_a_stop_refuses_moves_no_start() {
    let disk = SimulatedDisk::new(Image::default(), 6);
    let refuse = async |node: &Node| {
        let topic = node.create("asked", 1).await;
        node.append(&topic, 0, batch(0, 100, None)).await.unwrap();
        node.stop().await;
        let refused = node.broker().delete_records(vec![(topic.clone(), 0, Some(1))]).await;
        assert_eq!(
            (refused, node.start_offset(&topic).await),
            (vec![Err(AppendError::Stopping)], 0)
        );
    };
    run(&disk, 0, 1, refuse).unwrap();
}

#[test]
fn only_a_topic_that_opts_in_loses_records_to_the_budget() {
    let disk = SimulatedDisk::new(Image::default(), 7);
    disk.state().keeps_no_history = true;
    let fill = async |node: &Node| {
        let mut config = Config::clone(&node.broker().config());
        config.storage.max_size = Some(2048 * KIB);
        node.broker().shared.reconfigure(config).await;
        let kept = node.create("kept", 1).await;
        let lossy = node.create_with("lossy", 2, &[("weirlog.disk.full", "drop_oldest")]).await;
        node.append(&kept, 0, batch(0, 9000, None)).await.unwrap();
        for id in 0..600 {
            node.append(&lossy, i32::from(id >= 100), batch(id, 9000, None)).await.unwrap();
        }
        // The oldest went first, though the other shard's partition is the one that grows.
        assert_eq!(node.start_offset(&lossy).await, 200);
        assert!(node.broker().shared.stats[0].get(Counter::DroppedBytes) > 3000 * KIB);
        let refusal = loop {
            if let Err(error) = node.append(&kept, 0, batch(1, 9000, None)).await {
                break error;
            }
        };
        assert_eq!((refusal, node.start_offset(&kept).await), (AppendError::DiskFull, 0));

        // A later batch of a new producer must not overtake the one that was refused.
        assert_eq!(
            node.append(&kept, 0, batch(2, 10, Some((7, 0)))).await,
            Err(AppendError::DiskFull)
        );
        let end = node.broker().delete_records(vec![(kept.clone(), 0, None)]).await.remove(0);
        sleep(Duration::from_millis(100)).await;
        let overtaking = node.append(&kept, 0, batch(3, 10, Some((7, 2)))).await;
        assert!(matches!(overtaking, Err(AppendError::OutOfOrder { expected: 0, .. })));
        assert_eq!(node.append(&kept, 0, batch(2, 10, Some((7, 0)))).await, end);
    };
    run(&disk, 0, 2, fill).unwrap();
}

#[test]
fn a_compacted_topic_makes_its_own_room_and_a_lossy_one_keeps_what_fits() {
    let disk = SimulatedDisk::new(Image::default(), 8);
    disk.state().keeps_no_history = true;
    let fill = async |node: &Node| {
        let mut config = Config::clone(&node.broker().config());
        config.storage.max_size = Some(8192 * KIB);
        node.broker().shared.reconfigure(config).await;
        let settings =
            [COMPACT, ("segment.bytes", "1073741824"), ("min.cleanable.dirty.ratio", "1")];
        let compacted = node.create_with("compacted", 1, &settings).await;
        let append = async |topic: &Topic, batch: bytes::Bytes| {
            while node.append(topic, 0, batch.clone()).await == Err(AppendError::DiskFull) {
                sleep(Duration::from_millis(100)).await;
            }
        };
        for index in 0..900u32 {
            let mut builder = Builder::new(Codec::None);
            builder.push(0, Some(&(index % 10).to_be_bytes()), Some(&[0; 20_000]), &[]);
            append(&compacted, builder.finish()).await;
        }
        node.broker().compact(&compacted).await.remove(0).unwrap();

        // Other data leaves less than the margin at which dropping would begin.
        let kept = node.create("kept", 1).await;
        while node.broker().shared.stores()[0].budget.room() > 400 * KIB as i64 {
            append(&kept, batch(0, 20_000, None)).await;
        }
        let lossy = node.create_with("lossy", 1, &[("weirlog.disk.full", "drop_oldest")]).await;
        for id in 0..10 {
            append(&lossy, batch(id, 9000, None)).await;
        }
        sleep(Duration::from_secs(5)).await;
        assert_eq!(node.start_offset(&lossy).await, 0);
    };
    run(&disk, 0, 1, fill).unwrap();
}
