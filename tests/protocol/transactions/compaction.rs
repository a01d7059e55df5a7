//! What compaction makes of transactions.

use super::*;

/// An abort marker's key is `00 00 00 00`, and a commit marker's `00 00 00 01`.
#[test]
fn a_key_that_equals_a_markers_neither_removes_it_nor_is_removed_by_it() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[("cleanup.policy", "compact")]);
    let mut t = Transactor::start(broker.address(), "t", Second);
    let mut transact = |words, commit| {
        t.send_batch(12, &topic, (0, pairs_from(t.builder(0), words))).unwrap();
        if commit { t.commit() } else { t.abort() }
    };
    transact("a=kept", true);
    transact("a=aborted", false);
    transact("\0\0\0\0=zero \0\0\0\u{1}=one", true);
    transact("\0\0\0\0=aborted \0\0\0\u{1}=aborted", false);
    transact("b=replaced b=last", true);
    broker.compact_now(&topic);
    assert_eq!(c.committed(&topic, 0), ["kept", "zero", "one", "last"]);
    let stored = c.fetch(&topic, 0, 0).records.unwrap();
    let verdicts = Vec::from_iter(record::batches(&stored).filter_map(record::verdict_of));
    let (commit, abort) = (Verdict::Commit, Verdict::Abort);
    assert_eq!(verdicts, [commit, abort, commit, abort, commit]);
}
