//! The history across restarts, and the bundle that packs it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use weirlog::node::admin::{self, Request};
use weirlog::node::history::{Point, points_in};
use weirlog::record::{Builder, Codec};

use crate::common::*;
use crate::metrics::commit_request;

fn history(broker: &Broker) -> Vec<Point> {
    admin::ask(&broker.admin_socket(), &Request::History).unwrap().unwrap()
}

fn tells(points: &[Point], words: &str) -> bool {
    points.iter().flat_map(|point| &point.events).any(|event| event.message.contains(words))
}

fn stored(dir: &Path) -> Vec<Point> {
    points_in(&fs::read(dir.join("history")).unwrap_or_default())
}

#[test]
fn lag_disks_and_events_outlive_a_kill_a_stop_and_one_disks_copy() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    c.produce(&topic, 0, batch(&["a", "b", "c"]));
    wait_for(|| {
        c.call(7, &commit_request("slow", &topic, 0, 1));
        broker.status();
        history(&broker)[0].lag_records == 2
    });
    broker.reload_with("shards = 'many'".into()).unwrap_err();
    wait_for(|| ["a", "b"].iter().all(|disk| tells(&stored(&disks.path(disk)), "many")));
    fs::write(broker.config_path(), disks.config("ab", "")).unwrap();
    broker.kill();
    fs::write(disks.path("a").join("history"), [7; 5000]).unwrap();
    broker.restart();
    broker.connect().create_topic("later", 1, &[]);
    broker.restart();

    let points = history(&broker);
    let point = &points[0];
    assert_eq!((point.starts, &*point.groups[0].id, point.groups[0].records), (3, "slow", 2));
    assert!(point.disks.len() == 2 && point.disks.iter().all(|disk| disk.room_bytes > Some(0)));
    assert!(["many", "topic later", "stopping"].iter().all(|words| tells(&points, words)));
    assert!(tells(&stored(&disks.path("a")), "many"));
}

#[test]
fn a_history_file_that_is_full_or_hangs_holds_up_nothing() {
    for fault in ["error=ENOSPC", "delay_enter=4s"] {
        let scratch = tempfile::tempdir().unwrap();
        let (data, trace) = (scratch.path().join("data"), scratch.path().join("trace"));
        let calls = "pwrite64,pwritev,pwritev2";
        let strace = format!(
            "strace -f --seccomp-bpf -o {} -P {}/history -e trace={calls} -e inject={calls}:{fault}",
            trace.display(),
            data.display()
        );
        let builder = Broker::builder().shards(1).config("").wrapper(strace.split(' '));
        let broker = builder.data_dir(&data).start();
        broker.reload_with("shards = 'many'".into()).unwrap_err();
        wait_for(|| data.join("history").exists());
        let mut c = broker.connect();
        let topic = c.create_topic("t", 1, &[]);
        c.produce(&topic, 0, batch(&["a"]));
        assert!(tells(&history(&broker), "many"));
        assert_eq!(broker.status()["disks"][0]["state"], "online");
        if fault.contains("ENOSPC") {
            wait_for(|| broker.stderr().contains("cannot write the history"));
        }
    }
}

fn unpack(bundle: &Path) -> BTreeMap<String, String> {
    assert_eq!(bundle.metadata().unwrap().permissions().mode() & 0o077, 0);
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(File::open(bundle).unwrap()));
    let named = |entry: std::io::Result<tar::Entry<_>>| {
        let entry = entry.unwrap();
        let name = entry.path().unwrap().file_name().unwrap().to_str().unwrap().to_owned();
        (name, std::io::read_to_string(entry).unwrap())
    };
    archive.entries().unwrap().map(named).collect()
}

/// At QoS 0. Its topic would be the record's key.
fn publish(address: &str, topic: &str, payload: &str) {
    let length = (2 + topic.len() + payload.len()) as u8;
    let connect = b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01c";
    let head = [0x30, length, 0, topic.len() as u8];
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(&[connect, &head[..], topic.as_bytes(), payload.as_bytes()].concat()).unwrap();
    stream.read_exact(&mut [0; 4]).unwrap();
}

#[test]
fn a_bundle_has_no_secret_and_no_part_of_a_record_whether_or_not_the_broker_runs() {
    let (files, secret) = (Files::new(), uuid::Uuid::new_v4().to_string());
    files.write("password", &secret);
    let (password, open) = (files.path("password"), "[[listener]]\naddress = '127.0.0.1:0'\n");
    let upstream = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let config = format!(
        "# The password is {secret}\n{open}{open}protocol = 'mqtt'\n{open}{}[status]\nsite = 's'\n\
         [[uplink]]\nbootstrap = '{}'\ntopics = 't'\nuser = 'ann'\npassword_file = {password:?}\n",
        files.listener_keys(),
        upstream.local_addr().unwrap(),
    );
    let mut broker = Broker::builder().shards(1).config(&config).own_listeners().start();
    drop(upstream);
    broker.run(&["user", "add", "ann", "--password-file", password.to_str().unwrap()]).unwrap();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let mut builder = Builder::new(Codec::None);
    builder.push(now_ms(), Some(secret.as_bytes()), Some(secret.as_bytes()), &[]);
    c.produce(&topic, 0, builder.finish());
    c.create_topic("mqtt", 1, &[("max.message.bytes", "1")]);
    publish(broker.status()["doors"][0]["addresses"][0].as_str().unwrap(), &secret, &secret);
    wait_for(|| tells(&history(&broker), &secret));
    broker.reload_with(format!("{config}password = x{secret}")).unwrap_err();
    let said = broker.reload_with(format!("{config}token = x # {secret}")).unwrap_err();
    assert!(said.contains(&secret), "{said}");

    let [running, stopped] = ["running", "stopped"].map(|name| files.path(name));
    let make = |path: &Path| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        command.args(["status", "--bundle"]).arg(path).arg("--socket");
        command.arg(files.path("data/admin.sock")).output().unwrap()
    };
    std::os::unix::fs::symlink(broker.data_dir(), files.path("data")).unwrap();
    assert!(make(&running).status.success());
    assert!(String::from_utf8(make(&running).stderr).unwrap().contains("File exists"));
    broker.stop();
    assert!(make(&stopped).status.success());

    let key = fs::read_to_string(files.path("broker.key")).unwrap();
    for (path, status) in [(running, "status.json"), (stopped, "status.json.missing")] {
        let parts = unpack(&path);
        assert!(parts.keys().eq(["config.toml", "doctor.json", "history.json", status]));
        assert!(parts["config.toml"].contains("password_file"));
        assert!(parts["doctor.json"].contains("sync_latency"));
        assert!(parts["history.json"].contains("messages are lost"));
        for (name, text) in &parts {
            for hidden in [&secret[..13], key.lines().nth(2).unwrap(), "stored_key", "salt"] {
                assert!(!text.contains(hidden), "{hidden} is in {name}: {text}");
            }
        }
    }
}
