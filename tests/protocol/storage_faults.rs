//! What clients are told when a disk is missing or hangs, or a crash has torn a log.

use std::fs::{self, OpenOptions};
use std::io::Write;

use bytes::Bytes;
use kafka_protocol::messages::{FetchRequest, ProduceRequest};

use crate::batches::Producer;
use crate::fetch::partitions;
use crate::offsets::epoch_end;
use crate::peer::*;

/// Clients from before the storage error would take it for a fatal one.
#[test]
fn a_partition_without_a_disk_gets_a_code_that_each_version_knows_and_retries() {
    if kafka_address().is_some() {
        return;
    }
    let disks = Disks::new();
    let mut broker = disks.broker("abc", "").start();
    let topic = broker.fill("t", 1, 1, &[("weirlog.disks", "c")]);
    broker.stop();
    disks.unmount("c");
    broker.restart();
    let mut c = broker.connect();
    let code = |is_known| Some(if is_known { KafkaStorageError } else { NotLeaderOrFollower });
    for version in versions::<ProduceRequest>() {
        let reply = c.call(version, &produce_request(&topic, &[(0, batch(&["a"]))]));
        let outcome = &reply.responses[0].partition_responses[0];
        assert_eq!((error(outcome.error_code), outcome.base_offset), (code(version >= 4), -1));
    }
    for version in versions::<FetchRequest>() {
        let data = partitions(c.call(version, &fetch_request(&topic, &[(0, 0)]))).remove(0);
        assert_eq!(
            (error(data.error_code), data.records),
            (code(version >= 6), Some(Bytes::new()))
        );
    }
    for protocol in PROTOCOLS {
        let mut t = Transactor::start(broker.address(), &format!("{protocol:?}"), protocol);
        let added = protocol.pick(Some(3), None).map_or(Ok(()), |v| t.try_add(v, &topic, 0));
        let written = added.and_then(|()| t.try_write(protocol.pick(11, 12), &topic, 0, "a"));
        assert!(written.is_err_and(|error| error.is_retriable()), "{protocol:?}: {written:?}");
    }
}

/// librdkafka answers a gap with a new epoch, in which it repeats what is not yet acknowledged.
#[test]
fn batches_in_flight_behind_a_refusal_that_has_ended_are_retried_and_not_told_of_a_gap() {
    if kafka_address().is_some() {
        return;
    }
    let disks = Disks::new();
    let mut broker = disks.broker("abc", "").start();
    let settings =
        [("weirlog.disks", "b,c"), ("weirlog.copies", "2"), ("min.insync.replicas", "2")];
    let topic = broker.fill("t", 1, 0, &settings);
    let producer = Producer::new(&mut broker.connect());
    assert_eq!(producer.send(&mut broker.connect(), &topic, 0, 1), Ok(0));
    broker.stop();
    disks.unmount("c");
    broker.restart();
    let mut c = broker.connect();
    assert!(producer.send(&mut c, &topic, 1, 1).is_err_and(|error| error.is_retriable()));
    broker.connect().set_for_topic(&topic, "min.insync.replicas", "1");
    for sequence in 2..6 {
        assert_eq!(producer.send(&mut c, &topic, sequence, 1), Err(NotEnoughReplicas));
    }
    // This one was sent after the refusal had been heard.
    assert_eq!(producer.send(&mut c, &topic, 6, 1), Err(OutOfOrderSequenceNumber));
    assert_eq!([1, 2].map(|sequence| producer.send(&mut c, &topic, sequence, 1)), [Ok(1), Ok(2)]);

    // One partition's refusal hides no gap in another.
    let other = broker.fill("other", 1, 0, &[("weirlog.disks", "a")]);
    broker.connect().set_for_topic(&topic, "min.insync.replicas", "2");
    assert_eq!(producer.send(&mut c, &other, 0, 1), Ok(0));
    assert_eq!(producer.send(&mut c, &topic, 3, 1), Err(NotEnoughReplicas));
    assert_eq!(producer.send(&mut c, &other, 2, 1), Err(OutOfOrderSequenceNumber));
}

#[test]
fn a_torn_tail_begins_an_epoch_that_fences_the_last_and_tells_where_it_ended() {
    let Some(mut broker) = own_broker("") else { return };
    let topic = broker.connect().create_topic("t", 1, &[]);
    for epoch in 0..2 {
        let mut c = broker.connect();
        assert_eq!(c.leader_epoch(&topic), epoch);
        c.produce(&topic, 0, batch(&["a", "b"]));
        broker.restart();
        broker.kill();
        let segment = OpenOptions::new().append(true).open(&broker.files_of(&topic, 0, "log")[0]);
        segment.unwrap().write_all(&batch(&["torn"])[..65]).unwrap();
        broker.restart();
    }
    broker.connect().produce(&topic, 0, batch(&["c"]));
    broker.restart();
    let mut c = broker.connect();
    assert_eq!((c.leader_epoch(&topic), c.fetch_all(&topic, 0).len()), (2, 5));
    let ends = [0, 1, 2].map(|epoch| epoch_end(&mut c, 4, (&topic, 0), 2, epoch));
    assert_eq!(ends, [Ok((0, 2)), Ok((1, 4)), Ok((2, 5))]);
    for (claimed, expected) in
        [(1, Some(FencedLeaderEpoch)), (2, None), (3, Some(UnknownLeaderEpoch)), (-1, None)]
    {
        let mut fetch = fetch_request(&topic, &[(0, 0)]);
        let mut list = list_offsets_request(&topic, &[(0, LATEST)]);
        fetch.topics[0].partitions[0].current_leader_epoch = claimed;
        list.topics[0].partitions[0].current_leader_epoch = claimed;
        let answers = [
            error(partitions(c.call(12, &fetch))[0].error_code),
            error(c.call(9, &list).topics[0].partitions[0].error_code),
            epoch_end(&mut c, 4, (&topic, 0), claimed, 0).err(),
        ];
        assert_eq!(answers, [expected; 3], "epoch {claimed}");
    }
}

/// A broker on one shard with the topic `t`, what `prepare` has made, and a client whose write then
/// hangs in a sync.
pub fn with_a_hanging_write<T>(
    scratch: &std::path::Path,
    prepare: impl FnOnce(&Broker, &Topic) -> T,
) -> (Broker, Topic, T, Connection) {
    let builder = Broker::builder().shards(1).data_dir(scratch.join("data"));
    let mut first = builder.clone().start();
    let topic = first.connect().create_topic("t", 1, &[]);
    first.connect().produce(&topic, 0, batch(&["a"]));
    first.stop();
    let (trace, segment) = (scratch.join("trace"), &first.files_of(&topic, 0, "log")[0]);
    let strace = format!(
        "strace -f --seccomp-bpf -o {} -P {} -e trace=fdatasync -e inject=fdatasync:delay_enter=600s",
        trace.display(),
        segment.display()
    );
    // A ring's syncs are out of strace's reach.
    let broker = builder.config("[storage]\nio = 'threads'").wrapper(strace.split(' ')).start();
    let (prepared, mut writer) = (prepare(&broker, &topic), broker.connect());
    writer.send(BY_NAME, &produce_request(&topic, &[(0, batch(&[vec![b'x'; 500_000]]))]));
    wait_for(|| fs::read_to_string(&trace).unwrap().contains("fdatasync"));
    (broker, topic, prepared, writer)
}
