//! A record as one line of JSON: what `consume --json` prints and `produce --json` reads.

use std::borrow::Cow;
use std::{fmt, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::ser::{SerializeMap, Serializer};
use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Serialize, Deserialize, Default, Debug, PartialEq)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"key":"k","value":"v"}"#)]
pub struct Line<'a> {
    pub topic: Option<Cow<'a, str>>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub timestamp: Option<i64>,
    pub key: Option<Data<'a>>,
    /// Must be there, even if null, so that nobody writes a tombstone by leaving it out.
    #[serde(deserialize_with = "Option::deserialize")]
    pub value: Option<Data<'a>>,
    #[serde(default)]
    pub headers: Vec<Header<'a>>,
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(deny_unknown_fields, expecting = r#"a header such as {"key":"k","value":"v"}"#)]
pub struct Header<'a> {
    pub key: Data<'a>,
    pub value: Option<Data<'a>>,
}

/// Bytes: a string if they are UTF-8, otherwise `{"base64": "..."}`.
#[derive(Clone, Debug, PartialEq)]
pub struct Data<'a>(pub Cow<'a, [u8]>);

impl<'a> Data<'a> {
    pub fn new(bytes: &'a [u8]) -> Data<'a> {
        Data(Cow::Borrowed(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Line<'_> {
    pub fn write(&self, out: &mut impl io::Write) -> io::Result<()> {
        write_line(self, out)
    }
}

pub fn write_line(value: &impl Serialize, out: &mut impl io::Write) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, TerminalSafe))?;
    out.write_all(b"\n")
}

/// JSON itself escapes only the control characters below the space.
struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    fn write_string_fragment<W>(&mut self, out: &mut W, fragment: &str) -> io::Result<()>
    where
        W: ?Sized + io::Write,
    {
        let mut written = 0;
        for (at, character) in fragment.char_indices().filter(|&(_, c)| text::is_control(c)) {
            write!(out, "{}\\u{:04x}", &fragment[written..at], u32::from(character))?;
            written = at + character.len_utf8();
        }
        out.write_all(&fragment.as_bytes()[written..])
    }
}

impl Serialize for Data<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(&self.0) {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("base64", &STANDARD.encode(&self.0))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Data<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DataVisitor).map(|bytes| Data(Cow::Owned(bytes)))
    }
}

struct DataVisitor;

impl<'de> Visitor<'de> for DataVisitor {
    type Value = Vec<u8>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(r#"a string or {"base64":"..."}"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<u8>, E> {
        Ok(text.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<u8>, A::Error> {
        let other_map = || de::Error::invalid_type(de::Unexpected::Map, &self);
        if map.next_key::<String>()?.as_deref() != Some("base64") {
            return Err(other_map());
        }
        let encoded: String = map.next_value()?;
        if map.next_key::<String>()?.is_some() {
            return Err(other_map());
        }
        STANDARD.decode(encoded).map_err(|error| de::Error::custom(format!("bad base64 ({error})")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_record_round_trips_without_control_characters(
            key: Option<Vec<u8>>,
            value in prop::option::of("(?s).*"),
            header: Vec<u8>,
        ) {
            let line = Line {
                key: key.as_deref().map(Data::new),
                value: value.as_deref().map(str::as_bytes).map(Data::new),
                headers: vec![Header { key: Data::new(&header), value: None }; 2],
                ..Line::default()
            };
            let mut printed = Vec::new();
            line.write(&mut printed).unwrap();
            let printed = String::from_utf8(printed).unwrap();
            prop_assert!(!printed.trim_end_matches('\n').contains(text::is_control));
            prop_assert_eq!(serde_json::from_str::<Line>(&printed).unwrap(), line);
        }
    }
}
