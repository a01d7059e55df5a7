//! Protobuf's wire format, and the check that every reader of the topic can decode an export.

use super::schema::{Field, Kind, Message};
use crate::record::varint;

/// Where protobuf's own libraries stop.
const DEPTH_MAX: usize = 100;
const FIELD_NUMBERS: std::ops::Range<u64> = 1..1 << 29;
const CUT_SHORT: &str = "a field is cut short";

#[derive(Clone, Copy, PartialEq)]
pub enum Wire {
    Varint = 0,
    Eight = 1,
    Delimited = 2,
    Four = 5,
}

impl Kind {
    pub fn wire(self) -> Wire {
        match self {
            Kind::Text | Kind::Base64 | Kind::Id(_) | Kind::Nested(_) => Wire::Delimited,
            Kind::Fixed64 | Kind::Sfixed64 | Kind::Double => Wire::Eight,
            Kind::Fixed32 => Wire::Four,
            _ => Wire::Varint,
        }
    }
}

/// One field, as it was sent.
pub struct Entry<'a> {
    pub number: u64,
    wire: Wire,
    pub value: &'a [u8],
    /// With its tag and its length.
    pub whole: &'a [u8],
}

fn take_varint(bytes: &mut &[u8]) -> Result<u64, &'static str> {
    varint::read::<64>(|| bytes.split_off_first().copied())
        .ok_or("a number is cut short or too long")
}

fn take_value<'a>(bytes: &mut &'a [u8], wire: Wire) -> Result<&'a [u8], &'static str> {
    let length = match wire {
        Wire::Varint => {
            let mut rest = *bytes;
            take_varint(&mut rest)?;
            bytes.len() - rest.len()
        }
        Wire::Delimited => usize::try_from(take_varint(bytes)?).or(Err(CUT_SHORT))?,
        Wire::Eight => 8,
        Wire::Four => 4,
    };
    bytes.split_off(..length).ok_or(CUT_SHORT)
}

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Result<Entry<'a>, &'static str> {
    let (start, tag) = (*bytes, take_varint(bytes)?);
    let wire = [Wire::Varint, Wire::Eight, Wire::Delimited, Wire::Four]
        .into_iter()
        .find(|&wire| wire as u64 == tag & 7 && FIELD_NUMBERS.contains(&(tag >> 3)))
        .ok_or("a field has an impossible tag")?;
    let value = take_value(bytes, wire)?;
    Ok(Entry { number: tag >> 3, wire, value, whole: &start[..start.len() - bytes.len()] })
}

/// Of a message that has been checked.
pub fn entries(mut bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    std::iter::from_fn(move || take_entry(&mut bytes).ok())
}

pub fn put_tag(out: &mut Vec<u8>, number: u64, wire: Wire) {
    varint::put(out, number << 3 | wire as u64);
}

pub fn put_delimited(out: &mut Vec<u8>, number: u64, value: &[u8]) {
    put_tag(out, number, Wire::Delimited);
    varint::put(out, value.len() as u64);
    out.extend_from_slice(value);
}

/// Unknown fields pass. So does text that is not UTF-8, which Collectors send and read.
pub fn check(message: &Message, bytes: &[u8]) -> Result<(), String> {
    check_message(message, bytes, "the export", 1)
}

fn check_message(
    message: &Message,
    mut bytes: &[u8],
    name: &str,
    depth: usize,
) -> Result<(), String> {
    if depth > DEPTH_MAX {
        return Err(format!("messages are nested more than {DEPTH_MAX} deep"));
    }
    while !bytes.is_empty() {
        let entry = take_entry(&mut bytes).map_err(|cause| format!("in {name}, {cause}"))?;
        if let Some(field) = message.by_number(entry.number) {
            check_field(field, entry, depth)?;
        }
    }
    Ok(())
}

fn check_field(field: &Field, entry: Entry, depth: usize) -> Result<(), String> {
    let (name, wire, mut value) = (field.name, field.kind.wire(), entry.value);
    match field.kind {
        _ if entry.wire != wire && field.is_repeated && entry.wire == Wire::Delimited => {
            while !value.is_empty() {
                take_value(&mut value, wire).map_err(|cause| format!("in {name}, {cause}"))?;
            }
            Ok(())
        }
        _ if entry.wire != wire => Err(format!("{name} has the wrong wire type")),
        Kind::Nested(message) => check_message(message, value, name, depth + 1),
        Kind::Id(length) if ![0, length].contains(&value.len()) => {
            Err(format!("{name} has {} bytes, and must have {length}", value.len()))
        }
        _ => Ok(()),
    }
}
