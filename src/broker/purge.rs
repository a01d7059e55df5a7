//! Removes what is stored of deleted topics, from every disk, and then forgets their deletion.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::{AppendError, Broker};
use crate::catalog::Change;
use crate::log::DiskSet;

const PURGE_RETRY: Duration = Duration::from_secs(5);

impl Broker {
    pub(super) async fn purge_deleted_topics(self: Rc<Self>) {
        loop {
            let topics = BTreeSet::from_iter(self.admin().catalog.lock().await.deleting());
            match if topics.is_empty() { Ok(()) } else { self.purge(Arc::new(topics)).await } {
                Err(AppendError::DiskFull) => tokio::time::sleep(PURGE_RETRY).await,
                // A disk that goes down or comes back is told of too.
                _ => self.admin().topics_deleted.notified().await,
            }
        }
    }

    /// Removes the files first, since a checkpoint may need the room. The deletion is forgotten only
    /// when neither a journal nor a checkpoint of any disk can bring the logs back.
    async fn purge(&self, topics: Arc<BTreeSet<Uuid>>) -> Result<(), AppendError> {
        let (dropped, stores) = (topics.clone(), self.shared.stores());
        let drop_topics = move |broker: Rc<Broker>| {
            let topics = dropped.clone();
            async move { broker.shard.drop_topics(&topics).await }
        };
        self.shared.ask_each_shard(drop_topics).await;
        let up = stores.into_iter().filter(|store| !store.health.is_down());
        let (disks, removed, forgotten) =
            (DiskSet::from_iter(up.map(|store| store.disk)), topics.clone(), topics.clone());
        self.shard.on_each_disk(disks, move |store| store.remove_topics(&removed)).await?;
        let checkpoint =
            move |broker: Rc<Broker>| async move { broker.shard.checkpoint(disks).await };
        for saved in self.shared.ask_each_shard(checkpoint).await {
            saved.unwrap_or(Err(AppendError::Stopping))?;
        }

        self.shard.on_each_disk(disks, move |store| store.forget_topics(&forgotten)).await?;
        if !disks.covers(self.shared.roster.load().disks()) {
            return Err(AppendError::Offline);
        }
        let mut catalog = self.admin().catalog.lock().await;
        self.unseat(&topics).await;
        let changes: Vec<_> = topics.iter().map(|&id| Change::Purged { id }).collect();
        self.commit(&mut catalog, &changes, &[]).await
    }
}
