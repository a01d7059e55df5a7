//! The APIs that read and change ACLs, users and quotas.

pub mod acls;
pub mod quotas;
pub mod users;

use kafka_protocol::ResponseError;

use super::refusal::Refusal;
use crate::auth::{AccessError, Draft};
use crate::broker::Principal;
use crate::config::quoted;
use crate::kafka::Context;

/// Kafka's limit on what one request changes.
const CHANGES_MAX: usize = 10_000;

/// One outcome for each item in order. What succeeds is made durable together, and `plan` proposes
/// nothing for an item that it refuses.
async fn change<T: Send + 'static>(
    context: &Context<'_>,
    items: Vec<Result<T, Refusal>>,
    validate_only: bool,
    plan: fn(&mut Draft, T) -> Result<(), Refusal>,
) -> Vec<Result<(), Refusal>> {
    let count = items.len();
    if count > CHANGES_MAX {
        return vec![Err(too_many_changes()); count];
    }
    let plan_all =
        move |draft: &mut Draft| Vec::from_iter(items.into_iter().map(|item| plan(draft, item?)));
    if validate_only {
        return plan_all(&mut Draft::new(context.broker.catalog().access().clone()));
    }
    let host = context.caller.address.ip().to_canonical();
    let by = match context.caller.principal() {
        Principal::User(name) | Principal::Subject(name) => {
            format!("user {} at {host}", quoted(&name))
        }
        Principal::Anonymous | Principal::Stranger => format!("a client at {host}"),
    };
    let changed = context.broker.shared.change_access(by, plan_all).await;
    changed.unwrap_or_else(|error| vec![Err(error.into()); count])
}

fn too_many_changes() -> Refusal {
    Refusal::invalid(&format!("one request makes at most {CHANGES_MAX} changes"))
}

/// Each API has its own code for what is invalid.
fn refusal(error: AccessError, if_invalid: ResponseError) -> Refusal {
    let code = match error {
        AccessError::Invalid(_) => if_invalid,
        AccessError::TooMany(..) => ResponseError::PolicyViolation,
    };
    Refusal::new(code, &error.to_string())
}
