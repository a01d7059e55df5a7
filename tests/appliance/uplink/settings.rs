//! Rates, priorities, compression and protection, and changing them while it runs.

use weirlog::record::Codec;

use super::*;

#[test]
fn urgent_topics_pass_a_limited_backlog_and_every_setting_is_live() {
    let (centre, elsewhere) = (Centre::start(), Centre::start());
    centre.wire.cut();
    let site = centre.site("rate = '2KiB'\npriority = ['t-urgent']");
    let bulk = site.fill("t-bulk", 1, 20, &[]);
    let urgent = site.connect().create_topic("t-urgent", 1, &[]);
    write(&site, &urgent, "alarm");
    centre.mend();
    // The rate is measured afresh when a backlog begins to drain.
    let limited = status_when(&site, |status| {
        status.sent_records >= 2 && status.backlog_records < 20 && status.out_rate > 0.0
    });
    assert_eq!(centre.values("t-urgent"), "alarm");
    assert!(limited.backlog_records > 10 && limited.backlogs[0].topic.as_ref() == "t-bulk");
    assert_eq!(limited.rate_limit, Some(2048));

    let changes = site.reload_with(centre.uplink("compression = 'zstd'")).unwrap();
    assert!(changes.contains(r#"uplink.rate: "2KiB" -> "unlimited""#), "{changes}");
    assert!(drained(&site).sent_bytes < 100_000);
    assert_eq!(committed(&centre.broker, "t-bulk", 0), committed(&site, "t-bulk", 0));
    let last = committed_batches(&centre.broker, "t-bulk", 0).pop().unwrap();
    let header = Header::parse(&last).unwrap();
    assert!(header.codec() == Some(Codec::Zstd) && header.record_count() > 1);

    site.reload_with(centre.uplink("delivery = 'at_least_once'")).unwrap();
    write(&site, &urgent, "plain");
    centre.await_values(&site, "t-urgent", "alarm plain");
    site.reload_with(centre.uplink("") + &elsewhere.uplink("name = 'second'\nprefix = 'p.'"))
        .unwrap();
    write(&site, &urgent, "again");
    centre.await_values(&site, "t-urgent", "alarm plain again");
    site.reload_with(elsewhere.uplink("name = 'second'\nprefix = 'p.'")).unwrap();
    elsewhere.await_values(&site, "p.t-urgent", "alarm plain again");
    assert_eq!(committed(&elsewhere.broker, "p.t-bulk", 0), committed(&site, &bulk.name, 0));
}

#[test]
fn it_logs_in_over_tls_names_each_missing_right_and_never_shows_its_password() {
    let (files, password) = (Files::new(), uuid::Uuid::new_v4().to_string());
    let open = "[[listener]]\naddress = '127.0.0.1:0'\n";
    let config = format!("{open}{open}{}sasl = ['SCRAM-SHA-512']\n", files.listener_keys());
    let centre = Broker::builder().shards(1).config(config).own_listeners().start();
    let (ca, file) = (files.path("ca.pem"), files.path("password"));
    files.write("password", format!("\u{feff}{password}\r\n"));
    let admin = |words: &str| centre.run(&Vec::from_iter(words.split(' '))).unwrap();
    admin(&format!("user add site --password-file {}", file.display()));
    let port = centre.addresses()[1].rsplit(':').next().unwrap();
    let uplink =
        format!("[[uplink]]\nbootstrap = 'localhost:{port}'\ntopics = 't'\ntls_ca = {ca:?}\n");
    let site = Broker::builder().shards(1).config(&uplink).start();
    write(&site, &site.connect().create_topic("t", 1, &[]), "secured");
    let mend = |error: &str, remedy: &dyn Fn()| {
        status_when(&site, |status| {
            status.last_error.as_ref().is_some_and(|last| last.contains(error))
        });
        remedy();
        site.run(&["reload"]).unwrap();
    };
    files.write("wrong", format!("{password}!"));
    let login =
        |file| drop(site.reload_with(format!("{uplink}user = 'site'\npassword_file = {file:?}\n")));
    mend("needs a login: set user", &|| login(files.path("wrong")));
    mend("cannot log in", &|| login(files.path("password")));
    mend("TransactionalIdAuthorizationFailed", &|| {
        admin("acl add site --operation write --transactional-id weirlog- --prefix");
        admin("acl add site --operation read --group weirlog- --prefix");
    });
    mend("cannot look up topic", &|| drop(admin("acl add site --operation describe --topic t")));
    mend("cannot create topic", &|| drop(admin("acl add site --operation create --topic t")));
    mend("cannot add partition 0", &|| drop(admin("acl add site --operation write --topic t")));
    mend("cannot commit an offset", &|| drop(admin("acl add site --operation read --topic t")));
    drained(&site);
    assert_eq!(values(&committed(&centre, "t", 0)), "secured");
    let shown = [site.stderr(), site.status().to_string(), site.run(&["config", "show"]).unwrap()];
    assert!(shown.iter().all(|text| !text.contains(&password)));
}

#[test]
fn a_bootstrap_address_that_speaks_another_protocol_does_not_hide_the_next() {
    let (centre, files) = (Centre::start(), Files::new());
    let config = format!("[[listener]]\naddress = '127.0.0.1:0'\n{}", files.listener_keys());
    let other = Broker::builder().shards(1).config(config).own_listeners().start();
    let addresses = format!("bootstrap = '{}, ", other.address());
    let site =
        Broker::builder().config(centre.uplink("").replace("bootstrap = '", &addresses)).start();
    write(&site, &site.connect().create_topic("t", 1, &[]), "a");
    centre.await_values(&site, "t", "a");
}

#[test]
fn an_uplink_that_is_added_while_a_restart_is_pending_outlasts_a_typo_and_a_power_cut() {
    let (centre, scratch) = (Centre::start(), tempfile::tempdir().unwrap());
    let fallback = ["--fallback-config".into(), scratch.path().join("good.toml").into_os_string()];
    let mut site = Broker::builder().config("shards = 1").flags(fallback).start();
    site.reload_with("shards = 2".into()).unwrap();
    site.reload_with(format!("shards = 2\n{}", centre.uplink(""))).unwrap();
    site.kill();
    std::fs::write(site.config_path(), "[typo").unwrap();
    site.restart();
    write(&site, &site.connect().create_topic("t", 1, &[]), "a");
    centre.await_values(&site, "t", "a");
}

#[test]
fn an_uplink_to_the_node_itself_sends_nothing() {
    let site = Broker::builder().config("").start();
    write(&site, &site.connect().create_topic("t", 1, &[]), "once");
    site.reload_with(format!("[[uplink]]\nbootstrap = '{}'\ntopics = '*'", site.address()))
        .unwrap();
    let down = status_when(&site, |status| status.condition() == "down");
    assert!(down.last_error.unwrap().contains("is this node"));
    assert_eq!(values(&committed(&site, "t", 0)), "once");
}
