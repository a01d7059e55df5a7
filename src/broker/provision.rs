//! Brings the catalog up to a provisioning file, in one commit.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::admin::storage_error;
use super::{Broker, CATALOG_SHARD, Shared};
use crate::catalog::CatalogError;
use crate::provision::{self, Fault, Manifest, Plan, Step, Verb};
use crate::stats::EventKind;

/// What may be done with a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Consent {
    pub dry_run: bool,
    pub allow_loss: bool,
}

/// Without the consent that they need, the steps have not been taken.
pub type Applied = Result<Vec<Step>, Vec<Fault>>;

impl Shared {
    pub async fn provision(
        &self,
        manifest: Manifest,
        consent: Consent,
    ) -> Result<Applied, CatalogError> {
        let work = async move |broker: Rc<Broker>| broker.provision(manifest, consent).await;
        self.ask(CATALOG_SHARD, work).await.map_err(storage_error)?
    }
}

impl Broker {
    /// The lock is held from the comparison to the commit, so no change slips past the check for losses.
    async fn provision(
        &self,
        manifest: Manifest,
        consent: Consent,
    ) -> Result<Applied, CatalogError> {
        let mut catalog = self.admin().catalog.lock().await;
        let (draft, roster) = (catalog.clone(), self.shared.roster.load_full());
        let fs = self.shared.stores().remove(0).fs.clone();
        let decide = move || provision::plan(manifest, draft, &roster, || fs.new_id());
        let plan = match self.shard.io.run(decide).await {
            Ok(plan) => plan,
            Err(faults) => return Ok(Err(faults)),
        };
        if consent.dry_run || plan.changes.is_empty() || (plan.has_losses() && !consent.allow_loss)
        {
            return Ok(Ok(plan.steps));
        }
        let shards = self.place_new(&plan.topics).await.map_err(storage_error)?;
        self.commit(&mut catalog, &plan.changes, &shards).await.map_err(storage_error)?;
        self.shared.review_partitions().await;
        self.steward().review();
        self.report_provisioning(&plan);
        Ok(Ok(plan.steps))
    }

    /// The log takes only so many events a second, so the losses go first.
    fn report_provisioning(&self, plan: &Plan) {
        let of = |verb| plan.steps.iter().filter(move |step| step.verb == verb);
        for Step { verb, subject, detail } in
            [Verb::Loss, Verb::Change, Verb::Add].map(of).into_iter().flatten()
        {
            let kind =
                if subject.starts_with("topic") { EventKind::Topic } else { EventKind::Access };
            let verb = if *verb == Verb::Add { "added" } else { "changed" };
            self.stats().report(kind, format_args!("`weirlog apply` {verb} {subject}: {detail}"));
        }
    }
}
