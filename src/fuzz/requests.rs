//! What a client sends, but for its batches.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiKey, ConsumerProtocolSubscription, ProduceRequest, RequestHeader, TopicName,
};
use kafka_protocol::protocol::Encodable;

use super::{Parser, Target, join, split};
use crate::auth::{Access, Change, Login, Step, User, Verifier};
use crate::config::Mechanism;
use crate::kafka::frame_size::{Expected, PREFIX_LEN, frame_size};
use crate::wire::consumer::{Assignment, Subscription};
use crate::wire::scram::Hash;
use crate::wire::{self, produce};

pub const REQUESTS: Target = Target(&[
    Parser { parse: frames, seeds: frame_seeds },
    Parser { parse: consumer_blob, seeds: || vec![subscription(), assignment()] },
    Parser { parse: sasl, seeds: sasl_seeds },
    Parser { parse: subject, seeds: subject_seeds },
    super::syslog::STREAM,
    super::http::HEAD,
    super::http::LINES,
    super::http::GZIP,
    super::http::OTLP_JSON,
    super::http::OTLP,
    super::mqtt::PACKETS,
]);

const REQUEST_BYTES_MAX: usize = 100 << 20;

/// A connection's bytes: frames, their headers, and the bodies of Produce.
fn frames(mut bytes: &[u8]) -> bool {
    for expects in [Expected::LoginRequests, Expected::Token] {
        let size = frame_size(bytes, expects, REQUEST_BYTES_MAX).ok().flatten();
        assert!(size <= Some(4096), "a stranger may send only small frames");
    }
    while let Ok(Some(size)) = frame_size(bytes, Expected::Requests, REQUEST_BYTES_MAX)
        && let Some(frame) = bytes.split_off(..size)
    {
        let mut body = Bytes::copy_from_slice(&frame[PREFIX_LEN..]);
        let Ok(header) = wire::request_header(&mut body) else { return false };
        assert!(wire::api::find(header.api_key).is_some());
        if header.api_key == ApiKey::Produce as i16 {
            let Ok(request) = produce::decode(body, header.version) else { return false };
            let listed: usize = request.topics.iter().map(|topic| topic.partition_count).sum();
            assert_eq!(listed, request.partitions.len());
        }
    }
    bytes.is_empty()
}

fn frame_seeds() -> Vec<Vec<u8>> {
    let partition = PartitionProduceData::default().with_records(Some("records".into()));
    let topic = TopicProduceData::default()
        .with_name(TopicName("pumps".into()))
        .with_partition_data(vec![partition; 2])
        .with_unknown_tagged_field(9, "tag".into());
    let request = ProduceRequest::default().with_topic_data(vec![topic; 2]);
    let frames = |version| {
        let header = RequestHeader::default()
            .with_request_api_version(version)
            .with_client_id(Some("client".into()));
        let mut body = BytesMut::new();
        header.encode(&mut body, ApiKey::Produce.request_header_version(version)).ok()?;
        request.encode(&mut body, version).ok()?;
        Some([&(body.len() as u32).to_be_bytes(), &body[..]].concat().repeat(2))
    };
    [3, 8, 9, 12, 13].into_iter().filter_map(frames).collect()
}

fn consumer_blob(bytes: &[u8]) -> bool {
    let bytes = Bytes::copy_from_slice(bytes);
    let assignment = Assignment::decode(&bytes).inspect(|Assignment { partitions, .. }| {
        let again = Assignment::decode(&Assignment::encode(partitions.clone()));
        assert_eq!(again.map(|again| again.partitions).as_ref(), Some(partitions));
    });
    Subscription::decode(&bytes).is_some() || assignment.is_some()
}

pub(super) fn subscription() -> Vec<u8> {
    let mut blob = BytesMut::new();
    blob.put_i16(3);
    let message = ConsumerProtocolSubscription::default().with_topics(vec!["pumps".into()]);
    message.with_rack_id(Some("rack".into())).encode(&mut blob, 3).expect("it is small");
    blob.into()
}

pub(super) fn assignment() -> Vec<u8> {
    Assignment::encode(vec![("pumps".into(), vec![0, 1])]).into()
}

pub(super) fn user() -> Change {
    let verifier = |hash| (hash, Verifier::new(hash, b"salted", b"salt", 4096));
    Change::User { name: "ann".into(), user: User { verifiers: Hash::ALL.map(verifier).into() } }
}

/// The messages of one login, under each mechanism.
fn sasl(bytes: &[u8]) -> bool {
    let mut access = Access::default();
    access.apply(&user());
    let is_understood = |&(_, mechanism): &&(&str, Mechanism)| {
        let (mut login, mut steps) = (Login::new(*mechanism), 0);
        for message in split(bytes) {
            match login.step(&access, message, || "ours".into()) {
                Ok(Step::Challenge(_, next)) => (login, steps) = (next, steps + 1),
                Ok(Step::Accepted(name, _)) => panic!("{name} got in without a password"),
                Ok(Step::Check(_)) => return true,
                Err(_) => break,
            }
        }
        steps > 0
    };
    Mechanism::ALL.iter().filter(is_understood).count() > 0
}

fn sasl_seeds() -> Vec<Vec<u8>> {
    let last = format!("c=biws,r=theirsours,p={}=", "A".repeat(43));
    vec![
        join(&["ann\0ann\0secret"]),
        join(&["n,,n=ann,r=theirs", &last]),
        join(&["y,a=a=2Cb=3D,n=a=2Cb=3D,r=theirs,tokenauth=false", &last]),
    ]
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let length = match contents.len() {
        length @ ..0x80 => vec![length as u8],
        length @ ..0x100 => vec![0x81, length as u8],
        length => vec![0x82, (length >> 8) as u8, length as u8],
    };
    [vec![tag], length, contents].concat()
}

/// The contents of a subject, in a certificate that is otherwise sound.
fn subject(bytes: &[u8]) -> bool {
    let sequence = |parts: &[&[u8]]| der(0x30, parts);
    let (ed25519, bits) = (sequence(&[&der(6, &[b"\x2b\x65\x70"])]), der(3, &[&[0; 33]]));
    let (time, name) = (der(0x17, &[b"270101000000Z"]), sequence(&[bytes]));
    let (validity, key) = (sequence(&[&time, &time]), sequence(&[&ed25519, &bits]));
    let signed = sequence(&[&der(2, &[&[1]]), &ed25519, &sequence(&[]), &validity, &name, &key]);
    let Some(text) = crate::door::subject::subject(&sequence(&[&signed, &ed25519, &bits]).into())
    else {
        return false;
    };
    // No value passes for further attributes: each separator that is not escaped leads to one key.
    let bare = text.replace("\\\\", "").replace("\\,", "").replace("\\+", "").replace("\\=", "");
    assert!(bare.matches('=').count() <= bare.matches([',', '+']).count() + 1, "{text:?}");
    assert!(!text.contains('\0'), "{text:?}");
    true
}

fn subject_seeds() -> Vec<Vec<u8>> {
    let attribute =
        |oid: &[u8], tag, value: &[u8]| der(0x30, &[&der(6, &[oid]), &der(tag, &[value])]);
    let (name, works) = (
        attribute(b"\x55\x04\x03", 0x0c, b" pump,O=7"),
        attribute(b"\x55\x04\x0a", 0x13, b"Works"),
    );
    let mail = attribute(b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x01", 0x16, b"a@b");
    vec![[der(0x31, &[&works]), der(0x31, &[&name, &mail])].concat()]
}
