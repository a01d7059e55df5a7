//! Transactions that stay open, and so keep their partitions' readers waiting.

use super::groups::BEHIND_SECONDS;
use super::{advice, span, worst_of};
use crate::config::quoted;
use crate::node::status::Severity::{Hint, Warning};
use crate::node::status::{Advice, Status, TransactionStatus};
use crate::text::counted;

pub fn find(status: &Status) -> Vec<Advice> {
    let listed = status.transactions.listed.iter();
    worst_of(listed.filter(|one| one.age_seconds >= BEHIND_SECONDS).map(long))
}

fn long(transaction: &TransactionStatus) -> (f64, Advice) {
    let TransactionStatus { id, producer_id, age_seconds, .. } = transaction;
    let held = match (transaction.holds_back.first(), transaction.holds_back_count) {
        (Some(group), 1) => format!("group {} waits for it", quoted(group)),
        (Some(group), count) => format!("{count} groups wait for it, such as {}", quoted(group)),
        (None, _) => "no group waits for it yet".into(),
    };
    let evidence = format!(
        "producer {producer_id} has {} in it, and its timeout is {}; {held}",
        counted(transaction.partition_count, "partition"),
        span(transaction.timeout_seconds),
    );
    let remedy = "commit more often (commit.interval.ms in Streams), or lower the producer's \
                  transaction.timeout.ms; if the producer is gone, start it again or use \
                  `kafka-transactions forceTerminateTransaction`";
    let finding = format!("transaction {} has been open for {}", quoted(id), span(*age_seconds));
    let severity = if transaction.holds_back_count > 0 { Warning } else { Hint };
    (
        transaction.holds_back_count as f64,
        advice("long_transaction", severity, finding, evidence, remedy),
    )
}
