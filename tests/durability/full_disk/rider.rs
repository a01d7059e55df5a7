//! An idempotent producer that retries through a full disk, as a stock client does.

use kafka_protocol::ResponseError::{KafkaStorageError, NotEnoughReplicas};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use weirlog::record::{Builder, Codec};

use crate::common::*;
use crate::value;

const IN_FLIGHT: i32 = 5;

/// The only writer of its partition, with one record in a batch: each offset is its sequence.
pub struct Rider {
    pub topic: Topic,
    partition: i32,
    id: i64,
    pub acknowledged: i32,
    pub acknowledged_bytes: usize,
}

impl Rider {
    pub fn new(c: &mut Connection, topic: &Topic, partition: i32) -> Rider {
        let id = c.call(4, &InitProducerIdRequest::default().with_transactional_id(None));
        let (topic, id) = (topic.clone(), id.producer_id.0);
        Rider { topic, partition, id, acknowledged: 0, acknowledged_bytes: 0 }
    }

    /// One in four is large enough to skip the journal.
    fn value(&self, sequence: i32) -> Vec<u8> {
        let id = (self.id as u64) << 32 | sequence as u64;
        let mut rng = fastrand::Rng::with_seed(id);
        value(id, if rng.u8(..4) == 0 { rng.usize(260_000..400_000) } else { rng.usize(..40_000) })
    }

    /// Sends the next five batches at once, and tells whether all were acknowledged.
    pub fn push(&mut self, c: &mut Connection) -> bool {
        let sequences = self.acknowledged..self.acknowledged + IN_FLIGHT;
        let mut sizes = Vec::new();
        for sequence in sequences.clone() {
            let mut builder = Builder::new(Codec::None);
            builder.producer(self.id, 0, sequence);
            let batch = batch_from(builder, &[self.value(sequence)]);
            sizes.push(batch.len());
            c.send(BY_NAME, &produce_request(&self.topic, &[(self.partition, batch)]));
        }
        let mut was_refused = false;
        for (sequence, size) in sequences.zip(sizes) {
            let reply = c.receive::<ProduceRequest>();
            let outcome = &reply.responses[0].partition_responses[0];
            if outcome.error_code == 0 {
                assert_eq!(outcome.base_offset, i64::from(sequence), "a duplicate or a gap");
                self.acknowledged = sequence + 1;
                self.acknowledged_bytes += size;
                continue;
            }
            // Room has returned, and it must wait for the retry of the one before it.
            let is_behind = was_refused && outcome.error_code == NotEnoughReplicas.code();
            assert!(is_behind || outcome.error_code == KafkaStorageError.code(), "{outcome:?}");
            was_refused = true;
        }
        !was_refused
    }

    /// All that was acknowledged from `start` on is there: once, in order and unchanged.
    #[track_caller]
    pub fn verify(&self, c: &mut Connection, start: i64) {
        let records = c.fetch_from(&self.topic, self.partition, start);
        let end = start + records.len() as i64;
        assert!(end >= self.acknowledged.into(), "{end} of {} are left", self.acknowledged);
        for (offset, record) in (start..).zip(records) {
            assert_eq!(record.offset, offset);
            assert!(record.value == Some(self.value(offset as i32)), "{offset} has changed");
        }
    }
}
