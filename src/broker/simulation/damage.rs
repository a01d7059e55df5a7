//! Damage to synced data is reported, never reaches a reader, and costs no file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;

use super::{Node, batch, run};
use crate::broker::OffsetQuery;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::log::LogId;
use crate::record::{self, HEADER_LEN};
use crate::stats::EventKind;

pub const BATCHES: u64 = 40;

/// One partition of batches 0 to 39. If not `stopped`, the last ones are only in the journal.
pub fn stored(stopped: bool) -> Image {
    let disk = SimulatedDisk::new(Image::default(), 1);
    let fill = async |node: &Node| {
        let (topic, mut rng) = (node.create("t", 1).await, Rng::with_seed(1));
        for id in 0..BATCHES {
            if id == BATCHES - 6 {
                node.broker().shard.checkpoint(node.broker().shared.disks_up()).await.unwrap();
            }
            let size = if id == 9 { 20_000 } else { rng.usize(..3000) / (1 + id as usize / 30) };
            node.append(&topic, 0, batch(id, size, None)).await.unwrap();
        }
        if stopped {
            node.stop().await;
        }
        tokio::time::sleep(Duration::from_millis(150)).await;
    };
    run(&disk, 0, 1, fill).unwrap();
    disk.state().image.clone()
}

pub fn files(image: &Image, suffix: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let chosen = image.files().filter(|(path, _)| path.to_str().unwrap().ends_with(suffix));
    chosen.map(|(path, bytes)| (path.to_owned(), bytes.to_vec())).collect()
}

pub fn is_catalog(path: &Path) -> bool {
    path.to_str().unwrap().contains(&LogId::CATALOG.to_string())
}

fn flipped(image: &Image, path: &Path, bit: usize) -> Image {
    let mut image = image.clone();
    image.damage(path, |bytes| bytes[bit / 8] ^= 1 << (bit % 8));
    image
}

struct Verdict {
    lost: usize,
    damage_reported: bool,
    index_rebuilt: bool,
    leader_epoch: i32,
    after: Image,
}

/// Starts on `image`, where every batch must be at its own offset or be refused as damaged.
fn examine(image: Image, context: &str) -> Verdict {
    let (segments, disk) = (files(&image, ".log"), SimulatedDisk::new(image, 2));
    let examine = async |node: &Node| {
        let topic = node.topic("t");
        let ids = node.read_all(&topic, 0).await.unwrap();
        assert_eq!(ids.len() as u64, BATCHES, "{context}");
        assert!(
            (0..).zip(&ids).all(|(id, found)| found.is_none_or(|found| found == id)),
            "{context}"
        );
        let latest = ids.iter().flatten().last().map(|&id| id as i64);
        let query = (topic.clone(), 0, OffsetQuery::Time(latest.unwrap()));
        let found = node.broker().find_offsets(&node.caller, vec![query]).await.remove(0).unwrap();
        assert_eq!(found.map(|found| found.offset / 2), latest, "{context}");
        assert_eq!(
            node.append(&topic, 0, batch(BATCHES, 10, None)).await,
            Ok(2 * BATCHES as i64),
            "{context}"
        );
        node.stop().await;
        Verdict {
            lost: ids.iter().filter(|id| id.is_none()).count(),
            damage_reported: !node.events(EventKind::Damage).is_empty(),
            index_rebuilt: !node.events(EventKind::IndexRebuilt).is_empty(),
            leader_epoch: topic.partitions[0].leader_epoch,
            after: disk.state().image.clone(),
        }
    };
    let verdict = run(&disk, 0, 1, examine).unwrap();
    let kept = files(&verdict.after, ".log");
    for (path, bytes) in segments {
        let is_kept =
            |(other, now): &(PathBuf, Vec<u8>)| *other == path && now.len() >= bytes.len();
        assert!(kept.iter().any(is_kept), "{context}: {path:?} was cut or deleted");
    }
    assert!(verdict.lost == 0 || verdict.damage_reported, "{context}: a loss was not reported");
    verdict
}

#[test]
fn a_flipped_bit_in_a_segment_costs_one_batch_or_in_the_catalog_nothing() {
    let (image, mut rng) = (stored(true), Rng::with_seed(3));
    for (path, bytes) in files(&image, ".log") {
        let (is_catalog, mut start) = (is_catalog(&path), 0);
        let count = record::batches(&bytes).count();
        for (index, batch) in record::batches(&bytes).enumerate() {
            // The first 17 bytes lie outside the batch's CRC.
            let every = if [0, 3, count - 1].contains(&index) { 0..17 * 8 } else { 0..0 };
            for bit in every.chain([rng.usize(..HEADER_LEN * 8), rng.usize(..batch.len() * 8)]) {
                let context = format!("{path:?}, batch {index}, bit {bit}");
                let verdict = examine(flipped(&image, &path, start * 8 + bit), &context);
                assert_eq!(
                    (verdict.lost, verdict.damage_reported),
                    (usize::from(!is_catalog), true),
                    "{context}"
                );
            }
            start += batch.len();
        }
    }
}

#[test]
fn a_flipped_bit_in_the_journal_never_frees_an_offset() {
    let (image, mut rng, mut losses) = (stored(false), Rng::with_seed(4), 0);
    for (path, bytes) in files(&image, ".journal") {
        // Labels and lists lie at the edges of blocks.
        for block in (0..bytes.len()).step_by(4096) {
            for byte in
                [0..40, 40..88, 88..1000, 4008..4056, 4056..4096].map(|part| rng.usize(part))
            {
                let context = format!("{path:?}, byte {}", block + byte);
                let verdict =
                    examine(flipped(&image, &path, (block + byte) * 8 + rng.usize(..8)), &context);
                assert!(verdict.lost <= 1, "{context}");
                losses += verdict.lost;
            }
        }
    }
    assert!(losses > 0, "the journal held nothing of its own");
}

#[test]
fn a_damaged_or_deleted_index_is_rebuilt_once() {
    let image = stored(true);
    let mut indexes = files(&image, ".idx");
    indexes.retain(|(path, _)| !is_catalog(path));
    assert!(indexes.len() >= 2);
    for (path, bytes) in indexes {
        let (mut deleted, mut shortened) = (image.clone(), image.clone());
        deleted.lose(&path);
        shortened.damage(&path, |bytes| bytes.truncate(bytes.len() - 32));
        let flips = [3, 40, bytes.len() - 1].map(|byte| flipped(&image, &path, byte * 8));
        for broken in flips.into_iter().chain([deleted, shortened]) {
            let verdict = examine(broken, "an index");
            assert_eq!((verdict.lost, verdict.index_rebuilt), (0, true));
            let disk = SimulatedDisk::new(verdict.after, 5);
            let again = async |node: &Node| {
                node.read_all(&node.topic("t"), 0).await.unwrap();
                node.events(EventKind::IndexRebuilt).len()
            };
            assert_eq!(run(&disk, 0, 1, again), Ok(0));
        }
    }
}

#[test]
fn the_records_outlive_one_checkpoint_or_both() {
    for stopped in [true, false] {
        let image = stored(stopped);
        for name in ["checkpoint.a", "checkpoint.b"] {
            let verdict = examine(flipped(&image, name.as_ref(), 400), name);
            assert_eq!((verdict.lost, verdict.leader_epoch), (0, 0));
        }
        let mut both = flipped(&image, "checkpoint.a".as_ref(), 70);
        both.lose("checkpoint.b".as_ref());
        let verdict = examine(both, "both checkpoints");
        assert_eq!((verdict.lost, verdict.damage_reported, verdict.leader_epoch), (0, true, 1));
    }
}

#[test]
fn a_lost_journal_is_reported_and_raises_the_leader_epoch() {
    let mut image = stored(false);
    files(&image, ".journal").iter().for_each(|(path, _)| image.lose(path));
    let check = async |node: &Node| {
        let epochs = [node.topic("t"), node.create("new", 1).await]
            .map(|topic| topic.partitions[0].leader_epoch);
        (epochs, node.events(EventKind::Damage).len())
    };
    assert_eq!(run(&SimulatedDisk::new(image, 6), 0, 1, check), Ok(([1, 1], 1)));
}

#[test]
fn without_the_catalog_no_log_is_deleted() {
    let mut image = stored(true);
    let (catalog, logs): (Vec<_>, Vec<_>) =
        files(&image, ".log").into_iter().partition(|(path, _)| is_catalog(path));
    catalog.iter().for_each(|(path, _)| image.lose(path));
    let disk = SimulatedDisk::new(image, 7);
    let check = async |node: &Node| {
        node.stop().await;
        node.events(EventKind::Damage).iter().any(|event| event.message.contains("no known topic"))
    };
    assert_eq!(run(&disk, 0, 1, check), Ok(true));
    assert!(files(&disk.state().image, ".log") == logs);
}

#[test]
fn newer_data_is_refused_and_left_untouched() {
    let mut image = stored(false);
    image.damage("checkpoint.b".as_ref(), |bytes| {
        bytes[11] += 1;
        let end = 20 + u64::from_be_bytes(bytes[12..20].try_into().unwrap()) as usize;
        let crc = record::crc32c(&bytes[..end]);
        bytes[end..end + 4].copy_from_slice(&crc.to_be_bytes());
    });
    let disk = SimulatedDisk::new(image, 8);
    assert!(run(&disk, 0, 1, async |_| ()).unwrap_err().contains("format 3"));
    assert!(disk.state().history.is_empty());
}

#[test]
fn an_unreadable_block_costs_only_the_batches_in_it() {
    let image = stored(true);
    for (path, bytes) in
        ["log", "journal", "checkpoint.a"].iter().flat_map(|end| files(&image, end))
    {
        for position in (0..bytes.len() as u64).step_by(4096) {
            let mut broken = image.clone();
            broken.make_unreadable(&path, position);
            let context = format!("{path:?} at {position}");
            assert!(examine(broken, &context).lost <= 12, "{context}");
        }
    }
}

#[test]
fn a_journal_file_is_replayed_without_its_header() {
    let mut image = stored(false);
    for (path, _) in files(&image, ".journal") {
        image.damage(&path, |bytes| bytes[..4096].fill(0));
    }
    assert_eq!(examine(image, "no headers").lost, 0);
}
