//! What a configured directory is to the node. An unmounted disk looks like an empty directory, and
//! must never be taken for a new one.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::{Membership, Roster};
use crate::log::{DISKS_MAX, DiskId, DiskSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found {
    Empty,
    /// Logs, but nothing that says whose.
    Nameless,
    Disk {
        node: Uuid,
        disk: Uuid,
        has_logs: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Member(DiskId),
    New,
    /// With why, and what to do.
    Unused(String),
}

impl Roster {
    /// `present` are the members that have been found elsewhere, and `configured` all the directories.
    pub fn recognise(
        &self,
        path: &Path,
        found: Found,
        present: DiskSet,
        configured: &[PathBuf],
    ) -> Role {
        let (absent, here) =
            (self.disks() - present, self.disks_that(|member| member.path == path));
        let replace =
            || format!("if it is a new disk, run `weirlog disk replace {}`", path.display());
        let unused = |why: &str| Role::Unused(why.into());
        match found {
            Found::Disk { node, .. } if node != self.node_id => {
                unused("it holds the data of another weirlog")
            }
            Found::Disk { disk, has_logs, .. } => {
                match self.disks_that(|member| member.id == disk).iter().next() {
                    Some(member) if absent.contains(member) => Role::Member(member),
                    Some(member) if present.contains(member) => {
                        Role::Unused(format!("it is a copy of {:?}", self.path(member)))
                    }
                    // A crash came between making it and noting that.
                    None if !has_logs => self.new_if_room(),
                    None => Role::Unused(format!(
                        "a restore has parted it from the disks in use; if its records are not needed, empty it and run `weirlog disk replace {}`",
                        path.display()
                    )),
                    Some(_) => Role::Unused(format!(
                        "its disk has been forgotten; to use it again, empty it and run `weirlog disk replace {}`",
                        path.display()
                    )),
                }
            }
            Found::Nameless => (here & absent)
                .iter()
                .next()
                .map_or(unused("it holds logs, and nothing that says whose"), Role::Member),
            Found::Empty if !(here - present).is_empty() => {
                Role::Unused(format!("it is empty, so its disk is not mounted; {}", replace()))
            }
            Found::Empty => {
                let is_elsewhere = |disk: &DiskId| {
                    self.members[disk.0].membership != Membership::Forgotten
                        && !configured.iter().any(|dir| dir == self.path(*disk))
                };
                match absent.iter().find(is_elsewhere) {
                    Some(disk) => Role::Unused(format!(
                        "it is empty, and may be where the disk of {:?} is not mounted; {}",
                        self.path(disk),
                        replace()
                    )),
                    None => self.new_if_room(),
                }
            }
        }
    }

    pub fn new_if_room(&self) -> Role {
        if self.members.len() < DISKS_MAX {
            Role::New
        } else {
            Role::Unused(format!("a node can have {DISKS_MAX} disks in its life"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::Member;

    #[test]
    fn an_empty_directory_is_new_only_where_no_disk_could_be_unmounted() {
        let member = |(id, path, membership): (u128, &str, _)| Member {
            id: Uuid::from_u128(id),
            path: path.into(),
            membership,
        };
        let members = [
            (1, "/a", Membership::Active),
            (2, "/b", Membership::Active),
            (3, "/old", Membership::Forgotten),
        ];
        let mut roster = Roster::default();
        roster.members.extend(members.map(member));
        let is_new = |path: &str, present: &[usize], configured: &[&str]| {
            let configured = Vec::from_iter(configured.iter().map(PathBuf::from));
            roster.recognise(
                path.as_ref(),
                Found::Empty,
                present.iter().copied().map(DiskId).collect(),
                &configured,
            ) == Role::New
        };
        assert!(
            is_new("/c", &[0, 1], &["/a", "/b", "/c"]) && is_new("/c", &[0], &["/a", "/b", "/c"])
        );
        assert!(
            !is_new("/b", &[0], &["/a", "/b"])
                && !is_new("/c", &[0], &["/a", "/c"])
                && !is_new("/old", &[0, 1], &["/a", "/b", "/old"])
        );
        let moved = Found::Disk { node: Uuid::nil(), disk: Uuid::from_u128(2), has_logs: true };
        assert_eq!(
            roster.recognise("/a".as_ref(), moved, DiskSet::default(), &[]),
            Role::Member(DiskId(1))
        );
    }
}
