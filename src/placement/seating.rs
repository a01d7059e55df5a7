//! Chooses the disks for a log's copies.

use super::{Load, Scale};
use crate::log::{DiskId, DiskSet, Seats};

/// What a log's settings ask for.
#[derive(Clone, Copy)]
pub struct Wish {
    pub copies: usize,
    /// Empty for any.
    pub disks: DiskSet,
}

/// The disks as they stand.
pub struct Seating {
    /// Those that may be given copies.
    pub active: DiskSet,
    pub up: DiskSet,
    pub short_of_room: DiskSet,
    pub scale: Scale,
}

impl Seating {
    /// A pin to disks that are all gone is no reason to have no copy.
    pub fn eligible(&self, wish: Wish) -> DiskSet {
        Some(wish.disks & self.active).filter(|pinned| !pinned.is_empty()).unwrap_or(self.active)
    }

    fn best(&self, among: DiskSet, held: DiskSet) -> Option<DiskId> {
        let classes = [
            among & held & self.up,
            (among & self.up) - self.short_of_room,
            among & self.up,
            among,
        ];
        classes
            .into_iter()
            .find_map(|class| self.scale.lightest(class.iter().map(|disk| disk.0)))
            .map(DiskId)
    }

    fn worst(&self, among: DiskSet, held: DiskSet) -> Option<DiskId> {
        let heaviest = |class: DiskSet| {
            class.iter().max_by(|a, b| self.scale.weight(a.0).total_cmp(&self.scale.weight(b.0)))
        };
        [among - self.up, among - held, among].into_iter().find_map(heaviest)
    }

    fn choose(&mut self, before: DiskSet, held: DiskSet, wish: Wish, load: Load) -> DiskSet {
        let eligible = self.eligible(wish);
        let (mut wanted, count) = (before & eligible, wish.copies.min(eligible.len()));
        while let Some(disk) = self.worst(wanted, held).filter(|_| wanted.len() > count) {
            wanted = wanted.without(disk);
        }
        while let Some(disk) = self.best(eligible - wanted, held).filter(|_| wanted.len() < count) {
            wanted = wanted.with(disk);
        }
        let wanted = if wanted.is_empty() { before } else { wanted };
        (before - wanted).iter().for_each(|disk| self.scale.remove(disk.0, load));
        (wanted - before).iter().for_each(|disk| self.scale.add(disk.0, load));
        wanted
    }

    /// For a log that is empty, so that every copy is in sync at once.
    pub fn seat_new(&mut self, wish: Wish) -> Seats {
        let wanted = self.choose(DiskSet::default(), DiskSet::default(), wish, self.scale.mean());
        let in_sync = Some(wanted & self.up).filter(|up| !up.is_empty()).unwrap_or(wanted);
        Seats { wanted, in_sync, reached: wanted.len() as u8 }
    }

    /// Follows a change of the wish or the disks. A copy that is not wanted stays until all that are have caught up.
    pub fn reseat(&mut self, seats: Seats, wish: Wish, load: impl FnOnce() -> Load) -> Seats {
        let eligible = self.eligible(wish);
        let fits =
            eligible.covers(seats.wanted) && seats.wanted.len() == wish.copies.min(eligible.len());
        let wanted = if fits {
            seats.wanted
        } else {
            self.choose(seats.wanted, seats.in_sync, wish, load())
        };
        let in_sync = if seats.in_sync.covers(wanted) && self.up.covers(wanted) {
            wanted
        } else {
            seats.in_sync
        };
        Seats {
            wanted,
            in_sync,
            reached: usize::from(seats.reached).max(in_sync.len()).min(wanted.len()) as u8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(disks: &[usize]) -> DiskSet {
        disks.iter().copied().map(DiskId).collect()
    }

    fn seating(active: &[usize], up: &[usize]) -> Seating {
        Seating {
            active: set(active),
            up: set(up),
            short_of_room: set(&[]),
            scale: Scale::new(&[0; 4]),
        }
    }

    #[test]
    fn new_copies_spread_over_the_disks_that_are_up_and_pinned() {
        let mut disks = seating(&[0, 1, 2, 3], &[0, 1, 2]);
        let mut seat = |copies, pins: &[usize]| disks.seat_new(Wish { copies, disks: set(pins) });
        assert_eq!(
            [(); 3].map(|()| seat(2, &[]).wanted),
            [set(&[0, 1]), set(&[0, 2]), set(&[1, 2])]
        );
        assert_eq!(
            seat(3, &[2, 3]),
            Seats { wanted: set(&[2, 3]), in_sync: set(&[2]), reached: 2 }
        );
    }

    #[test]
    fn a_drained_copy_stays_in_sync_until_its_successor_is() {
        let (mut disks, wish) = (seating(&[1], &[0, 1]), Wish { copies: 3, disks: set(&[]) });
        let moving = disks.reseat(Seats::default(), wish, Load::default);
        assert_eq!(moving, Seats { wanted: set(&[1]), in_sync: set(&[0]), reached: 1 });
        assert_eq!(
            disks.reseat(Seats { in_sync: set(&[0, 1]), ..moving }, wish, Load::default).in_sync,
            set(&[1])
        );
    }
}
