//! Who a caller is and what it may do. Every door and every API asks here, and nowhere else.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::admin::storage_error;
use super::{Broker, CATALOG_SHARD, Caller, Shared};
use crate::auth::{Acls, Draft, Login, LoginError, Operation, Resource, ResourceType, Step};
use crate::catalog::{CatalogError, Change, Snapshot, Topic};
use crate::config::quoted;
use crate::group::Viewer;
use crate::stats::{Counter, EventKind};
use crate::wire::{TopicKey, scram};

/// A failed login is answered this long after its last message, however long it took to judge.
const FAILURE_DELAY: Duration = Duration::from_millis(500);

/// Whom a request acts for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// On a listener that does not authenticate, where all is allowed.
    Anonymous,
    /// On one that does, until it has. Nothing is allowed.
    Stranger,
    /// It has given its password.
    User(Arc<str>),
    /// The subject of its certificate.
    Subject(Arc<str>),
}

impl Principal {
    /// By which ACLs and quotas know it.
    pub fn name(&self) -> Option<&Arc<str>> {
        match self {
            Principal::User(name) | Principal::Subject(name) => Some(name),
            Principal::Anonymous | Principal::Stranger => None,
        }
    }
}

/// Why a caller cannot have a topic.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Unknown,
    /// By name, whether or not it exists.
    Denied,
}

#[derive(Default)]
pub(super) struct Ending {
    has_come: Cell<bool>,
    comes: Notify,
}

impl Caller {
    pub fn principal(&self) -> Principal {
        self.principal.borrow().clone()
    }

    pub fn is_anonymous(&self) -> bool {
        *self.principal.borrow() == Principal::Anonymous
    }

    pub fn set_principal(&self, principal: Principal) {
        if let Some(name) = principal.name() {
            self.usage.borrow_mut().user = Some(name.to_string());
        }
        self.principal.replace(principal);
        self.quotas.take();
    }

    /// Its user has been deleted, so its door must close the connection.
    pub fn is_revoked(&self) -> bool {
        self.ends.has_come.get()
    }

    pub(super) fn revoke_if_deleted(&self, catalog: &Snapshot) {
        if let Principal::User(name) = self.principal()
            && !catalog.access().users.contains_key(&name)
        {
            self.ends.has_come.set(true);
            self.ends.comes.notify_waiters();
        }
    }

    pub async fn revoked(&self) {
        while !self.is_revoked() {
            self.ends.comes.notified().await;
        }
    }
}

impl Broker {
    fn decide(&self, caller: &Caller, ask: impl FnOnce(&Acls, &str) -> bool) -> bool {
        match &*caller.principal.borrow() {
            Principal::Anonymous => true,
            Principal::Stranger => false,
            Principal::User(name) | Principal::Subject(name) => {
                ask(&self.shared.catalog.load().access().acls, name) || self.is_super_user(name)
            }
        }
    }

    fn is_super_user(&self, name: &str) -> bool {
        self.shared.config.load().security.super_users.iter().any(|known| **known == *name)
    }

    /// For a group, which must know what a member may describe also between its requests.
    pub fn viewer(&self, caller: &Caller) -> Viewer {
        match caller.principal() {
            Principal::Stranger => Viewer::Unknown,
            Principal::User(name) | Principal::Subject(name) if !self.is_super_user(&name) => {
                Viewer::User(name, caller.address.ip())
            }
            _ => Viewer::Unrestricted,
        }
    }

    /// For leaving things out of a list, where a denial is no fault.
    pub fn may(&self, caller: &Caller, operation: Operation, resource: Resource) -> bool {
        self.decide(caller, |acls, user| acls.allow(user, caller.address.ip(), operation, resource))
    }

    /// Whether it may on any resource of the kind.
    pub fn may_any(&self, caller: &Caller, operation: Operation, kind: ResourceType) -> bool {
        self.decide(caller, |acls, user| acls.allow_any(user, caller.address.ip(), operation, kind))
    }

    /// As [`Self::may`], for what the caller has asked for. The operator is told of a denial.
    pub fn authorize(&self, caller: &Caller, operation: Operation, resource: Resource) -> bool {
        let is_allowed = self.may(caller, operation, resource);
        if !is_allowed {
            self.stats().add(Counter::Denials, 1);
            let (user, host) = (
                quoted(caller.usage.borrow().user.as_deref().unwrap_or_default()),
                caller.address.ip().to_canonical(),
            );
            let message = format!(
                "no ACL lets user {user} at {host} {operation:?} {:?} {}",
                resource.kind,
                quoted(resource.name)
            );
            self.stats().report(EventKind::Denied, message);
        }
        is_allowed
    }

    /// The way to a topic, for a caller that is to act on it.
    pub fn find_topic<'a>(
        &self,
        caller: &Caller,
        catalog: &'a Snapshot,
        key: &TopicKey,
        operation: Operation,
    ) -> Result<&'a Arc<Topic>, Missing> {
        let (name, topic) = match key {
            TopicKey::Name(name) => str::from_utf8(name)
                .map(|name| (name, catalog.by_name(name)))
                .or(Err(Missing::Unknown))?,
            TopicKey::Id(id) => catalog
                .by_id(*id)
                .map(|topic| (&*topic.name, Some(topic)))
                .ok_or(Missing::Unknown)?,
        };
        if !self.authorize(caller, operation, Resource::topic(name)) {
            return Err(Missing::Denied);
        }
        topic.ok_or(Missing::Unknown)
    }

    /// Takes the client's next message. Returns the reply, and the login unless it has succeeded.
    pub async fn log_in(
        &self,
        caller: &Caller,
        login: Login,
        message: &[u8],
    ) -> Result<(Vec<u8>, Option<Login>), LoginError> {
        let began = Instant::now();
        let judged = match login.step(self.catalog().access(), message, scram::nonce) {
            Ok(Step::Challenge(reply, login)) => return Ok((reply, Some(login))),
            Ok(Step::Accepted(name, reply)) => Ok((name, reply)),
            Ok(Step::Check(check)) => {
                let _turn = self.shared.hashers.acquire().await;
                let judge = self.shard.io.run_in_background(move || check.run()).await;
                judge(self.catalog().access()).map(|name| (name, Vec::new()))
            }
            Err(error) => Err(error),
        };
        let same_user = |(name, reply)| match (caller.principal(), Principal::User(name)) {
            (Principal::User(old), Principal::User(new)) if old != new => {
                Err(LoginError::Malformed("a connection cannot change its user"))
            }
            (_, user) => Ok((user, reply)),
        };
        match judged.and_then(same_user) {
            Ok((user, reply)) => {
                caller.set_principal(user);
                self.stats().add(Counter::Logins, 1);
                Ok((reply, None))
            }
            Err(error) => {
                self.note_failed_login(caller, &error);
                sleep_until(began + FAILURE_DELAY).await;
                Err(error)
            }
        }
    }

    pub fn note_failed_login(&self, caller: &Caller, cause: impl std::fmt::Display) {
        self.stats().add(Counter::FailedLogins, 1);
        let (host, mut usage) = (caller.address.ip().to_canonical(), caller.usage.borrow_mut());
        self.stats().report(
            EventKind::Denied,
            format_args!("client {:?} at {host} cannot log in: {cause}", usage.id),
        );
        usage.note_refusal(cause);
    }

    fn end_connections_of_deleted_users(&self) {
        let catalog = self.catalog();
        self.clients.borrow().open.values().for_each(|caller| caller.revoke_if_deleted(&catalog));
    }
}

impl Shared {
    /// Changes users, ACLs or quotas. What `plan` has proposed is durable and in force when this returns.
    /// `by` says who asked, and the caller has made sure that they may.
    pub async fn change_access<T: Send + 'static>(
        &self,
        by: String,
        plan: impl FnOnce(&mut Draft) -> T + Send + 'static,
    ) -> Result<T, CatalogError> {
        let change = async move |broker: Rc<Broker>| {
            let mut catalog = broker.admin().catalog.lock().await;
            let mut draft = Draft::new(catalog.snapshot().access().clone());
            let (outcome, proposed) = (plan(&mut draft), draft.into_changes());
            let changes = Vec::from_iter(proposed.iter().cloned().map(|to| Change::Access { to }));
            if changes.is_empty() {
                return Ok(outcome);
            }
            broker.commit(&mut catalog, &changes, &[]).await?;
            for what in proposed.iter().filter_map(crate::auth::Change::describe) {
                broker.stats().report(EventKind::Access, format_args!("{what} by {by}"));
            }
            if proposed.iter().any(crate::auth::Change::deletes_a_user) {
                let end = async |broker: Rc<Broker>| broker.end_connections_of_deleted_users();
                broker.shared.ask_each_shard(end).await;
            }
            Ok(outcome)
        };
        self.ask(CATALOG_SHARD, change).await.flatten().map_err(storage_error)
    }
}
