//! What goes, where to, and what becomes of that which upstream refuses.

use weirlog::record::{Builder, Codec, HEADER_LEN};

use super::*;

#[test]
fn committed_records_arrive_as_they_were_and_compressed_batches_untouched() {
    let centre = Centre::start();
    let site = centre.site("prefix = 'site.'");
    let mut c = site.connect();
    let (topic, other) = (c.create_topic("t", 2, &[]), c.create_topic("other", 1, &[]));
    write(&site, &other, "stays");
    for codec in Codec::ALL {
        let mut builder = Builder::new(codec);
        builder.push(5, Some(b"key"), Some(b"value"), &[(b"a", Some(b"1")), (b"a", None)]);
        builder.push(-1, None, None, &[]);
        builder.push(now_ms(), Some(b""), Some(b""), &[]);
        c.produce(&topic, 1, builder.finish());
    }
    let mut t = Transactor::start(site.address(), "local", Protocol::Original);
    t.write(&topic, 0, "aborted");
    t.abort();
    t.write(&topic, 0, "committed");
    t.commit();
    t.write(&topic, 0, "open");
    write(&site, &topic, "behind");
    status_when(&site, |status| status.sent_records == 16);
    assert_eq!(centre.values("site.t"), "committed");
    t.commit();
    centre.await_values(&site, "site.t", "committed open behind");
    assert_eq!(committed(&centre.broker, "site.t", 1), committed(&site, "t", 1));
    let payloads = |broker, name| {
        let batches = committed_batches(broker, name, 1).into_iter().skip(1);
        Vec::from_iter(batches.map(|batch| batch[HEADER_LEN..].to_vec()))
    };
    assert_eq!(payloads(&centre.broker, "site.t"), payloads(&site, "t"));
    assert!(!command(&centre.broker, "topic list").contains("other"));

    let stamped = c.create_topic("t-stamped", 1, &[("message.timestamp.type", "LogAppendTime")]);
    c.produce(&stamped, 0, dated(&[1, 2]));
    drained(&site);
    assert_eq!(committed(&centre.broker, "site.t-stamped", 0), committed(&site, "t-stamped", 0));
}

#[test]
fn order_holds_as_partitions_and_topics_come_and_go() {
    let centre = Centre::start();
    centre.broker.connect().create_topic("t", 1, &[]);
    let mut site = centre.site("");
    let topic = site.connect().create_topic("t", 2, &[]);
    let write_all = |site: &Broker, partitions: i32, round: i32| {
        (0..partitions)
            .for_each(|p| _ = site.connect().produce(&topic, p, batch(&[format!("{p}.{round}")])));
        drained(site);
    };
    write_all(&site, 2, 0);
    command(&centre.broker, "topic alter t --partitions 3 --yes");
    command(&site, "topic alter t --partitions 3 --yes");
    site.restart();
    write_all(&site, 3, 1);
    let shared = centre.values("t");
    let of = |prefix| Vec::from_iter(shared.split(' ').filter(|word| word.starts_with(prefix)));
    assert_eq!([of("0."), of("1.")], [["0.0", "0.1"], ["1.0", "1.1"]]);
    assert_eq!(values(&committed(&centre.broker, "t", 2)), "2.1");

    command(&site, "topic delete t --yes");
    let again = site.connect().create_topic("t", 1, &[]);
    write(&site, &again, "new");
    centre.await_values(&site, "t", &format!("{shared} new"));
    command(&centre.broker, "topic delete t --yes");
    write(&site, &again, "later");
    centre.await_values(&site, "t", "later");
    assert_eq!(status(&site).twin_ms, None);
}

#[test]
fn a_compacted_topic_goes_without_its_gaps() {
    let (centre, site) = (Centre::start(), Broker::builder().config("").start());
    let topic = site.connect().create_topic("t", 1, &[("cleanup.policy", "compact")]);
    for words in ["a=1 b=1 c=1", "d=1", "b=2 d=2 c"] {
        site.connect().produce(&topic, 0, pairs_from(Builder::new(Codec::Lz4), words));
    }
    site.compact_now(&topic);
    site.reload_with(centre.uplink("")).unwrap();
    centre.await_values(&site, "t", "1 2 2 -");
    assert!(command(&centre.broker, "topic describe t").contains("compact"));
}

#[test]
fn a_timestamp_that_upstream_would_refuse_is_replaced_kept_and_counted() {
    let centre = Centre::start();
    let bounds = [
        ("message.timestamp.after.max.ms", "600000"),
        ("message.timestamp.before.max.ms", "600000"),
    ];
    centre.broker.connect().create_topic("t-strict", 1, &bounds);
    centre.broker.connect().create_topic("t", 1, &[("message.timestamp.after.max.ms", "3600000")]);
    let (site, began) = (centre.site(""), now_ms());
    let times = [began, 0, began + 1_800_000, WRONG_TIMES[1], WRONG_TIMES[3], -1];
    for name in ["t", "t-strict", "t-open"] {
        let topic = site.connect().create_topic(name, 1, &[]);
        site.connect().produce(&topic, 0, dated(&times));
    }
    assert_eq!(drained(&site).restamped_records, 6);
    for (name, replaced) in [("t", 3..5), ("t-strict", 1..5), ("t-open", 0..0)] {
        let arrived = committed(&centre.broker, name, 0);
        assert_eq!(arrived.len(), times.len());
        for (index, (one, time)) in arrived.into_iter().zip(times).enumerate() {
            if replaced.contains(&index) {
                assert!((began..=now_ms()).contains(&one.timestamp));
                assert_eq!(
                    one.headers,
                    [(b"weirlog.timestamp".into(), Some(time.to_string().into()))]
                );
            } else {
                assert_eq!((one.timestamp, one.headers.len()), (time, 0));
            }
        }
    }
}

#[test]
fn a_refused_record_holds_only_its_partition_until_it_is_taken_or_skipped() {
    for delivery in ["exactly_once", "at_least_once"] {
        let centre = Centre::start();
        let small = centre.broker.connect().create_topic("t", 1, &[("max.message.bytes", "1000")]);
        centre.broker.connect().create_topic("t-keyed", 1, &[("cleanup.policy", "compact")]);
        let site = centre.site(&format!("delivery = '{delivery}'"));
        let [topic, keyed, free] =
            ["t", "t-keyed", "t-free"].map(|name| site.connect().create_topic(name, 1, &[]));
        let sizes = [400, 400, 400, 400, 3000, 400];
        site.connect().produce(&topic, 0, batch(&sizes.map(|size| vec![b'x'; size])));
        let mut builder = Builder::new(Codec::Zstd);
        for (key, value) in
            [(Some("a"), "1"), (Some("b"), "2"), (None, "keyless"), (Some("c"), "3")]
        {
            builder.push(1, key.map(str::as_bytes), Some(value.as_bytes()), &[]);
        }
        site.connect().produce(&keyed, 0, builder.finish());
        let refused = |status: &UplinkStatus| {
            let mut offsets =
                Vec::from_iter(status.held.iter().filter_map(|held| held.refused_offset));
            offsets.sort_unstable();
            offsets
        };
        status_when(&site, |status| refused(status) == [2, 4]);
        write(&site, &free, "goes");
        status_when(&site, |status| status.backlog_records == 4);
        assert_eq!([centre.values("t-free"), centre.values("t-keyed")], ["goes", "1 2"]);
        assert_eq!(committed(&centre.broker, "t", 0).len(), 4);
        assert!(site.run(&["uplink", "status"]).unwrap().contains("HELD t-0"));
        assert!(
            site.run(&["uplink", "skip", "t-free", "0", "--yes"])
                .unwrap_err()
                .contains("no refused or damaged record")
        );

        site.run(&["uplink", "skip", "t-keyed", "0", "--yes"]).unwrap();
        centre.broker.connect().change_setting(&small, "max.message.bytes", "4000");
        site.run(&["reload"]).unwrap();
        centre.await_values(&site, "t-keyed", "1 2 3");
        assert_eq!(committed(&centre.broker, "t", 0), committed(&site, "t", 0));
        assert_eq!(status(&site).lost_records, 1);
        await_log(&site, "offset 2 of t-keyed-0 will never go, as a skip was asked for");
    }
}
