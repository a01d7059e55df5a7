//! Why a client, or one of its messages, is refused.

use std::borrow::Cow;

/// The numbers are version 5's reason codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Malformed = 0x81,
    Protocol = 0x82,
    /// What no other code says.
    Specific = 0x83,
    Version = 0x84,
    ClientId = 0x85,
    Password = 0x86,
    NotAuthorized = 0x87,
    Unavailable = 0x88,
    Busy = 0x89,
    AuthMethod = 0x8c,
    KeepAlive = 0x8d,
    TakenOver = 0x8e,
    BadTopic = 0x90,
    Alias = 0x94,
    TooLarge = 0x95,
    Quota = 0x97,
    ConnectTime = 0xa0,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Refusal {
    pub reason: Reason,
    pub cause: Cow<'static, str>,
}

impl Reason {
    /// Version 3.1.1's return code in a CONNACK. Where it has none, the connection just closes.
    pub fn return_code(self) -> Option<u8> {
        match self {
            Reason::Version => Some(1),
            Reason::ClientId => Some(2),
            Reason::Unavailable | Reason::Busy | Reason::Quota => Some(3),
            Reason::Password => Some(4),
            Reason::NotAuthorized => Some(5),
            _ => None,
        }
    }
}

impl Refusal {
    pub const fn of(reason: Reason, cause: &'static str) -> Refusal {
        Refusal { reason, cause: Cow::Borrowed(cause) }
    }

    pub fn new(reason: Reason, cause: impl ToString) -> Refusal {
        Refusal { reason, cause: cause.to_string().into() }
    }
}
