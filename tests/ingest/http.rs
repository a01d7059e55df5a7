//! The HTTP door: what it stores, what it refuses, and whom it lets in.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};
use weirlog::record::partition_for_key;

use crate::common::*;
use crate::rig::*;
use crate::web::{Reply, *};

fn open(settings: &str) -> (Broker, String) {
    let broker = start(format!("{settings}\n{}", listener("http", "")));
    let address = broker.door("http");
    (broker, address)
}

/// The partition and the offset of each record, in the order of the request.
#[track_caller]
fn places(reply: &Reply) -> Vec<(i32, i64)> {
    reply.assert_is(200, "");
    let (reply, number) = (reply.json(), |run: &Value, name| run[name].as_i64().unwrap());
    let places = Vec::from_iter(reply["offsets"].as_array().unwrap().iter().flat_map(|run| {
        let (partition, first) = (number(run, "partition") as i32, number(run, "offset"));
        (first..first + number(run, "count")).map(move |offset| (partition, offset))
    }));
    assert_eq!(reply["records"], places.len());
    places
}

fn by_place(broker: &Broker, topic: &str) -> HashMap<(i32, i64), Consumed> {
    let all = broker.consume(topic).into_iter();
    all.map(|record| ((record.partition, record.offset), record)).collect()
}

#[test]
fn records_are_where_the_reply_says() {
    let (broker, address) = open("[topic_defaults]\npartitions = 3");
    let mut web = Web::open(&address);
    let one = places(&web.post("/topics/t?key=a+%C3%A9", "", b"\xff\0\n"));
    let lines =
        Vec::from_iter((0..3000).map(|n| format!(r#"{{"id": "pump-{}", "n": {n}}}"#, n % 7)));
    let file = format!("\u{feff}{}\r\n\r\n", lines.join("\r\n"));
    let (front, back) = file.as_bytes().split_at(1000);
    let headers = "content-type: Application/X-NDJSON; charset=utf-8\r\ncontent-encoding: GZIP\r\n";
    let keyed = web.post("/topics/t?key_field=id", headers, [gzip(front), gzip(back)].concat());
    let (keyed, plain) = (places(&keyed), web.post("/topics/t", LINES, &file));
    assert_eq!(plain.json()["offsets"].as_array().unwrap().len(), 1);
    assert_eq!(places(&web.post("/topics/t", LINES, "\n")), []);

    let stored = by_place(&broker, "t");
    assert_eq!(stored.len(), 1 + 2 * lines.len());
    let record = &stored[&one[0]];
    assert_eq!((record.key_text(), record.value.as_deref()), (Some("a é"), Some(&b"\xff\0\n"[..])));
    assert_eq!(record.header("weirlog.sender"), Some("127.0.0.1"));
    for (n, (keyed, plain)) in keyed.iter().zip(places(&plain)).enumerate() {
        let key = format!("pump-{}", n % 7);
        assert_eq!((stored[keyed].key_text(), stored[keyed].text()), (Some(&*key), &*lines[n]));
        assert_eq!(keyed.0, partition_for_key(key.as_bytes(), 3));
        assert_eq!((stored[&plain].key_text(), stored[&plain].text()), (None, &*lines[n]));
    }
}

#[test]
fn a_refused_request_names_its_cause_and_stores_nothing() {
    let (broker, address) =
        open("[limits]\nrequest_size = '1MiB'\n[topic_defaults]\nauto_create = false");
    broker.connect().create_topic("t", 2, &[("max.message.bytes", "1000")]);
    broker.connect().create_topic("latest", 1, &[("cleanup.policy", "compact")]);
    let long = format!("1\n\n\"{}\"", "x".repeat(1000));
    let (many, bomb) = ("1\n".repeat(100_001), gzip(vec![0; (1 << 20) + 1]));
    let cut = gzip("text").split_last().unwrap().1.to_vec();
    for (path, headers, body, status, cause) in [
        ("/topics/t", LINES, &b"1\n2\n{oops}\n"[..], 400, r#"column 2","line":3}"#),
        ("/topics/t?key_field=id", LINES, b"{\"id\":1}\n{}", 400, "line 2: it has no string"),
        ("/topics/t", LINES, long.as_bytes(), 413, "line 3: it would take"),
        ("/topics/latest", LINES, b"1", 400, "line 1: it has no key"),
        ("/topics/t", LINES, many.as_bytes(), 413, "at most 100000 records"),
        ("/topics/t", LINES, &gzip("1"), 400, "Content-Encoding"),
        ("/topics/t", JSON, b"{}\n{}", 400, "application/jsonl"),
        ("/topics/t", "", b"", 400, "the body is empty"),
        ("/topics/t", GZIP, &cut, 400, "says gzip"),
        ("/topics/t", GZIP, &bomb, 413, "the expanded body is over"),
        ("/topics/t", "", &[0; 8 << 20], 413, "limits.request_size"),
        ("/topics/t", "Content-Encoding: br\r\n", b"1", 415, "gzip or none"),
        ("/topics/t", "Content-Type: multipart/form-data; boundary=b\r\n", b"1", 415, "form"),
        ("/topics/t?key_field=id", "", b"{}", 415, "for key_field"),
        ("/topics/t?partition=1", "", b"1", 400, "the parameters are"),
        ("/topics/../t", "", b"1", 400, "a topic name"),
        ("/topics/other", "", b"1", 404, "auto_create is off"),
        ("/t", "", b"1", 404, "/topics/NAME"),
        ("/topics/t", "Origin: null\r\n", b"1", 403, "web pages"),
        ("/topics/t", "Origin: http://broker\r\n", b"1", 403, "web pages"),
    ] {
        post(&address, path, headers, body).assert_is(status, cause);
    }
    let chunked = "POST /topics/t HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (request, status) in [
        ("OPTIONS /topics/t HTTP/1.1\r\nOrigin: null\r\n\r\n".into(), 403),
        ("GET /topics/t HTTP/1.1\r\n\r\n".into(), 405),
        (chunked.replace("chunked", "gzip, chunked"), 501),
        (format!("{chunked}1\r\n1\r\nzz\r\n"), 400),
        (format!("{chunked}100001\r\n{}", "x".repeat(0x100001)), 413),
        (head("/topics/t", "Content-Length: 2\r\n", 1), 400),
        (head("/topics/t", &format!("Cookie: {}\r\n", "x".repeat(20_000)), 1), 431),
        (head("/topics/t", "", 10) + "cut short", 400),
    ] {
        let mut web = Web::open(&address);
        web.send(request).0.get_ref().shutdown(Shutdown::Write).unwrap();
        web.reply().assert_is(status, "");
    }
    assert!(broker.consume("t").is_empty() && broker.consume("latest").is_empty());
    wait_for(|| broker.door_status("http")["refused"] == 28);
}

#[test]
fn one_connection_takes_expectations_chunks_and_pipelined_requests() {
    let (broker, address) = open("");
    let (mut web, expect) = (Web::open(&address), "Expect: 100-continue\r\n");
    web.send(head("/topics/t", expect, 1)).reply().assert_is(100, "");
    assert_eq!(places(&web.send("a").reply()), [(0, 0)]);
    web.post("/topics/t", JSON, "{").assert_is(400, "not JSON");
    web.send(format!("POST /topics/t HTTP/1.1\r\n{LINES}Transfer-Encoding: chunked\r\n\r\n"));
    web.send("3;x=y\r\n1\n2\r\n").send("2\r\n3\n\r\n0\r\nTrailer: t\r\n\r\n");
    assert_eq!(places(&web.reply()), [(0, 1), (0, 2)]);
    web.send(["b", "c"].map(|body| head("/topics/t", "", 1) + body).concat());
    web.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!([places(&web.reply()), places(&web.reply())], [[(0, 3)], [(0, 4)]]);
    let stored = broker.consume("t");
    assert_eq!(Vec::from_iter(stored.iter().map(Consumed::text)), ["a", "1", "23", "b", "c"]);

    // A body that will be refused is not asked for.
    let reply = Web::open(&address).send(head("/topics/t", expect, 1 << 30)).reply();
    reply.assert_is(413, "limits.request_size");
    assert!(reply.head.contains("connection: close"));
}

#[test]
fn a_password_is_hashed_once_for_a_connection_and_holds_only_while_it_is_right() {
    let (broker, files) = (start(listener("http", "sasl = ['PLAIN']")), Files::new());
    let set_password = |verb: &str, name: &str| {
        let password = format!("{}:é", uuid::Uuid::new_v4());
        files.write("password", &password);
        let file = files.path("password");
        broker.admin(&format!("user {verb} {name} --password-file {}", file.display()));
        basic(name, &password)
    };
    let (ann, bob) = (set_password("add", "ann"), set_password("add", "bob"));
    broker.admin("acl add ann --producer --topic t");
    let (address, logins) = (broker.door("http"), || broker.status()["counters"]["logins"].clone());
    let mut web = Web::open(&address);
    for offset in 0..5 {
        assert_eq!(places(&web.post("/topics/t", &ann, "v")), [(0, offset)]);
    }
    wait_for(|| logins() == 1);
    let challenge = web.post("/topics/t", "", "v");
    challenge.assert_is(401, "Basic authentication");
    assert!(challenge.head.contains("www-authenticate: basic "));

    // As a proxy would, which has the requests of many users on one connection.
    let mut web = Web::open(&address);
    web.post("/topics/t", &ann, "v").assert_is(200, "");
    web.post("/topics/t", &bob, "v").assert_is(403, "no ACL");
    let mut web = Web::open(&address);
    web.post("/topics/t", &ann, "v").assert_is(200, "");
    let renewed = set_password("passwd", "ann");
    web.post("/topics/t", &ann, "v").assert_is(401, "the name or the password is wrong");
    let mut web = Web::open(&address);
    web.post("/topics/t", &renewed, "v").assert_is(200, "");
    broker.admin("user delete ann --yes");
    assert!(web.try_reply().is_none());

    let stored = broker.consume("t");
    assert_eq!(Vec::from_iter(stored.iter().map(|it| it.header("weirlog.user"))), [Some("ann"); 8]);
    assert!(!broker.stderr().contains(ann.trim().rsplit(' ').next().unwrap()));
}

#[test]
fn a_certificate_names_the_user() {
    let files = Files::new();
    let keys = format!("{}tls_client_ca = {:?}", files.listener_keys(), files.path("ca.pem"));
    let broker = start(listener("http", &keys));
    files.issue("pump", 3000);
    broker.admin("acl add CN=pump --producer --topic t");
    let connect = |identity| Web::over(files.connect(&broker.door("http"), identity));
    assert!(connect(None).try_post("/topics/t", "", "forged").is_none());
    let (mut web, value) = (connect(Some("pump")), "x".repeat(300_000));
    assert_eq!(places(&web.post("/topics/t", "", &value)), [(0, 0)]);
    web.post("/topics/other", "", "v").assert_is(403, "no ACL");
    let [record] = &broker.consume("t")[..] else { panic!("there is not one record") };
    assert_eq!((record.text(), record.header("weirlog.user")), (&*value, Some("CN=pump")));
}

#[test]
fn a_quota_counts_what_a_body_expands_to_and_holds_across_connections() {
    let (broker, address) = open("");
    broker.admin("quota set --client-id http --produce 10KB");
    post(&address, "/topics/t", GZIP, gzip([0; 900_000])).assert_is(200, "");
    let reply = post(&address, "/topics/t", "", "v");
    reply.assert_is(429, "quota");
    assert!(reply.head.contains("retry-after: 20\r\n"), "{}", reply.head);
    assert_eq!(broker.consume("t").len(), 1);
}

#[test]
fn a_quota_counts_a_key_for_each_record_that_has_it() {
    let (broker, address) = open("");
    broker.admin("quota set --client-id http --produce 10KB");
    let path = format!("/topics/t?key={}", "k".repeat(10_000));
    post(&address, &path, LINES, "1\n".repeat(90)).assert_is(200, "");
    post(&address, "/topics/t", "", "v").assert_is(429, "quota");
}

#[test]
fn a_full_disk_is_retriable_and_the_reply_tells_what_is_stored() {
    let (broker, address) = open("[storage]\nmax_size = '4MiB'");
    let (body, mut acknowledged) = (format!("\"{}\"\n", "x".repeat(500_000)).repeat(5), 0);
    let refusal = wait_for_some(|| {
        let reply = post(&address, "/topics/t", LINES, &body);
        acknowledged += if reply.status == 200 { 5 } else { 0 };
        (reply.status != 200).then_some(reply)
    });
    refusal.assert_is(503, "the disk is full");
    assert!(refusal.head.contains("retry-after: 1\r\n"));
    match broker.consume("t").len() - acknowledged {
        0 => refusal.assert_is(503, "none of the records"),
        more => refusal.assert_is(503, &format!("at least {more} of the records are stored")),
    }
}

#[test]
fn an_idle_connection_and_a_silent_body_are_closed() {
    let (_broker, address) = open("[limits]\nidle_time = '300ms'");
    let (mut idle, mut silent) = (Web::open(&address), Web::open(&address));
    silent.send(head("/topics/t", "", 10));
    idle.post("/topics/t", "", "v").assert_is(200, "");
    assert!(idle.try_reply().is_none() && silent.try_reply().is_none());
}

#[test]
fn slow_clients_lose_the_memory_that_others_need() {
    let (broker, address) = open("[limits]\nmemory = '16MiB'");
    let begin = |start: &str| {
        let mut web = Web::open(&address);
        web.send(start);
        web
    };
    let starts = ["POST /topi".to_owned(), head("/topics/t", "", 50 << 20) + "x"];
    let mut slow = Vec::from_iter(starts.iter().cycle().take(400).map(|start| begin(start)));
    let value = "x".repeat(900_000);
    assert_eq!(places(&post(&address, "/topics/t", "", &value)), [(0, 0)]);
    assert_eq!(places(&post(&address, "/topics/t", GZIP, gzip(&value))), [(0, 1)]);
    wait_for(|| broker.door_status("http")["connections"].as_u64() < Some(300));
    slow.clear();
}

#[test]
fn bodies_that_expand_a_thousandfold_take_turns() {
    let (broker, address) = open("[limits]\nmemory = '16MiB'");
    let (bomb, before) = (gzip(vec![0; 10 << 20]), broker.peak_rss());
    std::thread::scope(|scope| {
        for _ in 0..24 {
            scope.spawn(|| {
                let reply = post(&address, "/topics/t", GZIP, &bomb);
                assert!([413, 503].contains(&reply.status), "{reply:?}");
            });
        }
    });
    assert!(broker.peak_rss() - before < 100 << 20, "{} bytes", broker.peak_rss() - before);
}

#[test]
fn every_acknowledged_record_survives_a_kill_and_no_request_is_torn() {
    let (mut broker, _) = open("[topic_defaults]\npartitions = 4");
    let mut acknowledged = Vec::new();
    for round in 0..3 {
        let (address, answered) = (broker.door("http"), AtomicUsize::new(0));
        let send = |sender: usize| {
            let (mut web, mut seen) = (Web::open(&address), Vec::new());
            for request in 0.. {
                let lines = [0, 1, 2].map(|line| json!([round, sender, request, line]).to_string());
                let Some(reply) = web.try_post("/topics/t", LINES, lines.join("\n")) else { break };
                seen.extend(places(&reply).into_iter().zip(lines));
                answered.fetch_add(usize::from(request < 20), Relaxed);
            }
            seen
        };
        std::thread::scope(|scope| {
            let senders = Vec::from_iter((0..8).map(|sender| scope.spawn(move || send(sender))));
            wait_for(|| answered.load(Relaxed) == 8 * 20);
            broker.kill();
            acknowledged.extend(senders.into_iter().flat_map(|sender| sender.join().unwrap()));
        });
        broker.restart();
    }
    let stored = by_place(&broker, "t");
    for (place, line) in acknowledged {
        assert_eq!(stored[&place].text(), line);
    }
    let count = |end: &str| stored.values().filter(|record| record.text().ends_with(end)).count();
    assert_eq!(count(",0]"), count(",2]"));
}

#[test]
fn the_offsets_topic_takes_no_message() {
    let (_broker, address) = open("");
    post(&address, "/topics/__consumer_offsets?key=k", "", "x").assert_is(400, "only the broker");
}
