//! The client's side of SASL PLAIN (RFC 4616) and SCRAM (RFC 5802).

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kafka_protocol::ResponseError::UnsupportedSaslMechanism;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use super::{ClientError, Connection};
use crate::config::{Mechanism, read_text};
use crate::wire::scram::{self, Hash};

/// Fewer would let a false broker guess the password cheaply, and more would let it hang the client.
const ITERATIONS: RangeInclusive<u32> = 4096..=1_000_000;
/// No channel binding, and no other identity.
const HEADER: &str = "n,,";
const PASSWORD_BYTES_MAX: usize = 1024;

pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: String,
}

/// The client's last message, and the reply that only a broker that knows the user can give.
struct Proof {
    message: String,
    expected: String,
}

impl Login {
    pub fn read_password(file: &Path) -> anyhow::Result<String> {
        let password =
            read_text(file).map_err(Into::into).and_then(|text| Login::password_in(&text));
        password.with_context(|| format!("cannot use the password in {file:?}"))
    }

    /// Without what editors put around it. Spaces are part of it.
    pub fn password_in(text: &str) -> anyhow::Result<String> {
        let password = text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']);
        ensure!(!password.is_empty(), "it is empty");
        ensure!(!password.contains(['\r', '\n']), "it has more than one line");
        ensure!(!password.contains('\0'), "it holds a NUL byte; save it as UTF-8");
        ensure!(
            password.len() <= PASSWORD_BYTES_MAX,
            "it is longer than {PASSWORD_BYTES_MAX} bytes"
        );
        Ok(password.into())
    }

    /// `first` is the client's first message without its header.
    fn prove(&self, hash: Hash, first: &str, nonce: &str, challenge: &[u8]) -> Option<Proof> {
        let challenge = str::from_utf8(challenge).ok()?;
        let mut attributes = challenge.split(',');
        let mut next = |key| attributes.next()?.strip_prefix(key);
        let both = next("r=").filter(|both| both.starts_with(nonce))?;
        let salt = BASE64_STANDARD.decode(next("s=")?).ok()?;
        let iterations = next("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;
        let salted = hash.salted_password(self.password.as_bytes(), &salt, iterations);
        let signed = format!("c={},r={both}", BASE64_STANDARD.encode(HEADER));
        let (transcript, key) = (format!("{first},{challenge},{signed}"), hash.client_key(&salted));
        let proof = hash.mask(&key, &hash.digest(&key), &transcript);
        let signature = hash.hmac(&hash.server_key(&salted), transcript.as_bytes());
        Some(Proof {
            message: format!("{signed},p={}", BASE64_STANDARD.encode(proof)),
            expected: format!("v={}", BASE64_STANDARD.encode(signature)),
        })
    }

    /// Returns how long the session lasts, unless it has no end.
    pub(super) async fn run(&self, link: &mut Connection) -> Result<Option<Duration>, ClientError> {
        // Whatever address was given, the cluster may advertise others.
        if self.mechanism == Mechanism::Plain && link.is_exposed() {
            let cause =
                "PLAIN would send the password over the network in the clear; use TLS, or SCRAM";
            return Err(self.failure(link, cause));
        }
        let name = self.mechanism.name();
        let greeting = SaslHandshakeRequest::default().with_mechanism(name.into());
        let reply = link.call_now(Duration::ZERO, |_| greeting).await?;
        if reply.error_code != 0 {
            let cause = match &reply.mechanisms[..] {
                [] => "it takes no logins".into(),
                offered => format!("it offers {}, and not {name}", listed(offered)),
            };
            return Err(self.failure(link, cause));
        }
        let last = match self.mechanism {
            Mechanism::Plain => self.say(link, format!("\0{}\0{}", self.user, self.password)).await,
            Mechanism::ScramSha256 => self.scram(link, Hash::Sha256).await,
            Mechanism::ScramSha512 => self.scram(link, Hash::Sha512).await,
        }?;
        let lifetime_ms = u64::try_from(last.session_lifetime_ms).ok().filter(|&ms| ms > 0);
        Ok(lifetime_ms.map(Duration::from_millis))
    }

    async fn scram(
        &self,
        link: &mut Connection,
        hash: Hash,
    ) -> Result<SaslAuthenticateResponse, ClientError> {
        let nonce = scram::nonce();
        let first = format!("n={},r={nonce}", scram::escape_name(&self.user));
        let challenge = self.say(link, format!("{HEADER}{first}")).await?.auth_bytes;
        let proof = self.prove(hash, &first, &nonce, &challenge);
        let proof = proof.ok_or_else(|| self.failure(link, "its SCRAM challenge is unsound"))?;
        let last = self.say(link, proof.message).await?;
        let signature = last.auth_bytes.split(|&byte| byte == b',').next().unwrap_or_default();
        if !scram::are_equal(signature, proof.expected.as_bytes()) {
            return Err(self.failure(link, "it cannot prove that it knows the user"));
        }
        Ok(last)
    }

    async fn say(
        &self,
        link: &mut Connection,
        message: String,
    ) -> Result<SaslAuthenticateResponse, ClientError> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let reply = link.call_now(Duration::ZERO, |_| request).await?;
        match (reply.error_code, &reply.error_message) {
            (0, _) => Ok(reply),
            (_, Some(words)) => Err(self.failure(link, words.as_str())),
            (code, None) => Err(self.failure(link, format!("it answered with error {code}"))),
        }
    }

    fn failure(&self, link: &Connection, cause: impl Into<String>) -> ClientError {
        let (address, user) = (link.address().into(), self.user.clone());
        ClientError::Login { address, user, cause: cause.into() }
    }
}

pub(super) fn crosses_network(peer: Option<SocketAddr>) -> bool {
    !peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
}

fn listed(names: &[kafka_protocol::protocol::StrBytes]) -> String {
    Vec::from_iter(names.iter().map(|name| name.as_str())).join(", ")
}

/// A broker only hangs up on a client that has not logged in, but it names its mechanisms if asked
/// for one that it lacks.
pub(super) async fn demanded(mut link: Connection) -> Option<ClientError> {
    let reply = link.call_now(Duration::ZERO, |_| SaslHandshakeRequest::default()).await.ok()?;
    (reply.error_code == UnsupportedSaslMechanism.code()).then(|| ClientError::NeedsLogin {
        address: link.address().into(),
        offered: listed(&reply.mechanisms),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const BOTH: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";

    fn prove(challenge: &str) -> Option<Proof> {
        let (user, password) = ("user".into(), "pencil".into());
        let login = Login { mechanism: Mechanism::ScramSha256, user, password };
        login.prove(Hash::Sha256, &format!("n=user,r={NONCE}"), NONCE, challenge.as_bytes())
    }

    #[test]
    fn the_example_of_rfc_7677_holds() {
        let proof = prove(&format!("{BOTH},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096")).unwrap();
        let message = format!("c=biws,{BOTH},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert_eq!(proof.message, message);
        assert_eq!(proof.expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    }

    #[test]
    fn only_a_peer_on_loopback_may_get_a_password_in_the_clear() {
        let crosses = |peer: &str| crosses_network(Some(peer.parse().unwrap()));
        assert!(
            !["127.0.0.1:1", "127.9.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"]
                .into_iter()
                .any(crosses)
        );
        assert!(
            ["192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"].into_iter().all(crosses)
        );
        assert!(crosses_network(None));
    }

    #[test]
    fn an_unsound_challenge_gets_no_proof() {
        for rest in ["s=AAAA,i=4095", "s=AAAA,i=1000001", "s=!,i=4096", "i=4096"] {
            assert!(prove(&format!("{BOTH},{rest}")).is_none(), "{rest}");
        }
        assert!(prove("r=another,s=AAAA,i=4096").is_none());
    }
}
