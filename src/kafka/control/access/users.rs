//! DescribeUserScramCredentials and AlterUserScramCredentials.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use super::{change, refusal};
use crate::auth::{Change, Draft, User, Verifier};
use crate::kafka::Context;
use crate::kafka::control::refusal::{Refusal, with_outcome};
use crate::kafka::control::text;
use crate::wire::scram::Hash;

/// For each mechanism its new verifier, or `None` if it is to go.
type Edits = BTreeMap<Hash, Option<Verifier>>;

fn mechanism_code(hash: Hash) -> i8 {
    match hash {
        Hash::Sha256 => 1,
        Hash::Sha512 => 2,
    }
}

fn not_found() -> Refusal {
    Refusal::new(ResponseError::ResourceNotFound, "the user has no such credential")
}

pub async fn describe(
    context: &Context<'_>,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let catalog = context.broker.catalog();
    let users = &catalog.access().users;
    let mut mentions = BTreeMap::<&str, usize>::new();
    for asked in request.users.iter().flatten() {
        *mentions.entry(&asked.name).or_default() += 1;
    }
    if mentions.is_empty() {
        mentions.extend(users.keys().map(|name| (&**name, 1)));
    }
    let credential = |(&hash, verifier): (&Hash, &Verifier)| {
        CredentialInfo::default()
            .with_mechanism(mechanism_code(hash))
            .with_iterations(verifier.iterations as i32)
    };
    let result = |(name, mentions): (&str, usize)| {
        let user = match mentions {
            1 => users.get(name).ok_or_else(not_found),
            _ => Err(Refusal::new(ResponseError::DuplicateResource, "the user is named twice")),
        };
        let credentials = user.iter().flat_map(|user| &user.verifiers).map(credential);
        let result = DescribeUserScramCredentialsResult::default().with_user(text(name));
        with_outcome!(result.with_credential_infos(credentials.collect()), user)
    };
    DescribeUserScramCredentialsResponse::default()
        .with_error_message(None)
        .with_results(mentions.into_iter().map(result).collect())
}

/// Each user is changed as a whole or not at all.
pub async fn alter(
    context: &Context<'_>,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let deletions = request.deletions.iter().map(|asked| (&asked.name, asked.mechanism, None));
    let upsertions =
        request.upsertions.iter().map(|asked| (&asked.name, asked.mechanism, Some(asked)));
    let mut users = BTreeMap::<&str, Result<Edits, Refusal>>::new();
    for (name, mechanism, upsertion) in deletions.chain(upsertions) {
        let entry = users.entry(name).or_insert(Ok(Edits::new()));
        if let Ok(edits) = entry
            && let Err(no) = add_edit(edits, name, mechanism, upsertion)
        {
            *entry = Err(no);
        }
    }
    let (names, items): (Vec<_>, Vec<_>) =
        users.into_iter().map(|(name, edits)| (name, edits.map(|to| (name.into(), to)))).unzip();
    let outcomes = change(context, items, false, propose).await;
    let result = |(name, outcome)| {
        with_outcome!(AlterUserScramCredentialsResult::default().with_user(text(name)), outcome)
    };
    AlterUserScramCredentialsResponse::default()
        .with_results(names.into_iter().zip(outcomes).map(result).collect())
}

fn add_edit(
    edits: &mut Edits,
    name: &str,
    mechanism: i8,
    upsertion: Option<&ScramCredentialUpsertion>,
) -> Result<(), Refusal> {
    let unacceptable = |cause| Err(Refusal::new(ResponseError::UnacceptableCredential, cause));
    if name.is_empty() {
        return unacceptable("a user's name must not be empty");
    }
    let Some(hash) = Hash::ALL.into_iter().find(|&hash| mechanism_code(hash) == mechanism) else {
        let cause = "the mechanisms are SCRAM-SHA-256 and SCRAM-SHA-512";
        return Err(Refusal::new(ResponseError::UnsupportedSaslMechanism, cause));
    };
    if upsertion.is_some_and(|asked| asked.salted_password.len() != hash.output_len()) {
        return unacceptable(
            "the salted password does not have the length of the mechanism's hash",
        );
    }
    let verifier = upsertion.map(|asked| {
        Verifier::new(hash, &asked.salted_password, &asked.salt, asked.iterations.max(0) as u32)
    });
    match edits.insert(hash, verifier) {
        None => Ok(()),
        Some(_) => {
            Err(Refusal::new(ResponseError::DuplicateResource, "a credential is altered twice"))
        }
    }
}

fn propose(draft: &mut Draft, (name, edits): (Arc<str>, Edits)) -> Result<(), Refusal> {
    let mut user: User = draft.access.users.get(&name).cloned().unwrap_or_default();
    for (hash, verifier) in edits {
        match verifier {
            Some(verifier) => user.verifiers.insert(hash, verifier),
            None => Some(user.verifiers.remove(&hash).ok_or_else(not_found)?),
        };
    }
    let proposed = draft.propose(Change::User { name, user });
    proposed.map_err(|error| refusal(error, ResponseError::UnacceptableCredential))
}
