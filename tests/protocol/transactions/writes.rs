//! How partitions join a transaction, and which batches they then take.

use super::*;

#[test]
fn partitions_are_added_at_every_version_and_adding_again_is_harmless() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Original);
    let mut expected = Vec::new();
    for version in versions::<AddPartitionsToTxnRequest>() {
        let both = t.add_request(version, &topic, &[0, 1]);
        assert_eq!([t.send_add(version, &both), t.send_add(version, &both)], [[Ok(()); 2]; 2]);
        expected.push(format!("v{version}"));
        for partition in [0, 1] {
            t.try_write(9, &topic, partition, expected.last().unwrap()).unwrap();
        }
        t.commit();
        assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [&expected[..]; 2]);
    }
}

#[test]
fn one_missing_partition_adds_none() {
    let (peer, _, topic) = start();
    let mut t = peer.transactor(Original);
    for version in versions::<AddPartitionsToTxnRequest>() {
        let got = t.send_add(version, &t.add_request(version, &topic, &[-1, 0, 2]));
        let missing = Err(UnknownTopicOrPartition);
        assert_eq!(got, [missing, Err(OperationNotAttempted), missing]);
        assert_eq!(t.try_add(version, &peer.missing_topic(), 0), missing);
    }
    assert_eq!(t.try_write(12, &topic, 2, "x"), Err(UnknownTopicOrPartition));
    assert_eq!(t.state(), "Empty");
}

#[test]
fn one_request_can_add_for_one_transaction_and_only_verify_for_another() {
    let (peer, _, topic) = start();
    for version in 4..=5 {
        let (mut adder, mut asker) = (peer.transactor(Original), peer.transactor(Original));
        asker.try_add(3, &topic, 0).unwrap();
        let mut request = asker.add_request(version, &topic, &[0, 1]);
        request.transactions[0].verify_only = true;
        assert_eq!(asker.send_add(version, &request), [Ok(()), Err(TransactionAbortable)]);
        request.transactions.extend(adder.add_request(version, &topic, &[1]).transactions);
        assert_eq!(asker.c.call(version, &request).results_by_transaction.len(), 2);
        assert!(adder.try_write(11, &topic, 1, "added").is_ok());
        let got = asker.try_write(11, &topic, 1, "only verified");
        asker.assert_outside(got, true);
    }
}

#[test]
fn before_version_12_a_batch_needs_its_partition_added() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Original);
    for version in 3..=11 {
        let got = t.try_write(version, &topic, 0, "early");
        t.assert_outside(got, version == 11);
        t.try_add(3, &topic, 0).unwrap();
        let got = t.try_write(version, &topic, 1, "astray");
        t.assert_outside(got, version == 11);
        t.try_write(version, &topic, 0, "inside").unwrap();
        t.commit();
        let got = t.try_write(version, &topic, 0, "late");
        t.assert_outside(got, version == 11);
    }
    assert_eq!(c.committed(&topic, 0), ["inside"; 9]);
    assert_eq!([c.bounds(&topic, 0), c.bounds(&topic, 1)], [(18, 18), (0, 0)]);
}

#[test]
fn from_version_12_a_batch_adds_its_partition_and_a_late_one_has_an_old_epoch() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Second);
    for version in 12..=*versions::<ProduceRequest>().end() {
        let batches = [0, 1].map(|partition| (partition, t.batch(&topic, partition, "inside")));
        let got = t.c.call(version, &t.produce_request(&topic, &batches)).responses.remove(0);
        assert!(got.partition_responses.iter().all(|one| one.error_code == 0), "{got:?}");
        let mut added = t.describe().topics.remove(0).partitions;
        added.sort();
        assert_eq!(added, [0, 1]);
        let mut late = t.twin();
        t.commit();
        assert_eq!(late.try_write(version, &topic, 0, "late"), Err(InvalidProducerEpoch));
        assert_eq!(t.state(), "CompleteCommit");
    }
    assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [["inside"; 2]; 2]);
    assert_eq!(c.bounds(&topic, 0), (4, 4));
}

#[test]
fn batches_sent_together_keep_their_order_while_the_first_adds_the_partition() {
    let (peer, mut c, topic) = start();
    let (mut t, mut expected) = (peer.transactor(Second), Vec::new());
    for round in 0..5 {
        for sequence in 0..5 {
            expected.push(format!("{round}.{sequence}"));
            let batch = batch_from(t.builder(sequence), &expected[expected.len() - 1..]);
            t.c.send(12, &t.produce_request(&topic, &[(0, batch)]));
        }
        for _ in 0..5 {
            let got = t.c.receive::<ProduceRequest>();
            assert_eq!(error(got.responses[0].partition_responses[0].error_code), None);
        }
        t.commit();
    }
    assert_eq!(c.committed(&topic, 0), expected);
}

#[test]
fn a_repeated_batch_is_stored_once_whatever_its_timestamp() {
    for (protocol, timestamp) in [(Original, 0), (Second, -1)] {
        let (peer, mut c, topic) = start();
        let (mut t, version) = (peer.transactor(protocol), protocol.pick(11, 12));
        t.write(&topic, 0, "first");
        let mut builder = t.builder(1);
        builder.push(timestamp, None, Some(b"second"), &[]);
        let second = (0, builder.finish());
        for _ in 0..2 {
            assert_eq!(t.send_batch(version, &topic, second.clone()), Ok(1));
        }
        let gap = (0, batch_from(t.builder(5), &["gap"]));
        assert_eq!(t.send_batch(version, &topic, gap), Err(OutOfOrderSequenceNumber));
        t.commit();
        assert_eq!(c.committed(&topic, 0), ["first", "second"]);
    }
}

#[test]
fn a_batch_that_is_repeated_after_its_transaction_opens_no_other() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Original);
    let batch = (0, t.batch(&topic, 0, "once"));
    t.try_add(3, &topic, 0).unwrap();
    assert_eq!(t.send_batch(11, &topic, batch.clone()), Ok(0));
    t.commit();
    assert_eq!(t.send_batch(11, &topic, batch).ok(), (!t.is_on_kafka()).then_some(0));
    assert_eq!(c.bounds(&topic, 0), (2, 2));
}

#[test]
fn under_the_second_protocol_each_transaction_starts_at_sequence_zero() {
    let (peer, _, topic) = start();
    let mut t = peer.transactor(Second);
    for _ in 0..2 {
        // The batch before it was lost on the way, and would be missing from the commit.
        let second = (0, batch_from(t.builder(1), &["second"]));
        assert_eq!(t.send_batch(12, &topic, second), Err(OutOfOrderSequenceNumber));
        t.write(&topic, 0, "first");
        t.commit();
    }
}

#[test]
fn a_batch_must_agree_with_its_request_and_its_open_transaction() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Original);
    t.write(&topic, 0, "inside");
    let plain = (0, crate::batches::Producer { id: t.producer_id, epoch: t.epoch }.batch(1, 1));
    assert_eq!(t.send_batch(11, &topic, plain), Err(InvalidTxnState));
    let nameless = c.try_produce(&topic, 0, t.batch(&topic, 0, "without the id"));
    assert_eq!(error(nameless.error_code), Some(TransactionalIdAuthorizationFailed));
    t.commit();
    assert_eq!(c.committed(&topic, 0), ["inside"]);
}

#[test]
fn a_transaction_ends_though_one_of_its_topics_was_deleted() {
    for (protocol, commit) in [(Original, true), (Second, true), (Second, false)] {
        let (peer, mut c, topic) = start();
        let (mut t, doomed) = (peer.transactor(protocol), peer.topic(1));
        t.write(&doomed, 0, "gone");
        t.write(&topic, 0, "kept");
        c.delete_topic(&doomed);
        assert_eq!(t.try_write(12, &doomed, 0, "x"), Err(UnknownTopicOrPartition));
        if commit {
            t.commit()
        } else {
            t.abort()
        }
        assert_eq!(c.committed(&topic, 0), ["kept"][..usize::from(commit)]);

        let successor = c.create_topic(&doomed.name, 1, &[]);
        t.write(&successor, 0, "new");
        t.commit();
        assert_eq!(c.committed(&successor, 0), ["new"]);
    }
}
