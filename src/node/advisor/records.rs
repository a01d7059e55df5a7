//! What becomes of stored records: compaction that fails, records that go unread, and batches that
//! are compressed anew.

use super::{advice, size, span, worst_of};
use crate::config::quoted;
use crate::group::GroupReport;
use crate::node::status::Severity::{Hint, Warning};
use crate::node::status::{Advice, CleanerStatus, Status, TopicStatus};
use crate::text::counted;

/// A device may send only now and then.
const RECOMPRESSED_COUNTS_MS: i64 = 600_000;

pub fn find(status: &Status) -> Vec<Advice> {
    let groups = || status.group_details.iter();
    let mut all = Vec::from_iter(compaction_failing(&status.cleaner));
    all.extend(worst_of(groups().filter_map(unread_expiring)));
    all.extend(worst_of(groups().filter_map(unread_deleted)));
    let topics = status.topics.iter();
    all.extend(worst_of(topics.filter_map(|topic| recompression(topic, status.time_ms))));
    all
}

fn compaction_failing(cleaner: &CleanerStatus) -> Option<Advice> {
    let first = cleaner.failing.first()?;
    Some(advice(
        "compaction_failing",
        Warning,
        format!("compaction fails in {}", counted(cleaner.failing_partitions, "partition")),
        format!(
            "{}-{}: {}; {} are not yet compacted in all",
            first.topic,
            first.partition,
            first.cause,
            size(cleaner.dirty_bytes as f64)
        ),
        "for damage, stop the broker and run `weirlog verify --repair` on its data directory; for \
         want of space, free some. It is retried by itself, and `weirlog topic compact` tries now",
    ))
}

fn unread_expiring(group: &GroupReport) -> Option<(f64, Advice)> {
    let expiring = || group.partitions_read().filter(|partition| partition.is_expiring());
    let timed = expiring().filter_map(|one| Some((one.unread_expires_seconds?, one)));
    let (left, first) = timed.min_by(|a, b| a.0.total_cmp(&b.0))?;
    let item = advice(
        "unread_expiring",
        Warning,
        format!("group {} will lose unread records in {}", quoted(&group.listing.id), span(left)),
        format!(
            "it does not catch up in time in {}; in {}-{} the oldest of {} unread arrived {} ago",
            counted(expiring().count(), "partition"),
            first.topic,
            first.partition,
            first.lag_records?,
            span(first.lag_seconds?)
        ),
        format!(
            "start or speed up its consumers, or gain time with `weirlog topic alter {} --set \
             retention.ms=...`; delete the group if it is no longer wanted",
            first.topic
        ),
    );
    Some((-left, item))
}

fn unread_deleted(group: &GroupReport) -> Option<(f64, Advice)> {
    let passed = || group.partitions_read().filter(|one| one.deleted_unread_records > 0);
    let worst = passed().max_by_key(|one| one.deleted_unread_records)?;
    let total: i64 = passed().map(|one| one.deleted_unread_records).sum();
    let item = advice(
        "unread_deleted",
        Warning,
        format!("records were deleted before group {} read them", quoted(&group.listing.id)),
        format!(
            "{} in {}; its offset {} lies {} before the start of {}-{}",
            counted(total as usize, "record"),
            counted(passed().count(), "partition"),
            worst.committed?,
            worst.deleted_unread_records,
            worst.topic,
            worst.partition
        ),
        "raise the topic's retention.ms or retention.bytes. Consumers go on where \
         auto.offset.reset says, and `latest` skips what is left too: set `earliest`, or move \
         the offsets with `weirlog group reset`",
    );
    Some((total as f64, item))
}

fn recompression(topic: &TopicStatus, now_ms: i64) -> Option<(f64, Advice)> {
    let (codec, quiet_ms) = (topic.codec?, now_ms - topic.recompressed_ms?);
    (quiet_ms < RECOMPRESSED_COUNTS_MS).then(|| {
        let codec = format!("{codec:?}").to_lowercase();
        let item = advice(
            "recompression",
            Hint,
            format!("the broker recompresses what is sent to {}", quoted(&topic.name)),
            format!(
                "it stores codec {codec}, and {} of its batches came in another since the start",
                topic.recompressed_batches
            ),
            format!(
                "set compression.type={codec} in its producers, or store what they send with \
                 `weirlog topic alter {} --unset compression.type`",
                topic.name
            ),
        );
        (topic.recompressed_batches as f64, item)
    })
}
