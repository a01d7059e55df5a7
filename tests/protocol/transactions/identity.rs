//! InitProducerId with a transactional id: who holds the id, and who is fenced.

use super::*;

#[test]
fn the_newer_protocol_is_announced_as_a_finalized_feature() {
    let (_peer, mut c) = Peer::start();
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("tests"))
        .with_client_software_version(text("1"));
    for version in 3..=*versions::<ApiVersionsRequest>().end() {
        let got = c.call(version, &request);
        let feature = got.finalized_features.iter().find(|one| &*one.name == "transaction.version");
        assert_eq!(feature.map(|feature| feature.max_version_level), Some(2), "v{version}");
        assert!(got.finalized_features_epoch >= 0, "clients ignore features without an epoch");
    }
}

#[test]
fn each_new_instance_keeps_the_producer_id_and_gets_the_next_epoch() {
    let (peer, _) = Peer::start();
    let (mut t, other) = (peer.transactor(Original), peer.transactor(Original));
    assert_eq!((t.epoch, other.epoch), (0, 0));
    assert_ne!(t.producer_id, other.producer_id);
    for version in versions::<InitProducerIdRequest>() {
        assert_eq!(t.try_init(version, NOBODY), Ok((t.producer_id, version + 1)));
    }
}

#[test]
fn a_timeout_must_be_positive_and_at_most_the_maximum() {
    let (peer, _) = Peer::start();
    let mut t = peer.transactor(Original);
    for timeout_ms in [i32::MIN, -1, 0, 900_001, i32::MAX] {
        t.timeout_ms = timeout_ms;
        assert_eq!(t.try_init(4, NOBODY), Err(InvalidTransactionTimeout), "{timeout_ms}");
    }
    t.timeout_ms = 900_000;
    assert_eq!(t.try_init(4, NOBODY), Ok((t.producer_id, 1)), "a refusal fences nobody");
    assert_eq!(t.describe().transaction_timeout_ms, 900_000);
}

#[test]
fn an_expected_epoch_is_raised_once_however_often_it_is_sent() {
    let (peer, _) = Peer::start();
    for version in 3..=5 {
        let mut t = peer.transactor(Original);
        let id = t.producer_id;
        assert_eq!(t.try_init(version, (id, 0)), Ok((id, 1)));
        assert_eq!(t.try_init(version, (id, 0)), Ok((id, 1)), "a retry");
        assert_eq!(t.try_init(version, (id, 1)), Ok((id, 2)));
        for stranger in [(id, 0), (id, 3), (id + 1_000_000, 2)] {
            assert_eq!(t.try_init(version, stranger), Err(fenced(version, 4)), "{stranger:?}");
        }
        assert_eq!(t.try_init(version, NOBODY), Ok((id, 3)));
        assert_eq!(t.try_init(version, (id, 2)), Err(fenced(version, 4)), "it was replaced");
    }
}

#[test]
fn a_producer_whose_id_is_forgotten_starts_again() {
    let (peer, _) = Peer::start();
    let mut t = Transactor::new(peer.address(), &peer.name(), Original);
    let known = peer.transactor(Original).producer_id;
    let (id, epoch) = t.try_init(4, (known, 7)).unwrap();
    assert!(id != known && epoch == 0, "{id} at {epoch}");
}

#[test]
fn a_producer_that_asks_for_a_new_epoch_aborts_its_own_transaction() {
    for protocol in PROTOCOLS {
        let (peer, mut c, topic) = start();
        let mut t = peer.transactor(protocol);
        t.write(&topic, 0, "lost");
        let next = t.try_init(4, t.identity()).unwrap();
        assert_eq!(next, (t.producer_id, 1));
        assert_eq!(t.try_init(4, t.identity()), Ok(next), "a retry");
        t.adopt(next);
        t.write(&topic, 0, "kept");
        t.commit();
        assert_eq!(c.committed(&topic, 0), ["kept"]);
    }
}

#[test]
fn a_new_instance_aborts_the_old_ones_transaction_and_fences_its_every_request() {
    for protocol in PROTOCOLS {
        let (peer, mut c, topic) = start();
        let (mut old, group) = (peer.transactor(protocol), peer.name());
        old.write(&topic, 0, "old");
        old.offset(&group, &topic, 5);
        let mut new = Transactor::start(peer.address(), &old.id, protocol);
        assert!(new.producer_id == old.producer_id && new.epoch > old.epoch);
        assert_eq!(c.bounds(&topic, 0), (2, 2), "the abort is complete before the answer");
        assert_eq!(c.group_offset(&group, &topic, true), Ok(-1));
        assert_is_fenced(&mut old, &topic, &group);
        assert_eq!(old.try_init(3, old.identity()), Err(InvalidProducerEpoch));
        assert_eq!(old.try_init(4, old.identity()), Err(ProducerFenced));

        new.write(&topic, 0, "new");
        new.offset(&group, &topic, 6);
        assert_is_fenced(&mut old, &topic, &group);
        new.commit();
        assert_eq!(c.committed(&topic, 0), ["new"]);
        assert_eq!(c.group_offset(&group, &topic, true), Ok(6));
    }
}

#[track_caller]
fn assert_is_fenced(t: &mut Transactor, topic: &Topic, group: &str) {
    for v in versions::<AddPartitionsToTxnRequest>() {
        assert_eq!(t.try_add(v, topic, 0), Err(fenced(v, 2)), "v{v}");
    }
    for v in versions::<AddOffsetsToTxnRequest>() {
        assert_eq!(t.try_add_group(v, group), Err(fenced(v, 2)), "v{v}");
    }
    for v in versions::<EndTxnRequest>() {
        assert_eq!([t.try_end(v, true), t.try_end(v, false)], [Err(fenced(v, 2)); 2], "v{v}");
    }
    for v in versions::<TxnOffsetCommitRequest>() {
        assert_eq!(t.try_offset(v, group, topic, 9), Err(InvalidProducerEpoch), "v{v}");
    }
    for (v, partition) in versions::<ProduceRequest>().flat_map(|v| [(v, 0), (v, 1)]) {
        let got = t.try_write(v, topic, partition, "late");
        assert_eq!(got, Err(InvalidProducerEpoch), "v{v} to {partition}");
    }
}

#[test]
fn an_unknown_id_a_wrong_producer_and_an_empty_id_get_precise_errors() {
    let (peer, mut c, topic) = start();
    let (holder, group) = (peer.transactor(Original), peer.name());
    for (id, producer_id, expected) in [
        (peer.name(), holder.producer_id, InvalidProducerIdMapping),
        (holder.id.to_string(), holder.producer_id + 1_000_000, InvalidProducerIdMapping),
        (String::new(), holder.producer_id, InvalidRequest),
    ] {
        let mut t = Transactor::new(peer.address(), &id, Original);
        t.adopt((producer_id, 0));
        assert_eq!([t.try_add(3, &topic, 0), t.try_add_group(3, &group)], [Err(expected); 2]);
        for newer in [0, 1] {
            assert_eq!(t.try_write(11 + newer, &topic, 0, "x"), Err(expected), "{id:?}");
            assert_eq!(t.try_offset(4 + newer, &group, &topic, 1), Err(expected), "{id:?}");
            assert_eq!(t.try_end(4 + newer, false), Err(expected), "{id:?}");
        }
    }
    assert_eq!(c.bounds(&topic, 0), (0, 0));
}

/// A producer at the last epoch that is ever handed out.
fn exhausted(mut t: Transactor) -> Transactor {
    while t.epoch < i16::MAX - 1 {
        let next = t.try_init(4, t.identity()).unwrap();
        assert_eq!(next, (t.producer_id, t.epoch + 1));
        t.adopt(next);
    }
    t
}

#[test]
#[ignore = "raises six epochs 32,766 times"]
fn past_the_last_epoch_comes_a_new_producer_id() {
    let (peer, _) = Peer::start();
    let ways = ["init", "commit", "abort", "fence", "timeout", "original"];
    let starts = ways.map(|way| {
        let mut t = peer.transactor(if way == "original" { Original } else { Second });
        t.timeout_ms = if way == "timeout" { 1_000 } else { t.timeout_ms };
        std::thread::spawn(move || exhausted(t))
    });
    for (way, mut t) in ways.into_iter().zip(starts.map(|thread| thread.join().unwrap())) {
        let (topic, mut old) = (peer.topic(1), t.twin());
        t.write(&topic, 0, "last");
        let next = match way {
            "commit" | "abort" => t.try_end(5, way == "commit"),
            "fence" => t.try_init(4, NOBODY),
            "original" => t.try_end(4, true).and_then(|same| t.try_init(4, same)),
            "timeout" => {
                t.await_state("CompleteAbort");
                t.timeout_ms = old.timeout_ms * 100;
                t.try_init(4, t.identity())
            }
            _ => t.try_init(4, t.identity()),
        };
        let next = next.unwrap_or_else(|error| panic!("{way}: {error}"));
        assert!(next.0 != old.producer_id && next.1 <= 1, "{way}: {next:?}");
        match way {
            "commit" | "abort" => assert_eq!(old.try_end(5, way == "commit"), Ok(next), "a retry"),
            "original" => assert_eq!(old.try_init(4, old.identity()), Ok(next), "a retry"),
            _ => {}
        }
        assert!(old.try_write(12, &topic, 0, "late").is_err(), "{way}");
        t.adopt(next);
        t.write(&topic, 0, "first");
        t.commit();
        let kept = usize::from(!["commit", "original"].contains(&way));
        assert_eq!(t.c.committed(&topic, 0), ["last", "first"][kept..], "{way}");
    }
}
