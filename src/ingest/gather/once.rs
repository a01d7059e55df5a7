//! A record that its MQTT session stores, in place of the gatherer.

use super::{Record, Refusal, Sender};
use crate::broker::OnceMessage;
use crate::record::partition_for_key;
use crate::stats::wall_clock_ms;

impl Sender {
    /// Authorises, checks and completes it as [`Self::submit`] does. Without a key, `sticky` picks
    /// its partition.
    pub async fn prepare_once(
        &self,
        topic: &str,
        record: Record<'_>,
        sticky: &[u8],
        digest: u32,
    ) -> Result<OnceMessage, Refusal> {
        let topic = self.writable_topic(topic).await?;
        self.with_entry(record, wall_clock_ms(), |entry| {
            entry.check(&topic)?;
            self.note_records(1, entry.bytes);
            let headers = entry.headers.iter();
            Ok(OnceMessage {
                partition: partition_for_key(entry.key.unwrap_or(sticky), topic.partition_count()),
                topic,
                digest,
                timestamp: entry.timestamp,
                key: entry.key.map(Vec::from),
                value: entry.value.map(Vec::from),
                headers: headers
                    .map(|&(name, value)| (name.into(), value.map(Vec::from)))
                    .collect(),
                bytes: entry.bytes,
            })
        })
    }
}
