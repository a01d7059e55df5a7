//! Cuts the power of a busy node with several disks, which fail, stall and catch up meanwhile.

use fastrand::Rng;

use super::bay::{Bay, Images};
use super::ledger::Ledger;
use super::operator::{Operator, cut_power, empty_disks};
use super::workload::Workload;

/// Enough for the share that can do without a disk to be steady from run to run.
const CUTS_PER_LIFE: usize = 75;

/// With all its disks, and then without one. Returns whether it could do without.
fn check(
    seed: u64,
    dirs: &[&str],
    images: &Images,
    ledger: &Ledger,
    rng: &mut Rng,
) -> Result<bool, String> {
    let whole = Bay::with(seed, dirs, cut_power(images, rng));
    whole.run(rng.usize(1..=2), &[], async |node| {
        ensure!(!node.lacks_a_disk(), "a disk is not in use");
        ledger.check(node).await?;
        node.check_copies_are_equal(&whole).await
    })??;

    let (mut images, lost) =
        (cut_power(images, rng), std::path::Path::new(dirs[rng.usize(..dirs.len())]));
    let image = images.remove(lost).expect("it was there");
    let maimed = Bay::with(seed, dirs, images);
    let survive = async |node: &super::Node| {
        ledger.check(node).await?;
        // It comes back, with records of its own past the end of the others.
        maimed.insert(lost, image);
        node.check_copies_are_equal(&maimed).await
    };
    match maimed.run(1, &[], survive) {
        Err(error) if error.starts_with("waiting for a missing disk") || ledger.0.is_empty() => {
            Ok(false)
        }
        checked => {
            checked.flatten().map(|()| true).map_err(|error| format!("without {lost:?}: {error}"))
        }
    }
}

#[test]
fn nothing_acknowledged_is_lost_with_all_disks_or_without_any_one() {
    let (mut cuts, mut survived) = (0, 0);
    for seed in 0..super::seeds(4) {
        let (mut rng, mut ledger) = (Rng::with_seed(seed), Ledger::default());
        let (dirs, mut images) = empty_disks(2 + seed as usize / 2 % 3);
        for life in 0..2 {
            let bay = Bay::with(seed, dirs, images);
            let (first, operations) = (bay.operations(), || bay.operations());
            let lived = bay.run(rng.usize(1..=3), &[], async |node| {
                let work = async {
                    for _ in 0..2 {
                        Workload::new(node, &operations, &mut ledger, rng.u64(..)).run().await;
                    }
                };
                Operator::new(node, &bay, seed * 2 + life).during(work).await;
                node.check_copies_are_equal(&bay).await
            });
            lived.flatten().unwrap_or_else(|error| panic!("seed {seed}, life {life}: {error}"));
            for _ in 0..CUTS_PER_LIFE {
                let at = rng.usize(first..bay.operations());
                let checked = check(seed, dirs, &bay.images_after(at), &ledger.until(at), &mut rng);
                survived += usize::from(checked.unwrap_or_else(|error| {
                    panic!("seed {seed}, life {life}, operation {at}: {error}")
                }));
                cuts += 1;
            }
            let end = rng.usize(bay.operations() / 2..bay.operations());
            (images, ledger) = (cut_power(&bay.images_after(end), &mut rng), ledger.until(end));
        }
    }
    println!("{cuts} power cuts, of which {survived} could do without a disk");
    // It is about 78%. In the others the node waits for the disk.
    assert!(survived > cuts * 2 / 3);
}
