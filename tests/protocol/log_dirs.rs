//! DescribeLogDirs and AlterReplicaLogDirs on a node with several disks.

use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, CreateTopicsRequest};

use crate::peer::*;
use crate::replicas::request;

fn alter(
    c: &mut Connection,
    topic: &Topic,
    partitions: &[i32],
    dir: &str,
) -> Vec<Option<ResponseError>> {
    let named = AlterReplicaLogDirTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(partitions.into());
    let dir = AlterReplicaLogDir::default().with_path(text(dir)).with_topics(vec![named]);
    let result =
        c.call(2, &AlterReplicaLogDirsRequest::default().with_dirs(vec![dir])).results.remove(0);
    result.partitions.iter().map(|one| error(one.error_code)).collect()
}

/// The directories that hold partition 0, a future replica with a `+`, and those that are down with a `!`.
fn places(c: &mut Connection, named: Option<&Topic>) -> String {
    let asked = named.map(|topic| [(topic, &[0][..])]);
    let dirs = c.call(5, &request(asked.as_ref().map(|one| &one[..]))).results;
    let marked = dirs.iter().filter_map(|dir| {
        let mark = match error(dir.error_code) {
            None if dir.topics.first()?.partitions[0].is_future_key => "+",
            None => "",
            other => other.filter(|&error| error == KafkaStorageError).map(|_| "!").unwrap(),
        };
        Some(format!("{mark}{}", dir.log_dir.rsplit('/').next()?))
    });
    Vec::from_iter(marked).join(" ")
}

#[test]
fn a_move_shows_as_a_future_replica_can_be_cancelled_and_ends_where_it_was_asked_to() {
    let disks = Disks::new();
    let broker = disks.broker("abc", "move_rate = \"64KiB\"").start();
    let (topic, mut c) = (broker.fill("t", 1, 300, &[]), broker.connect());
    assert_eq!(places(&mut c, None), "a b");
    assert_eq!(alter(&mut c, &topic, &[0], &disks.text("c")), [None]);
    assert_eq!([places(&mut c, None), places(&mut c, Some(&topic))], ["a b +c", "a +c"]);
    let dirs = c.call(5, &request(None)).results;
    let [whole, future] = [0, 2].map(|dir| &dirs[dir].topics[0].partitions[0]);
    assert!(future.offset_lag == 300 && future.partition_size < whole.partition_size, "{future:?}");

    assert_eq!(alter(&mut c, &topic, &[0], &disks.text("a")), [None]);
    assert_eq!(places(&mut c, None), "a b");
    broker.reload_with(disks.config("abc", "move_rate = \"unlimited\"")).unwrap();
    for dir in ["c", "b"] {
        assert_eq!(alter(&mut c, &topic, &[0], &disks.text(dir)), [None]);
        wait_for(|| places(&mut c, Some(&topic)) == dir && places(&mut c, None) == "b c");
    }
    assert_eq!(c.fetch_all(&topic, 0).len(), 300);
}

#[test]
fn a_disk_that_is_down_or_draining_says_so_and_takes_no_partition() {
    let disks = Disks::new();
    let mut broker = disks.broker("abc", "").start();
    let topic = broker.fill("t", 1, 1, &[("weirlog.copies", "1")]);
    broker.disk("drain b").unwrap();
    broker.stop();
    disks.unmount("c");
    broker.restart();
    let mut c = broker.connect();
    assert_eq!(places(&mut c, None), "a !c");
    let cordoned = c.call(5, &request(None)).results.into_iter().map(|dir| dir.is_cordoned);
    assert_eq!(Vec::from_iter(cordoned), [false, true, false]);
    assert_eq!(c.call(4, &request(None)).results.len(), 3);
    for (dir, refusal) in
        [("b", InvalidReplicaAssignment), ("c", KafkaStorageError), ("d", LogDirNotFound)]
    {
        assert_eq!(alter(&mut c, &topic, &[0], &disks.text(dir)), [Some(refusal)], "{dir}");
    }
    assert!(
        alter(&mut c, &topic, &[0, 1], &disks.text("a"))
            .iter()
            .map(Option::is_some)
            .eq([false, true])
    );
}

#[test]
fn a_topic_that_names_no_factor_is_told_how_many_copies_it_gets() {
    let disks = Disks::new();
    let broker = disks.broker("abc", "").start();
    let topics = [("t", -1), ("u", 5)]
        .map(|(name, factor)| new_topic(name, 1, &[]).with_replication_factor(factor));
    let created =
        broker.connect().call(7, &CreateTopicsRequest::default().with_topics(topics.into()));
    assert_eq!(Vec::from_iter(created.topics.iter().map(|one| one.replication_factor)), [2, 5]);
}
