//! Transactions that run out of time, and ids that are no longer used.

use super::*;

#[test]
fn an_overdue_transaction_is_aborted_and_its_producer_can_go_on_at_a_new_epoch() {
    let (peer, mut c, topic) = start();
    let overdue = PROTOCOLS.map(|protocol| {
        let (mut t, group) = (Transactor::new(peer.address(), &peer.name(), protocol), peer.name());
        t.timeout_ms = 2_000;
        t.init();
        t.write(&topic, 0, "overdue");
        t.offset(&group, &topic, 7);
        (t, group)
    });
    c.produce(&topic, 0, batch(&["held back"]));
    // Nobody asks the coordinator, so nothing but its own clock can end them.
    wait_for(|| c.bounds(&topic, 0) == (5, 5));
    assert_eq!(c.committed(&topic, 0), ["held back"]);
    for (mut t, group) in overdue {
        t.await_state("CompleteAbort");
        assert_eq!(c.group_offset(&group, &topic, true), Ok(-1));
        let version = t.protocol.pick(11, 12);
        assert_eq!(t.try_write(version, &topic, 0, "late"), Err(InvalidProducerEpoch));
        assert_eq!(t.try_add(3, &topic, 0), Err(ProducerFenced));
        assert_eq!(t.try_end(4, true), Err(ProducerFenced));
        assert_eq!(t.try_end(5, true), Err(InvalidTxnState));
        t.timeout_ms = 120_000;
        let next = t.protocol.pick(None, Some(5)).map(|version| t.try_end(version, false));
        let next = next.unwrap_or_else(|| t.try_init(4, t.identity()));
        assert_eq!(next, Ok((t.producer_id, 1)));
        t.adopt(next.unwrap());
        t.write(&topic, 1, "again");
        t.commit();
    }
    assert_eq!(c.committed(&topic, 1), ["again"; 2]);
}

#[test]
fn a_commit_that_races_its_timeout_is_kept_exactly_if_it_was_acknowledged() {
    let Some((broker, topic)) = start_own("") else { return };
    let mut expected = Vec::new();
    for round in 0..60 {
        let mut t = Transactor::new(broker.address(), "hasty", PROTOCOLS[round % 2]);
        t.timeout_ms = 1 + round as i32 / 2;
        t.init();
        let value = round.to_string();
        let outcome = (0..2)
            .try_for_each(|partition| {
                t.protocol
                    .pick(Some(3), None)
                    .map_or(Ok(()), |v| t.try_add(v, &topic, partition))?;
                t.try_write(t.protocol.pick(11, 12), &topic, partition, &value).map(drop)
            })
            .and_then(|()| t.try_end(t.protocol.pick(4, 5), true));
        match outcome {
            Ok(_) => expected.push(value),
            Err(InvalidProducerEpoch | ProducerFenced | InvalidTxnState | TransactionAbortable) => {
            }
            Err(other) => panic!("{other:?} does not tell of a timeout"),
        }
    }
    let mut c = Transactor::start(broker.address(), "hasty", Second).c;
    assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [&expected[..]; 2]);
}

#[test]
fn an_idle_id_expires_for_good_and_one_with_an_open_transaction_does_not() {
    let Some((mut broker, topic)) = start_own("id_expiry = \"1s\"") else { return };
    let mut open = Transactor::start(broker.address(), "open", Second);
    open.write(&topic, 0, "open");
    let mut idle = Transactor::start(broker.address(), "idle", Original);
    idle.write(&topic, 1, "idle");
    idle.end(true);
    wait_for(|| error(idle.describe().error_code) == Some(TransactionalIdNotFound));
    assert_eq!(idle.try_add(3, &topic, 1), Err(InvalidProducerIdMapping));
    assert_eq!(open.state(), "Ongoing");

    broker.restart();
    let (mut idle, mut open) = (idle.twin_at(broker.address()), open.twin_at(broker.address()));
    assert_eq!(idle.try_add(3, &topic, 1), Err(InvalidProducerIdMapping));
    let (id, epoch) = idle.try_init(4, idle.identity()).unwrap();
    assert!(id > idle.producer_id && epoch == 0, "{id} at {epoch}");
    open.end(true);
    wait_for(|| open.c.committed(&topic, 0) == ["open"]);
    assert_eq!(open.c.committed(&topic, 1), ["idle"]);
}
