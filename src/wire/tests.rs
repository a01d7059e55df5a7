use fastrand::Rng;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{
    self, ApiKey, FetchResponse, ProduceRequest, ProduceResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::*;

fn encoded(message: &impl Encodable, version: i16) -> Bytes {
    let mut out = BytesMut::new();
    message.encode(&mut out, version).unwrap();
    out.freeze()
}

/// Frames are always appended to something, so that a position taken from zero would show.
fn earlier_output() -> BytesMut {
    BytesMut::from("earlier")
}

fn reference_frame<M: Encodable + HeaderVersion>(message: &M, version: i16) -> Vec<u8> {
    let header = messages::ResponseHeader::default().with_correlation_id(-9);
    let frame = [encoded(&header, M::header_version(version)), encoded(message, version)].concat();
    [&earlier_output()[..], &(frame.len() as i32).to_be_bytes(), &frame].concat()
}

/// Twenty seeded cases for each served version.
fn cases(key: ApiKey) -> impl Iterator<Item = (i16, Rng)> {
    let versions = api::find(key as i16).unwrap().versions.clone();
    versions.flat_map(|version| (0..20).map(move |seed| (version, Rng::with_seed(seed))))
}

fn topic(number: u8, version: i16) -> (TopicKey, TopicName, Uuid) {
    let (name, id) = (format!("topic-{number}"), Uuid::from_bytes([number; 16]));
    match version {
        13.. => (TopicKey::Id(id), TopicName::default(), id),
        _ => (TopicKey::Name(name.clone().into()), TopicName(name.into()), Uuid::nil()),
    }
}

fn random_bytes(rng: &mut Rng) -> Bytes {
    (0..rng.usize(..300).saturating_sub(50)).map(|_| rng.u8(..)).collect()
}

#[test]
fn headers_are_read_at_every_version() {
    for api in api::SERVED {
        for version in api.versions.clone() {
            for client_id in [None, Some("client")] {
                let header = messages::RequestHeader::default()
                    .with_request_api_key(api.key as i16)
                    .with_request_api_version(version)
                    .with_correlation_id(i32::MIN)
                    .with_client_id(client_id.map(StrBytes::from_static_str))
                    .with_unknown_tagged_field(7, "tag".into());
                let header = encoded(&header, api.key.request_header_version(version));
                let mut frame = Bytes::from([&header[..], b"body"].concat());
                let client_id = client_id.map(Bytes::from);
                let expected = RequestHeader {
                    api_key: api.key as i16,
                    version,
                    correlation_id: i32::MIN,
                    client_id,
                };
                assert_eq!(request_header(&mut frame), Ok(expected));
                assert_eq!(frame, "body");
                assert!(
                    (0..header.len()).all(|len| request_header(&mut header.slice(..len)).is_err())
                );
            }
        }
    }
}

#[test]
fn a_header_that_is_too_new_is_read_up_to_its_client_id() {
    let mut frame = Bytes::from_static(b"\0\x12\0\x63\0\0\0\x01\xff\xff\xffrest");
    assert_eq!(request_header(&mut frame).unwrap().version, 99);
    assert_eq!(frame, &b"\xffrest"[..]);
}

#[test]
fn api_versions_is_answered_with_the_oldest_header() {
    let (mut out, message) = (earlier_output(), messages::ApiVersionsResponse::default());
    encode_response(&mut out, -9, 4, &message).unwrap();
    assert_eq!(out, reference_frame(&message, 4));
    assert!(encode_response(&mut out, -9, 99, &message).is_err());
    assert_eq!(out, reference_frame(&message, 4));
}

fn random_produce(rng: &mut Rng, version: i16) -> (Bytes, produce::Request) {
    let (transactional, acks) = (rng.bool(), rng.i16(..));
    let mut ours = produce::Request {
        transactional_id: transactional.then(|| Bytes::from_static(b"id")),
        acks,
        topics: Default::default(),
        partitions: Default::default(),
    };
    let id = transactional.then(|| StrBytes::from_static_str("id").into());
    let mut theirs = ProduceRequest::default().with_acks(acks).with_transactional_id(id);
    for number in 0..rng.u8(..4) {
        let ((key, name, id), partition_count) = (topic(number, version), rng.usize(..4));
        let mut topic = TopicProduceData::default().with_name(name).with_topic_id(id);
        for _ in 0..partition_count {
            let (index, records) = (rng.i32(..), rng.bool().then(|| random_bytes(rng)));
            let partition =
                PartitionProduceData::default().with_index(index).with_records(records.clone());
            topic.partition_data.push(partition.with_unknown_tagged_field(3, random_bytes(rng)));
            ours.partitions
                .push(produce::Partition { index, records: records.unwrap_or_default() });
        }
        theirs.topic_data.push(topic);
        ours.topics.push(produce::Topic { key, partition_count });
    }
    (encoded(&theirs, version), ours)
}

#[test]
fn produce_requests_are_read_whole_or_refused() {
    for (version, mut rng) in cases(ApiKey::Produce) {
        let (body, expected) = random_produce(&mut rng, version);
        assert_eq!(produce::decode(body.clone(), version).as_ref(), Ok(&expected));
        assert_eq!(produce::decode([&body[..], b"spare"].concat().into(), version), Ok(expected));
        assert!((0..body.len()).all(|len| produce::decode(body.slice(..len), version).is_err()));
        for _ in 0..200 {
            let mut damaged = body.to_vec();
            for _ in 0..rng.u8(1..9) {
                damaged[rng.usize(..body.len().min(60))] = rng.u8(..);
            }
            if let Ok(request) = produce::decode(damaged.into(), version) {
                assert!(request.topics.capacity() + request.partitions.capacity() <= body.len());
            }
        }
    }
}

#[test]
fn false_and_excessive_counts_are_refused() {
    let refusal = |counts: &[u8], padding, version| {
        let body = [b"\xff\xff\0\x01\0\0\0\0", counts, &vec![0; padding]].concat();
        produce::decode(body.into(), version).unwrap_err().to_string()
    };
    assert!(refusal(b"\x7f\xff\xff\xff", 10, 3).contains("claims 2147483647 entries"));
    assert!(refusal(b"\0\x02\0\0", 2 << 20, 3).contains("more than 100000 topics"));
    assert!(
        refusal(b"\0\0\0\x01\0\0\0\x02\0\0", 2 << 20, 3).contains("more than 100000 partitions")
    );
    assert!(refusal(b"", 4, 2).contains("version 2 is no longer supported"));
}

#[test]
fn produce_responses_match_the_reference() {
    for (version, mut rng) in cases(ApiKey::Produce) {
        let (mut topics, mut outcomes, mut theirs) =
            (Vec::new(), Vec::new(), ProduceResponse::default());
        for number in 0..rng.u8(..4) {
            let ((key, name, id), partition_count) = (topic(number, version), rng.usize(..4));
            let mut topic = TopicProduceResponse::default().with_name(name).with_topic_id(id);
            for _ in 0..partition_count {
                let ours = produce::Outcome {
                    index: rng.i32(..),
                    error: rng.i16(..),
                    base_offset: rng.i64(..),
                    log_append_time: rng.i64(..),
                    log_start_offset: rng.i64(..),
                    message: rng.bool().then(|| "é".repeat(rng.usize(..200))),
                    bad_records: (0..rng.u8(..3)).map(|_| rng.i32(..)).collect(),
                };
                let message = ours.message.clone().map(StrBytes::from);
                let errors = ours.bad_records.iter().enumerate().map(|(place, &index)| {
                    BatchIndexAndErrorMessage::default()
                        .with_batch_index(index)
                        .with_batch_index_error_message(message.clone().filter(|_| place == 0))
                });
                let partition = PartitionProduceResponse::default()
                    .with_index(ours.index)
                    .with_error_code(ours.error)
                    .with_base_offset(ours.base_offset)
                    .with_log_append_time_ms(ours.log_append_time)
                    .with_log_start_offset(ours.log_start_offset)
                    .with_record_errors(errors.collect());
                topic.partition_responses.push(partition.with_error_message(message));
                outcomes.push(ours);
            }
            theirs.responses.push(topic);
            topics.push(produce::Topic { key, partition_count });
        }
        let mut out = earlier_output();
        produce::encode(&mut out, -9, version, 0, &topics, outcomes.into_iter());
        assert_eq!(out, reference_frame(&theirs, version), "version {version}");
    }
}

#[test]
fn fetch_responses_match_the_reference_once_records_are_put_in() {
    for (version, mut rng) in cases(ApiKey::Fetch) {
        let (error, read_committed) = (rng.i16(..), rng.bool());
        let session_id = if version >= 7 { rng.i32(..) } else { 0 };
        let mut theirs =
            FetchResponse::default().with_error_code(error).with_session_id(session_id);
        let (mut partitions, mut records) = (Vec::new(), Vec::new());
        for number in 0..rng.u8(..4) {
            let (key, name, id) = topic(number % 2, version);
            let mut topic = FetchableTopicResponse::default().with_topic(name).with_topic_id(id);
            for _ in 0..rng.u8(1..4) {
                let bytes = random_bytes(&mut rng);
                let ours = fetch::Partition {
                    topic: key.clone(),
                    index: rng.i32(..),
                    error: rng.i16(..),
                    high_watermark: rng.i64(..),
                    last_stable_offset: rng.i64(..),
                    log_start_offset: rng.i64(..),
                    aborted: (0..rng.usize(..3)).map(|_| (rng.i64(..), rng.i64(..))).collect(),
                    records_len: bytes.len(),
                };
                let aborted = |&(id, first): &(i64, i64)| {
                    kafka_protocol::messages::fetch_response::AbortedTransaction::default()
                        .with_producer_id(id.into())
                        .with_first_offset(first)
                };
                let partition = PartitionData::default()
                    .with_partition_index(ours.index)
                    .with_error_code(ours.error)
                    .with_high_watermark(ours.high_watermark)
                    .with_last_stable_offset(ours.last_stable_offset)
                    .with_log_start_offset(ours.log_start_offset)
                    .with_aborted_transactions(
                        read_committed.then(|| ours.aborted.iter().map(aborted).collect()),
                    );
                topic.partitions.push(partition.with_records(Some(bytes.clone())));
                partitions.push(ours);
                records.push(bytes);
            }
            theirs.responses.push(topic);
        }
        let mut out = earlier_output();
        let response = fetch::Response {
            error,
            throttle_ms: 0,
            session_id,
            read_committed,
            partitions: &partitions,
        };
        let positions = fetch::encode(&mut out, -9, version, &response);
        let mut frame = out.to_vec();
        for (position, bytes) in positions.into_iter().zip(records).rev() {
            frame.splice(position..position, bytes);
        }
        assert_eq!(frame, reference_frame(&theirs, version), "version {version}");
    }
}

#[test]
fn invalid_batches_get_the_codes_that_kafka_gives() {
    for (invalid, code) in [
        (Invalid::Crc, 2),
        (Invalid::Length(5), 2),
        (Invalid::UnknownFormat(3), 2),
        (Invalid::TooLarge { size: 2, limit: 1 }, 10),
        (Invalid::LogAppendTime, 32),
        (Invalid::ZstdNotAllowed, 76),
        (Invalid::Truncated { len: 0 }, 87),
        (Invalid::OldFormat(1), 87),
        (Invalid::MissingKey { index: 0 }, 87),
    ] {
        assert_eq!(error_code(&invalid).code(), code, "{invalid}");
    }
}
