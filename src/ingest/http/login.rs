//! Basic authentication. Every request brings its password, and a connection hashes it once.

use std::cell::RefCell;
use std::sync::Arc;

use hyper::header::AUTHORIZATION;
use hyper::{HeaderMap, StatusCode};

use super::head;
use super::reply::Failure;
use crate::auth::User;
use crate::broker::Principal;
use crate::ingest::Sender;
use crate::wire::scram::{self, Hash};

#[derive(Default)]
pub struct Logins {
    latest: RefCell<Option<Proven>>,
}

struct Proven {
    /// Of the header, so that the password is not kept.
    digest: Vec<u8>,
    name: Arc<str>,
    /// A new password ends the old one's use at once.
    user: User,
}

impl Logins {
    pub async fn authenticate(&self, sender: &Sender, headers: &HeaderMap) -> Result<(), Failure> {
        let refuse = |cause: &str| Failure::new(StatusCode::UNAUTHORIZED, cause);
        if !sender.needs_password() {
            return sender.check_welcome().map_err(|cause| {
                sender.note_refused(cause);
                refuse(cause)
            });
        }
        let header = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let (digest, catalog) = (Hash::Sha256.digest(header), sender.broker.catalog());
        let user_of = |name: &str| catalog.access().users.get(name);
        let holds = |proven: &Proven| {
            scram::are_equal(&proven.digest, &digest) && user_of(&proven.name) == Some(&proven.user)
        };
        if self.latest.borrow().as_ref().is_some_and(holds) && sender.check_welcome().is_ok() {
            return Ok(());
        }
        self.latest.take();
        let (name, password) = head::basic_credentials(header).ok_or_else(|| {
            let cause = "this listener needs a name and a password, by Basic authentication";
            if !header.is_empty() {
                sender.broker.note_failed_login(&sender.caller, cause);
            }
            refuse(cause)
        })?;
        // The same words whatever the cause, so that they do not show whether the user exists.
        let wrong = |_| refuse("the name or the password is wrong");
        sender.log_in(&name, &password).await.map_err(wrong)?;
        if let Principal::User(name) = sender.caller.principal() {
            self.latest.replace(user_of(&name).cloned().map(|user| Proven { digest, name, user }));
        }
        Ok(())
    }
}
