//! `produce`, `consume` and `bench`, run as a user runs them.

mod common;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Output, Stdio};

use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

/// A broker and the commands aimed at it.
struct Setup(common::Broker);

impl Setup {
    /// Has a topic `t` with this many partitions.
    fn new(partitions: i32) -> Setup {
        let broker = common::Broker::start();
        broker.connect().create_topic("t", partitions, &[]);
        Setup(broker)
    }

    fn command(&self, words: &str) -> Command {
        weirlog(words, self.0.address())
    }

    fn run(&self, words: &str, input: impl AsRef<[u8]>) -> Output {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).unwrap();
        file.rewind().unwrap();
        self.command(words).stdin(file).output().unwrap()
    }

    fn produce(&self, words: &str, input: impl AsRef<[u8]>) {
        stdout(self.run(&format!("produce {words}"), input));
    }

    fn consume(&self, words: &str) -> String {
        stdout(self.run(&format!("consume {words}"), ""))
    }

    fn records(&self, topic: &str) -> Vec<Value> {
        let text = self.consume(&format!("{topic} --json"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn spawn(&self, words: &str) -> Child {
        let mut command = self.command(words);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    }

    fn bench(&self, words: &str) -> Value {
        let words = format!("bench {words} --json --warm-up 0 --pid {}", self.0.pid());
        serde_json::from_str(&stdout(self.run(&words, ""))).unwrap()
    }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn weirlog(words: &str, address: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(words.split(' ')).args(["-b", address]);
    command
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, cause: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(message.contains(cause), "{message}");
}

fn numbers(count: u32) -> String {
    (0..count).map(|number| format!("{number}\n")).collect()
}

#[test]
fn lines_come_back_in_order_with_every_codec() {
    let setup = Setup::new(1);
    let input = numbers(100_000);
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        setup.produce(&format!("new-{codec} -z {codec}"), &input);
        assert!(setup.consume(&format!("new-{codec}")) == input, "{codec}");
    }
}

#[test]
fn a_file_saved_on_windows_gives_clean_records_unless_raw() {
    let setup = Setup::new(1);
    let input = "\u{feff}one\r\n\r\ntwo\r\nthree";
    setup.produce("t", input);
    assert_eq!(setup.consume("t"), "one\ntwo\nthree\n");
    setup.produce("raw --raw", input);
    assert_eq!(setup.consume("raw"), format!("{input}\n"));
}

#[test]
fn keys_are_placed_as_the_java_client_places_them() {
    let setup = Setup::new(7);
    setup.produce("t -K : -H site=a=b", "21:x:y\nfoobar:x:y\nabc:x:y\n");
    // From the hashes in Kafka's own test of murmur2.
    for (key, hash) in [("21", -973_932_308), ("foobar", -790_332_482), ("abc", 479_470_107)] {
        let partition = (hash & i32::MAX) % 7;
        assert!(setup.consume(&format!("t -K = -p {partition}")).contains(&format!("{key}=x:y\n")));
    }
    assert_eq!(setup.records("t")[0]["headers"], json!([{"key": "site", "value": "a=b"}]));
}

#[test]
fn json_output_is_json_input() {
    let setup = Setup::new(2);
    let headers = json!([{"key": "h", "value": null}, {"key": "h", "value": {"base64": "/w=="}}]);
    let records = [
        json!({"topic": "t", "partition": 1, "offset": 0, "timestamp": 5,
               "key": {"base64": "AP8K"}, "value": null, "headers": headers}),
        json!({"topic": "t", "partition": 1, "offset": 1, "timestamp": 4,
               "key": null, "value": "two\nlines", "headers": []}),
    ];
    setup.produce("t --json", format!("{}\n{}\n", records[0], records[1]));
    assert_eq!(setup.records("t"), records);

    let dump = setup.consume("t --json");
    assert_fails(setup.run("produce narrow --json", &dump), "no partition 1");
    setup.produce("narrow --json --repartition", &dump);
    assert_eq!(setup.records("narrow")[0]["key"], records[0]["key"]);
}

#[test]
fn reading_starts_at_an_offset_or_a_time_and_stops_at_a_count() {
    let setup = Setup::new(1);
    let line =
        |second| format!("{}\n", json!({"value": format!("{second}"), "timestamp": second * 1000}));
    setup.produce("t --json", (0..5).map(line).collect::<String>());
    setup.produce("t", "now\n");
    for (words, expected) in [
        ("--from 3", "3\n4\nnow\n"),
        ("--from -2", "4\nnow\n"),
        ("--from 6", ""),
        ("--from 1 -n 2", "1\n2\n"),
        ("--since 3500", "4\nnow\n"),
        ("--since 1970-01-01T01:00:02+01:00 -n 1", "2\n"),
        ("--since 10m", "now\n"),
        ("--since 2999-01-01T00:00:00Z", ""),
    ] {
        assert_eq!(setup.consume(&format!("t {words}")), expected, "{words}");
    }
    assert_fails(setup.run("consume t --from 7", ""), "ends at 6");
}

#[test]
fn a_typed_line_reaches_a_follower_at_once_and_both_outlive_a_crash() {
    let mut setup = Setup::new(1);
    let mut producer = setup.spawn("produce t");
    let mut consumer = setup.spawn("consume t --follow -n 2");
    let mut keyboard = producer.stdin.take().unwrap();
    let mut screen = BufReader::new(consumer.stdout.take().unwrap()).lines();
    keyboard.write_all(b"first\nhalf a ").unwrap();
    assert_eq!(screen.next().unwrap().unwrap(), "first");

    setup.0.kill();
    keyboard.write_all(b"line\n").unwrap();
    // The harness would restart it on another port.
    let mut serve = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    serve.args(["serve", "--listen", setup.0.address(), "--data-dir"]).arg(setup.0.data_dir());
    let _broker = KillOnDrop(serve.stdout(Stdio::null()).spawn().unwrap());
    assert_eq!(screen.next().unwrap().unwrap(), "half a line");
    drop(keyboard);
    assert!(producer.wait().unwrap().success() && consumer.wait().unwrap().success());
    assert_eq!(setup.consume("t"), "first\nhalf a line\n");
}

#[test]
fn control_characters_do_not_reach_a_terminal() {
    let setup = Setup::new(1);
    setup.produce("t --raw", b"a\x1b[2J\xc2\x9b\xff\n");
    let screen =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&screen).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(
        &screen,
        OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
    )
    .unwrap();
    let mut command = setup.command("consume t");
    assert!(command.stdout(terminal).status().unwrap().success());
    let shown = BufReader::new(File::from(screen)).lines().next().unwrap().unwrap();
    assert_eq!(shown, r"a\u{1b}[2J\u{9b}\xff");
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let setup = Setup::new(1);
    setup.produce("t", numbers(200_000));
    for words in ["consume t", "consume t --json"] {
        let mut consumer = setup.spawn(words);
        consumer.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let output = consumer.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn bad_input_ends_with_its_cause_after_the_good_lines() {
    let setup = Setup::new(1);
    assert_fails(setup.run("produce t -K :", "a:1\nb\nc:3\n"), "line 2: it has no key separator");
    assert_eq!(setup.consume("t"), "1\n");
    for (words, input, cause) in [
        ("produce t", &b"caf\xe9\n"[..], "not UTF-8"),
        ("produce t --json", br#"{"key":"k"}"#, "missing field `value`"),
        ("produce t --json", br#"{"value":{"base64":"*"}}"#, "bad base64"),
        ("produce t --json", br#"{"value":"v","Key":"k"}"#, "unknown field `Key`"),
        ("produce t", &[b'x'; 2 << 20], "MessageTooLarge"),
        ("produce t", b"one\rtwo\r", "carriage return"),
        ("produce t -p 1", b"x", "no partition 1"),
        ("produce t no-such-file", b"", "cannot open no-such-file"),
        ("produce a\x1b/b", b"x", r"a\u{1b}/b"),
        ("consume missing", b"", "does not exist"),
        ("bench --topic t", b"", "TopicAlreadyExists"),
    ] {
        assert_fails(setup.run(words, input), cause);
    }
    assert_eq!(setup.consume("t"), "1\n");
}

#[test]
fn a_server_that_is_silent_or_no_broker_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let consumer = weirlog("consume t", &address).stderr(Stdio::piped()).spawn().unwrap();
    let (mut socket, _) = listener.accept().unwrap();
    socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert_fails(consumer.wait_with_output().unwrap(), "plaintext Kafka broker");
    assert_fails(weirlog("consume t --timeout 50ms", &address).output().unwrap(), "did not answer");
}

#[test]
fn bench_writes_what_it_reports() {
    let setup = Setup::new(1);
    for (topic, flags) in [("a", "--idempotent"), ("b", "--acks 0"), ("c", "--acks 1 -z zstd")] {
        let shape = "wide --connections 2 --partitions 6 --batches-per-request 3";
        let report =
            setup.bench(&format!("{shape} -d 1h --max-bytes 200KB --topic {topic} {flags}"));
        let counted =
            report["records_per_s"].as_f64().unwrap() * report["seconds"].as_f64().unwrap();
        // Each partition gets one batch of four records before the run.
        assert_eq!(setup.consume(topic).lines().count(), counted.round() as usize + 6 * 4);
        assert!(report["broker"]["peak_resident_mib"].as_f64().unwrap() > 1.0);
    }
}

#[test]
fn bench_readers_follow_and_replay() {
    let setup = Setup::new(1);
    let report = setup.bench("light --rate 2MB --readers 2 -d 1h --max-bytes 500KB");
    assert!(report["reader_latency_ms"]["p99"].as_f64().unwrap() > 0.0);
    let report = setup.bench("replay --partitions 4 --replay-size 1MB -d 1s");
    assert!(report["read_mb_per_s"].as_f64().unwrap() > 0.0);
    assert_eq!(report["requests_per_s"], 0.0);
}
