//! What of an event may leave the machine.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use super::EventKind;

/// A message may have been cut short inside a quotation.
static QUOTATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)"(?:[^"\\]|\\.?)*(?:"|$)|`[^`]*(?:`|$)"#).expect("the pattern is sound")
});

/// A refusal quotes what a client sent, such as an MQTT topic, and that may be a record's key. A
/// config error quotes the file, which may hold anything.
pub fn without_quotations(refusal: &str) -> Cow<'_, str> {
    QUOTATION.replace_all(refusal, "\"…\"")
}

impl EventKind {
    pub fn shareable(self, message: &str) -> Cow<'_, str> {
        match self {
            EventKind::Refused | EventKind::Lost | EventKind::BadConfig => {
                without_quotations(message)
            }
            _ => message.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_quotation_stays_however_the_message_is_cut() {
        let message = format!("on {:?}, found `K`: {:?}", "K\"K`K\\", "K");
        assert_eq!(without_quotations(&message), "on \"…\", found \"…\": \"…\"");
        for end in 0..message.len() {
            assert!(!EventKind::Lost.shareable(&message[..end]).contains('K'), "{end}");
        }
    }
}
