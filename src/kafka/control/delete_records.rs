//! DeleteRecords, which moves the starts of partitions.

use std::collections::BTreeMap;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse, TopicName};

use crate::auth::Operation;
use crate::kafka::{Context, errors};

const HIGH_WATERMARK: i64 = -1;
const NO_LOW_WATERMARK: i64 = -1;

pub async fn answer(context: &Context<'_>, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    // As in Kafka, a partition's last mention counts, and a topic without partitions gets no answer.
    let mut offsets = BTreeMap::<TopicName, BTreeMap<i32, i64>>::new();
    for topic in request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()) {
        let asked = topic.partitions.iter().map(|asked| (asked.partition_index, asked.offset));
        offsets.entry(topic.name).or_default().extend(asked);
    }
    let (catalog, mut known) = (context.broker.catalog(), Vec::new());
    let found = Vec::from_iter(
        offsets.keys().map(|name| context.find_named(&catalog, name, Operation::Delete)),
    );
    for (topic, offsets) in found.iter().zip(offsets.values()) {
        let Ok(topic) = *topic else { continue };
        known.extend(offsets.iter().map(|(&index, &offset)| {
            (topic.clone(), index, (offset != HIGH_WATERMARK).then_some(offset))
        }));
    }
    let mut starts = context.broker.delete_records(known).await.into_iter();
    let topics = offsets.into_iter().zip(found).map(|((name, offsets), topic)| {
        let partitions = offsets.into_keys().map(|index| {
            let (start, code) =
                match topic.map(|_| starts.next().expect("each partition is answered")) {
                    Ok(Ok(start)) => (start, 0),
                    Ok(Err(error)) => (NO_LOW_WATERMARK, errors::append_error(&error).code()),
                    Err(error) => (NO_LOW_WATERMARK, error.code()),
                };
            DeleteRecordsPartitionResult::default()
                .with_partition_index(index)
                .with_low_watermark(start)
                .with_error_code(code)
        });
        DeleteRecordsTopicResult::default().with_partitions(partitions.collect()).with_name(name)
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}
