//! The name that a client's certificate gives it.

use rustls::pki_types::CertificateDer;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::x509::{AttributeTypeAndValue, RelativeDistinguishedName};

use super::tls::parse;
use crate::auth::NAME_BYTES_MAX;

const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

/// As Java writes it (RFC 2253), so that ACLs made for Kafka hold: `CN=pump-7,O=Works`.
pub fn subject(certificate: &CertificateDer) -> Option<String> {
    let attribute = |attribute: &AttributeTypeAndValue| {
        let oid = attribute.attr_type().to_id_string();
        let keyword = KEYWORDS.iter().find(|(known, _)| *known == oid).map(|&(_, keyword)| keyword);
        // Older tools make a T61String of any value with an underscore.
        let is_t61 = attribute.attr_value().tag() == Tag::T61String;
        let t61 = str::from_utf8(attribute.as_slice()).ok().filter(|it| is_t61 && it.is_ascii());
        Some(match (keyword, attribute.as_str().ok().or(t61)) {
            (Some(keyword), Some(value)) => format!("{keyword}={}", escaped(value)),
            _ => {
                let encoded = attribute.attr_value().to_der_vec().ok()?;
                format!("{}=#{}", keyword.unwrap_or(&oid), hex::encode(encoded))
            }
        })
    };
    let part = |part: &RelativeDistinguishedName| {
        Some(part.iter().map(attribute).collect::<Option<Vec<_>>>()?.join("+"))
    };
    let mut parts: Vec<_> =
        parse(certificate).ok()?.subject().iter().map(part).collect::<Option<_>>()?;
    parts.reverse();
    Some(parts.join(",")).filter(|subject| (1..=NAME_BYTES_MAX).contains(&subject.len()))
}

/// So that no value can pass for further attributes.
fn escaped(value: &str) -> String {
    let (start, end) =
        (value.len() - value.trim_start_matches(' ').len(), value.trim_end_matches(' ').len());
    let escape = |(at, character): (usize, char)| match character {
        '\0' => "\\00".into(),
        _ if ",=+<>#;\"\\".contains(character) || !(start..end).contains(&at) => {
            format!("\\{character}")
        }
        _ => character.to_string(),
    };
    value.char_indices().map(escape).collect()
}
