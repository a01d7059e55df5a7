//! Turns an export in OTLP's JSON into protobuf, in one pass.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use bytes::BufMut;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::protobuf::{Wire, put_tag};
use super::schema::{Field, Kind, Message};
use crate::ingest::http::lines::Text;
use crate::record::varint;

/// Up to here a double holds every integer.
const EXACT_MAX: f64 = (1_u64 << 53) as f64;

/// Also returns whether the outermost object has unknown fields.
pub fn to_protobuf(message: &'static Message, json: &str) -> serde_json::Result<(Vec<u8>, bool)> {
    let (mut out, mut input) = (Vec::new(), serde_json::Deserializer::from_str(json));
    let has_unknown = input.deserialize_map(Object { message, out: &mut out })?;
    input.end().map(|()| (out, has_unknown))
}

struct Object<'a> {
    message: &'static Message,
    out: &'a mut Vec<u8>,
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<bool, A::Error> {
        let mut has_unknown = false;
        while let Some(Text(name)) = map.next_key()? {
            match self.message.by_name(&name) {
                Some(field) => map.next_value_seed(Member { field, out: self.out })?,
                None => has_unknown = map.next_value().map(|IgnoredAny| true)?,
            }
        }
        Ok(has_unknown)
    }
}

/// What stands after a field's name: null, a value or a list of values.
struct Member<'a> {
    field: &'static Field,
    out: &'a mut Vec<u8>,
}

impl<'de> DeserializeSeed<'de> for Member<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Member<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "a list for {}", self.field.name)
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        if self.field.is_repeated {
            return input.deserialize_seq(self);
        }
        Value { field: self.field, is_packed: false, out: self.out }.deserialize(input)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (field, is_packed) = (self.field, self.field.kind.wire() != Wire::Delimited);
        let mut put_all = |out: &mut Vec<u8>| {
            while list.next_element_seed(Value { field, is_packed, out })?.is_some() {}
            Ok(())
        };
        if is_packed { delimit(self.out, field, put_all) } else { put_all(self.out) }
    }
}

struct Value<'a> {
    field: &'static Field,
    /// It needs no tag.
    is_packed: bool,
    out: &'a mut Vec<u8>,
}

impl<'de> DeserializeSeed<'de> for Value<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        let Value { field, is_packed, out } = self;
        if let Kind::Nested(message) = field.kind {
            return delimit(out, field, |out| {
                input.deserialize_map(Object { message, out }).map(drop)
            });
        }
        // As text, since serde_json does not always find the nearest double.
        let json = <&RawValue>::deserialize(input)?.get();
        let written = if field.kind.wire() == Wire::Delimited {
            delimit(out, field, |out| put_scalar(out, field.kind, json).ok_or(())).ok()
        } else {
            if !is_packed {
                put_tag(out, field.number, field.kind.wire());
            }
            put_scalar(out, field.kind, json)
        };
        written.ok_or_else(|| Error::custom(format!("{} must be {}", field.name, form(field.kind))))
    }
}

/// Puts a tag and a length in front of what `put` writes.
fn delimit<E>(
    out: &mut Vec<u8>,
    field: &Field,
    put: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    put_tag(out, field.number, Wire::Delimited);
    let at = out.len();
    // Most lengths take one byte, and then nothing moves.
    out.push(0);
    put(out)?;
    match out.len() - at - 1 {
        short @ ..0x80 => out[at] = short as u8,
        long => {
            let mut length = Vec::new();
            varint::put(&mut length, long as u64);
            out.splice(at..=at, length);
        }
    }
    Ok(())
}

fn put_scalar(out: &mut Vec<u8>, kind: Kind, json: &str) -> Option<()> {
    let string = || serde_json::from_str::<Text>(json).ok().map(|text| text.0);
    // Any number may be in quotes.
    let number = json.trim_matches('"');
    match kind {
        Kind::Text => out.put_slice(string()?.as_bytes()),
        Kind::Base64 => {
            let text = string()?;
            let is_url_safe = text.contains(['-', '_']);
            let engine = if is_url_safe { BASE64_URL_SAFE_NO_PAD } else { BASE64_STANDARD_NO_PAD };
            engine.decode_vec(text.trim_end_matches('='), out).ok()?;
        }
        Kind::Id(length) => {
            let id = hex::decode(&*string()?).ok();
            out.put_slice(&id.filter(|id| [0, length].contains(&id.len()))?);
        }
        Kind::Bool => out.put_u8(json.parse::<bool>().ok()?.into()),
        Kind::Int32 => varint::put(out, i64::from(integer::<i32>(number)?) as u64),
        Kind::Sint32 => varint::put_signed(out, integer::<i32>(number)?.into()),
        Kind::Uint32 => varint::put(out, integer::<u32>(number)?.into()),
        Kind::Int64 => varint::put(out, integer::<i64>(number)? as u64),
        Kind::Uint64 => varint::put(out, integer(number)?),
        Kind::Fixed32 => out.put_u32_le(integer(number)?),
        Kind::Fixed64 => out.put_u64_le(integer(number)?),
        Kind::Sfixed64 => out.put_i64_le(integer(number)?),
        Kind::Double => out.put_f64_le(number.parse().ok()?),
        Kind::Nested(_) => return None,
    }
    Some(())
}

/// `1e3` and `5.0` are integers too.
fn integer<T: TryFrom<i128>>(number: &str) -> Option<T> {
    let is_exact = |double: &f64| double.fract() == 0.0 && double.abs() < EXACT_MAX;
    let spelt_as_double = || number.parse().ok().filter(is_exact).map(|double| double as i128);
    number.parse().ok().or_else(spelt_as_double)?.try_into().ok()
}

fn form(kind: Kind) -> Cow<'static, str> {
    Cow::Borrowed(match kind {
        Kind::Text => "a string",
        Kind::Base64 => "a string in base64",
        Kind::Id(length) => return format!("{} hexadecimal digits", 2 * length).into(),
        Kind::Bool => "true or false",
        Kind::Int32 | Kind::Sint32 => "an integer of 32 bits",
        Kind::Uint32 | Kind::Fixed32 => "an unsigned integer of 32 bits",
        Kind::Int64 | Kind::Sfixed64 => "an integer of 64 bits",
        Kind::Uint64 | Kind::Fixed64 => "an unsigned integer of 64 bits",
        Kind::Double => "a number",
        Kind::Nested(_) => "an object",
    })
}
