//! Transactions of both protocols under power cuts, while one of their partitions is compacted.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::power_cuts::Campaign;
use super::{KIB, Node, run};
use crate::broker::AppendError;
use crate::catalog::Topic;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::group::{Commit, Identity, Offset};
use crate::record::{self, Builder, Codec, Header, verdict_of};
use crate::stats::EventKind;
use crate::txn::{Participant, Producer, Protocol, TxnError, Verdict};

const IDS: [(&str, Protocol); 2] = [("a", Protocol::Original), ("b", Protocol::Version2)];
const TIMEOUT_MS: i32 = 1500;
/// The first two are also the keys of markers.
const KEYS_EACH: u32 = 3;

/// Transaction `n` of producer `p` writes `n` under one of that producer's keys to both topics, and
/// commits `n` as its group's offset.
fn key(producer: usize, number: i64) -> u32 {
    producer as u32 * KEYS_EACH + number as u32 % KEYS_EACH
}

#[derive(Clone, Copy, PartialEq)]
enum Told {
    CommitAsked,
    Committed,
}

/// Each fact is the file operations before it, a producer, a transaction and what is known of it.
type Ledger = Vec<(usize, usize, i64, Told)>;

impl Node {
    /// The keys and values that the Java consumer would return of committed records, and where it stops.
    async fn consume_committed(&self, topic: &Topic) -> (Vec<(u32, i64)>, i64) {
        let (mut found, mut position) = (Vec::new(), 0);
        loop {
            let (bytes, fetched) = self.fetch(topic, 0, position, KIB, true).await.unwrap();
            if position == fetched.bounds.stable_offset {
                return (found, position);
            }
            let (mut listed, mut aborting) = (fetched.aborted, BTreeSet::new());
            for batch in record::batches(&bytes) {
                let header = Header::parse(batch).unwrap();
                assert!(header.next_offset() <= fetched.bounds.stable_offset);
                let begun = listed.extract_if(.., |&mut (_, first)| first < header.next_offset());
                aborting.extend(begun.map(|(producer, _)| producer));
                if verdict_of(batch) == Some(Verdict::Abort) {
                    aborting.remove(&header.producer_id());
                } else if !header.is_control() && !aborting.contains(&header.producer_id()) {
                    let visit = |record: record::Record| {
                        let key = u32::from_be_bytes(record.key.unwrap().try_into().unwrap());
                        found
                            .extend((record.offset >= position).then_some((key, record.timestamp)));
                        ControlFlow::Continue(())
                    };
                    record::for_each_record(batch, visit).unwrap();
                }
                position = header.next_offset();
            }
        }
    }

    async fn init(&self, id: &str) -> Producer {
        self.broker().init_transactions(id.into(), TIMEOUT_MS, None).await.unwrap()
    }

    async fn write(
        &self,
        topic: &Topic,
        producer: Producer,
        sequence: i32,
        key: u32,
        number: i64,
    ) -> Result<i64, AppendError> {
        let mut builder = Builder::new(Codec::None);
        builder.producer(producer.id, producer.epoch, sequence);
        builder.transactional();
        builder.push(number, Some(&key.to_be_bytes()), Some(&[0; 100]), &[]);
        self.append(topic, 0, builder.finish()).await
    }
}

struct Workload<'a> {
    node: &'a Node,
    disk: &'a SimulatedDisk,
    topics: [Arc<Topic>; 2],
    ledger: RefCell<Ledger>,
    producing: Cell<usize>,
}

impl Workload<'_> {
    async fn produce(&self, index: usize, first: i64, mut rng: Rng) {
        let (node, (id, protocol)) = (self.node, IDS[index]);
        let (broker, caller) = (node.broker(), &*node.caller);
        let note = |number, told| {
            self.ledger.borrow_mut().push((self.disk.state().history.len(), index, number, told))
        };
        let (mut producer, mut sequence) = (node.init(id).await, 0);
        for number in first..first + 14 {
            let partitions = self.topics.iter().map(|topic| Participant::Partition(topic.id, 0));
            let participants = partitions.chain([Participant::Group(id.into())]).collect();
            broker.add_to_transaction(id.into(), producer, participants, protocol).await.unwrap();
            for topic in &self.topics {
                node.write(topic, producer, sequence, key(index, number), number).await.unwrap();
            }
            let offset = Offset {
                offset: number,
                leader_epoch: -1,
                metadata: "m".repeat(rng.usize(..3000)),
            };
            let (identity, offsets) = (
                Identity { epoch: -1, ..Identity::default() },
                vec![((self.topics[0].id, 0), offset)],
            );
            let commit = Commit { identity, offsets, ..Commit::default() };
            broker
                .commit_in_transaction(caller, (id.into(), producer, protocol), id.into(), commit)
                .await
                .unwrap()
                .unwrap();
            sleep(Duration::from_millis(rng.u64(..60))).await;
            let (before, choice) = (producer, rng.usize(..12));
            let end =
                |verdict| broker.end_transaction(caller, id.into(), before, verdict, protocol);
            producer = match choice {
                0 => node.init(id).await,
                1 => {
                    sleep(Duration::from_millis(TIMEOUT_MS as u64 + 200)).await;
                    assert!(matches!(
                        end(Verdict::Commit).await,
                        Err(TxnError::Fenced | TxnError::InvalidState)
                    ));
                    node.init(id).await
                }
                2..6 => end(Verdict::Abort).await.unwrap(),
                _ => {
                    note(number, Told::CommitAsked);
                    let next = end(Verdict::Commit).await.unwrap();
                    note(number, Told::Committed);
                    assert_eq!(end(Verdict::Commit).await, Ok(next));
                    // The repeat has waited for the markers, so this write is late.
                    assert!(
                        node.write(&self.topics[0], before, sequence + 1, 0, -1).await.is_err()
                    );
                    next
                }
            };
            sequence = if producer == before { sequence + 1 } else { 0 };
        }
        self.producing.update(|count| count - 1);
    }

    /// Whatever it reads counts as promised.
    async fn read(&self) {
        while self.producing.get() > 0 {
            for topic in &self.topics {
                for (key, number) in self.node.consume_committed(topic).await.0 {
                    let (mut ledger, index) =
                        (self.ledger.borrow_mut(), (key / KEYS_EACH) as usize);
                    let told = |told| {
                        ledger.iter().any(|fact| (fact.1, fact.2, fact.3) == (index, number, told))
                    };
                    assert!(told(Told::CommitAsked), "{number} was read, though it did not commit");
                    if !told(Told::Committed) {
                        ledger.push((
                            self.disk.state().history.len(),
                            index,
                            number,
                            Told::Committed,
                        ));
                    }
                }
            }
            sleep(Duration::from_millis(25)).await;
        }
    }
}

/// With no producer's help, every transaction ends, and ends whole.
async fn check(node: &Node, ledger: &[(usize, usize, i64, Told)]) -> Result<(), String> {
    sleep(Duration::from_millis(TIMEOUT_MS as u64 + 200)).await;
    let (plain, compacted) = (node.topic("plain"), node.topic("compacted"));
    let (records, stable_offset) = node.consume_committed(&plain).await;
    ensure!(
        stable_offset == node.read(&plain, 0, 0, 0).await.unwrap().1,
        "a transaction hangs at {stable_offset}"
    );
    for (index, (id, _)) in IDS.into_iter().enumerate() {
        let is_ours = |(key, _): &&(u32, i64)| (key / KEYS_EACH) as usize == index;
        let found = Vec::from_iter(records.iter().filter(is_ours).map(|&(_, number)| number));
        let told = |told| {
            ledger.iter().filter(move |fact| (fact.1, fact.3) == (index, told)).map(|fact| fact.2)
        };
        ensure!(
            found.is_sorted_by(|a, b| a < b),
            "{id} has duplicates or is out of order: {found:?}"
        );
        ensure!(
            told(Told::Committed).all(|number| found.contains(&number)),
            "{id} lost a commit: {found:?}"
        );
        ensure!(
            found.iter().all(|&number| told(Told::CommitAsked).any(|asked| asked == number)),
            "{id} shows an abort: {found:?}"
        );
        let offset = node.committed(id, plain.id).await;
        ensure!(offset == found.last().copied(), "{id} has offset {offset:?} for {found:?}");
    }
    let latest = BTreeMap::from_iter(records);
    let before = BTreeMap::from_iter(node.consume_committed(&compacted).await.0);
    node.broker().compact(&compacted).await.remove(0).map_err(|error| error.to_string())?;
    let mut after = node.consume_committed(&compacted).await.0;
    after.sort_unstable();
    ensure!(
        before == latest && after == Vec::from_iter(latest.clone()),
        "{before:?} and {after:?} are not {latest:?}"
    );
    node.events(EventKind::Damage).pop().map_or(Ok(()), |event| Err(event.message))
}

impl Campaign {
    fn run_transactions(&mut self, odds: usize) -> Result<(), String> {
        let disk = self.disk(Image::default());
        let create = async |node: &Node| {
            let compacted = [
                ("cleanup.policy", "compact"),
                ("segment.ms", "150"),
                ("delete.retention.ms", "100"),
            ];
            node.create_with("compacted", 1, &compacted).await;
            node.create("plain", 1).await;
        };
        run(&disk, self.seed, 1, create)?;
        let (mut image, mut ledger) = (disk.state().image.clone(), Ledger::new());
        for life in 0..2 {
            let (disk, shards, rngs) =
                (self.disk(image), self.rng.usize(1..=3), [self.rng.fork(), self.rng.fork()]);
            ledger = run(&disk, self.seed, shards, async |node| {
                let topics = [node.topic("plain"), node.topic("compacted")];
                let work = Workload {
                    node,
                    disk: &disk,
                    topics,
                    ledger: RefCell::new(ledger),
                    producing: Cell::new(2),
                };
                let [first, second] = rngs;
                tokio::join!(
                    work.produce(0, life * 100, first),
                    work.produce(1, life * 100, second),
                    work.read()
                );
                work.ledger.into_inner()
            })?;
            let history = self.history(&disk);
            let until = |index: usize| {
                Vec::from_iter(
                    ledger
                        .iter()
                        .filter(|fact| fact.0 <= index + 1)
                        .map(|&(_, p, n, told)| (0, p, n, told)),
                )
            };
            for (index, image) in history.iter().enumerate() {
                if self.rng.usize(..odds) == 0 {
                    let after = image.cut_power(&mut self.rng);
                    let (disk, shards) = (self.disk(after), self.rng.usize(1..=2));
                    run(&disk, self.seed, shards, async |node| check(node, &until(index)).await)?
                        .map_err(|error| {
                        format!("seed {}, life {life}, operation {index}: {error}", self.seed)
                    })?;
                }
            }
            let end = self.rng.usize(history.len() / 2..history.len());
            (image, ledger) = (history[end].cut_power(&mut self.rng), until(end));
        }
        Ok(())
    }
}

#[test]
fn records_and_offsets_commit_together_or_not_at_all() {
    for seed in 0..super::seeds(6) {
        Campaign::new(seed, None).run_transactions(if seed == 0 { 1 } else { 8 }).unwrap();
    }
}

#[test]
fn an_open_transaction_holds_back_retention_and_compaction_and_markers_go_last() {
    let work = async |node: &Node| {
        let compacted = node
            .create_with("c", 1, &[("cleanup.policy", "compact"), ("delete.retention.ms", "5000")])
            .await;
        let expiring = node.create_with("e", 1, &[("retention.ms", "100")]).await;
        let (broker, caller, producer) = (node.broker(), &*node.caller, node.init("a").await);
        let both = [&compacted, &expiring].map(|topic| Participant::Partition(topic.id, 0));
        let begin =
            || broker.add_to_transaction("a".into(), producer, both.to_vec(), Protocol::Original);
        let end = |verdict| {
            broker.end_transaction(caller, "a".into(), producer, verdict, Protocol::Original)
        };
        let compact = async || broker.compact(&compacted).await.remove(0).unwrap();
        begin().await.unwrap();
        node.write(&compacted, producer, 0, 1, 1).await.unwrap();
        end(Verdict::Commit).await.unwrap();
        begin().await.unwrap();
        node.write(&compacted, producer, 1, 1, 2).await.unwrap();
        node.write(&expiring, producer, 0, 1, 2).await.unwrap();
        sleep(Duration::from_millis(1200)).await;
        assert_eq!(
            (compact().await.held_by_transaction, node.start_offset(&expiring).await),
            (3, 0)
        );

        end(Verdict::Abort).await.unwrap();
        sleep(Duration::from_millis(1000)).await;
        // The committed record, its marker, and the marker of the aborted one.
        assert_eq!((compact().await.after.records, node.start_offset(&expiring).await), (3, 3));
        assert_eq!(compact().await.after.records, 3);
        sleep(Duration::from_millis(5000)).await;
        assert_eq!(
            (compact().await.after.records, node.consume_committed(&compacted).await),
            (2, (vec![(1, 1)], 4))
        );
    };
    run(&SimulatedDisk::new(Image::default(), 1), 0, 2, work).unwrap();
}

#[test]
fn a_decided_transaction_ends_on_a_full_disk() {
    let disk = SimulatedDisk::new(Image::default(), 2);
    let work = async |node: &Node| {
        let (topic, producer) = (node.create("t", 1).await, node.init("a").await);
        let (broker, caller, partition) =
            (node.broker(), &*node.caller, Participant::Partition(topic.id, 0));
        broker
            .add_to_transaction("a".into(), producer, vec![partition], Protocol::Version2)
            .await
            .unwrap();
        node.write(&topic, producer, 0, 1, 1).await.unwrap();
        disk.state().full = true;
        broker.shared.reconfigure((*broker.config()).clone()).await;
        sleep(Duration::from_millis(100)).await;
        assert_eq!(node.write(&topic, producer, 1, 1, 2).await, Err(AppendError::DiskFull));
        broker
            .end_transaction(caller, "a".into(), producer, Verdict::Commit, Protocol::Version2)
            .await
            .unwrap();
        sleep(Duration::from_millis(100)).await;
        assert_eq!(node.consume_committed(&topic).await, (vec![(1, 1)], 2));
    };
    run(&disk, 0, 1, work).unwrap();
}

#[test]
fn at_the_limit_an_id_that_has_long_been_idle_makes_way() {
    use crate::txn::{Coordinator, Env};
    let settings = crate::config::Transactions { max_ids: 2, ..Default::default() };
    let at =
        |now_ms| Env { now_ms, wall_ms: 0, settings: &settings, new_producer_id: Some(now_ms) };
    let mut ids = Coordinator::new(Arc::default());
    let busy = ids.init("busy", 1000, None, &at(0)).unwrap().unwrap();
    ids.add("busy", busy, &[Participant::Group("g".into())], &at(0)).unwrap();
    ids.init("idle", 1000, None, &at(1)).unwrap();
    assert_eq!(ids.init("new", 1000, None, &at(2)), Err(TxnError::TooManyIds));
    ids.init("new", 1000, None, &at(4_000_000)).unwrap();
    assert_eq!(
        ["busy", "idle", "new"].map(|id| ids.describe(id, 0).is_some()),
        [true, false, true]
    );
}

#[test]
fn records_that_their_coordinator_has_lost_commit_only_if_they_can_be_of_no_other_transaction() {
    use crate::broker::participants::{Resumption, resumptions};
    use crate::txn::{Description, Phase};
    let producer = |epoch| Producer { id: 7, epoch };
    let fate = |phase, epoch| {
        let known = Description {
            id: "a".into(),
            producer: producer(5),
            phase,
            timeout_ms: 1,
            started: None,
            participants: Vec::new(),
        };
        let work = resumptions(
            &[known],
            vec![(Participant::Group("g".into()), producer(epoch))],
            &Default::default(),
            1,
        );
        let verdict = work.iter().find_map(|(_, work)| {
            if let Resumption::Orphan(.., verdict) = work { Some(*verdict) } else { None }
        });
        (verdict.unwrap(), work.iter().any(|(_, work)| matches!(work, Resumption::Abort(..))))
    };
    assert_eq!(fate(Phase::Decided(Verdict::Commit, producer(5)), 5), (Verdict::Commit, false));
    assert_eq!(fate(Phase::Complete(Verdict::Commit), 4), (Verdict::Commit, false));
    assert_eq!(fate(Phase::Complete(Verdict::Commit), 5), (Verdict::Abort, false));
    assert_eq!(fate(Phase::Ongoing, 5), (Verdict::Abort, true));
}

/// The cleaner holds 500 keys here, and each transaction lies in several segments.
#[test]
fn many_passes_over_tiny_segments_leave_the_latest_committed_value_of_each_key() {
    let disk = SimulatedDisk::new(Image::default(), 3);
    disk.state().keeps_no_history = true;
    let work = async |node: &Node| {
        let tiny = ("internal.segment.bytes", "6000");
        let settings = [("cleanup.policy", "compact"), ("delete.retention.ms", "0"), tiny];
        let (topic, mut rng) = (node.create_with("t", 1, &settings).await, Rng::with_seed(3));
        let (broker, caller) = (node.broker(), &*node.caller);
        let transact = async |id: &str, numbers: std::ops::Range<i64>, mut rng: Rng| {
            let producer = broker.init_transactions(id.into(), 60_000, None).await.unwrap();
            let added = vec![Participant::Partition(topic.id, 0)];
            let protocol = Protocol::Original;
            broker.add_to_transaction(id.into(), producer, added, protocol).await.unwrap();
            let mut written = Vec::new();
            for (sequence, number) in (0..).zip(numbers) {
                let key = rng.u32(..2000);
                let offset = node.write(&topic, producer, sequence, key, number).await.unwrap();
                written.push((offset, (key, number)));
            }
            let verdict = if rng.u8(..3) == 0 { Verdict::Abort } else { Verdict::Commit };
            for _ in 0..2 {
                // The repeat waits for the markers.
                broker
                    .end_transaction(caller, id.into(), producer, verdict, protocol)
                    .await
                    .unwrap();
            }
            if verdict == Verdict::Commit { written } else { Vec::new() }
        };
        let mut committed = BTreeMap::new();
        for round in 0..16 {
            let [first, second] = [0, 500].map(|n| round * 1000 + n..round * 1000 + n + 100);
            let (a, b) =
                tokio::join!(transact("a", first, rng.fork()), transact("b", second, rng.fork()));
            committed.extend(a.into_iter().chain(b));
            let latest = BTreeMap::from_iter(committed.values().copied());
            // The later runs remove the markers that the first has left without records.
            for _ in 0..if round % 8 == 7 { 3 } else { 0 } {
                broker.compact(&topic).await.remove(0).unwrap();
                let mut found = node.consume_committed(&topic).await.0;
                found.sort_unstable();
                assert!(found == Vec::from_iter(latest.clone()), "round {round}");
            }
        }
        assert!((1000..3200).contains(&committed.len()));
    };
    run(&disk, 0, 1, work).unwrap();
}
