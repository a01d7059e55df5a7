//! One moment of all logs on all shards, for a backup.
//!
//! Whatever one log holds because of another (a marker, a committed offset, an MQTT packet id) came
//! after the other's high watermark had passed the cause. So every shard stops its high watermarks,
//! then each notes what its logs have accepted, and then all go on. No effect is in the cut without its
//! cause, and a start on it is a start after a crash that lost nothing.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::future::ready;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::logs::{logs_of, partition_logs, state_logs};
use super::{AppendError, Broker, CATALOG_SHARD, Shared};
use crate::log::{LogId, Timeline};
use crate::shard::CutLog;
use crate::stats::wall_clock_ms;

const LOADS_PER_TURN: usize = 256;

/// What is true of a whole node at a cut.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub node_id: Uuid,
    pub wall_ms: i64,
    pub steady_ms: i64,
    pub timeline: Timeline,
    /// The leader epoch of a log that is made now.
    pub first_epoch: i32,
}

#[derive(Serialize, Deserialize)]
pub struct Cut {
    /// Names the files that are held for it.
    pub id: Uuid,
    pub origin: Origin,
    /// The data directories. serde refuses a `PathBuf` that is not UTF-8.
    pub roots: Vec<OsString>,
    /// Each with its name, its place in `roots`, and its encoded state.
    pub logs: Vec<(LogId, String, usize, Bytes)>,
}

impl Shared {
    /// Its files are held until they are released, even if it fails.
    pub async fn cut(&self, id: Uuid) -> Result<Cut, String> {
        let cut = async move |broker: Rc<Broker>| broker.cut(id).await;
        self.ask(CATALOG_SHARD, cut).await.map_err(|error| error.to_string())?
    }

    async fn pause(&self, is_paused: bool) {
        self.ask_each_shard(move |broker| {
            broker.shard.pause(is_paused);
            ready(())
        })
        .await;
    }
}

impl Broker {
    async fn cut(&self, id: Uuid) -> Result<Cut, String> {
        let shared = &self.shared;
        // No topic comes or goes meanwhile, and no partition changes its shard.
        let unchanging = self.admin().catalog.lock().await;
        let topics = self.catalog();
        shared.ask_each_shard(Broker::load_partitions).await;
        shared.pause(true).await;
        let (cutting, mut all_cut) = tokio::sync::mpsc::channel::<()>(1);
        let mut replies = Vec::new();
        for shard in 0..shared.shard_count() as u16 {
            let cutting = cutting.clone();
            let cut = move |broker: Rc<Broker>| {
                let holding = broker.shard.clone().cut(id);
                drop(cutting);
                holding
            };
            replies.push(shared.send(shard, cut).await);
        }
        drop(cutting);
        all_cut.recv().await;
        let origin = self.origin();
        shared.pause(false).await;
        drop(unchanging);

        let mut logs = Vec::<CutLog>::new();
        for reply in join_all(replies).await {
            logs.extend(reply.map_err(|_| AppendError::Stopping.to_string())??);
        }
        let name = |log: LogId| match topics.by_id(log.topic) {
            Some(topic) => format!("{}-{}", topic.name, log.partition),
            None => format!("state log {log}"),
        };
        let taken = BTreeSet::from_iter(logs.iter().map(|&(log, ..)| log));
        let mut wanted = state_logs().chain(partition_logs(&topics));
        if let Some(log) = wanted.find(|log| !taken.contains(log)) {
            return Err(format!("{}: {}", name(log), AppendError::Offline));
        }
        let roster = shared.roster.load();
        let roots = roster.members.iter().map(|member| member.path.clone().into()).collect();
        let logs = logs.into_iter().map(|(log, disk, state)| (log, name(log), disk.0, state));
        Ok(Cut { id, origin, roots, logs: logs.collect() })
    }

    /// One that is offline is missed in the cut.
    async fn load_partitions(self: Rc<Self>) {
        let topics = self.catalog();
        let ours = topics.topics().flat_map(|topic| {
            let placed = logs_of(topic).zip(&topic.partitions);
            placed.filter(|(_, placed)| placed.shard == self.index).map(|(log, _)| log)
        });
        for turn in Vec::from_iter(ours).chunks(LOADS_PER_TURN) {
            turn.iter().for_each(|&log| drop(self.shard.partition(log)));
            tokio::task::yield_now().await;
        }
    }

    fn origin(&self) -> Origin {
        let (roster, moment) = (self.shared.roster.load(), self.shared.clock.moment());
        Origin {
            node_id: roster.node_id,
            wall_ms: wall_clock_ms(),
            steady_ms: moment.now_ms,
            timeline: moment.timeline(),
            first_epoch: roster.first_epoch,
        }
    }
}
