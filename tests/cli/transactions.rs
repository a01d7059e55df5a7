//! Reading a topic that transactions have written.

use crate::common::*;
use crate::{Setup, stdout};

/// Holds a0, b1 (aborted), a2, a marker of each, b5, its marker, a7 (open) and p8.
fn mixed() -> (Setup, Transactor) {
    let setup = Setup(Broker::start());
    let topic = setup.0.connect().create_topic("t", 1, &[]);
    let [mut a, mut b] = PROTOCOLS
        .map(|protocol| Transactor::start(setup.0.address(), &format!("{protocol:?}"), protocol));
    a.write(&topic, 0, "a0");
    b.write(&topic, 0, "b1");
    a.write(&topic, 0, "a2");
    a.commit();
    b.abort();
    b.write(&topic, 0, "b5");
    b.commit();
    a.write(&topic, 0, "a7");
    a.c.produce(&topic, 0, batch(&["p8"]));
    (setup, a)
}

#[test]
fn only_committed_records_are_printed_unless_all_are_asked_for() {
    let (setup, mut open) = mixed();
    let output = setup.run("consume t", "");
    let note = String::from_utf8(output.stderr.clone()).unwrap();
    assert!(note.contains("from offset 7; --uncommitted reads on to 9"), "{note}");
    assert_eq!(stdout(output), "a0\na2\nb5\n");
    assert_eq!(setup.consume("t --from 1 -n 1"), "a2\n");
    assert_eq!(setup.consume("t --from -2"), "b5\n");
    assert_eq!(setup.consume("t --from 8"), "");
    assert_eq!(setup.consume("t --uncommitted"), "a0\nb1\na2\nb5\na7\np8\n");

    let follower = setup.spawn("consume t --from 5 --follow -n 2");
    open.abort();
    assert_eq!(stdout(follower.wait_with_output().unwrap()), "b5\np8\n");
}

#[test]
fn a_group_stops_at_an_open_transaction_and_keeps_an_offset_past_one() {
    let (setup, mut open) = mixed();
    assert_eq!(setup.consume("t -g careful"), "a0\na2\nb5\n");
    assert_eq!(setup.consume("t -g hasty --uncommitted -n 5"), "a0\nb1\na2\nb5\na7\n");
    assert_eq!(setup.consume("t -g hasty"), "");
    open.commit();
    assert_eq!(setup.consume("t -g careful"), "a7\np8\n");
    assert_eq!(setup.consume("t -g hasty"), "p8\n");
}
