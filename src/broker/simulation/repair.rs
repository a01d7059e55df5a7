//! A check changes nothing, and a repair loses nothing more, wherever the power is cut.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::damage::{BATCHES, files, is_catalog, stored};
use super::{KIB, Node, batch, batch_ids, run, seeds};
use crate::broker::Siblings;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::log::verify::{Fault, Kind, Mode, Report};
use crate::record::{self, Header, Verdict};
use crate::stats::EventKind;

fn check(image: &Image) -> Report {
    let disk = SimulatedDisk::new(image.clone(), 1);
    let report = verify(disk.clone(), Mode::Check);
    assert!(disk.state().history.is_empty(), "a check has changed the disk");
    report
}

/// For what a power cut has left, which may include one torn checkpoint.
pub fn assert_no_false_alarm(image: &Image) {
    if segments(image).is_empty() {
        return;
    }
    let faults = check(image).faults;
    assert!(matches!(faults[..], [] | [Fault { kind: Kind::Checkpoint, .. }]), "{faults:?}");
}

/// The image after each step, from the first.
fn repair(image: &Image) -> (Report, Vec<Image>) {
    let disk = SimulatedDisk::new(image.clone(), 1);
    let report = verify(disk.clone(), Mode::Repair);
    let history = [image.clone()].into_iter().chain(disk.state().history.drain(..)).collect();
    (report, history)
}

fn repaired(image: &Image) -> Image {
    repair(image).1.pop().unwrap()
}

fn segments(image: &Image) -> Vec<(PathBuf, Vec<u8>)> {
    let is_data = |path: &Path| path.starts_with("logs") && !is_catalog(path);
    files(image, ".log").into_iter().filter(|(path, _)| is_data(path)).collect()
}

/// The batches that a consumer of `t` gets in one go, with no damage reported.
fn consume(image: Image) -> Vec<Vec<u8>> {
    let consume = async |node: &Node| {
        let (topic, mut batches, mut next) = (node.topic("t"), Vec::new(), 0);
        loop {
            let (bytes, end) = node.read(&topic, 0, next, 36 * KIB).await.unwrap();
            if next == end {
                break;
            }
            assert!(!bytes.is_empty(), "a reader is stuck");
            batches.extend(record::batches(&bytes).map(<[u8]>::to_vec));
            next = Header::parse(batches.last().unwrap()).unwrap().next_offset();
        }
        assert_eq!(node.append(&topic, 0, batch(0, 1, None)).await, Ok(next));
        assert!(node.events(EventKind::Damage).is_empty());
        assert!(node.events(EventKind::IndexRebuilt).is_empty());
        batches
    };
    run(&SimulatedDisk::new(image, 2), 0, 1, consume).unwrap()
}

fn harm(image: &mut Image, rng: &mut Rng) {
    let (path, bytes) = rng.choice(segments(image)).unwrap();
    let position = rng.usize(..bytes.len().max(1));
    let flip = |bytes: &mut Vec<u8>| bytes.iter_mut().skip(position).take(1).for_each(|b| *b ^= 8);
    match rng.u8(..8) {
        0 if segments(image).len() > 1 => image.lose(&path),
        1 => image.damage(&path, |bytes| bytes.truncate(position)),
        2 => image.damage(&path, |bytes| bytes.extend([7; 100])),
        3 => image.damage(&rng.choice(files(image, ".idx")).unwrap().0, |bytes| bytes[40] += 1),
        4 => image.damage(Path::new("checkpoint.a"), |bytes| bytes[30] += 1),
        5 => image
            .damage(&path, |bytes| bytes.iter_mut().skip(position).take(4096).for_each(|b| *b = 0)),
        _ => image.damage(&path, flip),
    }
}

/// The batches that no harm has touched, and only those, must still be there.
fn assert_mended(image: Image, lost: &[RangeInclusive<i64>], set_aside: &[Vec<u8>]) {
    let report = check(&image);
    assert_eq!(report.fault_count, 0, "{report:?}");
    for bytes in set_aside {
        assert!(image.files().any(|(path, copy)| path.starts_with("set-aside") && copy == bytes));
    }
    let mut batches = consume(image);
    batches.retain(|batch| Header::parse(batch).unwrap().record_count() > 0);
    assert!(batches.iter().all(|batch| Header::parse(batch).unwrap().last_offset_delta() == 1));
    let kept = (0..BATCHES).map(|id| (2 * id as i64, id));
    let kept = kept.filter(|(offset, _)| !lost.iter().any(|lost| lost.contains(offset)));
    assert_eq!(batch_ids(&batches.concat()), Vec::from_iter(kept));
}

#[test]
fn a_repair_survives_a_power_cut_at_every_step() {
    let images = [stored(true), stored(false)];
    for seed in 0..seeds(12) {
        let (mut rng, sound) = (Rng::with_seed(seed), &images[seed as usize % 2]);
        assert_eq!(check(sound).fault_count, 0);
        let mut image = sound.clone();
        (0..3).for_each(|_| harm(&mut image, &mut rng));
        let (found, (report, history)) = (check(&image), repair(&image));
        let places = |report: &Report| {
            Vec::from_iter(
                report.faults.iter().map(|f| (f.kind, f.file.clone(), f.offsets.clone())),
            )
        };
        assert_eq!(places(&found), places(&report), "seed {seed}");

        let lost = Vec::from_iter(report.faults.iter().filter_map(|fault| fault.offsets.clone()));
        let last = history.last().unwrap();
        let aside = last.files().filter(|(path, _)| path.to_str().unwrap().contains("-offsets-"));
        let aside = Vec::from_iter(aside.map(|(_, bytes)| bytes.to_vec()));
        assert_mended(last.cut_power(&mut rng), &lost, &aside);
        for step in &history {
            assert_mended(repaired(&step.cut_power(&mut rng)), &lost, &aside);
        }
    }
}

#[test]
fn one_flipped_bit_anywhere_in_a_segment_costs_its_batch_and_no_other() {
    let (sound, mut rng) = (stored(true), Rng::with_seed(1));
    for (path, bytes) in segments(&sound) {
        let mut start = 0;
        for batch in record::batches(&bytes) {
            let (offset, mut image) = (Header::parse(batch).unwrap().base_offset(), sound.clone());
            // Half fall in the fields that the CRC does not cover.
            let within = if rng.bool() { rng.usize(..21) } else { rng.usize(..batch.len()) };
            image.damage(&path, |bytes| bytes[start + within] ^= 1 << rng.u8(..8));
            let [fault] = &check(&image).faults[..] else { panic!("at {offset}") };
            let bytes = start as u64..(start + batch.len()) as u64;
            assert_eq!((&fault.offsets, &fault.bytes), (&Some(offset..=offset + 1), &Some(bytes)));
            start += batch.len();
        }
    }
}

#[test]
fn an_unreadable_block_and_lost_checkpoints_are_repaired() {
    let mut image = stored(true);
    image.make_unreadable(&segments(&image)[0].0, 9000);
    let (report, mut history) = repair(&image);
    let [fault] = &report.faults[..] else { panic!("{report:?}") };
    let mut image = history.pop().unwrap();
    assert_mended(image.clone(), &[fault.offsets.clone().unwrap()], &[]);

    ["checkpoint.a", "checkpoint.b"].iter().for_each(|name| image.lose(Path::new(name)));
    assert!(check(&image).faults.iter().map(|fault| fault.kind).eq([Kind::Checkpoint; 2]));
    assert_mended(repaired(&image), &[fault.offsets.clone().unwrap()], &[]);
}

#[test]
fn the_logs_of_a_topic_that_the_catalog_has_lost_are_moved_aside_whole() {
    let mut image = stored(true);
    let catalog = files(&image, ".log").into_iter().find(|(path, _)| is_catalog(path)).unwrap();
    image.lose(&catalog.0);
    assert!(check(&image).faults.iter().any(|fault| fault.kind == Kind::UnknownLog));
    let after = repaired(&image);
    assert_eq!((check(&after).fault_count, segments(&after).len()), (0, 0));
    for (_, bytes) in segments(&image) {
        assert!(after.files().any(|(_, copy)| copy == bytes));
    }
}

#[test]
fn a_lost_abort_marker_is_put_back() {
    let disk = SimulatedDisk::new(Image::default(), 1);
    let begin = async |node: &Node| {
        node.append(&*node.create("t", 1).await, 0, batch(0, 10, None)).await.unwrap();
        node.broker().shard.checkpoint(node.broker().shared.disks_up()).await.unwrap();
    };
    run(&disk, 0, 1, begin).unwrap();
    // Recovery takes in the sound batches that follow a log's end.
    let mut written = batch(1, 10, Some((7, 0))).to_vec();
    written[..8].copy_from_slice(&2i64.to_be_bytes());
    written[12..16].fill(0);
    written[22] |= 0x10;
    let crc = record::crc32c(&written[21..]);
    written[17..21].copy_from_slice(&crc.to_be_bytes());
    for (offset, producer) in [(4, 7), (5, 8)] {
        let mut marker = record::marker(producer, 0, Verdict::Abort, 0);
        marker.stamp(offset, 0);
        written.extend(marker.parts().concat());
    }
    let mut image = disk.state().image.clone();
    let (path, first) = segments(&image).remove(0);
    image.damage(&path, |bytes| bytes.extend(&written));
    let disk = SimulatedDisk::new(image, 1);
    run(&disk, 0, 1, async |node| node.stop().await).unwrap();

    let mut image = disk.state().image.clone();
    image.damage(&path, |bytes| bytes[first.len()..].fill(0));
    let summary = |batch: &Vec<u8>| {
        let header = Header::parse(batch).unwrap();
        (
            header.base_offset(),
            header.record_count(),
            header.producer_id(),
            record::verdict_of(batch),
        )
    };
    assert_eq!(
        Vec::from_iter(consume(repaired(&image)).iter().map(summary)),
        [(0, 2, -1, None), (2, 0, -1, None), (4, 1, 7, Some(Verdict::Abort)), (5, 0, -1, None)]
    );
}

fn verify(fs: std::sync::Arc<dyn crate::disk::FileSystem>, mode: Mode) -> Report {
    Siblings::gather(std::slice::from_ref(&fs)).verify(fs, mode, &mut |_| ()).unwrap()
}
