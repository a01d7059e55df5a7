//! What the next start makes of a failed sync, a short write, a torn tail or a ruined file.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::damage::{BATCHES, files, is_catalog, stored};
use super::{Node, batch, run};
use crate::broker::AppendError;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::stats::EventKind;

const PRODUCER: i64 = 7;

/// Batch `id` of the one producer. Every third skips the journal.
async fn send(node: &Node, id: u64) -> Result<i64, AppendError> {
    let batch = batch(id, [300, 3000, 14_000][id as usize % 3], Some((PRODUCER, 2 * id as i32)));
    node.append_patiently(&node.topic("t"), 0, batch).await
}

/// How many batches there are. They must be those from 0 on, each once.
async fn count(node: &Node) -> u64 {
    let ids = node.read_all(&node.topic("t"), 0).await.unwrap();
    assert!((0..).zip(&ids).all(|(id, found)| *found == Some(id)), "{ids:?}");
    assert_eq!(node.events(EventKind::Damage).pop().map(|event| event.message), None);
    ids.len() as u64
}

fn with_empty_topic() -> Image {
    let disk = SimulatedDisk::new(Image::default(), 1);
    run(&disk, 0, 1, async |node| drop(node.create("t", 1).await)).unwrap();
    disk.state().image.clone()
}

fn count_on(image: Image) -> u64 {
    run(&SimulatedDisk::new(image, 2), 0, 1, count).unwrap()
}

/// A start without a reboot reads from the page cache what the failed sync has lost for good.
#[test]
fn what_is_served_after_a_failed_sync_and_a_restart_outlasts_a_power_cut() {
    const COUNT: u64 = 14;
    let (empty, mut rng) = (with_empty_topic(), Rng::with_seed(1));
    for (seed, failing) in (0..2).flat_map(|seed| (0..).map(move |n| (seed, n)).take(60)) {
        let disk = SimulatedDisk::new(empty.clone(), seed);
        let write = async |node: &Node| {
            disk.state().syncs_before_failure = Some(failing);
            let mut acknowledged = 0;
            while acknowledged < COUNT && send(node, acknowledged).await.is_ok() {
                acknowledged += 1;
                sleep(Duration::from_millis(60)).await;
            }
            acknowledged
        };
        let acknowledged = run(&disk, seed, 1, write).unwrap();
        let disk = SimulatedDisk::new(disk.state().image.clone(), seed + 9);
        let resume = async |node: &Node| {
            let served = count(node).await;
            assert!(served >= acknowledged, "sync {failing}");
            let first_cut = disk.state().image.cut_power(&mut rng);
            for id in acknowledged..=COUNT {
                assert_eq!(send(node, id).await, Ok(2 * id as i64), "sync {failing}");
            }
            node.stop().await;
            (served, first_cut)
        };
        let (served, first_cut) = run(&disk, seed, 1, resume).unwrap();
        assert!(count_on(first_cut) >= served, "sync {failing}");
        assert_eq!(count_on(disk.state().image.cut_power(&mut rng)), COUNT + 1, "sync {failing}");
    }
}

/// librdkafka takes the refusal to mean that nothing was written.
#[test]
fn a_batch_that_a_full_disk_refused_never_turns_up_though_writes_were_cut_short() {
    let (empty, mut rng) = (with_empty_topic(), Rng::with_seed(2));
    for full_from in 0..9 {
        let disk = SimulatedDisk::new(empty.clone(), full_from);
        let fill = async |node: &Node| {
            sleep(Duration::from_secs(2)).await;
            for id in 0.. {
                disk.state().full = id >= full_from;
                if let Err(refusal) = send(node, id).await {
                    assert_eq!(refusal, AppendError::DiskFull);
                    sleep(Duration::from_secs(2)).await;
                    return id;
                }
            }
            unreachable!()
        };
        let acknowledged = run(&disk, 0, 1, fill).unwrap();
        let killed = disk.state().image.clone();
        assert_eq!([killed.cut_power(&mut rng), killed].map(count_on), [acknowledged; 2]);
    }
}

/// A producer that the log does not know may start at any sequence.
#[test]
fn a_first_batch_that_was_refused_is_not_overtaken_by_the_second() {
    let disk = SimulatedDisk::new(with_empty_topic(), 3);
    let work = async |node: &Node| {
        let set_full = async |is_full| {
            disk.state().full = is_full;
            node.broker().shared.reconfigure((*node.broker().config()).clone()).await;
            sleep(Duration::from_secs(3)).await;
        };
        set_full(true).await;
        assert_eq!(send(node, 0).await, Err(AppendError::DiskFull));
        set_full(false).await;
        assert!(matches!(send(node, 1).await, Err(AppendError::OutOfOrder { expected: 0, .. })));
        assert_eq!([send(node, 0).await, send(node, 1).await], [Ok(0), Ok(2)]);
    };
    run(&disk, 0, 1, work).unwrap();
}

#[test]
fn a_batch_behind_a_refused_one_is_told_the_cause_and_not_of_a_gap() {
    let disk = SimulatedDisk::new(with_empty_topic(), 3);
    let work = async |node: &Node| {
        let send_three = async || [send(node, 0).await, send(node, 1).await, send(node, 2).await];
        let refusing = |error: AppendError| [Ok(0), Err(error.clone()), Err(error)];
        send(node, 0).await.unwrap();
        disk.state().full = true;
        node.broker().shared.reconfigure((*node.broker().config()).clone()).await;
        sleep(Duration::from_secs(3)).await;
        assert_eq!(send_three().await, refusing(AppendError::DiskFull));
        disk.state().full = false;
        node.stop().await;
        assert_eq!(send_three().await, refusing(AppendError::Stopping));
    };
    run(&disk, 0, 1, work).unwrap();
}

#[test]
fn a_group_that_commits_what_it_has_read_is_never_past_the_end_after_a_power_cut() {
    let (disk, mut rng) = (SimulatedDisk::new(with_empty_topic(), 4), Rng::with_seed(4));
    let work = async |node: &Node| {
        let (topic, is_writing) = (node.topic("t"), Cell::new(true));
        let write = async {
            for id in 0..12 {
                send(node, id).await.unwrap();
            }
            is_writing.set(false);
        };
        let follow = async {
            while is_writing.get() {
                let (_, end) = node.read(&topic, 0, 0, 0).await.unwrap();
                node.commit("g", topic.id, end, 0).await.unwrap();
            }
        };
        tokio::join!(write, follow);
    };
    run(&disk, 0, 2, work).unwrap();
    let (history, mut furthest) = (std::mem::take(&mut disk.state().history), None);
    for image in history {
        let check = async |node: &Node| {
            let committed = node.committed("g", node.topic("t").id).await;
            assert!(committed <= Some(2 * count(node).await as i64));
            committed
        };
        let after = SimulatedDisk::new(image.cut_power(&mut rng), 5);
        furthest = furthest.max(run(&after, 0, 1, check).unwrap());
    }
    assert!(furthest > Some(12), "the group did not follow");
}

fn topic_segments(image: &Image, topic: uuid::Uuid) -> Vec<(PathBuf, Vec<u8>)> {
    let is_ours = |path: &Path| path.to_str().unwrap().contains(&topic.simple().to_string());
    files(image, ".log").into_iter().filter(|(path, _)| is_ours(path)).collect()
}

#[test]
fn a_torn_tail_is_set_aside_and_begins_a_leader_epoch_but_is_no_damage() {
    let mut image = stored(false);
    let (last, _) = files(&image, ".log").into_iter().rfind(|(path, _)| !is_catalog(path)).unwrap();
    // Past all that the journal will put back.
    let torn = batch(99, 9000, None).slice(..8000);
    image.damage(&last, |bytes| bytes.extend([&[0; 30_000], &torn[..]].concat()));
    let disk = SimulatedDisk::new(image, 6);
    let check = async |node: &Node| {
        let topic = node.topic("t");
        assert_eq!((count(node).await, topic.partitions[0].leader_epoch), (BATCHES, 1));
        let events = node.events(EventKind::Recovery);
        assert!(events.iter().any(|event| event.message.contains("are set aside")));
        assert_eq!(node.append(&topic, 0, batch(BATCHES, 9, None)).await, Ok(2 * BATCHES as i64));
    };
    run(&disk, 0, 1, check).unwrap();
    let kept = files(&disk.state().image, ".log");
    assert!(
        kept.iter().any(|(path, bytes)| path.starts_with("set-aside") && bytes.ends_with(&torn))
    );
}

#[test]
fn no_file_that_is_ruined_or_lost_takes_the_records_in_another_with_it() {
    let disk = SimulatedDisk::new(stored(true), 7);
    let add_state = async |node: &Node| {
        let topic = node.topic("t").id;
        node.commit("g", topic, 2, 0).await.unwrap();
        node.broker().init_transactions("a".into(), 1000, None).await.unwrap();
        node.stop().await;
        topic
    };
    let topic = run(&disk, 0, 1, add_state).unwrap();
    let sound = disk.state().image.clone();
    for (path, _) in files(&sound, "") {
        let (mut zeroed, mut emptied, mut lost) = (sound.clone(), sound.clone(), sound.clone());
        zeroed.damage(&path, |bytes| bytes.fill(0));
        emptied.damage(&path, Vec::clear);
        lost.lose(&path);
        for (how, image) in [("zeroed", zeroed), ("emptied", emptied), ("lost", lost)] {
            let (before, disk) = (topic_segments(&image, topic), SimulatedDisk::new(image, 8));
            let look = async |node: &Node| {
                let mut is_whole = false;
                if let Some(topic) = node.broker().catalog().by_name("t") {
                    let ids = node.read_all(topic, 0).await.unwrap_or_default();
                    let offset = timeout(Duration::from_secs(9), node.committed("g", topic.id));
                    is_whole = ids.iter().flatten().count() as u64 == BATCHES
                        && offset.await == Ok(Some(2));
                }
                sleep(Duration::from_secs(2)).await;
                node.stop().await;
                is_whole || !node.events(EventKind::Damage).is_empty()
            };
            assert_eq!(run(&disk, 0, 1, look), Ok(true), "{path:?} {how}: a loss is not reported");
            let after = topic_segments(&disk.state().image, topic);
            assert!(before.iter().all(|file| after.contains(file)), "{path:?} {how}");
        }
    }
}
