//! How a config reaches the running brokers.

use std::rc::Rc;
use std::sync::Arc;

use super::{Broker, Shared};
use crate::config::Config;
use crate::shard::Knobs;

/// One large group needs this, however low the limit is.
const MEMBER_BYTES_MIN: usize = 16 << 20;

impl Shared {
    /// Half of the memory is for connections and their requests, a quarter for tail buffers, an eighth
    /// each for fetch sessions and compaction, and a sixteenth for the members of groups.
    pub(super) fn share_out_memory(&self) {
        let memory = self.config.load().limits.memory;
        self.memory.set_limit(memory / 2);
        self.session_memory.set_limit(memory / 8);
        self.member_memory.set_limit((memory / 16).max(MEMBER_BYTES_MIN));
    }

    pub(super) fn knobs(&self) -> Knobs {
        let Config { storage, limits, compaction_rate, .. } = &**self.config.load();
        let disks = self.stores.load().len().max(1);
        let tail_bytes_max = limits.memory / 4 / self.shard_count() / disks;
        Knobs {
            commit_delay: storage.commit_delay,
            write_size: storage.write_size,
            tail_bytes_max,
            producers_max: limits.producer_ids.div_ceil(self.shard_count()),
            compaction_memory: limits.memory / 8 / disks,
            move_rate: storage.move_rate,
            scrub_rate: storage.scrub_rate,
            scrub_interval: storage.scrub_interval,
            stall_timeout: self.roster.load().is_stored().then_some(storage.stall_timeout),
            compaction_rate: *compaction_rate,
        }
    }

    /// Returns when every shard follows `config`.
    pub async fn reconfigure(&self, config: Config) {
        self.config.store(Arc::new(config));
        self.share_out_memory();
        self.ask_each_shard(async |broker: Rc<Broker>| {
            broker.shard.set_knobs(broker.shared.knobs());
            broker.txn_logs.values().for_each(|log| log.reschedule(&broker));
            broker.reconfigure_catalog().await;
            broker.steward.get().inspect(|steward| steward.review());
        })
        .await;
        self.review_partitions().await;
        self.share_out_files();
    }

    /// Each disk's watcher then also applies its share of the limits on open files.
    pub(super) fn share_out_files(&self) {
        self.stores.load().values().for_each(|store| store.budget.ask_for_measuring());
    }
}
