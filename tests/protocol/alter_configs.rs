//! AlterConfigs and IncrementalAlterConfigs.

use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, IncrementalAlterConfigsRequest, ListConfigResourcesRequest,
    alter_configs_request as whole,
};

use crate::describe_configs::{BROKER, GROUP, TOPIC};
use crate::peer::*;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

const SESSION: &str = "consumer.session.timeout.ms";
const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";

type Edit<'a> = (i8, &'a str, Option<&'a str>);

fn set<'a>(name: &'a str, value: &'a str) -> Edit<'a> {
    (SET, name, Some(value))
}

fn resource(resource_type: i8, name: &str, edits: &[Edit]) -> AlterConfigsResource {
    let config = |&(operation, name, value): &Edit| {
        let config = AlterableConfig::default().with_config_operation(operation);
        config.with_name(text(name)).with_value(value.map(text))
    };
    AlterConfigsResource::default()
        .with_resource_type(resource_type)
        .with_resource_name(text(name))
        .with_configs(edits.iter().map(config).collect())
}

fn edit_request(resources: Vec<AlterConfigsResource>) -> IncrementalAlterConfigsRequest {
    IncrementalAlterConfigsRequest::default().with_resources(resources)
}

fn replace_request(topic: &Topic, settings: &[(&str, Option<&str>)]) -> AlterConfigsRequest {
    let config = |&(name, value): &(&str, Option<&str>)| {
        whole::AlterableConfig::default().with_name(text(name)).with_value(value.map(text))
    };
    let resource = whole::AlterConfigsResource::default()
        .with_resource_type(TOPIC)
        .with_resource_name(topic.name.0.clone())
        .with_configs(settings.iter().map(config).collect());
    AlterConfigsRequest::default().with_resources(vec![resource])
}

impl Connection {
    /// The error and its message.
    fn try_edit(&mut self, resource: AlterConfigsResource) -> (Option<ResponseError>, String) {
        let response = self.call(1, &edit_request(vec![resource])).responses.remove(0);
        (error(response.error_code), response.error_message.unwrap_or_default().to_string())
    }

    #[track_caller]
    fn edit(&mut self, topic: &Topic, edits: &[Edit]) {
        assert_eq!(self.try_edit(resource(TOPIC, &topic.name, edits)), (None, String::new()));
    }

    #[track_caller]
    pub fn set_for_topic(&mut self, topic: &Topic, name: &str, value: &str) {
        self.edit(topic, &[set(name, value)]);
    }

    #[track_caller]
    pub fn set_for_group(&mut self, group: &str, name: &str, value: &str) {
        assert_eq!(self.try_edit(resource(GROUP, group, &[set(name, value)])).0, None);
    }

    /// What clients have given to a group or the broker, each as `name=value from source`.
    fn given(&mut self, kind: i8, name: &str) -> Vec<String> {
        let all = self.settings(kind, name).configs.into_iter();
        let given = all.filter(|one| matches!(one.config_source, 2 | 3 | 8) && !one.read_only);
        given
            .map(|one| format!("{}={} from {}", one.name, one.value.unwrap(), one.config_source))
            .collect()
    }

    /// Kafka's settings lag behind its reply to a change.
    #[track_caller]
    fn await_settings(&mut self, topic: &Topic, expected: &str) {
        wait_for(|| self.own_settings(topic) == expected);
    }
}

#[test]
fn edits_change_only_the_settings_that_they_name() {
    let (peer, mut c) = Peer::start();
    for version in versions::<IncrementalAlterConfigsRequest>() {
        let topic = peer.topic_with(1, &[("segment.ms", "9")]);
        for (edit, expected) in [
            (set("retention.ms", "5"), "retention.ms=5;segment.ms=9"),
            ((DELETE, "segment.ms", None), "retention.ms=5"),
            ((DELETE, "no.such.setting", None), "retention.ms=5"),
            ((DELETE, "retention.ms", Some("ignored")), ""),
            ((APPEND, "cleanup.policy", Some("compact")), "cleanup.policy=delete,compact"),
            ((SUBTRACT, "cleanup.policy", Some("delete,other")), "cleanup.policy=compact"),
            ((APPEND, "cleanup.policy", Some("delete,compact")), "cleanup.policy=compact,delete"),
            ((SUBTRACT, "cleanup.policy", Some("compact,delete")), "cleanup.policy="),
        ] {
            let asked = edit_request(vec![resource(TOPIC, &topic.name, &[edit])]);
            let answer = c.call(version, &asked).responses.remove(0);
            assert_eq!((error(answer.error_code), answer.error_message), (None, None), "{edit:?}");
            assert_eq!((answer.resource_type, &answer.resource_name), (TOPIC, &topic.name.0));
            c.await_settings(&topic, expected);
        }
    }
}

#[test]
fn the_older_api_replaces_all_settings() {
    let (peer, mut c) = Peer::start();
    for version in versions::<AlterConfigsRequest>() {
        let topic = peer.topic_with(1, &[("segment.ms", "9")]);
        for (settings, expected_error, expected) in [
            (&[("retention.ms", Some("5"))][..], None, "retention.ms=5"),
            (&[("segment.ms", Some("0"))], Some(InvalidConfig), "retention.ms=5"),
            (&[("segment.ms", None)], Some(InvalidRequest), "retention.ms=5"),
            (&[], None, ""),
        ] {
            let answer = c.call(version, &replace_request(&topic, settings)).responses.remove(0);
            assert_eq!(error(answer.error_code), expected_error, "v{version}: {settings:?}");
            c.await_settings(&topic, expected);
        }
    }
}

#[test]
fn validation_checks_and_changes_nothing() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("segment.ms", "9")]);
    for (value, expected) in [("5", None), ("soon", Some(InvalidConfig))] {
        let edit = edit_request(vec![resource(TOPIC, &topic.name, &[set("retention.ms", value)])]);
        let edited = c.call(1, &edit.with_validate_only(true)).responses[0].error_code;
        let replace = replace_request(&topic, &[("retention.ms", Some(value))]);
        let replaced = c.call(2, &replace.with_validate_only(true)).responses[0].error_code;
        assert_eq!([edited, replaced].map(error), [expected; 2]);
    }
    c.edit(&topic, &[set("flush.ms", "1")]);
    c.await_settings(&topic, "flush.ms=1;segment.ms=9");
}

#[test]
fn one_bad_edit_refuses_all_of_its_topic_and_names_the_setting() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("max.compaction.lag.ms", "10")]);
    for (edit, expected) in [
        (set("no.such.setting", "1"), InvalidConfig),
        (set("retention.ms", "-2"), InvalidConfig),
        (set("min.compaction.lag.ms", "11"), InvalidConfig),
        ((APPEND, "cleanup.policy", Some("shred")), InvalidConfig),
        ((APPEND, "cleanup.policy", Some("")), InvalidConfig),
        ((APPEND, "retention.ms", Some("1")), InvalidConfig),
        ((SUBTRACT, "no.such.setting", Some("1")), InvalidConfig),
        ((SET, "retention.ms", None), InvalidRequest),
    ] {
        let (error, message) =
            c.try_edit(resource(TOPIC, &topic.name, &[set("segment.ms", "9"), edit]));
        assert!(error == Some(expected) && message.contains(edit.1), "{error:?}: {message}");
    }
    let twice = [set("segment.ms", "9"), (DELETE, "segment.ms", None)];
    assert_eq!(c.try_edit(resource(TOPIC, &topic.name, &twice)).0, Some(InvalidRequest));
    c.edit(&topic, &[set("flush.ms", "1")]);
    c.await_settings(&topic, "flush.ms=1;max.compaction.lag.ms=10");
}

#[test]
fn each_resource_has_its_own_error() {
    let (peer, mut c) = Peer::start();
    let (good, repeated, missing) = (peer.topic(1), peer.topic(1), peer.name());
    let cases = [
        (TOPIC, missing.as_str(), Some(UnknownTopicOrPartition)),
        (TOPIC, &repeated.name, Some(InvalidRequest)),
        (TOPIC, "a b", Some(InvalidTopicException)),
        (TOPIC, &good.name, None),
        (TOPIC, "", Some(InvalidRequest)),
        (TOPIC, &repeated.name, Some(InvalidRequest)),
        (BROKER, "2", Some(InvalidRequest)),
        (3, "x", Some(InvalidRequest)),
    ];
    let asked = cases.iter().map(|&(kind, name, _)| resource(kind, name, &[set("flush.ms", "1")]));
    let responses = c.call(1, &edit_request(asked.collect())).responses;
    let answers = responses
        .iter()
        .map(|one| (one.resource_type, one.resource_name.as_str(), error(one.error_code)));
    assert_eq!(answers.collect::<Vec<_>>(), cases);
    c.await_settings(&good, "flush.ms=1");
    assert_eq!(c.own_settings(&repeated), "");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    for edit in [
        set("preallocate", "true"),
        set("local.retention.ms", "1000"),
        set("file.delete.delay.ms", "86400000"),
        (APPEND, "leader.replication.throttled.replicas", Some("0:1")),
    ] {
        let (error, message) = c.try_edit(resource(TOPIC, "t", &[edit]));
        assert!(error == Some(InvalidConfig) && message.starts_with(edit.1), "{message}");
    }
    assert_eq!(
        c.try_edit(resource(TOPIC, "t", &[(9, "flush.ms", Some("1"))])).0,
        Some(InvalidRequest)
    );
    assert_eq!(c.own_settings(&topic), "");
}

#[test]
fn a_change_that_cannot_be_honoured_is_refused_with_the_key_of_the_file() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    for (kind, name, setting, expected, advice) in [
        (BROKER, "1", "log.retention.ms", InvalidRequest, "topic_defaults.retention"),
        (BROKER, "", "max.connections", InvalidRequest, "limits.connections"),
        (BROKER, "1", "offsets.retention.minutes", InvalidRequest, "groups.offsets_retention"),
        (BROKER, "1", "log.cleaner.threads", InvalidRequest, "no broker setting"),
        (GROUP, "g", "share.auto.offset.reset", InvalidConfig, "no group setting"),
    ] {
        let (error, message) = c.try_edit(resource(kind, name, &[set(setting, "50000")]));
        assert_eq!(error, Some(expected), "{setting}");
        assert!(message.contains(setting) && message.contains(advice), "{message}");
    }
}

#[test]
fn a_group_is_listed_and_described_while_it_has_settings() {
    let (peer, mut c) = Peer::start();
    let group = peer.name();
    let is_listed = |c: &mut Connection| {
        let request = ListConfigResourcesRequest::default().with_resource_types(vec![GROUP]);
        c.call(1, &request).config_resources.iter().any(|one| one.resource_name.as_str() == group)
    };
    let dry_run = edit_request(vec![resource(GROUP, &group, &[set(HEARTBEAT, "7000")])]);
    assert_eq!(c.call(1, &dry_run.with_validate_only(true)).responses[0].error_code, 0);
    c.set_for_group(&group, SESSION, "50000");
    wait_for(|| c.given(GROUP, &group) == [format!("{SESSION}=50000 from 8")] && is_listed(&mut c));
    assert_eq!(c.try_edit(resource(GROUP, &group, &[(DELETE, SESSION, None)])).0, None);
    wait_for(|| c.given(GROUP, &group).is_empty() && !is_listed(&mut c));
}

#[test]
fn a_bad_setting_of_a_group_or_the_broker_changes_nothing() {
    let Some(broker) = own_broker("groups.max = 2") else { return };
    let (mut c, long) = (broker.connect(), "g".repeat(32_768));
    c.set_for_group("one", SESSION, "50000");
    let good = set(HEARTBEAT, "9000");
    for (kind, name, edits, cause) in [
        (GROUP, "g", &[good, set(SESSION, "5999")][..], "from 6000 to 1800000"),
        (GROUP, "g", &[good, set(SESSION, "soon")], "from 6000 to 1800000"),
        (GROUP, "g", &[good, set(SESSION, "9000")], "must be greater"),
        (GROUP, "g", &[set(HEARTBEAT, "45000")], "must be greater"),
        (GROUP, "g", &[set(HEARTBEAT, "99")], "from 100"),
        (GROUP, "g", &[(APPEND, SESSION, Some("9000"))], "not a list"),
        (GROUP, &long, &[good], "at most 32767"),
        (BROKER, "1", &[set("background.threads", "0")], "from 1 to"),
    ] {
        let (error, message) = c.try_edit(resource(kind, name, edits));
        assert!(error == Some(InvalidConfig) && message.contains(cause), "{edits:?}: {message}");
        assert_eq!(c.given(kind, name), [""; 0]);
    }
    let two_more = ["two", "three"].map(|group| resource(GROUP, group, &[good]));
    let outcomes = c.call(1, &edit_request(two_more.into())).responses;
    assert_eq!([0, 1].map(|at| error(outcomes[at].error_code)), [None, Some(InvalidConfig)]);
    c.set_for_group("one", SESSION, "60000");
}

#[test]
fn settings_of_groups_and_hints_to_the_broker_outlive_kills_and_snapshots() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let both = [set("background.threads", "9"), set("num.replica.fetchers", "2")];
    assert_eq!(c.try_edit(resource(BROKER, "", &both)).0, None);
    assert_eq!(c.try_edit(resource(BROKER, "1", &[set("background.threads", "8")])).0, None);
    c.set_for_group("g", SESSION, "50000");
    // The second round has enough changes for the state log to be replaced by a snapshot.
    for changes in [0, 80] {
        for ms in 10_000..10_000 + changes {
            c.set_for_group(&"g".repeat(30_000), SESSION, &ms.to_string());
        }
        broker.kill();
        broker.restart();
        c = broker.connect();
        assert_eq!(c.given(GROUP, "g"), [format!("{SESSION}=50000 from 8")]);
        let hints = ["background.threads=8 from 2", "num.replica.fetchers=2 from 3"];
        assert_eq!(c.given(BROKER, "1"), hints);
    }
    let nothing = whole::AlterConfigsResource::default().with_resource_type(BROKER);
    c.call(2, &AlterConfigsRequest::default().with_resources(vec![nothing]));
    assert_eq!(c.given(BROKER, "1"), ["background.threads=8 from 2"]);
}

#[test]
fn a_change_is_in_effect_on_every_shard_once_it_is_answered() {
    let Some(broker) = own_broker("") else { return };
    let (mut c, mut other) = (broker.connect(), broker.connect());
    let topic = c.create_topic("t", 2, &[]);
    for (edit, expected) in [
        (set("max.message.bytes", "200"), Some(MessageTooLarge)),
        ((DELETE, "max.message.bytes", None), None),
        ((APPEND, "cleanup.policy", Some("compact")), Some(InvalidRecord)),
        ((SUBTRACT, "cleanup.policy", Some("compact")), None),
    ] {
        c.edit(&topic, &[edit]);
        for (connection, partition) in [(&mut other, 0), (&mut c, 1)] {
            let produced = connection.try_produce(&topic, partition, batch(&["x".repeat(200)]));
            assert_eq!(error(produced.error_code), expected, "{edit:?}");
        }
    }
}

#[test]
fn changes_outlive_kills_and_stops_but_not_their_topic() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[("segment.ms", "9")]);
    c.edit(&topic, &[(DELETE, "segment.ms", None)]);
    for (round, stop) in [Broker::kill, Broker::stop, Broker::kill].into_iter().enumerate() {
        // Enough changes for the state log to be replaced by a snapshot.
        let padded = format!("{}{}", " ".repeat(30_000), 100 + round);
        for _ in 0..round * 40 {
            c.edit(&topic, &[set("max.message.bytes", &padded)]);
        }
        c.edit(&topic, &[set("max.message.bytes", &(200 + round).to_string())]);
        stop(&mut broker);
        broker.restart();
        c = broker.connect();
        assert_eq!(c.own_settings(&topic), format!("max.message.bytes={}", 200 + round));
        let large = c.try_produce(&topic, 0, batch(&["x".repeat(200)]));
        assert_eq!(error(large.error_code), Some(MessageTooLarge));
    }
    c.delete_topic(&topic);
    let again = c.create_topic("t", 1, &[]);
    assert_eq!(c.own_settings(&again), "");
}
