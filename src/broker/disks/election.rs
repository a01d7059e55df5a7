//! Lets a copy that is out of sync lead an offline partition, where its topic allows that.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::DiskError;
use super::recover::unclean_epoch;
use crate::broker::Broker;
use crate::broker::logs::logs_of;
use crate::catalog::{Catalog, Snapshot};
use crate::log::{DiskId, DiskSet, LogId, Seats};
use crate::stats::EventKind;

impl Broker {
    /// Returns whether none has failed.
    pub(super) async fn elect_where_allowed(&self, catalog: &mut Catalog) -> bool {
        let (mut went_well, topics) = (true, catalog.snapshot());
        for (shard, (logs, least_epoch)) in self.candidates(&topics) {
            let elect = async move |broker: Rc<Broker>| broker.shard.elect(logs, least_epoch).await;
            for (disk, elected) in self.shared.send(shard, elect).await.await.unwrap_or_default() {
                if let Err(error) =
                    async { self.seat_elected(catalog, disk, &elected?).await }.await
                {
                    let path = self.shared.roster.load().path(disk).to_owned();
                    self.stats().report(
                        EventKind::DiskFailed,
                        format_args!("the copies on {path:?} cannot be made to lead: {error}"),
                    );
                    went_well = false;
                }
            }
        }
        went_well
    }

    /// By shard: each partition with the disks that could lead it, and an epoch that none has had.
    fn candidates(&self, topics: &Snapshot) -> BTreeMap<u16, (Vec<(LogId, DiskSet)>, i32)> {
        let (roster, up, present) =
            (self.shared.roster.load(), self.shared.disks_up(), self.shared.disks_that(|_| true));
        let mut found = BTreeMap::new();
        for topic in topics.topics().filter(|topic| topic.settings.unclean_election) {
            let offline = logs_of(topic)
                .zip(&topic.partitions)
                .filter(|&(log, _)| (roster.seats(log).in_sync & present).is_empty());
            for (log, placed) in offline.filter(|(_, placed)| !self.is_copying(placed.shard)) {
                let (seats, holders) =
                    (roster.seats(log), up & self.shared.disks_that(|store| store.holds(log)));
                // With no copy at all it starts empty, but only once its disks are given up for good.
                let starts_empty =
                    holders.is_empty() && (seats.in_sync & roster.disks()).is_empty();
                let candidates = if starts_empty { seats.wanted & up } else { holders };
                if !candidates.is_empty() {
                    let (logs, epoch) =
                        found.entry(placed.shard).or_insert((Vec::new(), unclean_epoch(&roster)));
                    logs.push((log, candidates));
                    *epoch = placed.leader_epoch.saturating_add(1).max(*epoch);
                }
            }
        }
        found
    }

    async fn seat_elected(
        &self,
        catalog: &mut Catalog,
        disk: DiskId,
        logs: &[LogId],
    ) -> Result<(), DiskError> {
        let mut amending = self.amend_roster().await;
        let store = self
            .shared
            .stores
            .load()
            .get(&disk)
            .cloned()
            .ok_or(crate::broker::AppendError::Offline)?;
        amending.roster.returns += 1;
        for &log in logs {
            let seats = amending.roster.seats(log);
            amending.roster.seat(log, Seats { in_sync: DiskSet::of(disk), ..seats });
        }
        amending.commit().await?;
        drop(amending);
        for &log in logs {
            let (name, end) =
                (self.shared.name_of(log), store.log_state(log).sequencer.next_offset);
            let message = format!(
                "{name} is led by its copy on {:?}, which was out of sync: records from offset {end} are lost",
                store.fs.root()
            );
            self.stats().report(EventKind::Damage, message);
        }
        self.revive(catalog, &store, logs).await;
        Ok(())
    }
}
