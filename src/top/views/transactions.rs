//! Open transactions, and the groups that wait for them.

use super::group::listed;
use crate::node::status::TransactionStatus;
use crate::top::data::Data;
use crate::top::format::Unit::*;
use crate::top::look::*;
use crate::top::table::{Facts, Table, number, text};

/// `None` on a broker that no transactional producer uses.
pub fn table(data: &Data) -> Option<Table<'_>> {
    let all = Some(&data.status.transactions).filter(|all| all.ids > 0)?;
    let table = Table::of("Open transactions", &all.listed, |one| (&one.id, 0))
        .left("TRANSACTION", 12, |one| text(&one.id))
        .right("PRODUCER", 9, |one| number(Exact, one.producer_id as f64))
        .right("AGE", 7, |one| number(Seconds, one.age_seconds))
        .largest_first()
        .right("TIMEOUT", 8, |one| number(Seconds, one.timeout_seconds))
        .right("PARTS", 6, |one| number(Count, one.partition_count as f64))
        .left("HOLDS BACK", 12, |one| text(held(one)).styled_if(one.holds_back_count > 0, WARN))
        .facts(facts);
    Some(table.or_else("No transaction is open."))
}

fn held(one: &TransactionStatus) -> String {
    listed(one.holds_back.iter().cloned(), one.holds_back_count)
}

fn facts(one: &TransactionStatus) -> Facts {
    let partitions = one.partitions.iter().map(|(topic, index)| format!("{topic}-{index}"));
    vec![
        ("State", format!("{}, producer {} at epoch {}", one.state, one.producer_id, one.epoch)),
        ("Writes", listed(partitions, one.partition_count)),
        ("Holds", held(one)),
    ]
}
