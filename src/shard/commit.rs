//! The commit loop. A round takes whatever arrived during the last one, and makes it durable with
//! one write to the journal. Nothing is acknowledged, or read, before a round has vouched for it.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::lane::{GATHERED_ENOUGH, Lane, RETRY};
use super::replica::{Direct, Replica};
use crate::disk::{Page, SyncSite};
use crate::log::journal::{Entry, RoundWriter, Spare, round_bytes};
use crate::log::{AppendError, Extent};
use crate::stats::Counter;

/// After this much quiet an empty round follows the last, so that damage to that one cannot pass
/// for a torn write.
const SEAL_DELAY: Duration = Duration::from_millis(100);
/// A journal that fills a file faster than this has large rounds, and no time to pre-write.
const HURRIED: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Round {
    entries: Vec<(Rc<Replica>, Entry)>,
    bytes: usize,
}

impl Round {
    fn add(&mut self, replica: &Rc<Replica>, through: i64) {
        for span in replica.copy.borrow_mut().take_spans(through) {
            let entry = Entry { log: replica.log, span };
            self.bytes += entry.stored_bytes();
            self.entries.push((replica.clone(), entry));
        }
    }
}

struct Committer {
    lane: Rc<Lane>,
    round: Round,
    buffer: Option<Page>,
    spare: Option<JoinHandle<Result<Spare, AppendError>>>,
    /// The spare is being pre-written, and is worth taking as soon as it is ready.
    spare_prewritten: bool,
    last_switch: Option<Instant>,
    hurried: bool,
}

pub async fn run(lane: Rc<Lane>) {
    let mut committer = Committer {
        lane: lane.clone(),
        round: Round::default(),
        buffer: None,
        spare: None,
        spare_prewritten: false,
        last_switch: None,
        hurried: false,
    };
    // Later the disk may be full, and even an offset commit needs a journal.
    committer.prepare_spare();
    // The one error is a failed disk, which has been reported and refuses all further batches.
    let _: Result<(), AppendError> = async {
        let mut sealed = true;
        loop {
            if !lane.queue.borrow().is_empty() {
                committer.linger().await;
                let wait = lane.begin_wait();
                committer.gather().await;
                drop(wait);
                if !committer.round.entries.is_empty() {
                    committer.commit().await?;
                    sealed = false;
                }
            } else if sealed {
                lane.queued.notified().await;
                sealed = !lane.probe_wanted.take();
            } else if timeout(SEAL_DELAY, lane.queued.notified()).await.is_err() {
                committer.commit().await?;
                (sealed, committer.buffer) = (true, None);
            }
        }
    }
    .await;
}

impl Committer {
    async fn linger(&self) {
        let (lane, delay) = (&self.lane, self.lane.knobs.get().commit_delay);
        if !delay.is_zero() {
            let enough = async {
                while lane.gathered_bytes.get() < GATHERED_ENOUGH {
                    lane.gathered.notified().await;
                }
            };
            let _ = timeout(delay, enough).await;
        }
    }

    async fn gather(&mut self) {
        let (lane, tuning) = (&self.lane, &self.lane.store.tuning);
        if lane.tail_bytes.get() > lane.knobs.get().tail_bytes_max {
            lane.relieve().await;
        }
        if lane.new_segments.get() > tuning.new_segments_max && !lane.full.get() {
            // A failure has been reported, and refuses further batches.
            let _ = lane.checkpoint().await;
        }
        let mut queue = lane.queue.borrow_mut();
        while self.round.bytes < tuning.round_bytes
            && let Some(replica) = queue.pop_front()
        {
            replica.queued.set(false);
            match replica.direct.get() {
                Direct::Syncing => continue,
                Direct::Synced(through) => self.round.add(&replica, through),
                Direct::Idle => {}
            }
            let end = replica.copy.borrow().end_offset();
            if replica.copy.borrow().uncommitted_bytes() >= tuning.direct_commit_bytes {
                replica.direct.set(Direct::Syncing);
                spawn_local(commit_directly(lane.clone(), replica, end));
            } else {
                replica.direct.set(Direct::Idle);
                self.round.add(&replica, end);
            }
        }
        if queue.is_empty() {
            lane.gathered_bytes.set(0);
        }
    }

    async fn commit(&mut self) -> Result<(), AppendError> {
        let (lane, size) = (self.lane.clone(), round_bytes(self.round.bytes));
        let spare = self.spare_if_needed(size).await?;
        let (_wait, turn) = (lane.begin_wait(), lane.round_turn.lock().await);
        if let Some(spare) = spare {
            lane.journal.borrow_mut().switch_to(spare);
        }
        // After a checkpoint has let go of a deleted log, no round may bring it back.
        self.round.entries.retain(|(replica, _)| !replica.deleted.get());
        let page = self.buffer.take().map_or_else(|| Page::new(size), |page| page.recycle(size));
        let mut writer = RoundWriter::new(page, self.round.entries.len());
        for (replica, entry) in &self.round.entries {
            writer.add(entry, replica.copy.borrow().span_bytes(&entry.span));
        }
        let (now_ms, started) = (lane.store.clock.now_ms(), Instant::now());
        let write = lane.journal.borrow_mut().place(writer, now_ms);
        let written =
            lane.write(&write.file, write.parts, write.position, Some(SyncSite::here())).await;
        if written.is_err() || lane.store.has_failed() {
            lane.store.fail();
            let error = written.err().unwrap_or_else(|| io::Error::other("another write failed"));
            return Err(lane.trouble(error));
        }
        drop(turn);
        self.buffer = Some(write.page);
        lane.stats.sync_latency.record(started.elapsed());
        lane.stats.add(Counter::JournalRounds, 1);
        lane.stats.add(Counter::JournalBytes, size as u64);
        lane.store.activity.syncs.record(started.elapsed());
        lane.store.activity.note_write(size as u64);
        lane.stride.note_round(size as u64);
        self.round.bytes = 0;
        for (replica, entry) in self.round.entries.drain(..) {
            replica.durable_offset.set(entry.span.end.offset);
            if let Some(partition) = replica.partition.upgrade() {
                partition.advance(now_ms);
                lane.after_commit(&replica, &partition, now_ms);
            }
        }
        lane.after_round();
        self.prepare_spare();
        Ok(())
    }

    /// The file to switch to, if the round does not fit the current one or a better one is ready.
    async fn spare_if_needed(&mut self, size: usize) -> Result<Option<Spare>, AppendError> {
        let fits = self.lane.journal.borrow().fits(size);
        let better = self.spare_prewritten
            && !self.lane.journal.borrow().is_prewritten()
            && self.spare.as_ref().is_some_and(JoinHandle::is_finished);
        if fits && !better {
            return Ok(None);
        }
        self.hurried = !fits && self.last_switch.is_some_and(|at| at.elapsed() < HURRIED);
        let mut has_drawn = false;
        loop {
            self.prepare_spare();
            // A full disk is not a stalled one, so the wait for room does not count.
            let wait = self.lane.begin_wait();
            let prepared = match self.spare.take() {
                Some(task) => task.await.unwrap_or(Err(AppendError::Stopping)).map(Some),
                None => self.lane.checkpoint().await.map(|()| None),
            };
            drop(wait);
            match prepared {
                Ok(None) => {}
                Ok(Some(spare)) => {
                    self.last_switch = Some(Instant::now());
                    self.lane.journal_starved.set(false);
                    return Ok(Some(spare));
                }
                Err(AppendError::DiskFull) if fits => return Ok(None),
                Err(AppendError::DiskFull) => {
                    self.lane.journal_starved.set(true);
                    // Even an offset commit or a deletion needs a journal file, so the reserve may go for one.
                    if std::mem::replace(&mut has_drawn, true)
                        || !self
                            .lane
                            .run(|store| {
                                store.release_reserve(
                                    store.tuning.journal_file_bytes + (64 << 10),
                                    store.tuning.reserve_bytes / 2,
                                )
                            })
                            .await
                    {
                        sleep(RETRY).await;
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn prepare_spare(&mut self) {
        if self.spare.is_some() {
            return;
        }
        let Some(slot) = self.lane.journal.borrow_mut().take_slot() else { return };
        // The first round does not wait for pre-writing.
        let (lane, prewrite) = (self.lane.clone(), self.last_switch.is_some() && !self.hurried);
        self.spare_prewritten = prewrite;
        self.spare = Some(spawn_local(async move {
            lane.run(move |store| slot.prepare(store, prewrite)).await.map_err(|error| {
                lane.journal.borrow_mut().return_slot(slot);
                lane.trouble(error)
            })
        }));
    }
}

/// Syncs a log's own segments, and leaves the next round only their last partial block.
async fn commit_directly(lane: Rc<Lane>, replica: Rc<Replica>, through: i64) {
    loop {
        let wait = lane.begin_wait();
        let written = lane.write_out(&replica, through, Extent::WholeBlocks, true).await;
        drop(wait);
        match written {
            Ok(()) => break,
            // The journal's blocks are already its own, and the next round takes whatever is not synced.
            Err(AppendError::DiskFull)
                if replica.copy.borrow().uncommitted_bytes()
                    <= lane.store.tuning.journal_file_bytes / 2 =>
            {
                break;
            }
            Err(AppendError::DiskFull) => sleep(RETRY).await,
            Err(_) => return,
        }
    }
    if !replica.deleted.get() {
        lane.stats.add(Counter::DirectCommits, 1);
        replica.direct.set(Direct::Synced(through));
        lane.note_gathered(GATHERED_ENOUGH);
        lane.enqueue(&replica);
    }
}
