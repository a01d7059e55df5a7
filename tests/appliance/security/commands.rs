//! `weirlog user`, `weirlog acl` and `weirlog quota`.

use serde_json::json;

use super::*;

#[test]
fn a_password_file_gives_the_same_password_however_it_was_saved() {
    let site = Site::start("");
    let (password, log_in) = (&site.password, || outcome(&mut site.as_ann("topic list"), ""));
    for (before, after) in [("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n\r\n")] {
        site.files.write("saved", format!("{before}{password}{after}"));
        site.admin("user passwd ann --password-file saved").unwrap();
        log_in().unwrap();
    }
    let mut by_variable = site.client(Door::Sasl, "topic list --tls-ca ca.pem --user ann");
    assert_fails(outcome(&mut by_variable, ""), "no terminal to ask for the password");
    outcome(by_variable.env("WEIRLOG_PASSWORD", password), "").unwrap();

    site.files.write("saved", format!("{password} "));
    site.admin("user passwd ann --password-file saved --iterations 8192").unwrap();
    assert_fails(log_in(), "Invalid username or password");
    for (bytes, cause) in [
        (&b"\n"[..], "it is empty"),
        (b"one\ntwo\n", "more than one line"),
        (b"\xff\xfea\0b\0", "not UTF-8"),
        (&[b'x'; 1025], "longer than 1024 bytes"),
    ] {
        site.files.write("saved", bytes);
        assert_fails(site.admin("user add bob --password-file saved"), cause);
    }
    assert_fails(site.admin("user add bob --password-file absent"), "No such file");
    assert_fails(site.admin("user add bob --password secret"), "unexpected argument");
}

#[test]
fn users_are_added_listed_and_deleted_and_outlast_a_kill() {
    let mut site = Site::start("[security]\nsuper_users = [\"root\"]");
    site.admin("user add User:root --password-file password").unwrap();
    assert_fails(site.admin("user add ann --password-file password"), "exists");
    assert_fails(site.admin("user passwd bob --password-file password"), "there is no user");
    assert_fails(site.admin("user add * --password-file password"), "every user");
    assert_fails(site.admin("user delete ann"), "pass --yes");
    site.admin("acl add ann --operation read --topic t").unwrap();
    assert_eq!(site.json("user delete ann -y"), json!({"deleted": "ann", "acls_left": 1}));
    assert_fails(outcome(&mut site.as_ann("topic list"), ""), "Invalid username or password");

    site.broker.kill();
    site.broker.restart();
    let mechanisms = ["SCRAM-SHA-256", "SCRAM-SHA-512"];
    let root = json!({"name": "root", "mechanisms": mechanisms, "is_super": true});
    assert_eq!(site.json("user list"), json!([root]));
    assert!(site.admin("user list").unwrap().contains("root  SCRAM-SHA-256, SCRAM-SHA-512  yes"));
}

/// Each as its operation, kind of resource and name.
fn rights(acls: &Value) -> Vec<String> {
    let words = |acl: &Value| {
        ["operation", "resource", "name"].map(|key| acl[key].as_str().unwrap().to_owned())
    };
    let mut all = Vec::from_iter(acls.as_array().unwrap().iter().map(|acl| words(acl).join(" ")));
    all.sort();
    all
}

#[test]
fn the_shorthands_give_what_a_producer_and_a_consumer_need() {
    let site = Site::start("");
    let produce = || outcome(&mut site.as_ann("produce plant.a"), "1\n");
    let consume = || outcome(&mut site.as_ann("consume plant.a -g g -n 1"), "");
    assert_fails(produce(), "TopicAuthorizationFailed");
    let added = site.json("acl add ann --producer --topic plant. --prefix");
    assert_eq!(
        rights(&added),
        ["create topic plant.", "describe topic plant.", "write topic plant."]
    );
    produce().unwrap();
    assert_fails(consume(), "AuthorizationFailed");
    let added = site.json("acl add User:ann --consumer --topic plant.a --group g");
    assert_eq!(rights(&added), ["describe topic plant.a", "read group g", "read topic plant.a"]);
    assert_eq!(consume().unwrap(), "1\n");

    let denial = "* --deny --operation WRITE --topic * --host 127.0.0.1";
    site.admin(&format!("acl add {denial}")).unwrap();
    assert_eq!(site.json(&format!("acl add {denial}")), json!([]));
    // Who may write to no topic gets no producer id.
    assert_fails(produce(), "ClusterAuthorizationFailed");
    assert_eq!(rights(&site.json("acl list ann --topic plant.b")).len(), 4);
    assert_eq!(rights(&site.json("acl list bob")), ["write topic *"]);
    site.admin(&format!("acl remove {denial}")).unwrap();
    produce().unwrap();

    assert_fails(site.admin("acl remove ann --producer --topic plant."), "no ACL matches");
    assert_fails(site.admin("acl remove ann"), "remove 6 ACL(s)");
    assert_eq!(rights(&site.json("acl remove ann --group g -y")), ["read group g"]);
    site.admin("acl remove ann -y").unwrap();
    assert_eq!(site.json("acl list"), json!([]));
}

#[test]
fn a_rule_that_could_never_match_is_refused_with_all_beside_it() {
    let site = Site::start("");
    for (words, cause) in [
        ("--topic t", "pass --producer"),
        ("--operation read", "pass --topic"),
        ("--operation reed --topic t", "expected all, read"),
        ("--operation write --group g", "write is no operation on a group"),
        ("--producer --topic t --group g", "no operation is given for --group"),
        ("--operation read --topic plant.*", "--prefix takes"),
        ("--operation read --topic t --host 10.0.0.1,gateway", "a host is an IP address"),
        (&format!("--operation read --topic {}", "t".repeat(70_000)), "ask for less"),
    ] {
        assert_fails(site.admin(&format!("acl add ann {words}")), cause);
    }
    assert_eq!(site.json("acl list"), json!([]));
}

#[test]
fn each_rate_of_a_quota_is_set_and_removed_alone() {
    let site = Site::start("");
    let ann = |produce: Value, consume: Value| json!({"user": "ann", "client_id": null, "produce": produce, "consume": consume});
    site.admin("quota set --user ann --produce 1MB/s").unwrap();
    let both = site.json("quota set --user ann --consume 2KiB");
    assert_eq!(both, json!([ann(1_000_000.into(), 2048.into())]));
    let one = site.json("quota remove --user ann --produce");
    assert_eq!(one, json!([ann(Value::Null, 2048.into())]));
    site.admin("quota set --user * --client-id plc --produce 5mb").unwrap();
    site.admin("quota remove --user ann").unwrap();
    let listed = site.admin("quota list").unwrap();
    let cells = Vec::from_iter(listed.split_whitespace().skip(5));
    assert_eq!(cells, ["*", "plc", "5.0", "MB/s", "-"]);
    assert_fails(site.admin("quota remove --user ann"), "has no such quota");
    assert_fails(site.admin("quota set --user ann --produce 0"), "above zero");
    assert_fails(site.admin("quota set --produce 1MB"), "required");
}
