//! Users, ACLs and quotas over the admin socket.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Node;
use crate::auth::{Access, Acl, Change, Direction, Draft, Entity, Filter, Rates, User};
use crate::config::quoted;
use crate::wire::scram::Hash;

/// Each is made whole or not at all.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    AddUser {
        name: Arc<str>,
        user: User,
    },
    ChangePassword {
        name: Arc<str>,
        user: User,
    },
    DeleteUser {
        name: Arc<str>,
    },
    AddAcls(Vec<Acl>),
    /// Those that match any of the filters.
    RemoveAcls(Vec<Filter>),
    /// A rate that is not given stays as it is.
    SetQuota {
        entity: Entity,
        rates: Rates,
    },
    /// Of one direction, or of both.
    RemoveQuota {
        entity: Entity,
        only: Option<Direction>,
    },
}

/// What an edit has changed.
#[derive(Default, Serialize, Deserialize)]
pub struct Edited {
    pub acls: Vec<Acl>,
    /// As it is now.
    pub rates: Rates,
}

/// Without its verifiers, which only an export holds.
#[derive(Serialize, Deserialize)]
pub struct ListedUser {
    pub name: Arc<str>,
    pub mechanisms: Vec<String>,
    pub is_super: bool,
}

fn matching(access: &Access, filters: &[Filter]) -> Vec<Acl> {
    access.acls.all().filter(|acl| filters.iter().any(|filter| filter.matches(acl))).collect()
}

impl Edit {
    fn plan(self, access: &Access) -> Result<Vec<Change>, String> {
        let known = |name: &Arc<str>| access.users.contains_key(name);
        let acls = |acls: Vec<Acl>, is_present| {
            acls.into_iter().map(|acl| Change::Acl { acl, is_present }).collect()
        };
        Ok(match self {
            Edit::AddUser { name, .. } if known(&name) => {
                let remedy = "`weirlog user passwd` changes its password";
                return Err(format!("user {} exists; {remedy}", quoted(&name)));
            }
            Edit::ChangePassword { name, .. } | Edit::DeleteUser { name } if !known(&name) => {
                return Err(format!("there is no user {}", quoted(&name)));
            }
            Edit::AddUser { name, user } | Edit::ChangePassword { name, user } => {
                vec![Change::User { name, user }]
            }
            Edit::DeleteUser { name } => vec![Change::User { name, user: User::default() }],
            Edit::AddAcls(wanted) => {
                let mut new = std::collections::BTreeSet::from_iter(wanted);
                access.acls.all().for_each(|acl| _ = new.remove(&acl));
                acls(new.into_iter().collect(), true)
            }
            Edit::RemoveAcls(filters) => acls(matching(access, &filters), false),
            Edit::SetQuota { entity, rates: Rates { produce, fetch } } => {
                let old = access.quotas.get(&entity);
                let rates = Rates { produce: produce.or(old.produce), fetch: fetch.or(old.fetch) };
                vec![Change::Quota { entity, rates }]
            }
            Edit::RemoveQuota { entity, only } => {
                let old = access.quotas.get(&entity);
                let rates = Rates {
                    produce: old.produce.filter(|_| only == Some(Direction::Fetch)),
                    fetch: old.fetch.filter(|_| only == Some(Direction::Produce)),
                };
                if rates == old {
                    return Err(format!("{entity} has no such quota"));
                }
                vec![Change::Quota { entity, rates }]
            }
        })
    }

    fn apply(self, draft: &mut Draft) -> Result<Edited, String> {
        let (mut trial, mut edited) = (Draft::new(draft.access.clone()), Edited::default());
        for change in self.plan(&draft.access)? {
            match &change {
                Change::Acl { acl, .. } => edited.acls.push(acl.clone()),
                Change::Quota { rates, .. } => edited.rates = *rates,
                _ => {}
            }
            trial.propose(change).map_err(|error| error.to_string())?;
        }
        *draft = trial;
        Ok(edited)
    }
}

impl Node {
    pub(super) async fn edit_access(&self, edit: Edit) -> Result<Edited, String> {
        let made = self.shared.change_access("the admin socket".into(), |draft| edit.apply(draft));
        made.await.map_err(|error| error.to_string())?
    }

    pub(super) fn list_users(&self) -> Vec<ListedUser> {
        let (catalog, config) = (self.shared.catalog.load(), self.shared.config.load());
        let mechanism = |&hash: &Hash| crate::auth::mechanism(hash).name().to_owned();
        let listed = |(name, user): (&Arc<str>, &User)| ListedUser {
            name: name.clone(),
            mechanisms: user.verifiers.keys().map(mechanism).collect(),
            is_super: config.security.super_users.iter().any(|known| **known == **name),
        };
        catalog.access().users.iter().map(listed).collect()
    }

    pub(super) fn list_acls(&self, filters: &[Filter]) -> Vec<Acl> {
        matching(self.shared.catalog.load().access(), filters)
    }

    pub(super) fn list_quotas(&self) -> Vec<(Entity, Rates)> {
        let catalog = self.shared.catalog.load();
        catalog.access().quotas.all().map(|(entity, rates)| (entity.clone(), rates)).collect()
    }
}
