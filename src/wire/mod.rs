//! Kafka's protocol as bytes: the API table, headers, frames, and the Produce and Fetch codecs.
//!
//! Other messages go through `kafka-protocol`, by way of [`decode`] and [`encode_response`].

pub mod api;
pub mod consumer;
pub mod fetch;
mod metered;
pub mod pem;
pub mod produce;
mod reader;
pub mod scram;
#[cfg(test)]
mod tests;
mod writer;

use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
use uuid::Uuid;

use crate::record::Invalid;
use metered::Metered;
use reader::Reader;
use writer::Writer;

/// A message that cannot be read or written. The only answer is to close the connection.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

impl Malformed {
    #[cold]
    pub fn new(cause: impl Into<String>) -> Malformed {
        Malformed(cause.into())
    }
}

/// A topic as a request gives it. A name is the client's bytes, which may not be UTF-8.
#[derive(Clone, PartialEq, Eq, Hash, Debug)]
pub enum TopicKey {
    Name(Bytes),
    Id(Uuid),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestHeader {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Option<Bytes>,
}

/// Takes the header off `frame`, which has no length prefix, and leaves the body.
/// For a key or version that is not served it stops after the client id.
pub fn request_header(frame: &mut Bytes) -> Result<RequestHeader, Malformed> {
    // The client id is never compact, so that any broker can read it.
    let mut reader = Reader::new(frame, false);
    let header = RequestHeader {
        api_key: reader.i16("the API key")?,
        version: reader.i16("the API version")?,
        correlation_id: reader.i32("the correlation id")?,
        client_id: reader.string("the client id")?.map(|id| reader.share(id)),
    };
    reader.flexible = api::find(header.api_key).is_some_and(|api| {
        api.versions.contains(&header.version)
            && api.key.request_header_version(header.version) >= 2
    });
    reader.skip_tags()?;
    frame.advance(reader.position());
    Ok(header)
}

/// Takes a message off `body`. Bytes may be left over: librdkafka sends some.
///
/// A false array count can reserve a few hundred times the size of `body`, so cap that first.
pub fn decode<M: Decodable>(body: &mut Bytes, version: i16) -> Result<M, Malformed> {
    M::decode(body, version).map_err(|error| unreadable::<M>(version, error))
}

/// As [`decode`], within a limit on fields. What a false count reserves is never touched.
pub fn decode_request<M: Decodable>(
    body: &mut Bytes,
    version: i16,
    fields_max: usize,
) -> Result<M, Malformed> {
    let mut metered = Metered { bytes: body, fields_left: fields_max };
    M::decode(&mut metered, version).map_err(|error| match metered.fields_left {
        0 => unreadable::<M>(version, format!("it has more than {fields_max} fields")),
        _ => unreadable::<M>(version, error),
    })
}

fn unreadable<M>(version: i16, cause: impl std::fmt::Display) -> Malformed {
    Malformed(format!("cannot read {} version {version}: {cause:#}", name_of::<M>()))
}

/// Appends the length prefix, the header and the body. On failure `out` is as it was.
pub fn encode_response<M: Encodable + HeaderVersion>(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    message: &M,
) -> Result<(), Malformed> {
    let start = out.len();
    let writer = Writer::start(out, correlation_id, M::header_version(version) >= 1);
    if let Err(error) = message.encode(writer.out, version) {
        out.truncate(start);
        return Err(Malformed(format!(
            "cannot write {} version {version}: {error:#}",
            name_of::<M>()
        )));
    }
    writer.finish(0);
    Ok(())
}

fn name_of<M>() -> &'static str {
    let path = std::any::type_name::<M>();
    path.rsplit_once("::").map_or(path, |(_, name)| name)
}

/// What Kafka answers to such a batch. Where Kafka has only UNKNOWN_SERVER_ERROR, as for a damaged
/// compressed stream, this is INVALID_RECORD, which clients do not retry either.
pub fn error_code(invalid: &Invalid) -> ResponseError {
    match invalid {
        Invalid::Length(_) | Invalid::UnknownFormat(_) | Invalid::Crc => {
            ResponseError::CorruptMessage
        }
        Invalid::ZstdNotAllowed => ResponseError::UnsupportedCompressionType,
        Invalid::TooLarge { .. }
        | Invalid::TooLargeRecompressed { .. }
        | Invalid::ExpandsPastLimit { .. }
        | Invalid::ZstdWindow { .. } => ResponseError::MessageTooLarge,
        Invalid::Several { cause, .. } => error_code(cause),
        Invalid::LogAppendTime | Invalid::Timestamp { .. } => ResponseError::InvalidTimestamp,
        Invalid::Truncated { .. }
        | Invalid::OldFormat(_)
        | Invalid::BytesAfterBatch(_)
        | Invalid::UnknownCodec(_)
        | Invalid::BaseOffset(_)
        | Invalid::Count { .. }
        | Invalid::Control
        | Invalid::Sequence(_)
        | Invalid::Compression { .. }
        | Invalid::MalformedRecord { .. }
        | Invalid::BytesAfterRecords { .. }
        | Invalid::OffsetDelta { .. }
        | Invalid::MissingKey { .. } => ResponseError::InvalidRecord,
    }
}
