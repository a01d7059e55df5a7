//! Produce requests and replies for the load generator, which allocates for neither.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, BytesMut};
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};
use uuid::Uuid;

use crate::client::{ClientError, decode_response, encode_request};

const FLEXIBLE_FROM: i16 = 9;
const TOPIC_IDS_FROM: i16 = 13;
const REQUEST_TIMEOUT_MS: i32 = 30_000;

/// The unchanging parts of a request for one topic and a fixed number of batches.
pub struct Frames {
    version: i16,
    batches: u32,
    /// From the length prefix to the number of batches.
    opening: BytesMut,
}

impl Frames {
    pub fn new(
        version: i16,
        acks: i16,
        name: &TopicName,
        id: Uuid,
        batches: u32,
    ) -> Result<Frames> {
        let topic = TopicProduceData::default().with_name(name.clone()).with_topic_id(id);
        let request = ProduceRequest::default()
            .with_acks(acks)
            .with_timeout_ms(REQUEST_TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        let mut opening = BytesMut::new();
        encode_request(&mut opening, 0, version, &request)?;
        // Cut off the empty array of batches, and the two tag sections that follow it.
        opening.truncate(opening.len() - if version >= FLEXIBLE_FROM { 3 } else { 4 });
        put_length(&mut opening, version, batches as usize);
        Ok(Frames { version, batches, opening })
    }

    /// Starts a request whose batches will have the given sizes.
    pub fn open(
        &self,
        out: &mut BytesMut,
        correlation_id: i32,
        sizes: impl Iterator<Item = usize>,
    ) {
        let flexible = self.version >= FLEXIBLE_FROM;
        let framing = |size: usize| if flexible { 6 + (size + 1).ilog2() as usize / 7 } else { 8 };
        let batches: usize = sizes.map(|size| framing(size) + size).sum();
        let length = self.opening.len() - 4 + batches + if flexible { 2 } else { 0 };
        out.put_u32(length as u32);
        out.put_slice(&self.opening[4..8]);
        out.put_i32(correlation_id);
        out.put_slice(&self.opening[12..]);
    }

    pub fn before_batch(&self, out: &mut BytesMut, partition: i32, size: usize) {
        out.put_i32(partition);
        put_length(out, self.version, size);
    }

    pub fn after_batch(&self, out: &mut BytesMut) {
        out.put_bytes(0, usize::from(self.version >= FLEXIBLE_FROM));
    }

    pub fn close(&self, out: &mut BytesMut) {
        out.put_bytes(0, 2 * usize::from(self.version >= FLEXIBLE_FROM));
    }

    /// Calls `acknowledged` with each partition and base offset. Any error code is an error.
    pub fn read_reply(
        &self,
        frame: &[u8],
        correlation_id: i32,
        acknowledged: impl FnMut(i32, i64),
    ) -> Result<()> {
        let mut reply = Reply { rest: frame, version: self.version };
        if reply.successes(correlation_id, acknowledged) == Some(self.batches) {
            return Ok(());
        }
        // The full decoder puts the failure into words.
        let reply: ProduceResponse =
            decode_response::<ProduceRequest>(frame.to_vec().into(), correlation_id, self.version)
                .context("the broker sent a malformed Produce reply")?;
        let mut answered = 0;
        for answer in reply.responses.iter().flat_map(|topic| &topic.partition_responses) {
            let action = || format!("write to partition {}", answer.index);
            ClientError::check(answer.error_code, answer.error_message.as_ref(), action)?;
            answered += 1;
        }
        ensure!(
            answered == self.batches,
            "the broker answered {answered} of {} batches",
            self.batches
        );
        anyhow::bail!("the broker sent a Produce reply of an unexpected shape")
    }
}

fn put_length(out: &mut BytesMut, version: i16, length: usize) {
    if version < FLEXIBLE_FROM {
        return out.put_u32(length as u32);
    }
    crate::record::varint::put(out, length as u64 + 1);
}

struct Reply<'a> {
    rest: &'a [u8],
    version: i16,
}

impl Reply<'_> {
    /// The number of batches in a reply for one topic, if all of them succeeded.
    fn successes(&mut self, correlation_id: i32, mut visit: impl FnMut(i32, i64)) -> Option<u32> {
        (self.rest.try_get_i32().ok()? == correlation_id).then_some(())?;
        self.skip_tags()?;
        (self.count()? == 1).then_some(())?;
        if self.version >= TOPIC_IDS_FROM { self.skip(16) } else { self.skip_string() }?;
        let batches = self.count()?;
        for _ in 0..batches {
            let partition = self.rest.try_get_i32().ok()?;
            (self.rest.try_get_i16().ok()? == 0).then_some(())?;
            visit(partition, self.rest.try_get_i64().ok()?);
            // The append time, then the log start offset.
            self.skip(if self.version >= 5 { 16 } else { 8 })?;
            if self.version >= 8 {
                (self.count()? == 0).then_some(())?;
                self.skip_string()?;
            }
            self.skip_tags()?;
        }
        Some(batches)
    }

    fn skip(&mut self, length: usize) -> Option<()> {
        self.rest.split_off(..length).map(|_| ())
    }

    fn varint(&mut self) -> Option<u32> {
        crate::record::varint::read::<32>(|| self.rest.try_get_u8().ok()).map(|value| value as u32)
    }

    fn count(&mut self) -> Option<u32> {
        match self.version {
            ..FLEXIBLE_FROM => self.rest.try_get_u32().ok(),
            _ => Some(self.varint()?.saturating_sub(1)),
        }
    }

    fn skip_string(&mut self) -> Option<()> {
        let length = match self.version {
            ..FLEXIBLE_FROM => self.rest.try_get_i16().ok()?.max(0) as usize,
            _ => self.count()? as usize,
        };
        self.skip(length)
    }

    fn skip_tags(&mut self) -> Option<()> {
        if self.version >= FLEXIBLE_FROM {
            for _ in 0..self.varint()? {
                self.varint()?;
                let length = self.varint()?;
                self.skip(length as usize)?;
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::produce_request::PartitionProduceData;
    use kafka_protocol::messages::produce_response::{
        PartitionProduceResponse, TopicProduceResponse,
    };
    use kafka_protocol::protocol::{Message, StrBytes};

    use super::*;

    const ID: Uuid = Uuid::from_u128(5);

    fn name() -> TopicName {
        TopicName(StrBytes::from_static_str("topic"))
    }

    fn versions() -> impl Iterator<Item = i16> {
        ProduceRequest::VERSIONS.min..=ProduceRequest::VERSIONS.max
    }

    #[test]
    fn requests_match_the_library_at_every_version() {
        let sizes = [126, 127, 16_382, 16_383];
        for version in versions() {
            let frames = Frames::new(version, -1, &name(), ID, 4).unwrap();
            let mut ours = BytesMut::new();
            let mut topic = TopicProduceData::default().with_name(name()).with_topic_id(ID);
            frames.open(&mut ours, 9, sizes.into_iter());
            for size in sizes {
                frames.before_batch(&mut ours, 3, size);
                ours.put_bytes(1, size);
                frames.after_batch(&mut ours);
                let batch = PartitionProduceData::default().with_index(3);
                topic.partition_data.push(batch.with_records(Some(vec![1; size].into())));
            }
            frames.close(&mut ours);
            let request = ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic]);
            let mut theirs = BytesMut::new();
            encode_request(&mut theirs, 9, version, &request.with_timeout_ms(REQUEST_TIMEOUT_MS))
                .unwrap();
            assert!(ours == theirs, "version {version}");
        }
    }

    #[test]
    fn an_error_in_the_last_partition_is_seen_at_every_version() {
        for (version, error) in versions().flat_map(|version| [(version, 0), (version, 56)]) {
            let answer =
                |index| PartitionProduceResponse::default().with_index(index).with_base_offset(70);
            let topic = TopicProduceResponse::default()
                .with_name(name())
                .with_topic_id(ID)
                .with_partition_responses(vec![answer(1), answer(2).with_error_code(error)]);
            let mut frame = BytesMut::new();
            let reply = ProduceResponse::default().with_responses(vec![topic]);
            crate::wire::encode_response(&mut frame, 9, version, &reply).unwrap();

            let mut seen = Vec::new();
            let frames = Frames::new(version, -1, &name(), ID, 2).unwrap();
            let outcome =
                frames.read_reply(&frame[4..], 9, |index, offset| seen.push((index, offset)));
            if error == 0 {
                assert_eq!((outcome.ok(), seen), (Some(()), vec![(1, 70), (2, 70)]));
            } else {
                assert!(outcome.unwrap_err().to_string().contains("KafkaStorageError"));
            }
        }
    }
}
