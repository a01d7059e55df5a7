//! The broker's side of SASL PLAIN (RFC 4616) and SCRAM (RFC 5802).
//!
//! A user that does not exist gets a decoy, and fails at the same step and cost as a wrong password.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::user::{SALT_BYTES, salt_from};
use super::{Access, ITERATIONS, NAME_BYTES_MAX, Verifier};
use crate::config::Mechanism;
use crate::wire::scram::{self, Hash};

/// None holds a password, or a name that may be a mistyped one.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LoginError {
    #[error("the SASL message is malformed: {0}")]
    Malformed(&'static str),
    #[error("the password of user {0:?} is wrong")]
    WrongPassword(Arc<str>),
    #[error("no such user has a password for this mechanism")]
    UnknownUser,
}

/// One attempt.
pub struct Login(State);

enum State {
    Plain,
    ScramFirst(Hash),
    ScramFinal(Box<Challenge>),
}

pub enum Step {
    /// The client is sent this, and has more to say.
    Challenge(Vec<u8>, Login),
    /// Who it is, and what it is sent last.
    Accepted(Arc<str>, Vec<u8>),
    /// What decides takes milliseconds. If it succeeds, the client is sent nothing.
    Check(PasswordCheck),
}

/// Whom the client claims to be.
struct Claim {
    name: Arc<str>,
    hash: Hash,
    verifier: Verifier,
}

struct Challenge {
    claim: Claim,
    header: String,
    nonce: String,
    transcript: String,
}

pub struct PasswordCheck {
    claim: Claim,
    password: Vec<u8>,
}

impl Claim {
    fn new(access: &Access, name: &str, hashes: &[Hash]) -> Result<Claim, LoginError> {
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            return Err(LoginError::Malformed("the user's name is empty or too long"));
        }
        let known =
            |&hash: &Hash| Some((hash, access.users.get(name)?.verifiers.get(&hash)?.clone()));
        let (hash, decoy) = (hashes[0], decoy(access, hashes[0], name));
        let (hash, verifier) = hashes.iter().find_map(known).unwrap_or((hash, decoy));
        Ok(Claim { name: name.into(), hash, verifier })
    }

    /// `access` is as it is now, so that a user who was deleted meanwhile does not get in.
    fn judge(&self, access: &Access, client_key: &[u8]) -> Result<Arc<str>, LoginError> {
        let is_right = scram::are_equal(&self.hash.digest(client_key), &self.verifier.stored_key);
        match access.users.get(&self.name).and_then(|user| user.verifiers.get(&self.hash)) {
            Some(verifier) if is_right && *verifier == self.verifier => Ok(self.name.clone()),
            Some(_) => Err(LoginError::WrongPassword(self.name.clone())),
            None => Err(LoginError::UnknownUser),
        }
    }
}

/// Shaped like the verifier of a real user, since tools differ in their salts and iterations.
fn decoy(access: &Access, hash: Hash, name: &str) -> Verifier {
    const MODELS_MAX: usize = 64;
    let seed = hash.hmac(&access.decoy_key.unwrap_or_default(), name.as_bytes());
    let models = Vec::from_iter(
        access.users.values().take(MODELS_MAX).filter_map(|user| user.verifiers.get(&hash)),
    );
    let model = models.get(usize::from(seed[0]) % models.len().max(1));
    let random = (0..=u8::MAX).flat_map(|block| hash.hmac(&seed, &[block]));
    let mut salt = Vec::from_iter(random.take(model.map_or(SALT_BYTES, |model| model.salt.len())));
    if model.is_none_or(|model| model.salt.is_ascii()) {
        salt = salt_from(&salt);
    }
    Verifier::new(
        hash,
        &scram::random::<32>(),
        &salt,
        model.map_or(*ITERATIONS.start(), |model| model.iterations),
    )
}

impl PasswordCheck {
    /// It blocks. The result decides by the users as they are by then.
    pub fn run(self) -> impl FnOnce(&Access) -> Result<Arc<str>, LoginError> + Send {
        let Claim { hash, verifier, .. } = &self.claim;
        let client_key = hash.client_key(&hash.salted_password(
            &self.password,
            &verifier.salt,
            verifier.iterations,
        ));
        move |access| self.claim.judge(access, &client_key)
    }
}

impl Login {
    pub fn new(mechanism: Mechanism) -> Login {
        Login(match mechanism {
            Mechanism::Plain => State::Plain,
            Mechanism::ScramSha256 => State::ScramFirst(Hash::Sha256),
            Mechanism::ScramSha512 => State::ScramFirst(Hash::Sha512),
        })
    }

    /// `nonce` is asked at most once, and must be unpredictable.
    pub fn step(
        self,
        access: &Access,
        message: &[u8],
        nonce: impl FnOnce() -> String,
    ) -> Result<Step, LoginError> {
        let message = str::from_utf8(message).or(Err(LoginError::Malformed("it is not UTF-8")))?;
        match self.0 {
            State::Plain => plain(access, message),
            State::ScramFirst(hash) => challenge(access, hash, message, nonce),
            State::ScramFinal(challenge) => challenge.conclude(access, message),
        }
    }
}

const AS_ANOTHER: LoginError = LoginError::Malformed("a user cannot act as another");

fn plain(access: &Access, message: &str) -> Result<Step, LoginError> {
    match Vec::from_iter(message.splitn(4, '\0'))[..] {
        [as_whom, name, _] if !as_whom.is_empty() && as_whom != name => Err(AS_ANOTHER),
        [_, name, password] if !password.is_empty() => Ok(Step::Check(PasswordCheck {
            claim: Claim::new(access, name, &Hash::ALL)?,
            password: password.into(),
        })),
        _ => Err(LoginError::Malformed("PLAIN takes a name and a password")),
    }
}

fn challenge(
    access: &Access,
    hash: Hash,
    message: &str,
    nonce: impl FnOnce() -> String,
) -> Result<Step, LoginError> {
    let ["n" | "y", as_whom, bare] = Vec::from_iter(message.splitn(3, ','))[..] else {
        return Err(LoginError::Malformed("it asks for channel binding, or is not SCRAM"));
    };
    let mut attributes = bare.split(',');
    let (Some(name), Some(theirs)) =
        (attribute(&mut attributes, "n="), attribute(&mut attributes, "r="))
    else {
        return Err(LoginError::Malformed("it lacks a name or a nonce"));
    };
    if !as_whom.is_empty() && as_whom.strip_prefix("a=") != Some(name) {
        return Err(AS_ANOTHER);
    }
    let name = scram::unescape_name(name).ok_or(LoginError::Malformed("the name has a bare ="))?;
    let (claim, nonce) = (Claim::new(access, &name, &[hash])?, format!("{theirs}{}", nonce()));
    let reply = format!(
        "r={nonce},s={},i={}",
        BASE64_STANDARD.encode(&claim.verifier.salt),
        claim.verifier.iterations
    );
    let header = BASE64_STANDARD.encode(&message[..message.len() - bare.len()]);
    let challenge = Challenge { claim, header, nonce, transcript: format!("{bare},{reply}") };
    Ok(Step::Challenge(reply.into(), Login(State::ScramFinal(challenge.into()))))
}

fn attribute<'a>(attributes: &mut impl Iterator<Item = &'a str>, key: &str) -> Option<&'a str> {
    attributes.next()?.strip_prefix(key).filter(|value| !value.is_empty())
}

impl Challenge {
    fn conclude(self, access: &Access, message: &str) -> Result<Step, LoginError> {
        let (signed, proof) =
            message.rsplit_once(",p=").ok_or(LoginError::Malformed("it lacks a proof"))?;
        let mut attributes = signed.split(',');
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let is_ours = attribute(&mut attributes, "c=") == Some(&self.header)
            && attribute(&mut attributes, "r=").is_some_and(|nonce| nonce.ends_with(&self.nonce));
        let (Claim { hash, verifier, .. }, transcript) =
            (&self.claim, format!("{},{signed}", self.transcript));
        let proof = BASE64_STANDARD
            .decode(proof)
            .ok()
            .filter(|proof| is_ours && proof.len() == hash.output_len());
        let proof = proof.ok_or(LoginError::Malformed("it does not answer the challenge"))?;
        let name =
            self.claim.judge(access, &hash.mask(&proof, &verifier.stored_key, &transcript))?;
        let signature =
            BASE64_STANDARD.encode(hash.hmac(&verifier.server_key, transcript.as_bytes()));
        Ok(Step::Accepted(name, format!("v={signature}").into()))
    }
}
