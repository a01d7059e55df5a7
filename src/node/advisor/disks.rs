//! Disks that are down or badly chosen, and the copies that suffer by it.

use super::{advice, size, worst_of};
use crate::broker::DiskState;
use crate::config::quoted;
use crate::node::status::Severity::{Critical, Warning};
use crate::node::status::{Advice, CopiesStatus, DiskStatus, Status};
use crate::text::counted;

pub fn find(status: &Status) -> Vec<Advice> {
    let members = Vec::from_iter(status.disks.iter().filter(|disk| disk.number.is_some()));
    let mut all = Vec::from_iter(offline(status));
    for state in [DiskState::Missing, DiskState::Stalled, DiskState::Unused] {
        let disks = status.disks.iter().filter(|disk| disk.state == state);
        all.extend(worst_of(disks.map(|disk| (disk.sole_copies as f64, not_in_use(disk)))));
    }
    all.extend(worst_of(members.iter().filter_map(|disk| Some((0.0, copying_fails(disk)?)))));
    all.extend(under_replicated(&status.copies));
    all.extend(shared_device(&members));
    all.extend(witness(status, &members));
    all
}

pub fn start_waits(why: &str) -> Advice {
    advice(
        "start_waiting",
        Critical,
        "the broker has not started, for want of a disk",
        why,
        "mount the disk, and the start goes on by itself; if it is gone for good, `weirlog disk forget` it",
    )
}

fn offline(status: &Status) -> Option<Advice> {
    let (topic, index) = status.copies.offline_listed.first()?;
    // That finding says it all.
    if matches!(&status.disks[..], [only] if only.failed) {
        return None;
    }
    Some(advice(
        "partitions_offline",
        Critical,
        format!("{} offline", counted(status.copies.offline, "partition")),
        format!("no copy of {topic}-{index} that has all its records is on a disk that is up"),
        "bring the disk back. If it is gone for good, `weirlog disk forget` it, and then delete the \
         topic, or set its unclean.leader.election.enable=true to go on without the lost records",
    ))
}

fn not_in_use(disk: &DiskStatus) -> Advice {
    let (code, severity, what, remedy) = match disk.state {
        DiskState::Missing => (
            "disk_missing",
            Critical,
            "is missing",
            "mend and mount it, and it catches up by itself; or mount an empty one there and run \
             `weirlog disk replace`; or give it up with `weirlog disk forget`",
        ),
        DiskState::Stalled => (
            "disk_stalled",
            Critical,
            "has stalled",
            "look in the kernel's log, and at the device and its cable; it catches up by itself once \
             it answers. For a disk that is only slow, raise storage.stall_timeout",
        ),
        _ => (
            "disk_unused",
            Warning,
            "is not in use",
            "do as the evidence says, or take it out of storage.dirs",
        ),
    };
    let plainly = match disk.state {
        DiskState::Stalled => "a write has taken longer than storage.stall_timeout",
        _ => "it has not been found",
    };
    let mut evidence = disk.trouble.as_deref().unwrap_or(plainly).to_owned();
    if disk.sole_copies > 0 {
        evidence += &format!(
            "; it has the only copy in sync of {}",
            counted(disk.sole_copies, "partition")
        );
    }
    advice(code, severity, format!("disk {} {what}", quoted(&disk.path)), evidence, remedy)
}

fn copying_fails(disk: &DiskStatus) -> Option<Advice> {
    Some(advice(
        "copying_failing",
        Warning,
        format!("copying to {} fails", quoted(&disk.path)),
        disk.trouble.as_ref().filter(|_| disk.state.is_up())?,
        "it is tried again by itself; make room on the disk, or move the partition to another",
    ))
}

fn under_replicated(copies: &CopiesStatus) -> Option<Advice> {
    let (evidence, remedy) = match copies.catching_up {
        0 => ("none is catching up".into(), "bring back, replace or forget the disk that is down"),
        count => (
            format!("{count} catching up, with {} to go", size(copies.bytes_left as f64)),
            "wait, or raise storage.move_rate; see to any disk that is down",
        ),
    };
    let finding =
        format!("{} short of copies in sync", counted(copies.under_replicated, "partition"));
    (copies.under_replicated > 0)
        .then(|| advice("under_replicated", Warning, finding, evidence, remedy))
}

fn on_drive<'a>(disks: &[&'a DiskStatus], drive: &str) -> Option<&'a DiskStatus> {
    disks.iter().copied().find(|disk| disk.drive.as_deref() == Some(drive))
}

fn shared_device(members: &[&DiskStatus]) -> Option<Advice> {
    members.iter().enumerate().find_map(|(index, disk)| {
        let drive = disk.drive.as_deref()?;
        let other = on_drive(&members[..index], drive)?;
        Some(advice(
            "shared_device",
            Warning,
            "two data directories are on one device, so their copies fail together",
            format!("{} and {} are on {drive}", quoted(&other.path), quoted(&disk.path)),
            "give each directory of storage.dirs a disk of its own, or drain and forget one",
        ))
    })
}

/// It votes only beside an even number of disks, and of those only two need it to start without one.
fn witness(status: &Status, members: &[&DiskStatus]) -> Option<Advice> {
    if members.len() != 2 {
        return None;
    }
    let remedy =
        "set storage.witness to a directory on a third device and restart, or add a third disk";
    let Some(witness) = status.witness.as_ref().filter(|witness| witness.in_use) else {
        let evidence = match &status.witness {
            Some(witness) => format!("the witness {} cannot be used", quoted(&witness.path)),
            None => "there are two disks, and no witness says which has the newer records".into(),
        };
        let finding = "a start with one disk missing will wait for an operator";
        return Some(advice("no_witness", Warning, finding, evidence, remedy));
    };
    let drive = witness.drive.as_deref()?;
    let disk = on_drive(members, drive)?;
    Some(advice(
        "witness_on_data_disk",
        Warning,
        "the witness is on a data disk, so it is lost with that",
        format!("{} and {} are on {drive}", quoted(&witness.path), quoted(&disk.path)),
        remedy,
    ))
}
