//! `produce`, and `consume` without a group.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::json;

use crate::{Setup, assert_fails, numbers, terminal, weirlog};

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
    let _broker = setup.revive();
    assert_eq!(screen.next().unwrap().unwrap(), "half a line");
    drop(keyboard);
    assert!(producer.wait().unwrap().success() && consumer.wait().unwrap().success());
    assert_eq!(setup.consume("t"), "first\nhalf a line\n");
}

#[test]
fn control_characters_do_not_reach_a_terminal() {
    let setup = Setup::new(1);
    setup.produce("t --raw", b"a\x1b[2J\xc2\x9b\xff\n");
    let (screen, terminal) = terminal();
    let mut command = setup.command("consume t");
    assert!(command.stdout(terminal).status().unwrap().success());
    let shown = BufReader::new(screen).lines().next().unwrap().unwrap();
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
    assert_fails(consumer.wait_with_output().unwrap(), "does not answer like a Kafka broker");
    assert_fails(weirlog("consume t --timeout 50ms", &address).output().unwrap(), "did not answer");
}
