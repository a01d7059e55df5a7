//! Who may log in, what each may do and how fast, as a synchronous state machine.
//!
//! It is part of the catalog: a [`Change`] is made durable and then applied, live and at start-up alike.

mod acl;
mod filter;
mod login;
mod quota;
#[cfg(test)]
mod tests;
mod user;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use acl::{Acl, Acls, Operation, Pattern, Resource, ResourceType, Rule};
pub use filter::{Filter, Matching, Selection};
pub use login::{Login, LoginError, PasswordCheck, Step};
pub use quota::{Bucket, Direction, Entity, Name, Quotas, Rates, Sharers};
pub use user::{ITERATIONS, User, Verifier, mechanism};

const USERS_MAX: usize = 100_000;
pub const ACLS_MAX: usize = 200_000;
const QUOTAS_MAX: usize = 100_000;
/// Of a user, a principal, a client id in a quota or the name in an ACL.
pub const NAME_BYTES_MAX: usize = 1024;

/// Each states a result and not a step, so applying one again changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Without a verifier, the user is gone.
    User {
        name: Arc<str>,
        user: User,
    },
    Acl {
        acl: Acl,
        is_present: bool,
    },
    /// Without a rate, the quota is gone.
    Quota {
        entity: Entity,
        rates: Rates,
    },
    /// From which the salts of users that do not exist are made, the same at every start.
    DecoyKey([u8; 32]),
}

impl Change {
    pub fn deletes_a_user(&self) -> bool {
        matches!(self, Change::User { user, .. } if user.verifiers.is_empty())
    }

    /// For the operator. It tells no secret.
    pub fn describe(&self) -> Option<String> {
        Some(match self {
            Change::User { name, .. } if self.deletes_a_user() => {
                format!("user {name:?} was deleted")
            }
            Change::User { name, .. } => format!("the password of user {name:?} was set"),
            Change::Acl { acl, is_present } => {
                format!("the ACL \"{acl}\" was {}", if *is_present { "added" } else { "removed" })
            }
            Change::Quota { entity, .. } => format!("the quota of {entity} was changed"),
            Change::DecoyKey(_) => return None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    #[error("{0}")]
    Invalid(String),
    #[error("there may be at most {1} {0}")]
    TooMany(&'static str, usize),
}

/// A clone costs nothing.
#[derive(Clone, Default)]
pub struct Access {
    pub users: imbl::OrdMap<Arc<str>, User>,
    pub acls: Acls,
    pub quotas: Quotas,
    decoy_key: Option<[u8; 32]>,
}

impl Access {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::User { name, .. } if change.deletes_a_user() => drop(self.users.remove(name)),
            Change::User { name, user } => drop(self.users.insert(name.clone(), user.clone())),
            Change::Acl { acl, is_present } => self.acls.set(acl, *is_present),
            Change::Quota { entity, rates } => self.quotas.set(entity, *rates),
            Change::DecoyKey(key) => self.decoy_key = Some(*key),
        }
    }

    /// The records that build the present state from nothing.
    pub fn as_changes(&self) -> impl Iterator<Item = Change> {
        let users = self
            .users
            .iter()
            .map(|(name, user)| Change::User { name: name.clone(), user: user.clone() });
        let acls = self.acls.all().map(|acl| Change::Acl { acl, is_present: true });
        let quotas = self
            .quotas
            .all()
            .map(|(entity, rates)| Change::Quota { entity: entity.clone(), rates });
        self.decoy_key.map(Change::DecoyKey).into_iter().chain(users).chain(acls).chain(quotas)
    }
}

/// Changes that have been checked, each against those before it.
pub struct Draft {
    /// As it will be.
    pub access: Access,
    changes: Vec<Change>,
}

impl Draft {
    pub fn new(access: Access) -> Draft {
        Draft { access, changes: Vec::new() }
    }

    pub fn propose(&mut self, change: Change) -> Result<(), AccessError> {
        match &change {
            Change::User { name, user } => user.check(name)?,
            Change::Acl { acl, is_present: true } => acl.check()?,
            Change::Quota { entity, rates } => entity.check(*rates)?,
            Change::Acl { .. } | Change::DecoyKey(_) => {}
        }
        let mut next = self.access.clone();
        next.apply(&change);
        let counts = [
            ("users", next.users.len(), USERS_MAX),
            ("ACLs", next.acls.len(), ACLS_MAX),
            ("quotas", next.quotas.len(), QUOTAS_MAX),
        ];
        if let Some((what, _, most)) = counts.into_iter().find(|&(_, count, most)| count > most) {
            return Err(AccessError::TooMany(what, most));
        }
        self.access = next;
        self.changes.push(change);
        match self.access.decoy_key {
            None if !self.access.users.is_empty() => {
                self.propose(Change::DecoyKey(crate::wire::scram::random()))
            }
            _ => Ok(()),
        }
    }

    pub fn into_changes(self) -> Vec<Change> {
        self.changes
    }
}

fn check_name(what: &str, name: &str) -> Result<(), AccessError> {
    match name.len() {
        1..=NAME_BYTES_MAX => Ok(()),
        _ => {
            Err(AccessError::Invalid(format!("{what} must have from 1 to {NAME_BYTES_MAX} bytes")))
        }
    }
}
