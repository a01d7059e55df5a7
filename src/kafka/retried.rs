//! Tells a gap that the broker's own refusal has left from one that a producer has.
//!
//! Told of a gap, librdkafka begins a new epoch and sends again all that is under way to any
//! partition. A batch that was stored but not yet acknowledged would then be stored twice.

use std::collections::HashMap;

use kafka_protocol::ResponseError;

use crate::wire::TopicKey;
use crate::wire::produce::Outcome;

/// An idempotent producer has at most five requests in flight on a connection.
const REQUESTS_IN_FLIGHT: u8 = 5;

/// For one connection. It sees the replies to Produce in their order.
#[derive(Default)]
pub struct AwaitedRetries {
    /// For each refused partition: the requests that may have been sent before the producer heard
    /// of it, and the refused one.
    requests_left: HashMap<(TopicKey, i32), u8>,
}

impl AwaitedRetries {
    pub fn begin_reply(&mut self) {
        if !self.requests_left.is_empty() {
            self.requests_left.retain(|_, left| {
                *left -= 1;
                *left > 0
            });
            self.requests_left.shrink_to(2 * self.requests_left.len());
        }
    }

    pub fn review(&mut self, topic: &TopicKey, outcome: &mut Outcome) {
        let partition = (topic.clone(), outcome.index);
        match ResponseError::try_from_code(outcome.error) {
            Some(ResponseError::OutOfOrderSequenceNumber)
                if self.requests_left.contains_key(&partition) =>
            {
                // Every producer retries this one, and knows that nothing was stored.
                outcome.error = ResponseError::NotEnoughReplicas.code();
                outcome.message = Some("a batch before it was refused, and must come first".into());
                outcome.log_start_offset = -1;
            }
            // A new partition takes any sequence. So only those that exist are kept.
            Some(ResponseError::UnknownTopicOrPartition | ResponseError::UnknownTopicId) => {}
            Some(error) if error.is_retriable() => {
                self.requests_left.insert(partition, REQUESTS_IN_FLIGHT);
            }
            _ => {}
        }
    }

    pub fn bytes(&self) -> usize {
        self.requests_left.capacity() * size_of::<((TopicKey, i32), u8)>()
    }
}
