//! Syslog over UDP and TCP, and through it the gathering of messages into batches.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};

use rustix::process::{Signal, kill_process};
use weirlog::record::partition_for_key;

use crate::common::*;
use crate::rig::*;

pub fn send_datagram(address: &str, bytes: impl AsRef<[u8]>) {
    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(bytes.as_ref(), address).unwrap();
}

pub fn send_stream(address: &str, bytes: impl AsRef<[u8]>) {
    TcpStream::connect(address).unwrap().write_all(bytes.as_ref()).unwrap();
}

fn values(records: &[Consumed]) -> Vec<&[u8]> {
    records.iter().map(|record| record.value.as_deref().unwrap()).collect()
}

#[test]
fn every_framing_gives_the_same_records() {
    let messages: [&[u8]; 4] = [
        b"<165>1 2003-10-11T22:14:15.003Z pump-7 valve 12 ID47 [a b=\"c\"] \xef\xbb\xbfopen",
        b"<34>Oct  1 22:14:15 gate su[9]: caf\xe9",
        b"<14>no header",
        b"\xff not syslog ",
    ];
    let ended = |end: &[u8]| messages.map(|message| [message, end].concat());
    let counted = ended(b"\n").map(|it| [format!("{} ", it.len()).into(), it].concat()).concat();
    let broker = start(listener("syslog", ""));
    let (address, began) = (broker.door("syslog"), now_ms());
    ended(b"\n").iter().for_each(|message| send_datagram(&address, message));
    let first = broker.await_records("syslog", 4);
    assert_eq!(values(&first), messages);
    assert!(first.iter().all(|record| record.timestamp >= began));
    let keys = Vec::from_iter(first.iter().filter_map(Consumed::key_text));
    assert_eq!(keys, ["pump-7", "gate", "127.0.0.1", "127.0.0.1"]);
    let headers = |record: &Consumed| {
        let show = |(name, _): &(String, _)| format!("{name}={}", record.header(name).unwrap());
        Vec::from_iter(record.headers.iter().map(show)).join(" ").replace("syslog.", "")
    };
    assert_eq!(
        Vec::from_iter(first.iter().map(headers)),
        [
            "facility=local4 severity=notice time=2003-10-11T22:14:15.003Z host=pump-7 app=valve \
             pid=12 msgid=ID47 data=[a b=\"c\"] text_at=66 weirlog.sender=127.0.0.1",
            "facility=auth severity=crit time=Oct  1 22:14:15 host=gate app=su pid=9 text_at=32 \
             weirlog.sender=127.0.0.1",
            "facility=user severity=info text_at=4 weirlog.sender=127.0.0.1",
            "weirlog.sender=127.0.0.1",
        ]
    );
    let streams =
        [counted, ended(b"\r\n\r\n").concat(), ended(b"\0").concat(), messages.join(&b'\n')];
    for (round, stream) in (1..).zip(streams) {
        send_stream(&address, stream);
        let all = broker.await_records("syslog", 4 * round + 4);
        for (record, like) in all[4 * round..].iter().zip(&first) {
            assert_eq!((&record.key, &record.value), (&like.key, &like.value));
            assert_eq!(record.headers, like.headers);
        }
    }
    assert_eq!(broker.door_status("syslog")["unparsed"], 5);
}

#[test]
fn a_long_message_is_stored_in_parts_and_a_broken_one_as_it_came() {
    let broker = start(listener("syslog", ""));
    let long = format!("<14>1 - big - - - - {}", "x".repeat(150_000));
    send_stream(&broker.door("syslog"), format!("{long}\n{} {long}99 <14>cut", long.len()));
    let records = broker.await_records("syslog", 7);
    for parts in records[..6].chunks(3) {
        assert_eq!(values(parts).concat(), long.as_bytes());
        let marks = parts.iter().map(|it| (it.key_text().unwrap(), it.header("syslog.part")));
        assert_eq!(Vec::from_iter(marks), ["1", "2", "3"].map(|part| ("big", Some(part))));
    }
    assert_eq!(records[6].text(), "99 <14>cut");
}

#[test]
fn many_senders_share_batches_and_each_keeps_its_partition_and_order() {
    const HOSTS: usize = 40;
    let broker = start(format!("[topic_defaults]\npartitions = 3\n{}", listener("syslog", "")));
    let (address, line) =
        (broker.door("syslog"), |host, n| format!("<14>1 - h{host} - - - - {n}\n"));
    let mut streams = Vec::from_iter((0..HOSTS).map(|_| TcpStream::connect(&address).unwrap()));
    let mut send = |numbers: std::ops::Range<usize>| {
        for (host, stream) in streams.iter_mut().enumerate() {
            let lines = String::from_iter(numbers.clone().map(|n| line(host, n)));
            stream.write_all(lines.as_bytes()).unwrap();
        }
    };
    // They all find the topic missing.
    send(0..100);
    broker.await_records("syslog", 100 * HOSTS);
    // They are all ready at once.
    kill_process(pid(broker.pid()), Signal::STOP).unwrap();
    send(100..101);
    kill_process(pid(broker.pid()), Signal::CONT).unwrap();
    let records = broker.await_records("syslog", 101 * HOSTS);
    for host in 0..HOSTS {
        let key = format!("h{host}");
        let own = Vec::from_iter(records.iter().filter(|it| it.key_text() == Some(&key)));
        assert!(own.iter().all(|it| it.partition == partition_for_key(key.as_bytes(), 3)));
        assert!(
            own.iter().map(|it| format!("{}\n", it.text())).eq((0..101).map(|n| line(host, n)))
        );
    }
    let last = records.iter().filter(|record| record.text().ends_with(" 100"));
    assert!(BTreeSet::from_iter(last.map(|it| (it.partition, it.batch))).len() < HOSTS / 2);
}

#[test]
fn an_oversized_message_does_not_fail_its_neighbours_under_any_codec() {
    let mut random = fastrand::Rng::with_seed(1);
    let lines = Vec::from_iter(
        (0..300).map(|n| String::from_iter((0..1 + n * 37 % 1200).map(|_| random.alphanumeric()))),
    );
    for codec in ["producer", "snappy"] {
        let broker = start(listener("syslog", ""));
        let settings = [("max.message.bytes", "1000"), ("compression.type", codec)];
        broker.connect().create_topic("syslog", 1, &settings);
        send_stream(&broker.door("syslog"), lines.join("\n"));
        let count = |door: &serde_json::Value, name| door[name].as_u64().unwrap() as usize;
        let door = wait_for_some(|| {
            Some(broker.door_status("syslog"))
                .filter(|door| count(door, "records") + count(door, "dropped") == lines.len())
        });
        let records = broker.await_records("syslog", count(&door, "records"));
        let small = records.iter().map(Consumed::text).filter(|text| text.len() < 800);
        assert!(small.eq(lines.iter().filter(|line| line.len() < 800)));
        assert!(broker.stderr().contains("over the limit of 1000 (max.message.bytes)"));
    }
}

#[test]
fn a_full_disk_holds_tcp_back_and_counts_what_udp_loses() {
    let config = |size| format!("[storage]\nmax_size = '{size}'\n{}", listener("syslog", ""));
    let broker = start(config("4MiB"));
    let (mut kafka, address) = (broker.connect(), broker.door("syslog"));
    let [ballast, _] = ["ballast", "syslog"].map(|name| kafka.create_topic(name, 1, &[]));
    wait_for(|| kafka.try_produce(&ballast, 0, batch(&[vec![0; 900_000]])).error_code != 0);
    let lines = Vec::from_iter((0..500).map(|n| format!("line {n}")));
    send_stream(&address, lines.join("\n"));
    kill_process(pid(broker.pid()), Signal::STOP).unwrap();
    UdpSocket::bind("127.0.0.2:0").unwrap().send_to(b"lost", &address).unwrap();
    send_datagram(&address, "lost too");
    kill_process(pid(broker.pid()), Signal::CONT).unwrap();
    wait_for(|| broker.stderr().contains("at 127.0.0.2: messages are lost"));
    wait_for(|| broker.stderr().contains("held back: the disk is full"));
    wait_for(|| broker.door_status("syslog")["dropped"] == 2);
    broker.reload_with(config("unlimited")).unwrap();
    assert!(broker.await_records("syslog", 500).iter().map(Consumed::text).eq(&lines));
}

#[test]
fn datagrams_that_the_kernel_drops_are_counted() {
    const SENT: u64 = 300;
    let broker = start(listener("syslog", ""));
    let address = broker.door("syslog");
    kill_process(pid(broker.pid()), Signal::STOP).unwrap();
    (0..SENT).for_each(|_| send_datagram(&address, [b'x'; 60_000]));
    kill_process(pid(broker.pid()), Signal::CONT).unwrap();
    wait_for(|| {
        let door = broker.door_status("syslog");
        let [stored, lost] = ["records", "dropped"].map(|name| door[name].as_u64().unwrap());
        lost > 0 && stored + lost == SENT
    });
}

#[test]
fn what_a_browser_sends_is_not_stored() {
    let broker = start(listener("syslog", ""));
    let address = broker.door("syslog");
    let post = |path: &str| format!("POST /{path} HTTP/1.1\r\nHost: x\r\n\r\n<14>forged\n");
    for request in [post(""), post(&"x".repeat(70_000)), "\x16\x03\x01\x02\0forged\n".into()] {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = stream.write_all(request.as_bytes());
        let closed = stream.read(&mut [0]);
        assert!(!closed.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
    let lines = ["GET /status failed", "GET / HTTP/1.1"];
    send_stream(&address, lines.join("\n"));
    assert!(broker.await_records("syslog", 2).iter().map(Consumed::text).eq(lines));
    wait_for(|| broker.stderr().contains("it speaks HTTP"));
}
