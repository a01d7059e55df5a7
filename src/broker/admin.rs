//! Changes to the catalog. One shard makes them, one at a time, and each is durable before any
//! client can see it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;

use super::uplinks::{Loss, WriteOff};
use super::{AppendError, Broker, CATALOG_SHARD, Caller};
use crate::catalog::{
    Catalog, CatalogError, Change, Growth, NewTopic, Plan, Reconfiguration, Topic, TopicRef,
};
use crate::log::LogId;
use crate::shard::{Copies, Progress, StateLog};
use crate::stats::EventKind;

type Outcomes = Vec<Result<Arc<Topic>, CatalogError>>;

pub(super) struct Admin {
    /// Held from the plan of a change until it is applied.
    pub catalog: Mutex<Catalog>,
    log: StateLog,
    producer_ids: Mutex<Range<i64>>,
    pub topics_deleted: Notify,
}

impl Admin {
    pub fn start(broker: &Rc<Broker>, catalog: Catalog) {
        broker.admin.get_or_init(|| Admin {
            catalog: Mutex::new(catalog),
            log: StateLog::open(broker.shard.clone(), LogId::CATALOG),
            producer_ids: Mutex::new(0..0),
            topics_deleted: Notify::new(),
        });
        spawn_local(broker.clone().purge_deleted_topics());
    }
}

impl Broker {
    pub async fn create_topics(
        &self,
        caller: &Caller,
        topics: Vec<NewTopic>,
        validate_only: bool,
    ) -> Outcomes {
        let (count, fs) = (topics.len(), self.shared.stores().remove(0).fs.clone());
        let plan = move |catalog: &Catalog| catalog.plan_create(topics, || fs.new_id());
        self.change(caller, "created", count, validate_only, Vec::new(), plan).await
    }

    pub async fn delete_topics(&self, caller: &Caller, topics: Vec<TopicRef>) -> Outcomes {
        let (count, losses) = (topics.len(), self.shared.unforwarded_in(&topics).await);
        let plan = |catalog: &Catalog| catalog.plan_delete(topics);
        self.change(caller, "deleted", count, false, losses, plan).await
    }

    pub async fn grow_topics(
        &self,
        caller: &Caller,
        topics: Vec<Growth>,
        validate_only: bool,
    ) -> Outcomes {
        let count = topics.len();
        let plan = |catalog: &Catalog| catalog.plan_grow(topics);
        self.change(caller, "given more partitions", count, validate_only, Vec::new(), plan).await
    }

    /// Batches that arrive once this returns are checked and stored under the new settings.
    pub async fn configure_topics(
        &self,
        caller: &Caller,
        topics: Vec<Reconfiguration>,
        validate_only: bool,
    ) -> Outcomes {
        let count = topics.len();
        let plan = |catalog: &Catalog| catalog.plan_configure(topics);
        self.change(caller, "given new settings", count, validate_only, Vec::new(), plan).await
    }

    /// It does not wait for a change that is under way.
    pub async fn catalog_log(&self) -> Result<Progress, AppendError> {
        let progress = |broker: Rc<Broker>| std::future::ready(broker.admin().log.progress());
        self.shared.send(CATALOG_SHARD, progress).await.await.or(Err(AppendError::Stopping))
    }

    /// An id that has never been given out, restarts included.
    pub async fn new_producer_id(&self) -> Result<i64, CatalogError> {
        let take = async |broker: Rc<Broker>| {
            let mut ids = broker.admin().producer_ids.lock().await;
            loop {
                if let Some(id) = ids.next() {
                    return Ok(id);
                }
                let mut catalog = broker.admin().catalog.lock().await;
                let (block, change) = catalog.plan_producer_ids();
                broker.commit(&mut catalog, &[change], &[]).await?;
                *ids = block;
            }
        };
        self.shared.ask(CATALOG_SHARD, take).await.flatten().map_err(storage_error)
    }

    /// The `losses` of the topics that change are counted in the same commit.
    async fn change(
        &self,
        caller: &Caller,
        verb: &'static str,
        count: usize,
        validate_only: bool,
        mut losses: Vec<Loss>,
        plan: impl FnOnce(&Catalog) -> Plan + Send + 'static,
    ) -> Outcomes {
        let address = caller.address;
        let by = if address.port() == 0 { "the broker".into() } else { address.to_string() };
        let reply = self.shared.send(CATALOG_SHARD, async move |broker: Rc<Broker>| {
            let mut catalog = broker.admin().catalog.lock().await;
            let mut plan = plan(&catalog);
            broker.check_pins(&mut plan);
            let Plan { changes, outcomes } = plan;
            let mut refusals = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
            if let Some(limit) = refusals.find(|error| {
                matches!(error, CatalogError::TopicLimit(_) | CatalogError::PartitionLimit { .. })
            }) {
                broker.stats().report(
                    EventKind::Refused,
                    format_args!("client at {}: {limit}", address.ip()),
                );
            }
            if validate_only || changes.is_empty() {
                return outcomes;
            }
            let changed = BTreeSet::from_iter(outcomes.iter().flatten().map(|topic| topic.id));
            losses.retain(|loss| changed.contains(&loss.topic.id));
            let WriteOff { changes: counts, events } =
                broker.write_off(losses, &format!("the topic was {verb}"));
            let changes = Vec::from_iter(counts.into_iter().chain(changes));
            let committed =
                match broker.place_new(&Vec::from_iter(outcomes.iter().flatten().cloned())).await {
                    Ok(shards) => {
                        broker.commit(&mut catalog, &changes, &shards).await.map_err(storage_error)
                    }
                    Err(error) => Err(storage_error(error)),
                };
            for event in events.iter().filter(|_| committed.is_ok()) {
                broker.stats().report(EventKind::UplinkTrouble, event);
            }
            if changes.iter().any(|change| matches!(change, Change::Deleted { .. })) {
                broker.admin().topics_deleted.notify_one();
            }
            if changes.iter().any(|change| matches!(change, Change::Configured { .. })) {
                broker.shared.review_partitions().await;
                broker.steward().review();
            }
            let conclude = |outcome: Result<Arc<Topic>, CatalogError>| {
                let topic = committed.clone().and(outcome)?;
                let message =
                    format!("topic {} ({}) was {verb} by {by}", topic.name, topic.id.simple());
                broker.stats().report(EventKind::Topic, message);
                Ok(topic)
            };
            outcomes.into_iter().map(conclude).collect()
        });
        reply.await.await.unwrap_or_else(|_| vec![Err(storage_error(AppendError::Stopping)); count])
    }

    /// Applies new topic defaults and limits, if this is the catalog's shard.
    pub(super) async fn reconfigure_catalog(&self) {
        let Some(admin) = self.admin.get() else { return };
        let mut catalog = admin.catalog.lock().await;
        catalog.reconfigure(&self.config());
        self.shared.catalog.store(Arc::new(catalog.snapshot()));
    }

    pub(super) fn admin(&self) -> &Admin {
        self.admin.get().expect("this is the catalog's shard")
    }

    /// `shards` are for the new partitions.
    pub(super) async fn commit(
        &self,
        catalog: &mut Catalog,
        changes: &[Change],
        shards: &[(LogId, u16)],
    ) -> Result<(), AppendError> {
        self.commit_as(Copies::Two, catalog, changes, shards).await?;
        self.shared.changed.send_replace(());
        Ok(())
    }

    pub(super) async fn commit_as(
        &self,
        copies: Copies,
        catalog: &mut Catalog,
        changes: &[Change],
        shards: &[(LogId, u16)],
    ) -> Result<(), AppendError> {
        let log = &self.admin().log;
        log.append(&encode(changes), copies)?.await?;
        changes.iter().for_each(|change| catalog.apply(change));
        catalog.set_shards(shards.iter().map(|&(log, shard)| (log.topic, log.partition, shard)));
        self.shared.catalog.store(Arc::new(catalog.snapshot()));
        log.snapshot_if_due(|| encode(&catalog.as_changes()));
        Ok(())
    }

    /// Refuses a topic that is newly pinned to a disk which the node does not have.
    fn check_pins(&self, Plan { changes, outcomes }: &mut Plan) {
        let (known, mut accepted) =
            (self.catalog(), outcomes.iter_mut().filter(|outcome| outcome.is_ok()));
        changes.retain(|_| {
            let outcome = accepted.next().expect("each change has its topic");
            let is_new = |topic: &&Arc<Topic>| {
                known.by_id(topic.id).is_none_or(|known| known.pins().ne(topic.pins()))
            };
            let unknown = outcome
                .as_ref()
                .ok()
                .filter(is_new)
                .and_then(|topic| self.shared.roster.load().first_unknown(topic.pins()));
            if let Some(error) = unknown.map(crate::catalog::unknown_pin) {
                *outcome = Err(error);
            }
            outcome.is_ok()
        });
    }
}

fn encode(changes: &[Change]) -> Vec<Vec<u8>> {
    changes.iter().map(|change| serde_json::to_vec(change).expect("its keys are text")).collect()
}

pub(super) fn storage_error(error: impl ToString) -> CatalogError {
    CatalogError::Storage(error.to_string())
}
