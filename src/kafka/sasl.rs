//! How Kafka's protocol carries a login: SaslHandshake, and then SaslAuthenticate or bare messages.

use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;

use super::frame_size::Expected;
use crate::auth::Login;
use crate::broker::{Broker, Caller};
use crate::config::{Mechanism, quoted};
use crate::wire::{self, Malformed, RequestHeader};

/// The connection is closed once the reply is sent. The operator has been told why.
pub struct Failed;

pub enum Sasl {
    /// The listener has none.
    Off,
    Greeting,
    /// After version 0 of the handshake, messages are bare.
    Exchange {
        login: Option<Login>,
        mechanism: Mechanism,
        is_bare: bool,
    },
    Done {
        mechanism: Mechanism,
        ends: Option<Instant>,
    },
}

impl Sasl {
    pub fn expects(&self) -> Expected {
        match self {
            Sasl::Off | Sasl::Done { .. } => Expected::Requests,
            Sasl::Exchange { is_bare: true, .. } => Expected::Token,
            Sasl::Greeting | Sasl::Exchange { .. } => Expected::LoginRequests,
        }
    }

    /// For any request but the two of SASL.
    pub fn admits(&self, key: ApiKey) -> Result<(), Malformed> {
        match self {
            Sasl::Done { ends: Some(ends), .. } if *ends < Instant::now() => {
                Err(Malformed::new("it has not logged in again within security.session_lifetime"))
            }
            Sasl::Off | Sasl::Done { .. } => Ok(()),
            Sasl::Greeting if key == ApiKey::ApiVersions => Ok(()),
            _ => Err(Malformed(format!(
                "it sent {key:?} without logging in; this listener needs SASL"
            ))),
        }
    }

    pub fn handshake(
        &mut self,
        (broker, caller): (&Broker, &Caller),
        offered: &[Mechanism],
        header: &RequestHeader,
        mut body: Bytes,
        out: &mut BytesMut,
    ) -> Result<Result<(), Failed>, Malformed> {
        let asked = wire::decode::<SaslHandshakeRequest>(&mut body, header.version)?.mechanism;
        let offered = if matches!(self, Sasl::Off) { &[] } else { offered };
        let mut names = Vec::from_iter(
            offered.iter().map(|mechanism| StrBytes::from_static_str(mechanism.name())),
        );
        let refusal =
            match (&*self, offered.iter().copied().find(|mechanism| mechanism.name() == &*asked)) {
                (Sasl::Off, _) => {
                    Some((ResponseError::IllegalSaslState, "this listener has no SASL".into()))
                }
                (_, None) => Some((
                    ResponseError::UnsupportedSaslMechanism,
                    format!("this listener does not offer {}", quoted(&asked)),
                )),
                (Sasl::Done { mechanism: old, .. }, Some(new)) if *old != new => Some((
                    ResponseError::IllegalSaslState,
                    "a connection cannot change its mechanism".into(),
                )),
                (Sasl::Exchange { .. }, _) => {
                    names.clear();
                    Some((ResponseError::IllegalSaslState, "it began again in the middle".into()))
                }
                (_, Some(mechanism)) => {
                    *self = Sasl::Exchange {
                        login: Some(Login::new(mechanism)),
                        mechanism,
                        is_bare: header.version == 0,
                    };
                    None
                }
            };
        let code = refusal.as_ref().map_or(0, |(error, _)| error.code());
        let reply = SaslHandshakeResponse::default().with_error_code(code).with_mechanisms(names);
        wire::encode_response(out, header.correlation_id, header.version, &reply)?;
        Ok(refusal.map_or(Ok(()), |(_, cause)| self.refuse((broker, caller), &cause)))
    }

    /// As in Kafka, a client of a listener without SASL may go on without it.
    fn refuse(&self, (broker, caller): (&Broker, &Caller), cause: &str) -> Result<(), Failed> {
        broker.note_failed_login(caller, cause);
        if matches!(self, Sasl::Off) { Ok(()) } else { Err(Failed) }
    }

    /// Returns the reply, and how long the session lasts if it has begun.
    async fn step(
        &mut self,
        (broker, caller): (&Broker, &Caller),
        message: &[u8],
    ) -> Result<(Vec<u8>, Option<Duration>), Failed> {
        let Sasl::Exchange { login, mechanism, .. } = self else { return Err(Failed) };
        let (reply, next) =
            broker.log_in(caller, login.take().ok_or(Failed)?, message).await.or(Err(Failed))?;
        if next.is_some() {
            *login = next;
            return Ok((reply, None));
        }
        let lifetime = broker.config().security.session_lifetime;
        *self = Sasl::Done {
            mechanism: *mechanism,
            ends: lifetime.map(|lifetime| Instant::now() + lifetime),
        };
        Ok((reply, lifetime))
    }

    /// A bare message has no way to carry an error.
    pub async fn token(
        &mut self,
        who: (&Broker, &Caller),
        message: &[u8],
        out: &mut BytesMut,
    ) -> Result<(), Failed> {
        let (reply, _) = self.step(who, message).await?;
        out.put_u32(reply.len() as u32);
        out.put_slice(&reply);
        Ok(())
    }

    pub async fn authenticate(
        &mut self,
        who: (&Broker, &Caller),
        header: &RequestHeader,
        mut body: Bytes,
        out: &mut BytesMut,
    ) -> Result<Result<(), Failed>, Malformed> {
        let message =
            wire::decode::<SaslAuthenticateRequest>(&mut body, header.version)?.auth_bytes;
        let mut reply = SaslAuthenticateResponse::default().with_error_message(None);
        let mut fail = |error: ResponseError, words: &'static str| {
            (reply.error_code, reply.error_message) = (error.code(), Some(words.into()))
        };
        let outcome = if matches!(self, Sasl::Exchange { .. }) {
            // The same words whatever the cause, so that they do not show whether the user exists.
            let words = "Authentication failed: Invalid username or password";
            self.step(who, &message)
                .await
                .map(Some)
                .inspect_err(|_| fail(ResponseError::SaslAuthenticationFailed, words))
        } else {
            let words = "SaslAuthenticate must follow a SaslHandshake that succeeded";
            fail(ResponseError::IllegalSaslState, words);
            self.refuse(who, words).map(|()| None)
        };
        if let Ok(Some((bytes, lifetime))) = &outcome {
            reply.auth_bytes = bytes.clone().into();
            reply.session_lifetime_ms = lifetime
                .filter(|_| header.version > 0)
                .map_or(0, |lifetime| lifetime.as_millis() as i64);
        }
        wire::encode_response(out, header.correlation_id, header.version, &reply)?;
        Ok(outcome.map(drop))
    }
}
