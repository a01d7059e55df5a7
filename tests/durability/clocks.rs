//! Steps of the broker's wall clock. A shim makes them, so the machine's own clock plays no part.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{GroupId, HeartbeatRequest, JoinGroupRequest};
use tempfile::TempDir;

use crate::common::*;

const YEAR_S: i64 = 365 * 24 * 60 * 60;
const DAY: &str = "86400000";

#[derive(Clone, Copy)]
enum Clock {
    Unsynchronised,
    Synchronised,
}

/// A broker with records that are to stay for a day, by each of the settings that go by age.
struct Site {
    broker: Broker,
    shim: File,
    years: i64,
    retained: Topic,
    lagging: Topic,
    tombstoned: Topic,
    _scratch: TempDir,
}

fn write_shim(shim: &File, years: i64, clock: Clock) {
    let fields = [years * YEAR_S, clock as i64].map(i64::to_ne_bytes);
    shim.write_all_at(fields.as_flattened(), 0).unwrap();
}

/// A wrapper for the broker, the file that sets its clock, and the directory that they need.
fn shimmed(years: i64, clock: Clock) -> ([String; 3], File, TempDir) {
    let scratch = tempfile::tempdir().unwrap();
    let [library, file] = ["shim.so", "clock"].map(|name| scratch.path().join(name));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/durability/clock_shim.c");
    let flags = ["-shared", "-fPIC", "-Wall", "-Werror", source, "-o"];
    assert!(Command::new("cc").args(flags).arg(&library).status().unwrap().success());
    let shim = File::create(&file).unwrap();
    write_shim(&shim, years, clock);
    let preload = format!("LD_PRELOAD={}", library.display());
    let wrapper = ["env".into(), preload, format!("CLOCK_SHIM_FILE={}", file.display())];
    (wrapper, shim, scratch)
}

pub fn decades_on() -> ([String; 3], TempDir) {
    let (wrapper, _, scratch) = shimmed(30, Clock::Synchronised);
    (wrapper, scratch)
}

impl Site {
    fn start(years: i64, clock: Clock) -> Site {
        let (wrapper, shim, scratch) = shimmed(years, clock);
        let broker = Broker::builder().shards(2).wrapper(wrapper).start();

        let (mut c, compact) = (broker.connect(), ("cleanup.policy", "compact"));
        let retained =
            c.create_topic("retained", 1, &[("retention.ms", DAY), ("segment.ms", "50")]);
        let lag = [compact, ("min.compaction.lag.ms", DAY), ("segment.ms", "50")];
        let lagging = c.create_topic("lagging", 1, &lag);
        let tombstoned = c.create_topic("tombstoned", 1, &[compact, ("delete.retention.ms", DAY)]);
        c.produce(&retained, 0, dated(&WRONG_TIMES));
        c.produce(&lagging, 0, pairs("a=1 a=2"));
        c.produce(&tombstoned, 0, pairs("a=1 a"));
        broker.compact_now(&tombstoned);
        Site { broker, shim, years, retained, lagging, tombstoned, _scratch: scratch }
    }

    fn set(&mut self, years: i64, clock: Clock) {
        self.years = years;
        write_shim(&self.shim, years, clock);
    }

    /// Steps the clock, in the middle of `pause`. What was due must go, and nothing else.
    #[track_caller]
    fn step(&mut self, years: i64, clock: Clock, pause: Option<fn(&mut Broker)>) {
        let mut c = self.broker.connect();
        let settings = [("retention.ms", "500"), ("message.timestamp.type", "LogAppendTime")];
        let brief = c.create_topic(&format!("brief-{}", fastrand::u64(..)), 1, &settings);
        c.produce(&brief, 0, dated(&WRONG_TIMES));
        pause.inspect(|stop| stop(&mut self.broker));
        self.set(years, clock);
        pause.inspect(|_| self.broker.restart());

        let mut c = self.broker.connect();
        wait_for(|| c.log_start(&brief, 0) == 4);
        let stamp = c.try_produce(&brief, 0, pairs("a=1")).log_append_time_ms;
        let ahead_s = (stamp - now_ms()) / 1000;
        assert!((ahead_s - self.years * YEAR_S).abs() < 3600, "the broker does not see the step");
        c.await_cleanup();
        assert_eq!(c.fetch_all(&self.retained, 0).len(), 4);
        assert_eq!(c.listing(&self.lagging, 0), "0:a=1 1:a=2");
        assert_eq!(c.listing(&self.tombstoned, 0), "1:a");
    }
}

#[test]
fn steps_while_running_delete_nothing_early_and_block_nothing() {
    let mut site = Site::start(0, Clock::Synchronised);
    site.step(30, Clock::Unsynchronised, None);
    site.step(-30, Clock::Unsynchronised, None);
    site.step(0, Clock::Synchronised, None);
}

#[test]
fn nor_do_steps_across_restarts() {
    let mut site = Site::start(0, Clock::Synchronised);
    site.step(30, Clock::Unsynchronised, Some(Broker::kill));
    site.step(-30, Clock::Unsynchronised, Some(Broker::stop));
    site.step(0, Clock::Synchronised, Some(Broker::kill));
}

#[test]
#[ignore = "waits for several seconds: tests/long clocks"]
fn a_box_that_starts_in_the_past_loses_nothing_when_it_learns_the_time() {
    let mut site = Site::start(-50, Clock::Unsynchronised);
    site.step(0, Clock::Synchronised, None);
    site.step(0, Clock::Synchronised, Some(Broker::kill));
    Site::start(-50, Clock::Unsynchronised).step(0, Clock::Synchronised, Some(Broker::stop));
}

#[test]
#[ignore = "waits for several seconds: tests/long clocks"]
fn a_synchronised_clock_that_errs_backwards_and_recovers_ages_nothing() {
    let mut site = Site::start(0, Clock::Synchronised);
    site.step(-30, Clock::Synchronised, None);
    site.step(0, Clock::Synchronised, Some(Broker::kill));
}

#[test]
fn downtime_counts_once_the_clock_is_synchronised() {
    let mut site = Site::start(0, Clock::Synchronised);
    site.step(1, Clock::Unsynchronised, Some(Broker::stop));
    site.set(1, Clock::Synchronised);
    let mut c = site.broker.connect();
    wait_for(|| c.log_start(&site.retained, 0) == 4);
    wait_for(|| c.listing(&site.lagging, 0) == "1:a=2");
    wait_for(|| c.listing(&site.tombstoned, 0).is_empty());
}

#[test]
fn steps_end_no_session_and_no_transaction() {
    let mut site = Site::start(0, Clock::Synchronised);
    let (mut c, group) = (site.broker.connect(), GroupId(text("g")));
    let join = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("any"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("any"))]);
    let member = c.call(3, &join).member_id;
    let beat = HeartbeatRequest::default()
        .with_group_id(group)
        .with_member_id(member)
        .with_generation_id(1);
    let topic = c.create_topic("t", 1, &[]);
    let mut t = Transactor::start(site.broker.address(), "open", Protocol::Second);
    t.write(&topic, 0, "value");
    for (years, clock) in [(30, Clock::Synchronised), (-30, Clock::Unsynchronised)] {
        site.set(years, clock);
        // Each coordinator has work, and so looks at its deadlines.
        t.offset(&years.to_string(), &topic, 1);
        c.call(3, &beat);
        c.await_cleanup();
        assert_eq!((c.call(3, &beat).error_code, t.state().as_str()), (0, "Ongoing"));
    }
    t.commit();
}
