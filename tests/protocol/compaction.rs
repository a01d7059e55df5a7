//! Compaction, and reading what it leaves.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;

use weirlog::record::{self, Builder, Codec, Header};

use crate::batches::*;
use crate::peer::*;
use crate::restarts::{RESTARTS, Restart, restart};

const COMPACT: (&str, &str) = ("cleanup.policy", "compact");
const SOON: (&str, &str) = ("segment.ms", "100");
const ANY_DIRT: (&str, &str) = ("min.cleanable.dirty.ratio", "0");
const NO_GRACE: (&str, &str) = ("delete.retention.ms", "0");

/// A weirlog with a compacted topic, or `None` when the tests run against Kafka.
fn start(settings: &[(&str, &str)]) -> Option<(Broker, Connection, Topic)> {
    let broker = own_broker("")?;
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[&[COMPACT], settings].concat());
    Some((broker, c, topic))
}

const TWO_OF_THREE: &str = "1:00223=b 2:00158=c";

fn write_three(c: &mut Connection, topic: &Topic) {
    for word in ["00158=a", "00223=b", "00158=c"] {
        c.produce(topic, 0, pairs(word));
    }
}

/// The wait gives up after a minute.
fn three_records_become_two(segment_ms: &str) {
    let Some((_broker, mut c, topic)) = start(&[("segment.ms", segment_ms)]) else { return };
    write_three(&mut c, &topic);
    wait_for(|| c.listing(&topic, 0) == TWO_OF_THREE);
}

#[test]
fn an_idle_topic_is_compacted_with_no_further_write() {
    three_records_become_two("1000");
}

#[test]
#[ignore = "takes half a minute: tests/long idle"]
fn an_idle_topic_with_segments_of_30_s_is_compacted_within_a_minute() {
    three_records_become_two("30000");
}

#[test]
fn the_command_compacts_at_once_and_for_good() {
    let Some((mut broker, mut c, topic)) = start(&[("segment.ms", "30000")]) else { return };
    write_three(&mut c, &topic);
    broker.compact_now(&topic);
    assert_eq!(c.listing(&topic, 0), TWO_OF_THREE);
    for how in RESTARTS {
        assert_eq!(restart(&mut broker, how).listing(&topic, 0), TWO_OF_THREE);
    }
}

#[test]
fn a_fetch_at_any_offset_makes_progress_and_skips_no_survivor() {
    let Some((broker, mut c, _)) = start(&[]) else { return };
    let batches = ["a=1 b=1", "c=1 k=1 d=1", "a=2", "b=2", "c=2 d=2", "a=3 b=3 c=3 d=3", "z=1 z"];
    let survivors = [3, 9, 10, 11, 12];
    for codec in CODECS {
        let topic = c.create_topic(codec.name(), 1, &[COMPACT, NO_GRACE]);
        for words in batches {
            c.produce(&topic, 0, pairs_from(Builder::new(codec), words));
        }
        wait_for(|| {
            broker.compact_now(&topic);
            c.listing(&topic, 0) == "3:k=1 9:a=3 10:b=3 11:c=3 12:d=3"
        });
        assert_eq!((c.log_start(&topic, 0), c.end_offset(&topic, 0)), (0, 15));
        for offset in 0..15 {
            let request = fetch_request(&topic, &[(0, offset)]).with_max_bytes(1);
            let data = c.call(BY_NAME, &request).responses.remove(0).partitions.remove(0);
            let bytes = data.records.unwrap();
            let last = record::batches(&bytes).last().expect("a whole batch");
            let next = Header::parse(last).unwrap().next_offset();
            assert!(next > offset, "a reader at {offset} is stuck");
            let read = records_in(&bytes).into_iter().map(|record| record.offset);
            let due = survivors.into_iter().filter(|at| (offset..next).contains(at));
            assert!(read.filter(|&at| at >= offset).eq(due), "{codec} at {offset}");
        }
        assert_eq!(c.list_offset(&topic, 0, 0).offset, 3, "a time finds a record that is there");
        assert_eq!(c.produce(&topic, 0, pairs("a=4")), 15);
    }
}

#[test]
fn a_reader_at_an_empty_batch_gets_the_records_behind_it() {
    let Some((broker, mut c, topic)) = start(&[]) else { return };
    for word in ["a=1", "a=2", "a=3"] {
        c.produce(&topic, 0, pairs(word));
    }
    broker.compact_now(&topic);
    assert_eq!(values(&c.fetch(&topic, 0, 0).records), ["3"]);
}

/// kafka-go asks for the offset after its last record, and of a compressed batch learns nothing more.
#[test]
fn a_batch_with_no_record_left_for_a_reader_is_sent_only_at_the_end_of_the_log() {
    let Some((broker, mut c, _)) = start(&[]) else { return };
    let topic =
        c.create_topic("hollow", 1, &[COMPACT, NO_GRACE, ("internal.segment.bytes", "200")]);
    let large = format!("k={}", "x".repeat(40_000));
    for words in ["a=1", "b=1", &format!("{large} c=1"), "d=1", "a b c d"] {
        c.produce(&topic, 0, pairs(words));
    }
    wait_for(|| {
        broker.compact_now(&topic);
        c.fetch_all(&topic, 0).len() == 1
    });
    let first_from = |c: &mut Connection, offset, max_bytes| {
        let request = fetch_request(&topic, &[(0, offset)]).with_max_bytes(max_bytes);
        let bytes = c.call(BY_NAME, &request).responses.remove(0).partitions.remove(0).records;
        let first = record::batches(bytes.as_ref().unwrap()).next().expect("a batch");
        (
            records_in(first).last().map(|one| one.offset),
            Header::parse(first).unwrap().next_offset(),
        )
    };
    assert_eq!(first_from(&mut c, 3, 1).1, 9, "a reader reaches the end");
    c.produce(&topic, 0, pairs("z=1"));
    for (offset, max_bytes) in (0..=9).flat_map(|offset| [(offset, 1), (offset, 1 << 20)]) {
        let expected = if offset <= 2 { 2 } else { 9 };
        assert_eq!(first_from(&mut c, offset, max_bytes).0, Some(expected), "from {offset}");
    }
}

#[test]
fn survivors_keep_their_times_and_headers() {
    let Some((broker, mut c, _)) = start(&[]) else { return };
    for kind in ["CreateTime", "LogAppendTime"] {
        let topic = c.create_topic(kind, 1, &[COMPACT, ("message.timestamp.type", kind)]);
        let mut builder = Builder::new(Codec::Lz4);
        for (time, key) in [(9, "a"), (WRONG_TIMES[1], "b"), (-1, "c"), (0, "a"), (5, "d")] {
            let value = (key != "d").then_some(&b"value"[..]);
            builder.push(time, Some(key.as_bytes()), value, &[(b"unit", Some(b"kPa"))]);
        }
        c.produce(&topic, 0, builder.finish());
        let before = c.fetch_all(&topic, 0);
        broker.compact_now(&topic);
        assert_eq!(c.fetch_all(&topic, 0), before[1..]);
        let bytes = c.fetch(&topic, 0, 0).records.unwrap();
        for batch in record::batches(&bytes) {
            let checked = record::for_each_record(batch, |record| {
                assert!(record.headers().eq([(&b"unit"[..], Some(&b"kPa"[..]))]));
                std::ops::ControlFlow::Continue(())
            });
            checked.unwrap();
        }
    }
}

#[test]
fn keys_that_are_nearly_the_same_or_share_an_md5_stay_apart() {
    let Some((broker, mut c, topic)) = start(&[]) else { return };
    // Both have the MD5 faad49866e9498fc1719f5289e7a0269.
    let colliding = ["A", "E"].map(|letter| {
        format!("TEXTCOLLBYfGiJUETHQ4h{letter}cKSMd5zYpgqf1YRDhkmxHkhPWptrkoyz28wnI9V0aHeAuaKnak")
    });
    let long = ["a", "b"].map(|end| "x".repeat(70_000) + end);
    let short = ["", "\0", "\0\0", "\0\0\0\0", "\0\0\0\u{1}", "k", "K"].map(String::from);
    let keys = [&colliding[..], &long, &short].concat();
    for value in ["old", "new"] {
        let words: Vec<_> = keys.iter().map(|key| format!("{key}={value}")).collect();
        c.produce(&topic, 0, pairs(&words.join(" ")));
    }
    broker.compact_now(&topic);
    let kept = c.fetch_all(&topic, 0);
    assert!(
        kept.iter()
            .map(|record| record.key.as_deref().unwrap())
            .eq(keys.iter().map(String::as_bytes))
    );
    assert_eq!(texts(kept), vec!["new"; keys.len()]);
}

#[test]
fn a_tombstone_lives_from_its_first_cleaning_and_an_empty_value_is_none() {
    let Some((mut broker, mut c, kept)) = start(&[("delete.retention.ms", "3600000")]) else {
        return;
    };
    let brief = c.create_topic("brief", 1, &[COMPACT, ("delete.retention.ms", "300")]);
    for topic in [&kept, &brief] {
        c.produce(topic, 0, pairs("gone=1 empty=1 empty="));
        let mut of_1970 = Builder::new(Codec::None);
        of_1970.push(0, Some(b"gone"), None, &[]);
        c.produce(topic, 0, of_1970.finish());
        broker.compact_now(topic);
    }
    // Nothing more is written, and nothing asks for a run.
    wait_for(|| c.listing(&brief, 0) == "2:empty=");
    for how in RESTARTS {
        c = restart(&mut broker, how);
        broker.compact_now(&kept);
        assert_eq!(c.listing(&kept, 0), "2:empty= 3:gone");
        // A kill may undo the last run, which must then be made again.
        wait_for(|| {
            let listing = c.listing(&brief, 0);
            assert!(!listing.contains("gone="), "the deleted key is back");
            listing == "2:empty="
        });
    }
}

#[test]
fn the_lags_and_the_dirty_ratio_decide_when() {
    let Some((broker, mut c, young)) = start(&[SOON, ("min.compaction.lag.ms", "3600000")]) else {
        return;
    };
    let mostly_clean = c.create_topic("mostly-clean", 1, &[COMPACT, SOON]);
    // Its segment would stay active for a week.
    let overdue = c.create_topic("overdue", 1, &[COMPACT, ("max.compaction.lag.ms", "200")]);
    for topic in [&mostly_clean, &overdue] {
        c.produce(topic, 0, pairs(&format!("a=0 large={}", "x".repeat(10_000))));
        broker.compact_now(topic);
    }
    for topic in [&young, &mostly_clean, &overdue] {
        c.produce(topic, 0, pairs("a=1 a=2"));
    }
    wait_for(|| c.listing(&overdue, 2) == "3:a=2");
    c.await_cleanup();
    assert_eq!(c.listing(&young, 0), "0:a=1 1:a=2");
    assert_eq!(c.listing(&mostly_clean, 2), "2:a=1 3:a=2");

    c.change_setting(&young, "min.compaction.lag.ms", "100");
    c.change_setting(&mostly_clean, ANY_DIRT.0, "0.001");
    wait_for(|| c.listing(&young, 0) == "1:a=2" && c.listing(&mostly_clean, 2) == "3:a=2");
}

#[test]
fn a_producer_outlives_all_its_records() {
    let Some((mut broker, mut c, topic)) = start(&[]) else { return };
    let producer = Producer::new(&mut c);
    let last = pairs_from(producer.builder(0), "a=1 b=1");
    c.produce(&topic, 0, last.clone());
    c.produce(&topic, 0, pairs("a=2 b=2"));
    broker.compact_now(&topic);
    for how in RESTARTS {
        c = restart(&mut broker, how);
        assert_eq!(c.produce(&topic, 0, last.clone()), 0, "a retry");
        assert_eq!(c.listing(&topic, 0), "2:a=2 3:b=2");
    }
    let skipping = c.try_produce(&topic, 0, pairs_from(producer.builder(3), "c=1"));
    assert_eq!(error(skipping.error_code), Some(OutOfOrderSequenceNumber));
    assert_eq!(c.produce(&topic, 0, pairs_from(producer.builder(2), "c=1")), 4);
}

#[test]
fn a_lowered_size_limit_and_records_without_keys_stop_nothing() {
    let Some((broker, mut c, _)) = start(&[]) else { return };
    let topic = c.create_topic("converted", 1, &[]);
    let large = "x".repeat(900_000);
    c.produce(&topic, 0, batch(&["keyless"]));
    c.produce(&topic, 0, pairs(&format!("a=1 b={large} a=2")));
    c.change_setting(&topic, "max.message.bytes", "100");
    c.change_setting(&topic, COMPACT.0, COMPACT.1);
    broker.compact_now(&topic);
    assert!(c.listing(&topic, 0) == format!("0:=keyless 2:b={large} 3:a=2"));
}

#[test]
fn a_log_that_is_left_empty_goes_on_and_its_small_segments_merge() {
    let Some((mut broker, mut c, topic)) = start(&[NO_GRACE]) else { return };
    for round in 0..8 {
        assert_eq!(c.produce(&topic, 0, pairs("a=1 a")), 2 * round);
        wait_for(|| {
            broker.compact_now(&topic);
            c.listing(&topic, 0).is_empty()
        });
    }
    wait_for(|| broker.files_of(&topic, 0, "log").len() <= 3);
    c = restart(&mut broker, Restart::Killed);
    c.produce(&topic, 0, pairs("a=2"));
    assert_eq!(c.listing(&topic, 0), "16:a=2");
}

#[test]
fn more_keys_than_fit_in_memory_take_more_passes() {
    const KEYS: usize = 600_000;
    let Some(broker) = own_broker("[limits]\nmemory = \"16MiB\"") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[COMPACT]);
    // Every third key comes again, long after its first record.
    let keys: Vec<_> = (0..KEYS).chain((0..KEYS).step_by(3)).collect();
    for some in keys.chunks(20_000) {
        c.produce(&topic, 0, pairs(&some.iter().map(|key| format!("{key}= ")).collect::<String>()));
    }
    broker.compact_now(&topic);
    let expected = (0..keys.len() as i64).filter(|&at| at >= KEYS as i64 || at % 3 != 0);
    assert!(c.fetch_all(&topic, 0).iter().map(|record| record.offset).eq(expected));
}

#[test]
fn a_damaged_partition_is_reported_and_does_not_stop_the_others() {
    let Some((mut broker, mut c, _)) = start(&[]) else { return };
    let topic = c.create_topic("damaged", 3, &[]);
    for partition in 0..3 {
        c.produce(&topic, partition, pairs("a=1 a=2"));
    }
    broker.stop();
    let segment = OpenOptions::new().write(true).open(&broker.files_of(&topic, 0, "log")[0]);
    segment.unwrap().write_all_at(b"rot", RECORDS as u64 + 4).unwrap();
    broker.restart();
    c = broker.connect();
    c.change_setting(&topic, COMPACT.0, COMPACT.1);
    c.change_setting(&topic, SOON.0, SOON.1);
    wait_for(|| (1..3).all(|partition| texts(c.fetch_all(&topic, partition)) == ["2"]));
    wait_for(|| broker.status()["events"].to_string().contains("compaction_failed"));
    assert!(broker.run(&["topic", "compact", "damaged"]).is_err());
    assert_eq!(error(c.fetch(&topic, 0, 0).error_code), Some(CorruptMessage));
}

#[test]
fn kills_during_compaction_bring_back_no_deleted_key_and_lose_no_live_one() {
    let segments = ("internal.segment.bytes", "20000");
    let Some((mut broker, mut c, topic)) = start(&[segments, ANY_DIRT, NO_GRACE]) else { return };
    let (mut rng, mut table) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    for round in 0..8 {
        for _ in 0..30 {
            let mut builder = Builder::new(CODECS[rng.usize(..CODECS.len())]);
            for _ in 0..20 {
                let key = rng.u16(..500).to_be_bytes().to_vec();
                let value =
                    (rng.u8(..4) > 0).then(|| (0..200).map(|_| rng.u8(..)).collect::<Vec<_>>());
                builder.push(0, Some(&key), value.as_deref(), &[]);
                table.insert(key, value);
            }
            c.produce(&topic, 0, builder.finish());
        }
        let (socket, before) = (broker.admin_socket(), broker.files_of(&topic, 0, "log"));
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_weirlog"));
        command.args(["topic", "compact", "t", "--socket"]).arg(socket);
        std::thread::scope(|scope| {
            scope.spawn(|| command.output().unwrap());
            // Either as the first new file appears, or as the first old one goes.
            wait_for(|| {
                let now = broker.files_of(&topic, 0, "log");
                let (these, those) = if round % 2 == 0 { (&now, &before) } else { (&before, &now) };
                these.iter().any(|file| !those.contains(file))
            });
            broker.kill();
        });
        c = restart(&mut broker, Restart::Killed);
        let records = c.fetch_all(&topic, 0).into_iter();
        let mut read: BTreeMap<_, _> = records.map(|one| (one.key.unwrap(), one.value)).collect();
        for state in [&mut read, &mut table] {
            state.retain(|_, value| value.is_some());
        }
        assert!(read == table, "round {round}");
    }
}

#[test]
fn a_topic_that_takes_a_compacted_ones_name_is_compacted_from_its_start() {
    let Some((mut broker, mut c, old)) = start(&[]) else { return };
    c.produce(&old, 0, pairs("a=1 b=1 c=1 d=1 a=2"));
    broker.compact_now(&old);
    c.delete_topic(&old);
    c = restart(&mut broker, Restart::Killed);
    let new = c.create_topic(&old.name, 1, &[COMPACT, SOON]);
    write_three(&mut c, &new);
    wait_for(|| c.listing(&new, 0) == TWO_OF_THREE);
}

/// Kafka keeps an offset as 32 bits past its segment's first, and a batch's last has no more.
#[test]
fn a_gap_of_billions_of_offsets_is_compacted_and_read_across() {
    const SPAN: i64 = 2_000_000_000;
    let Some((mut broker, mut c, topic)) = start(&[]) else { return };
    c.produce(&topic, 0, pairs("a=0"));
    broker.stop();
    // As years of compaction would leave it. Without checkpoints, a start goes by the segments.
    let batches = (0..).zip(["k=1", "a=1", "a=2", "a=3", "z=1"]).map(|(n, word)| {
        let wide = patched(&pairs(word), LAST_OFFSET_DELTA, &(SPAN as i32 - 1).to_be_bytes());
        let placed = patched(&wide, BASE_OFFSET, &(n * SPAN).to_be_bytes());
        patched(&placed, LEADER_EPOCH, &[0; 4])
    });
    fs::write(&broker.files_of(&topic, 0, "log")[0], Vec::from_iter(batches).concat()).unwrap();
    for name in ["checkpoint.a", "checkpoint.b"] {
        fs::remove_file(broker.data_dir().join(name)).unwrap();
    }
    fs::remove_dir_all(broker.data_dir().join("journal")).unwrap();
    broker.restart();
    assert_eq!(broker.connect().produce(&topic, 0, pairs("a=4")), 5 * SPAN);
    broker.compact_now(&topic);
    for how in [Restart::Killed, Restart::Clean] {
        c = restart(&mut broker, how);
        assert_eq!(c.listing(&topic, 0), "0:k=1 8000000000:z=1 10000000000:a=4");
        assert_eq!(c.listing(&topic, 5_000_000_000), "8000000000:z=1 10000000000:a=4");
    }
}
