//! Syslog over UDP and TCP. A record's value is the message as it came, its key is the host, and
//! its headers are the fields.

pub(crate) mod fields;
pub(crate) mod framing;
mod tcp;
mod udp;

use smallvec::SmallVec;

use super::{Header, Receipt, Record, Refusal, Sender, Stored};
use fields::Fields;

pub(super) use tcp::serve;
pub use udp::serve_datagrams;

struct Message<'a> {
    bytes: &'a [u8],
    key: &'a [u8],
    fields: Option<Fields<'a>>,
    /// From 1, if it is a part of a message that is too long for one record.
    part: Option<u64>,
}

/// The host that it names, or else the address that it came from.
fn key_of(sender: &Sender, fields: Option<Fields<'_>>) -> SmallVec<[u8; 48]> {
    fields.and_then(|fields| fields.host).unwrap_or(sender.host().as_bytes()).into()
}

/// What a message of `length` counts as.
fn weight(length: usize, submitted: &Result<Receipt, Refusal>) -> usize {
    submitted.as_ref().map_or(length, Receipt::bytes)
}

impl Message<'_> {
    async fn submit(&self, sender: &Sender) -> Result<Receipt, Refusal> {
        let text_at = self.fields.map(|fields| (self.bytes.len() - fields.text.len()).to_string());
        let part = self.part.map(|part| part.to_string());
        let fields = self.fields.unwrap_or_default();
        let all = [
            ("syslog.facility", self.fields.map(|fields| fields.facility.as_bytes())),
            ("syslog.severity", self.fields.map(|fields| fields.severity.as_bytes())),
            ("syslog.time", fields.time),
            ("syslog.host", fields.host),
            ("syslog.app", fields.app),
            ("syslog.pid", fields.pid),
            ("syslog.msgid", fields.msgid),
            ("syslog.data", fields.data),
            ("syslog.text_at", text_at.as_ref().map(String::as_bytes)),
            ("syslog.part", part.as_ref().map(String::as_bytes)),
        ];
        let given = all.into_iter().filter(|(_, value)| value.is_some());
        let headers = SmallVec::<[Header; 10]>::from_iter(
            given.map(|(name, value)| (name.as_bytes(), value)),
        );
        let (key, value) = (Some(self.key), Some(self.bytes));
        // Its own time is only a header, so that a wrong clock cannot have it refused.
        let record = Record { key, value, headers: &headers };
        sender.submit(sender.entrance().listener.topic(), record).await
    }
}

/// `None` if it is stored.
fn failure(outcome: Result<Stored, Refusal>) -> Option<Refusal> {
    outcome.err().filter(|cause| !cause.is_stored())
}
