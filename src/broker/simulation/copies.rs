//! What copies promise, one case at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::bay::{Bay, STALL_TIMEOUT, WITNESS};
use super::operator::empty_disks;
use super::{Node, batch};
use crate::broker::{AppendError, DiskState, Order, Place, ReadError};
use crate::catalog::{NewTopic, Topic, TopicRef};
use crate::disk::sim::Image;
use crate::record::{Builder, Codec};
use crate::stats::{Counter, EventKind};

fn bay(disks: usize, has_witness: bool) -> Arc<Bay> {
    let (dirs, mut images) = empty_disks(disks);
    images.retain(|dir, _| has_witness || dir.as_os_str() != WITNESS);
    Bay::with(0, dirs, images)
}

/// The same machine at its next start, without `lost`.
fn without(bay: &Bay, disks: usize, lost: &str) -> Arc<Bay> {
    let mut images = bay.images();
    images.remove(std::path::Path::new(lost));
    Bay::with(0, empty_disks(disks).0, images)
}

fn ids(range: std::ops::Range<u64>) -> Result<Vec<Option<u64>>, ReadError> {
    Ok(range.map(Some).collect())
}

impl Node {
    async fn fill(&self, topic: &Topic, ids: std::ops::Range<u64>) {
        for id in ids {
            assert_eq!(self.append(topic, 0, batch(id, 5000, None)).await, Ok(2 * id as i64));
        }
    }

    async fn order(&self, order: Order) {
        self.broker().shared.order(order).await.unwrap();
    }
}

#[test]
fn writes_go_on_at_once_without_a_failed_disk_and_after_the_timeout_without_a_stalled_one() {
    for stalls in [false, true] {
        let bay = bay(2, true);
        let work = async |node: &Node| {
            let topic = node.create("t", 1).await;
            let alone = node.create_with("alone", 1, &[("weirlog.disks", "b")]).await;
            node.fill(&topic, 0..20).await;
            let (disk, began) = (bay.disk("/a"), Instant::now());
            if stalls {
                disk.state().stalled = true
            } else {
                disk.state().dead = true
            }
            node.fill(&alone, 0..1).await;
            assert!(began.elapsed() < STALL_TIMEOUT / 4, "another disk's partition was held up");
            node.fill(&topic, 20..21).await;
            assert_eq!(began.elapsed() >= STALL_TIMEOUT, stalls);
            assert!(began.elapsed() < 2 * STALL_TIMEOUT);
            assert_eq!(node.in_sync(&topic, 0), ["/b"].map(std::path::PathBuf::from));
            assert_eq!(node.commit("g", topic.id, 4, 0).await, Ok(()));
            node.fill(&topic, 21..40).await;
            assert_eq!(node.read_all(&topic, 0).await, ids(0..40));

            let image = disk.state().image.clone();
            if stalls {
                disk.state().stalled = false
            } else {
                bay.insert("/a", image)
            }
            node.check_copies_are_equal(&bay).await.unwrap();
            assert_eq!(node.in_sync(&topic, 0).len(), 2);
        };
        bay.run(2, &[], work).unwrap();
    }
}

#[test]
fn too_few_copies_refuse_producers_and_none_leaves_other_partitions_alone() {
    let bay = bay(2, true);
    let work = async |node: &Node| {
        let strict = node.create_with("strict", 1, &[("min.insync.replicas", "3")]).await;
        let single = node.create_with("single", 1, &[("weirlog.disks", "/a")]).await;
        for topic in [&strict, &single] {
            node.fill(topic, 0..3).await;
        }
        bay.disk("/a").state().dead = true;
        assert_eq!(
            node.append(&strict, 0, batch(3, 10, None)).await,
            Err(AppendError::TooFewCopiesTookIt)
        );
        assert_eq!(
            node.append(&strict, 0, batch(4, 10, None)).await,
            Err(AppendError::TooFewCopies)
        );
        sleep(Duration::from_millis(200)).await;
        assert_eq!(node.append(&single, 0, batch(3, 10, None)).await, Err(AppendError::Offline));
        assert!(matches!(node.read_all(&single, 0).await, Err(ReadError::Unavailable(_))));
        assert_eq!(node.read_all(&strict, 0).await, ids(0..4));

        let image = bay.disk("/a").state().image.clone();
        bay.insert("/a", image);
        node.settled().await;
        node.fill(&strict, 4..5).await;
        node.fill(&single, 3..4).await;
        assert_eq!(node.read_all(&single, 0).await, ids(0..4));
    };
    bay.run(1, &[], work).unwrap();
}

/// Ten batches are on both disks, and ten more only on the second.
fn diverged(has_witness: bool) -> Arc<Bay> {
    let bay = bay(2, has_witness);
    let work = async |node: &Node| {
        let topic = node.create("t", 1).await;
        node.fill(&topic, 0..10).await;
        bay.disk("/a").state().dead = true;
        node.fill(&topic, 10..20).await;
    };
    bay.run(1, &[], work).unwrap();
    bay
}

#[test]
fn a_stale_disk_never_starts_alone_unless_the_other_is_given_up() {
    for has_witness in [true, false] {
        let bay = diverged(has_witness);
        let refusal = without(&bay, 2, "/b").run(1, &[], async |_| ()).unwrap_err();
        assert!(refusal.contains("weirlog disk forget /b"), "{refusal}");
        let read = async |node: &Node| node.read_all(&node.topic("t"), 0).await;
        assert_eq!(without(&bay, 2, "/a").run(1, &[], read).ok(), has_witness.then(|| ids(0..20)));
        assert_eq!(without(&bay, 2, "/a").run(1, &["/a".into()], read), Ok(ids(0..20)));
    }
}

#[test]
fn a_copy_that_is_out_of_sync_leads_only_when_its_topic_allows_it_and_in_a_new_epoch() {
    let work = async |node: &Node| {
        assert!(matches!(node.read_all(&node.topic("t"), 0).await, Err(ReadError::Unavailable(_))));
        node.set("t", "unclean.leader.election.enable", "TRUE").await;
        sleep(Duration::from_secs(1)).await;
        let topic = node.topic("t");
        assert_eq!(node.read_all(&topic, 0).await, ids(0..10));
        assert!(topic.partitions[0].leader_epoch > 100);
        assert!(
            node.events(EventKind::Damage)
                .iter()
                .any(|event| event.message.contains("from offset 20 are lost"))
        );
        node.fill(&topic, 10..12).await;
    };
    without(&diverged(true), 2, "/b").run(1, &["/b".into()], work).unwrap();
}

#[test]
fn an_empty_directory_is_a_new_disk_only_once_an_operator_says_so() {
    let bay = without(&diverged(true), 2, "/a");
    bay.insert("/a", Image::default());
    let work = async |node: &Node| {
        sleep(Duration::from_secs(10)).await;
        assert_eq!(bay.disk("/a").state().image.files().count(), 0);
        let disks = node.broker().shared.report_disks().await;
        assert!(
            disks[0].state == DiskState::Missing
                && disks[0].trouble.as_ref().unwrap().contains("disk replace /a")
        );
        node.order(Order::Replace { dir: "/a".into() }).await;
        node.check_copies_are_equal(&bay).await.unwrap();
    };
    bay.run(1, &[], work).unwrap();
    let read = async |node: &Node| node.read_all(&node.topic("t"), 0).await;
    assert_eq!(without(&bay, 2, "/b").run(1, &[], read), Ok(ids(0..20)));
}

#[test]
fn a_second_disk_is_added_live_and_the_first_is_drained_and_given_up() {
    let (_, mut images) = empty_disks(1);
    images.insert("/b".into(), Image::default());
    let bay = Bay::with(0, &["/a"], images);
    let work = async |node: &Node| {
        let one = NewTopic { replication_factor: Some(1), ..NewTopic::named("one") };
        let one =
            node.broker().create_topics(&node.caller, vec![one], false).await.remove(0).unwrap();
        let topic = node.create("t", 1).await;
        for topic in [&one, &topic] {
            node.fill(topic, 0..30).await;
        }
        node.commit("g", topic.id, 8, 0).await.unwrap();
        let mut config = bay.config(2);
        config.storage.dirs.push("/b".into());
        node.broker().shared.reconfigure(config).await;
        tokio::join!(node.fill(&topic, 30..60), node.settled());
        assert_eq!([&one, &topic].map(|topic| node.in_sync(topic, 0).len()), [1, 2]);

        let forget = || Order::Forget { disk: "a".into() };
        assert!(node.broker().shared.order(forget()).await.is_err());
        node.order(Order::Drain { disk: "a".into(), undo: false }).await;
        tokio::join!(node.fill(&one, 30..60), node.settled());
        node.order(forget()).await;
    };
    bay.run(2, &[], work).unwrap();
    let mut images = bay.images();
    images.remove(std::path::Path::new("/a"));
    let read = async |node: &Node| {
        for name in ["one", "t"] {
            assert_eq!(node.read_all(&node.topic(name), 0).await, ids(0..60));
        }
        node.committed("g", node.topic("t").id).await
    };
    assert_eq!(Bay::with(0, &["/b"], images).run(3, &[], read), Ok(Some(8)));
}

#[test]
fn damage_is_hidden_from_readers_and_mended_by_them_or_by_a_scrub() {
    let bay = bay(2, true);
    let fill = async |node: &Node| {
        node.fill(&*node.create("t", 1).await, 0..30).await;
        node.stop().await;
        node.topic("t").id.simple().to_string()
    };
    let id = bay.run(1, &[], fill).unwrap();
    for scrubs in [false, true] {
        let mut images = bay.images();
        for (dir, position) in [("/a", 7000), ("/b", 17_000)] {
            let image = images.get_mut(std::path::Path::new(dir)).unwrap();
            let is_ours = |path: &&std::path::Path| {
                path.to_str().unwrap().contains(&id) && path.extension().unwrap() == "log"
            };
            let paths = Vec::from_iter(
                image.files().map(|(path, _)| path).filter(is_ours).map(std::path::PathBuf::from),
            );
            image.damage(&paths[0], |bytes| bytes[position] ^= 1);
        }
        let damaged = Bay::with(0, empty_disks(2).0, images);
        let work = async |node: &Node| {
            if scrubs {
                node.order(Order::Scrub).await;
            } else {
                assert_eq!(node.read_all(&node.topic("t"), 0).await, ids(0..30));
            }
            sleep(Duration::from_secs(5)).await;
            assert_eq!(node.events(EventKind::Mended).len(), 1 + usize::from(scrubs));
            node.check_copies_are_equal(&damaged).await.is_ok()
        };
        assert_eq!(damaged.run(1, &[], work), Ok(scrubs));
    }
}

#[test]
fn a_topic_that_was_deleted_while_a_disk_was_away_goes_from_it_too() {
    let bay = diverged(true);
    let (away, image) =
        (without(&bay, 2, "/a"), bay.images().remove(std::path::Path::new("/a")).unwrap());
    let delete = async |node: &Node| {
        let id = node.topic("t").id;
        node.broker().delete_topics(&node.caller, vec![TopicRef::Id(id)]).await.remove(0).unwrap();
        sleep(Duration::from_secs(5)).await;
        away.insert("/a", image);
        node.settled().await;
        sleep(Duration::from_secs(5)).await;
        assert!(node.broker().shared.roster.load().listed().all(|(log, _)| log.topic != id));
        id.simple().to_string()
    };
    let id = away.run(1, &[], delete).unwrap();
    assert!(
        away.images()
            .values()
            .flat_map(Image::files)
            .all(|(path, _)| !path.to_str().unwrap().contains(&id))
    );
}

#[test]
fn a_topic_that_is_deleted_at_any_point_of_a_move_takes_no_room_afterwards() {
    const STEP: Duration = Duration::from_millis(40);
    for (steps, source_fails) in (0..60).flat_map(|steps| [(steps, false), (steps, true)]) {
        let bay = bay(3, true);
        let work = async |node: &Node| {
            let topic = node.create_with("t", 2, &[("weirlog.disks", "/a")]).await;
            let other = node.create_with("other", 1, &[("weirlog.disks", "/c")]).await;
            node.fill(&topic, 0..30).await;
            node.fill(&other, 0..60).await;
            bay.disk("/b").state().background_wait = STEP;
            let onto_b = |name| node.set(name, "weirlog.disks", "/b");
            tokio::join!(onto_b("t"), onto_b("other"));
            sleep(STEP * steps / 2).await;
            if source_fails {
                let stores = node.broker().shared.stores();
                stores.iter().find(|store| store.fs.root().ends_with("a")).unwrap().fail();
                bay.disk("/a").state().dead = true;
                sleep(5 * STEP).await;
            }
            let doomed = vec![TopicRef::Id(topic.id)];
            node.broker().delete_topics(&node.caller, doomed).await.remove(0).unwrap();
            sleep(100 * STEP).await;
            if source_fails {
                let image = bay.disk("/a").state().image.clone();
                bay.insert("/a", image);
                sleep(100 * STEP).await;
            }
            node.check_copies_are_equal(&bay).await?;
            let stores = node.broker().shared.stores();
            let mut logs = stores.iter().flat_map(|store| store.logs());
            ensure!(logs.all(|log| log.topic != topic.id), "a checkpoint still lists it");
            Ok(())
        };
        assert_eq!(bay.run(1, &[], work).flatten(), Ok(()), "{steps} steps, {source_fails}");
    }
}

#[test]
fn a_copy_may_leave_and_come_back_at_any_point_of_a_compaction() {
    const STEP: Duration = Duration::from_millis(300);
    for (steps, comes_back) in (0..12).flat_map(|steps| [(steps, false), (steps, true)]) {
        let bay = bay(2, true);
        let work = async |node: &Node| {
            let topic = node.create_with("t", 1, &[("cleanup.policy", "compact")]).await;
            for offset in 0..3 {
                let mut builder = Builder::new(Codec::None);
                builder.push(0, Some(b"key"), Some(&[0; 5000]), &[]);
                assert_eq!(node.append(&topic, 0, builder.finish()).await, Ok(offset));
            }
            ["/a", "/b"].iter().for_each(|dir| bay.disk(dir).state().background_wait = STEP);
            let change = async {
                sleep(STEP * steps + STEP / 10).await;
                node.set("t", "weirlog.disks", "/a").await;
                if comes_back {
                    sleep(STEP / 3).await;
                    node.set("t", "weirlog.disks", "/a,/b").await;
                }
            };
            tokio::join!(node.broker().compact(&topic), change).0.remove(0).unwrap();
            sleep(10 * STEP).await;
            node.check_copies_are_equal(&bay).await.unwrap();
            assert_eq!(node.events(EventKind::DiskFailed), [], "after {steps} steps");
            let (id, image) = (topic.id.simple().to_string(), bay.disk("/b").state().image.clone());
            let is_there = image.files().any(|(path, _)| path.to_str().unwrap().contains(&id));
            assert_eq!(is_there, comes_back, "after {steps} steps");
        };
        bay.run(1, &[], work).unwrap();
    }
}

#[test]
fn a_partition_changes_shard_under_a_producer_and_new_ones_go_where_there_is_least() {
    let bay = bay(2, true);
    let work = async |node: &Node| {
        let topic = node.create_with("t", 1, &[("weirlog.copies", "1")]).await;
        let moves = async {
            for to in [1, 0, 1, 0] {
                sleep(Duration::from_millis(30)).await;
                node.order(Order::Move {
                    topic: "t".into(),
                    partitions: Vec::new(),
                    from: None,
                    to: Place::Shard(to),
                })
                .await;
            }
        };
        tokio::join!(node.fill(&topic, 0..100), moves);
        assert_eq!(node.read_all(&topic, 0).await, ids(0..100));
        assert_eq!(node.broker().shared.stats[0].get(Counter::CopiedBytes), 0);

        let idle = node.create_with("idle", 1, &[("weirlog.copies", "1")]).await;
        assert_ne!(node.in_sync(&idle, 0), node.in_sync(&topic, 0));
        assert_eq!(idle.partitions[0].shard, 1);
        let pinned = NewTopic {
            overrides: [("weirlog.disks".into(), "a, z".into())].into(),
            ..NewTopic::named("p")
        };
        let refusal = node
            .broker()
            .create_topics(&node.caller, vec![pinned], false)
            .await
            .remove(0)
            .unwrap_err();
        assert!(refusal.to_string().contains("names \"z\""));
    };
    bay.run(2, &[], work).unwrap();
}
