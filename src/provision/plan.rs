//! Compares a file with a catalog, and decides the changes. Nothing is removed.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Entry, Fault, Manifest, WantedTopic, losses, plain};
use crate::auth::{self, Access, Acl, Draft, Entity, Rates, User};
use crate::catalog::{self, Catalog, Change, Growth, NewTopic, Reconfiguration, Topic};
use crate::config::topic::{Edit, Overrides, typed};
use crate::config::{quoted, units};
use crate::placement::Roster;

const COPIES: &str = "weirlog.copies";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Add,
    Change,
    /// The node has more than the file names.
    Keep,
    /// What a change beside it puts at risk.
    Loss,
}

/// One line of the account. It tells no secret.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub verb: Verb,
    /// Such as `topic "events"`.
    pub subject: String,
    pub detail: String,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Any start of them grants nothing that the whole denies, in case a crash keeps only that.
    pub changes: Vec<Change>,
    /// Those that change, as they will be.
    pub topics: Vec<Arc<Topic>>,
}

impl Plan {
    pub fn has_losses(&self) -> bool {
        self.steps.iter().any(|step| step.verb == Verb::Loss)
    }

    fn tell(&mut self, verb: Verb, subject: &str, detail: impl Into<String>) {
        self.steps.push(Step { verb, subject: subject.into(), detail: detail.into() });
    }
}

/// Each entry is decided against those before it. The error has every entry that is refused.
pub fn plan(
    manifest: Manifest,
    catalog: Catalog,
    roster: &Roster,
    mut new_id: impl FnMut() -> Uuid,
) -> Result<Plan, Vec<Fault>> {
    let Manifest { topics, users, mut acls, quotas } = manifest;
    let access = Draft::new(catalog.snapshot().access().clone());
    let mut planner =
        Planner { catalog, access, roster, plan: Plan::default(), faults: Vec::new() };
    planner.each(topics, |planner, topic| planner.topic(topic, &mut new_id));
    acls.sort_by_key(|entry| entry.wanted.rule.allows);
    let mut known = BTreeSet::from_iter(planner.access().acls.all());
    planner.each(acls, |planner, acl| match known.insert(acl.clone()) {
        true => planner.add_acl(acl),
        false => Ok(()),
    });
    planner.each(quotas, |planner, (entity, rates)| planner.quota(entity, rates));
    planner.each(users, |planner, (name, user)| planner.user(name, user));
    let Planner { mut plan, access, mut faults, .. } = planner;
    plan.changes.extend(access.into_changes().into_iter().map(|to| Change::Access { to }));
    faults.sort_by_key(|fault| fault.line);
    if faults.is_empty() { Ok(plan) } else { Err(faults) }
}

struct Planner<'a> {
    /// With the changes so far.
    catalog: Catalog,
    access: Draft,
    roster: &'a Roster,
    plan: Plan,
    faults: Vec<Fault>,
}

type Decided<T = ()> = Result<T, String>;

impl Planner<'_> {
    fn each<T>(&mut self, entries: Vec<Entry<T>>, mut decide: impl FnMut(&mut Self, T) -> Decided) {
        for Entry { line, wanted } in entries {
            if let Err(cause) = decide(self, wanted) {
                self.faults.push(Fault { line, cause });
            }
        }
    }

    /// Takes the catalog's plan for one topic.
    fn adopt(
        &mut self,
        catalog::Plan { changes, mut outcomes }: catalog::Plan,
    ) -> Decided<Arc<Topic>> {
        changes.iter().for_each(|change| self.catalog.apply(change));
        self.plan.changes.extend(changes);
        outcomes.remove(0).map_err(|error| error.to_string())
    }

    fn topic(&mut self, wanted: WantedTopic, new_id: impl FnMut() -> Uuid) -> Decided {
        let (subject, before) = (format!("topic {:?}", wanted.name), self.plan.changes.len());
        let old = self.catalog.snapshot().by_name(&wanted.name).cloned();
        let decided = match &old {
            None => self.create(&subject, wanted, new_id),
            Some(old) => self
                .configure(&subject, &wanted, old)
                .and_then(|topic| self.grow(&subject, &wanted, topic)),
        };
        let new = decided.map_err(|cause| format!("{subject}: {cause}"))?;
        if old.is_none_or(|old| old.pins().ne(new.pins()))
            && let Some(name) = self.roster.first_unknown(new.pins())
        {
            return Err(format!("{subject}: {}", catalog::unknown_pin(name)));
        }
        self.plan.topics.extend((self.plan.changes.len() > before).then_some(new));
        Ok(())
    }

    fn create(
        &mut self,
        subject: &str,
        WantedTopic { name, partitions, replication_factor, settings }: WantedTopic,
        new_id: impl FnMut() -> Uuid,
    ) -> Decided<Arc<Topic>> {
        let overrides = settings.into_iter().filter_map(|(name, it)| Some((name, it?))).collect();
        let new = NewTopic { partitions, replication_factor, overrides, ..NewTopic::named(name) };
        let topic = self.adopt(self.catalog.plan_create(vec![new], new_id))?;
        let mut parts = vec![format!("partitions = {}", topic.partition_count())];
        parts.extend(replication_factor.map(|factor| format!("replication_factor = {factor}")));
        parts.extend(topic.overrides.iter().map(|(name, value)| assignment(name, value)));
        self.plan.tell(Verb::Add, subject, parts.join(", "));
        Ok(topic)
    }

    fn configure(
        &mut self,
        subject: &str,
        wanted: &WantedTopic,
        old: &Arc<Topic>,
    ) -> Decided<Arc<Topic>> {
        let had = plain(&old.overrides);
        let settings = merged(had.clone(), wanted, old);
        for name in BTreeSet::from_iter(had.keys().chain(settings.keys())) {
            let shown =
                |value: Option<&String>| value.map_or("the default".into(), |it| spell(name, it));
            match (had.get(name), settings.get(name)) {
                (was, is) if was != is => {
                    let detail = format!("{name} from {} to {}", shown(was), shown(is));
                    self.plan.tell(Verb::Change, subject, detail);
                }
                (Some(value), _) if !is_named(name, wanted) => {
                    let detail =
                        format!("{}, which the file does not name", assignment(name, value));
                    self.plan.tell(Verb::Keep, subject, detail);
                }
                _ => {}
            }
        }
        if settings == had {
            return Ok(old.clone());
        }
        let edits = settings.into_iter().map(|(name, value)| (name, Edit::Set(value))).collect();
        let asked = Reconfiguration { name: wanted.name.clone(), replace: true, edits };
        let new = self.adopt(self.catalog.plan_configure(vec![asked]))?;
        for loss in losses::between(old, &new, self.roster) {
            self.plan.tell(Verb::Loss, subject, loss);
        }
        Ok(new)
    }

    fn grow(
        &mut self,
        subject: &str,
        wanted: &WantedTopic,
        topic: Arc<Topic>,
    ) -> Decided<Arc<Topic>> {
        let had = topic.partition_count();
        let partitions = wanted.partitions.unwrap_or(had);
        if partitions < had {
            let detail =
                format!("{had} partitions, not the file's {partitions}: none can be removed");
            self.plan.tell(Verb::Keep, subject, detail);
        }
        if partitions <= had {
            return Ok(topic);
        }
        let detail =
            format!("partitions from {had} to {partitions}, so keys move to other partitions");
        self.plan.tell(Verb::Change, subject, detail);
        let growth = Growth { name: wanted.name.clone(), partitions, assignments: None };
        self.adopt(self.catalog.plan_grow(vec![growth]))
    }

    fn access(&self) -> &Access {
        &self.access.access
    }

    fn propose(&mut self, change: auth::Change) -> Decided {
        self.access.propose(change).map_err(|error| error.to_string())
    }

    fn add_acl(&mut self, acl: Acl) -> Decided {
        self.plan.tell(Verb::Add, "ACL", acl.to_string());
        self.propose(auth::Change::Acl { acl, is_present: true })
    }

    fn quota(&mut self, entity: Entity, wanted: Rates) -> Decided {
        let (old, subject) = (self.access().quotas.get(&entity), format!("quota of {entity}"));
        let shown = |rate| format!("{}/s", units::exact_size(rate));
        for (key, was, is) in
            [("produce", old.produce, wanted.produce), ("consume", old.fetch, wanted.fetch)]
        {
            let (verb, detail) = match (was.map(shown), is.map(shown)) {
                (None, Some(is)) => (Verb::Add, format!("{key} = {is}")),
                (Some(was), Some(is)) if was != is => {
                    (Verb::Change, format!("{key} from {was} to {is}"))
                }
                (Some(was), None) => {
                    (Verb::Keep, format!("{key} = {was}, which the file does not name"))
                }
                _ => continue,
            };
            self.plan.tell(verb, &subject, detail);
        }
        let rates =
            Rates { produce: wanted.produce.or(old.produce), fetch: wanted.fetch.or(old.fetch) };
        if rates == old { Ok(()) } else { self.propose(auth::Change::Quota { entity, rates }) }
    }

    /// A verifier that stayed beside a new one would keep the old password valid.
    fn user(&mut self, name: Arc<str>, user: User) -> Decided {
        let has_all = |old: &User| {
            user.verifiers.iter().all(|(hash, it)| old.verifiers.get(hash) == Some(it))
        };
        let (verb, detail) = match self.access().users.get(&name) {
            _ if user.verifiers.is_empty() => return Err("a user needs a verifier".into()),
            None => (Verb::Add, "with the file's password"),
            Some(old) if has_all(old) => return Ok(()),
            Some(_) => (Verb::Change, "the file's password replaces the present one"),
        };
        self.plan.tell(verb, &format!("user {name:?}"), detail);
        self.propose(auth::Change::User { name, user })
    }
}

/// The file's settings over the topic's. A topic's factor is fixed at its creation, so another
/// becomes a number of copies.
fn merged(mut settings: Overrides, wanted: &WantedTopic, old: &Topic) -> Overrides {
    for (name, value) in &wanted.settings {
        match value {
            Some(value) => settings.insert(name.clone(), value.clone()),
            None => settings.remove(name),
        };
    }
    if let (Some(factor), None | Some(None)) =
        (wanted.replication_factor, wanted.settings.get(COPIES))
    {
        settings.remove(COPIES);
        if factor != old.replication_factor {
            settings.insert(COPIES.into(), factor.to_string());
        }
    }
    settings
}

fn is_named(name: &str, wanted: &WantedTopic) -> bool {
    wanted.settings.contains_key(name) || (name == COPIES && wanted.replication_factor.is_some())
}

fn spell(name: &str, value: &str) -> String {
    let is_word = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
    match typed::spell(name, value) {
        word if !word.is_empty() && word.chars().all(is_word) => word,
        text => quoted(&text),
    }
}

fn assignment(name: &str, value: &str) -> String {
    format!("{name} = {}", spell(name, value))
}
