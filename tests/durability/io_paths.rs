//! Which system calls carry the bytes.

use std::fs;

use kafka_protocol::messages::FetchRequest;

use crate::common::*;
use crate::{counter, events, value};

const SIZE: usize = 500_000;

fn fill(broker: &Broker, count: u64) -> Topic {
    let mut c = broker.connect();
    let topic = c.create_topic("t", 2, &[]);
    c.produce(&topic, 1, batch(&["small"]));
    for id in 0..count {
        c.produce(&topic, 0, batch(&[value(id, SIZE)]));
    }
    topic
}

fn assert_whole(records: &[Record], count: u64) {
    assert_eq!(records.len() as u64, count);
    assert!((0..).zip(records).all(|(id, record)| record.value == Some(value(id, SIZE))));
}

/// Where the test itself runs without io_uring, so must the broker.
fn has_uring() -> bool {
    io_uring::IoUring::new(2).is_ok()
}

#[test]
fn writes_go_through_io_uring_and_large_reads_through_sendfile() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let calls = "trace=io_uring_enter,sendfile,write,writev,pwrite64,pwritev,pwritev2,fdatasync";
    let strace = ["strace", "-f", "-y", "-s0", "-e", calls, "-o", trace.path().to_str().unwrap()];
    let mut broker = Broker::builder().wrapper(strace).start();
    let topic = fill(&broker, 20);
    assert_whole(&broker.connect().fetch_all(&topic, 0), 20);
    assert!(counter(&broker, "sendfile_bytes") > 15 * SIZE as u64);
    assert_eq!(broker.status()["io"], if has_uring() { "io_uring" } else { "threads" });
    let (ring_writes, thread_writes) =
        (counter(&broker, "uring_writes"), counter(&broker, "thread_writes"));
    broker.stop();
    let trace = fs::read_to_string(trace.path()).unwrap();
    let on_segments = |call: &str| {
        trace.lines().filter(|line| line.contains(call) && line.contains(".log>")).count()
    };
    assert!(on_segments("sendfile(") > 0);
    if has_uring() {
        assert!(ring_writes > 40 && thread_writes == 0);
        assert!(trace.matches("io_uring_enter(").count() as u64 >= ring_writes);
        assert_eq!(on_segments("write") + on_segments("fdatasync("), 0);
    }
}

#[test]
fn where_io_uring_is_refused_threads_do_the_work_and_that_is_said_once() {
    let strace = [
        "strace",
        "-f",
        "-o",
        "/dev/null",
        "-e",
        "trace=io_uring_setup",
        "-e",
        "inject=io_uring_setup:error=EPERM",
    ];
    let mut broker = Broker::builder().shards(2).wrapper(strace).start();
    let topic = fill(&broker, 5);
    assert_eq!((counter(&broker, "uring_writes"), &broker.status()["io"]), (0, &"threads".into()));
    assert_eq!(
        events(&broker, "node").iter().filter(|event| event.contains("is refused")).count(),
        1
    );
    broker.kill();
    broker.restart();
    assert_whole(&broker.connect().fetch_all(&topic, 0), 5);
}

#[test]
fn a_slow_reader_is_served_by_splice() {
    for config in ["", "[storage]\nio = \"threads\""] {
        let mut broker = Broker::builder().config(config).start();
        let topic = fill(&broker, 80);
        broker.restart();
        let (mut slow, mut request) = (broker.connect(), fetch_request(&topic, &[(0, 0)]));
        request.topics[0].partitions[0].partition_max_bytes = 50 << 20;
        slow.send(BY_NAME, &request);
        wait_for(|| slow.has_input());
        // An empty long poll lets the broker's own clock run on.
        broker.connect().call(
            BY_NAME,
            &fetch_request(&topic, &[(1, 1)]).with_min_bytes(1).with_max_wait_ms(400),
        );
        let records =
            slow.receive::<FetchRequest>().responses.remove(0).partitions.remove(0).records;
        assert_whole(&records_in(&records.unwrap()), 80);
        assert!(counter(&broker, "splice_bytes") > 0);
    }
}

#[test]
fn many_small_batches_share_a_sync() {
    let broker = Broker::builder().shards(1).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 500, &[]);
    let batches: Vec<_> = (0..500).map(|partition| (partition, batch(&["small"]))).collect();
    let before = counter(&broker, "journal_rounds");
    let reply = c.call(BY_NAME, &produce_request(&topic, &batches));
    assert!(reply.responses[0].partition_responses.iter().all(|outcome| outcome.error_code == 0));
    // The others are empty rounds that follow the creation and the write.
    assert!((1..=3).contains(&(counter(&broker, "journal_rounds") - before)));
}
