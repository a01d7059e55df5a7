//! How a config reaches the running brokers.

use std::rc::Rc;
use std::sync::Arc;

use super::{Broker, Shared};
use crate::config::Config;
use crate::shard::Knobs;

impl Shared {
    /// Half of the memory is for requests, a quarter for fetch sessions and a quarter for tail buffers.
    pub(super) fn share_out_memory(&self) {
        let memory = self.config.load().limits.memory;
        self.memory.set_limit(memory / 2);
        self.session_memory.set_limit(memory / 4);
    }

    pub(super) fn knobs(&self) -> Knobs {
        let Config { storage, limits, .. } = &**self.config.load();
        let tail_bytes_max = limits.memory / 4 / self.shard_count() / self.stores.len();
        Knobs { commit_delay: storage.commit_delay, write_size: storage.write_size, tail_bytes_max }
    }

    /// Returns when every shard follows `config`.
    pub async fn reconfigure(&self, config: Config) {
        self.config.store(Arc::new(config));
        self.share_out_memory();
        self.ask_each_shard(async |broker: Rc<Broker>| {
            broker.shard.set_knobs(broker.shared.knobs());
            broker.reconfigure_catalog().await;
        })
        .await;
        let limits = &self.config.load().limits;
        for store in &self.stores {
            store.files.set_limits(limits.open_segments, limits.index_maps);
        }
    }
}
