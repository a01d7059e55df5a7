//! Evens out the disks and the shards, when an operator asks for that.

use super::loads::Loads;
use super::{DiskError, Move, wish};
use crate::broker::Broker;
use crate::broker::logs::all_logs;
use crate::catalog::Topic;
use crate::log::{DiskId, LogId, Seats};
use crate::placement::Roster;

/// With its topic and its shard.
type Placed<'a> = (LogId, &'a Topic, u16);

impl Broker {
    pub(super) async fn balance(&self, dry_run: bool) -> Result<Vec<Move>, DiskError> {
        let amending = self.amend_roster().await;
        let (topics, shard_count) = (self.catalog(), self.shared.shard_count());
        let (mut loads, mut planned) = (self.loads(true).await, amending.roster.clone());
        drop(amending);
        let all = all_logs(&topics, shard_count);
        let partitions =
            Vec::from_iter(all.filter_map(|(log, topic, shard)| Some((log, topic?, shard))));

        let (reseated, mut moves): (Vec<_>, Vec<_>) =
            even_out_disks(&partitions, &loads, &mut planned).into_iter().unzip();
        let items =
            Vec::from_iter(partitions.iter().map(|&(log, _, shard)| (shard.into(), loads.of(log))));
        let mut between_shards = Vec::new();
        for (item, to) in loads.shards.balance(&items, |_, _| (0..shard_count).collect()) {
            let (log, topic, _) = partitions[item];
            moves.push(Move::between_shards(topic, log, to as u16));
            between_shards.push((log, to as u16));
        }
        if dry_run {
            return Ok(moves);
        }

        // Shards first, since a partition that is being copied stays on its shard.
        if !between_shards.is_empty() {
            self.move_to_shards(between_shards).await?;
        }
        if !reseated.is_empty() {
            let mut amending = self.amend_roster().await;
            for log in reseated {
                let seats = amending.roster.seats(log);
                amending.roster.seat(log, Seats { wanted: planned.seats(log).wanted, ..seats });
            }
            amending.commit().await?;
        }
        Ok(moves)
    }
}

/// Makes its moves in `roster`. A partition that is already on the move, or has a disk down, stays.
fn even_out_disks(partitions: &[Placed], loads: &Loads, roster: &mut Roster) -> Vec<(LogId, Move)> {
    let seating = &loads.seating;
    let mut copies = Vec::new();
    for &(log, topic, _) in partitions {
        let Seats { wanted, in_sync, .. } = roster.seats(log);
        if in_sync == wanted && seating.up.covers(wanted) {
            copies.extend(wanted.iter().map(|disk| (log, topic, disk)));
        }
    }
    let items = Vec::from_iter(copies.iter().map(|&(log, _, disk)| (disk.0, loads.of(log))));
    let mut moves = Vec::new();
    // Where a copy may go depends on where the others of its partition have gone.
    let mut follow = |roster: &mut Roster, made: &[(usize, usize)]| {
        for &(item, to) in &made[moves.len()..] {
            let (log, topic, from) = copies[item];
            moves.push((log, Move::of_copy(roster, topic, log, from, DiskId(to))));
        }
    };
    let open = seating.up - seating.short_of_room;
    let made = seating.scale.clone().balance(&items, |item, made| {
        follow(roster, made);
        let (log, topic, _) = copies[item];
        let eligible = seating.eligible(wish(roster, Some(topic))) & open;
        (eligible - roster.seats(log).wanted).iter().map(|disk| disk.0).collect()
    });
    follow(roster, &made);
    moves
}
