//! Replies, and the status that each kind of refusal gets.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};

use crate::ingest::{Receipts, Refusal, Stored};

pub const JSON: &str = "application/json";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub type Reply = Response<Full<Bytes>>;

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// The line at fault, from 1.
    pub line: Option<usize>,
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Failure {
        let retry_after = (status == StatusCode::SERVICE_UNAVAILABLE).then_some(RETRY_PAUSE);
        Failure { status, message: message.into(), line: None, retry_after }
    }

    pub fn bad(message: impl Into<String>) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn too_large(what: &str, limit: usize) -> Failure {
        let message = format!("{what} is over the limit of {limit} bytes (limits.request_size)");
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn at_line(self, line: usize) -> Failure {
        Failure { message: format!("line {line}: {}", self.message), line: Some(line), ..self }
    }

    pub fn reply(&self, media_type: &'static str, body: impl Into<Bytes>) -> Reply {
        let mut reply = success(media_type, body);
        *reply.status_mut() = self.status;
        let header = match (self.status, self.retry_after) {
            (_, Some(wait)) => (RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into()),
            (StatusCode::METHOD_NOT_ALLOWED, _) => (ALLOW, HeaderValue::from_static("POST")),
            (StatusCode::UNAUTHORIZED, _) => {
                let challenge = r#"Basic realm="weirlog", charset="UTF-8""#;
                (WWW_AUTHENTICATE, HeaderValue::from_static(challenge))
            }
            _ => return reply,
        };
        reply.headers_mut().insert(header.0, header.1);
        reply
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        let status = match refusal {
            Refusal::Denied => StatusCode::FORBIDDEN,
            Refusal::BadName(_) | Refusal::Unfit(_) => StatusCode::BAD_REQUEST,
            Refusal::UnknownTopic => StatusCode::NOT_FOUND,
            Refusal::NotCreated(_) => StatusCode::CONFLICT,
            Refusal::TooLarge { .. } | Refusal::TooMany => StatusCode::PAYLOAD_TOO_LARGE,
            Refusal::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Failure::new(status, refusal.to_string())
    }
}

pub fn success(media_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    reply
}

/// Waits until a request's records are durable. A failure tells how far it had come.
pub async fn durable(mut receipts: Receipts) -> Result<Vec<Stored>, Failure> {
    (&mut receipts).await.map_err(|refusal| {
        let mut failure = Failure::from(refusal);
        failure.message += &match receipts.stored() {
            0 => "; none of the records is known to be stored, but some may be".into(),
            count => format!("; at least {count} of the records are stored"),
        };
        failure
    })
}
