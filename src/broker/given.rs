//! Changes to the settings of groups and of the broker.

use std::rc::Rc;

use super::admin::storage_error;
use super::{AppendError, Broker, CATALOG_SHARD, Caller};
use crate::catalog::{CatalogError, Change};
use crate::config::given::Amendment;
use crate::stats::EventKind;

impl Broker {
    /// Each amendment is made whole or not at all, and holds once this returns.
    pub async fn amend_settings(
        &self,
        caller: &Caller,
        amendments: Vec<Amendment>,
        validate_only: bool,
    ) -> Vec<Result<(), CatalogError>> {
        let (count, by) = (amendments.len(), caller.address);
        if count == 0 {
            return Vec::new();
        }
        let amend = async move |broker: Rc<Broker>| {
            let mut catalog = broker.admin().catalog.lock().await;
            let (mut draft, config) = (catalog.snapshot().given().clone(), broker.config());
            let (mut changes, mut events) = (Vec::new(), Vec::new());
            let outcomes = Vec::from_iter(amendments.into_iter().map(|amendment| {
                let values = draft.amended(&amendment, &config.groups);
                let (owner, values) =
                    (amendment.owner, values.map_err(CatalogError::InvalidSetting)?);
                if values != draft.of(&owner) {
                    draft.set(&owner, values.clone());
                    events.push(format!("{owner} was given new settings by {by}"));
                    changes.push(Change::Given { owner, values });
                }
                Ok(())
            }));
            if validate_only || changes.is_empty() {
                return outcomes;
            }
            let committed = broker.commit(&mut catalog, &changes, &[]).await.map_err(storage_error);
            for event in events.iter().filter(|_| committed.is_ok()) {
                broker.stats().report(EventKind::Node, event);
            }
            outcomes.into_iter().map(|outcome| outcome.and(committed.clone())).collect()
        };
        let reply = self.shared.send(CATALOG_SHARD, amend).await.await;
        reply.unwrap_or_else(|_| vec![Err(storage_error(AppendError::Stopping)); count])
    }
}
