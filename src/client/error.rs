//! Why a call failed, and whether it is worth another try.

use std::io;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

/// Why a call failed, as one sentence. Text that came from a broker is not escaped.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: String, cause: io::Error },
    #[error("lost the connection to {address}: {cause}")]
    Disconnected { address: String, cause: io::Error },
    #[error("{address} did not answer within {timeout:?}")]
    Timeout { address: String, timeout: Duration },
    #[error("{address} does not answer like a Kafka broker: {cause}")]
    Protocol { address: String, cause: String },
    #[error("cannot use TLS with {address}: {cause}")]
    Tls { address: String, cause: String },
    #[error("cannot log in to {address} as {user:?}: {cause}")]
    Login { address: String, user: String, cause: String },
    #[error("{address} needs a login: pass --user, and --sasl with one of {offered}")]
    NeedsLogin { address: String, offered: String },
    #[error("{address} serves no version of {api} that this client speaks")]
    Unsupported { address: String, api: String },
    #[error("cannot encode a request: {0}")]
    Encode(String),
    #[error("topic {0:?} does not exist")]
    UnknownTopic(String),
    #[error("topic {0:?} was deleted and created again")]
    TopicReplaced(String),
    #[error("topic {topic:?} has no partition {partition}: its partitions are 0 to {last}")]
    UnknownPartition { topic: String, partition: i32, last: i32 },
    #[error("the leader of group {0:?} sent an assignment that cannot be read")]
    BadAssignment(String),
    #[error("cannot {action}: the broker answered {error}{}", in_brackets(.message))]
    Refused { action: String, error: ResponseError, message: Option<String> },
}

fn in_brackets(message: &Option<String>) -> String {
    message.as_ref().map(|text| format!(" ({})", text.trim_end_matches('.'))).unwrap_or_default()
}

impl ClientError {
    /// Turns a reply's error code into a result. `action` completes "cannot ...".
    pub fn check(
        code: i16,
        message: Option<&StrBytes>,
        action: impl FnOnce() -> String,
    ) -> Result<(), ClientError> {
        let Some(error) = ResponseError::try_from_code(code) else { return Ok(()) };
        let message = message.filter(|text| !text.is_empty()).map(StrBytes::to_string);
        Err(ClientError::Refused { action: action(), error, message })
    }

    /// The broker's error code, if the broker answered with one.
    pub fn code(&self) -> Option<ResponseError> {
        match self {
            ClientError::Refused { error, .. } => Some(*error),
            _ => None,
        }
    }

    /// Whether the producer's last transaction is still ending. Nothing has moved.
    pub(super) fn awaits_markers(&self) -> bool {
        self.code() == Some(ResponseError::ConcurrentTransactions)
    }

    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Connect { .. } | Self::Disconnected { .. } | Self::Timeout { .. } => true,
            Self::Refused { error, .. } => error.is_retriable() || self.awaits_markers(),
            _ => false,
        }
    }
}
