//! What only the shards know, of partitions, groups and clients, and the rates between two askings.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::groups::{is_rebalancing, summarise};
use super::readings::push_bounded;
use super::*;
use crate::broker::{Census, ClientUsage, DiskReport};
use crate::catalog::Snapshot;
use crate::group::GroupReport;
use crate::log::{DiskSet, LogId};
use crate::shard::{CleanerFacts, Failure, PartitionFacts};

const TREND_STEP: Duration = Duration::from_secs(10);
const TREND_POINTS: usize = 60;
const TRENDS_MAX: usize = 2000;
const FAILURES_LISTED_MAX: usize = 100;

/// The answers of all shards.
pub struct Answers {
    pub shards: Vec<Census>,
    pub groups: Vec<GroupReport>,
    pub disks: Vec<DiskReport>,
    pub layout: Layout,
}

#[derive(Default)]
pub struct Survey {
    pub time_ms: i64,
    pub totals: Totals,
    pub partitions_by_shard: Vec<usize>,
    pub full_disks: DiskSet,
    pub disks: Vec<DiskReport>,
    pub copies: CopiesStatus,
    pub cleaner: CleanerStatus,
    pub transactions: TransactionsStatus,
    pub topics: Vec<TopicStatus>,
    pub partitions: Vec<PartitionStatus>,
    pub groups: Vec<GroupStatus>,
    pub group_details: Vec<GroupReport>,
    pub clients: Vec<ClientStatus>,
    pub at: Option<Instant>,
    facts: FxHashMap<LogId, PartitionFacts>,
    trends: HashMap<String, VecDeque<i64>>,
    trended: Option<Instant>,
}

impl Survey {
    pub fn facts(&self, log: LogId) -> Option<&PartitionFacts> {
        self.facts.get(&log)
    }

    /// `busy` says that a shard or a disk is saturated.
    pub fn update(
        &mut self,
        answers: Answers,
        catalog: &Snapshot,
        cores: &[usize],
        busy: bool,
        now: Instant,
        time_ms: i64,
    ) {
        let seconds =
            self.at.replace(now).map_or(f64::INFINITY, |at| (now - at).as_secs_f64().max(0.001));
        let (mut facts, mut clients, mut cleaning) = (FxHashMap::default(), Vec::new(), Vec::new());
        let (mut ids, mut open) = (0, Vec::new());
        (self.time_ms, self.full_disks) = (time_ms, Default::default());
        (self.disks, self.copies) = (answers.disks, CopiesStatus::default());
        for (shard, census) in answers.shards.into_iter().enumerate() {
            facts.extend(census.partitions);
            cleaning.extend(census.cleaner);
            ids += census.transactional_ids;
            self.copies.scrubs_left += census.scrubs;
            open.extend(census.open_transactions);
            clients.extend(census.clients.into_iter().map(|usage| (shard, usage)));
            self.full_disks = self.full_disks | census.full_disks;
        }
        self.update_topics(facts, catalog, &answers.layout, cores, seconds);
        self.cleaner = cleaner(cleaning, catalog, &self.topics);
        self.update_clients(clients, seconds);
        self.transactions = transactions::summarise(ids, open, &answers.groups, catalog);
        self.update_groups(answers.groups, busy, now);
        let worst = self
            .groups
            .iter()
            .filter(|group| group.lag_records > 0)
            .max_by(|a, b| a.lag_seconds.total_cmp(&b.lag_seconds));
        self.totals = Totals {
            topics: self.topics.len(),
            partitions: self.partitions.len(),
            stored_bytes: self.topics.iter().map(|topic| topic.size_bytes).sum(),
            groups: self.groups.len(),
            groups_rebalancing: self
                .groups
                .iter()
                .filter(|group| is_rebalancing(group.listing.state))
                .count(),
            lag_records: self.groups.iter().map(|group| group.lag_records).sum(),
            lag_seconds: worst.map_or(0.0, |group| group.lag_seconds),
            most_lagging: worst.map(|group| group.listing.id.clone()),
        };
    }

    fn update_topics(
        &mut self,
        facts: FxHashMap<LogId, PartitionFacts>,
        catalog: &Snapshot,
        layout: &Layout,
        cores: &[usize],
        seconds: f64,
    ) {
        let earlier = std::mem::take(&mut self.topics);
        let recompressed_ms: FxHashMap<_, _> =
            earlier.iter().filter_map(|old| Some((&old.name, old.recompressed_ms?))).collect();
        self.partitions_by_shard = vec![0; cores.len()];
        self.partitions.clear();
        let unused = PartitionFacts::default();
        for topic in catalog.topics() {
            let mut sum = TopicStatus {
                name: topic.name.clone(),
                partitions: topic.partitions.len(),
                copies_asked: topic.copies(),
                copies_held: usize::MAX,
                codec: topic.settings.codec,
                recompressed_ms: recompressed_ms.get(&topic.name).copied(),
                ..TopicStatus::default()
            };
            let (mut bytes_in, mut plain_bytes_in) = (0, 0);
            for (index, placement) in (0..).zip(&topic.partitions) {
                let log = LogId { topic: topic.id, partition: index };
                let found = facts.get(&log);
                let [now, before] = [found, self.facts.get(&log)].map(|it| it.unwrap_or(&unused));
                let copies = layout.copies(log, found);
                let redundancy = Redundancy::of(&copies);
                sum.count_copies(held(&copies), redundancy);
                self.copies.add(layout, &topic.name, log, redundancy, found);
                let partition = PartitionStatus {
                    topic: topic.name.clone(),
                    index,
                    core: cores[usize::from(placement.shard)],
                    offline: redundancy == Redundancy::Offline,
                    copies,
                    start_offset: now.start_offset,
                    end_offset: now.end_offset,
                    size_bytes: now.size_bytes,
                    segments: now.segments,
                    dirty_bytes: now.dirty_bytes,
                    records_rate: now.intake.records.saturating_sub(before.intake.records) as f64
                        / seconds,
                    bytes_rate: now.intake.bytes.saturating_sub(before.intake.bytes) as f64
                        / seconds,
                };
                sum.records += now.end_offset - now.start_offset;
                sum.size_bytes += now.size_bytes;
                sum.dirty_bytes += now.dirty_bytes;
                sum.records_rate += partition.records_rate;
                sum.bytes_rate += partition.bytes_rate;
                sum.recompressed_batches += now.intake.recompressed_batches;
                if now.intake.recompressed_batches > before.intake.recompressed_batches {
                    sum.recompressed_ms = Some(self.time_ms);
                }
                (bytes_in, plain_bytes_in) =
                    (bytes_in + now.intake.bytes, plain_bytes_in + now.intake.plain_bytes);
                self.partitions_by_shard[usize::from(placement.shard)] += 1;
                self.partitions.push(partition);
            }
            sum.compression_ratio = (bytes_in > 0).then(|| plain_bytes_in as f64 / bytes_in as f64);
            self.topics.push(sum);
        }
        self.facts = facts;
    }

    /// Shards answer at different times, so a client that moves may be listed twice, or not at all.
    fn update_clients(&mut self, mut clients: Vec<(usize, ClientUsage)>, seconds: f64) {
        let mut listed = FxHashSet::default();
        clients.retain(|(_, usage)| listed.insert(usage.serial));
        let (earlier, time_ms) = (std::mem::take(&mut self.clients), self.time_ms);
        let earlier: FxHashMap<_, _> =
            earlier.iter().map(|old| (old.usage.serial, &old.usage)).collect();
        let client = |(shard, usage): (usize, ClientUsage)| {
            let before = earlier.get(&usage.serial);
            let age = (time_ms - usage.connected_ms) as f64 / 1000.0;
            let seconds = if before.is_some() { seconds } else { seconds.max(age) };
            let rate = |count: fn(&ClientUsage) -> u64| {
                (count(&usage) - before.map_or(0, |before| count(before))) as f64 / seconds
            };
            ClientStatus {
                shard,
                requests_rate: rate(|usage| usage.requests),
                batches_rate: rate(|usage| usage.batches),
                bytes_in_rate: rate(|usage| usage.bytes_in),
                fetches_rate: rate(|usage| usage.fetches),
                bytes_out_rate: rate(|usage| usage.bytes_out),
                usage,
            }
        };
        self.clients = clients.into_iter().map(client).collect();
    }

    fn update_groups(&mut self, reports: Vec<GroupReport>, busy: bool, now: Instant) {
        let steps = self.trended.map_or(1, |at| (now - at).as_secs() / TREND_STEP.as_secs());
        if steps > 0 {
            self.trended = Some(now);
        }
        let mut earlier = std::mem::take(&mut self.trends);
        self.groups.clear();
        for report in &reports {
            let mut group = summarise(report, busy, self.time_ms);
            if self.trends.len() < TRENDS_MAX {
                let mut trend = earlier.remove(&group.listing.id).unwrap_or_default();
                (0..steps.min(TREND_POINTS as u64))
                    .for_each(|_| push_bounded(&mut trend, TREND_POINTS, group.lag_records));
                group.lag_trend = trend.iter().copied().collect();
                self.trends.insert(group.listing.id.clone(), trend);
            }
            self.groups.push(group);
        }
        self.group_details = reports;
    }
}

impl TopicStatus {
    fn count_copies(&mut self, held: usize, redundancy: Redundancy) {
        self.copies_held = self.copies_held.min(held);
        self.under_replicated += usize::from(redundancy == Redundancy::UnderReplicated);
        self.offline += usize::from(redundancy == Redundancy::Offline);
    }
}

fn cleaner(
    mut partitions: Vec<(LogId, CleanerFacts)>,
    catalog: &Snapshot,
    topics: &[TopicStatus],
) -> CleanerStatus {
    let dirty_bytes = topics.iter().map(|topic| topic.dirty_bytes).sum();
    let mut sum = CleanerStatus { dirty_bytes, ..CleanerStatus::default() };
    partitions.sort_unstable_by_key(|&(log, _)| log);
    for (LogId { topic, partition }, facts) in partitions {
        let Some(topic) = catalog.by_id(topic).map(|topic| &topic.name) else { continue };
        match facts.progress {
            Some((done_bytes, total_bytes)) => {
                let topic = topic.clone();
                sum.running.push(CleanerRun { topic, partition, done_bytes, total_bytes });
            }
            None => sum.queued += usize::from(facts.runs > 0),
        }
        if let Some(Failure { cause, .. }) = facts.failure {
            sum.failing_partitions += 1;
            if sum.failing.len() < FAILURES_LISTED_MAX {
                sum.failing.push(CleanerFailure { topic: topic.clone(), partition, cause });
            }
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_moves_is_listed_once_and_keeps_its_rate() {
        let mut survey = Survey::default();
        // It has sent ten requests in each second since it connected.
        let mut rates_at = |second: u64, shards: &[usize]| {
            let usage = ClientUsage { serial: 1, requests: 10 * second, ..ClientUsage::default() };
            survey.time_ms = second as i64 * 1000;
            survey.update_clients(shards.iter().map(|&at| (at, usage.clone())).collect(), 1.0);
            Vec::from_iter(survey.clients.iter().map(|client| client.requests_rate))
        };
        assert_eq!(rates_at(1, &[0]), [10.0]);
        assert_eq!(rates_at(2, &[0, 1]), [10.0]);
        assert_eq!(rates_at(3, &[1]), [10.0]);
        assert!(rates_at(4, &[]).is_empty());
        assert_eq!(rates_at(5, &[0]), [10.0]);
    }
}
