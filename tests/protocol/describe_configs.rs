//! DescribeConfigs and ListConfigResources.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::{DescribeConfigsRequest, ListConfigResourcesRequest};

use crate::peer::*;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
pub const GROUP: i8 = 32;

const FROM_TOPIC: i8 = 1;
const FROM_BROKER: i8 = 4;
const FROM_DEFAULT: i8 = 5;

fn resource(resource_type: i8, name: &str) -> DescribeConfigsResource {
    DescribeConfigsResource::default()
        .with_resource_type(resource_type)
        .with_resource_name(text(name))
        .with_configuration_keys(None)
}

fn request(resources: Vec<DescribeConfigsResource>) -> DescribeConfigsRequest {
    DescribeConfigsRequest::default().with_resources(resources).with_include_synonyms(true)
}

impl Connection {
    pub fn settings(&mut self, resource_type: i8, name: &str) -> DescribeConfigsResult {
        self.call(4, &request(vec![resource(resource_type, name)])).results.remove(0)
    }

    /// What a topic was given, as `a=1;b=2` in name order.
    pub fn own_settings(&mut self, topic: &Topic) -> String {
        let all = self.settings(TOPIC, &topic.name).configs;
        let own = all.iter().filter(|setting| setting.config_source == FROM_TOPIC);
        let mut own = Vec::from_iter(own.map(|one| format!("{}={}", one.name, value(one))));
        own.sort();
        own.join(";")
    }
}

#[track_caller]
fn find<'a>(result: &'a DescribeConfigsResult, name: &str) -> &'a DescribeConfigsResourceResult {
    result.configs.iter().find(|setting| setting.name.as_str() == name).expect(name)
}

fn value(setting: &DescribeConfigsResourceResult) -> &str {
    setting.value.as_deref().unwrap()
}

fn synonyms(setting: &DescribeConfigsResourceResult) -> Vec<(&str, &str, i8)> {
    let all = setting.synonyms.iter();
    all.map(|one| (one.name.as_str(), one.value.as_deref().unwrap(), one.source)).collect()
}

#[test]
fn a_topic_shows_every_setting_with_its_source_type_and_synonyms() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("max.message.bytes", " +0500"), ("segment.ms", "9000")]);
    for version in versions::<DescribeConfigsRequest>() {
        let asked = request(vec![resource(TOPIC, &topic.name)]);
        let result = c.call(version, &asked.with_include_documentation(version >= 3));
        let result = &result.results[0];
        assert_eq!((error(result.error_code), result.configs.len()), (None, 37), "v{version}");
        for (name, expected, source, value_type) in [
            ("max.message.bytes", "500", FROM_TOPIC, 3),
            ("segment.ms", "9000", FROM_TOPIC, 5),
            ("cleanup.policy", "delete", FROM_DEFAULT, 7),
            ("compression.type", "producer", FROM_DEFAULT, 2),
            ("min.cleanable.dirty.ratio", "0.5", FROM_DEFAULT, 6),
            ("preallocate", "false", FROM_DEFAULT, 1),
        ] {
            let setting = find(result, name);
            assert_eq!((value(setting), setting.config_source), (expected, source), "{name}");
            assert!(!setting.read_only && !setting.is_sensitive, "{name}");
            if version >= 3 {
                assert_eq!(setting.config_type, value_type, "{name}");
                assert!(!setting.documentation.as_ref().unwrap().is_empty(), "{name}");
            }
        }
        assert_eq!(
            synonyms(find(result, "max.message.bytes")),
            [
                ("max.message.bytes", "500", FROM_TOPIC),
                ("message.max.bytes", "1048588", FROM_DEFAULT)
            ]
        );
        assert_eq!(synonyms(find(result, "retention.ms")), []);
    }
}

#[test]
fn only_what_was_asked_for_comes_back() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut ask = |keys: &[&str]| {
        let keys = Some(keys.iter().map(|key| text(key)).collect());
        let asked = request(vec![resource(TOPIC, &topic.name).with_configuration_keys(keys)]);
        c.call(4, &asked.with_include_synonyms(false)).results.remove(0).configs
    };
    let [only] = &ask(&["cleanup.policy", "no.such.setting", "cleanup.policy"])[..] else {
        panic!("one setting is known")
    };
    assert_eq!((value(only), only.synonyms.len(), &only.documentation), ("delete", 0, &None));
    assert_eq!(ask(&[]).len(), 37);
}

#[test]
fn each_resource_has_its_own_error() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(1), peer.name());
    let cases = [
        (TOPIC, missing.as_str(), Some(UnknownTopicOrPartition)),
        (TOPIC, "a b", Some(InvalidTopicException)),
        (TOPIC, "", Some(InvalidTopicException)),
        (TOPIC, &topic.name, None),
        (BROKER, "2", Some(InvalidRequest)),
        (BROKER, "one", Some(InvalidRequest)),
        (BROKER, "", None),
        (GROUP, "", Some(InvalidRequest)),
    ];
    let asked = request(cases.iter().map(|&(kind, name, _)| resource(kind, name)).collect());
    for version in versions::<DescribeConfigsRequest>() {
        let results = c.call(version, &asked).results;
        let answers = results
            .iter()
            .map(|one| (one.resource_type, one.resource_name.as_str(), error(one.error_code)));
        assert_eq!(answers.collect::<Vec<_>>(), cases, "v{version}");
    }
}

#[test]
fn the_broker_and_groups_show_their_settings_under_kafkas_names() {
    let (peer, mut c) = Peer::start();
    let broker = c.settings(BROKER, "1");
    for (name, expected) in [
        ("node.id", "1"),
        ("num.partitions", "1"),
        ("message.max.bytes", "1048588"),
        ("log.cleanup.policy", "delete"),
        ("group.max.session.timeout.ms", "1800000"),
        ("connections.max.idle.ms", "600000"),
        ("connections.max.reauth.ms", "0"),
    ] {
        assert_eq!(value(find(&broker, name)), expected, "{name}");
    }
    let group = c.settings(GROUP, &peer.name());
    assert_eq!(value(find(&group, "consumer.session.timeout.ms")), "45000");
}

#[test]
fn the_config_file_shows_as_the_static_source() {
    let config = "topic_defaults.retention = '1h'\ngroups.session_timeout = '9s'";
    let Some(broker) = own_broker(config) else { return };
    let mut c = broker.connect();
    c.create_topic("t", 1, &[]);
    let (topic, node) = (c.settings(TOPIC, "t"), c.settings(BROKER, "1"));
    assert_eq!(
        synonyms(find(&topic, "retention.ms")),
        [("log.retention.ms", "3600000", FROM_BROKER)]
    );
    let name = "group.consumer.session.timeout.ms";
    assert_eq!(
        synonyms(find(&node, name)),
        [(name, "9000", FROM_BROKER), (name, "45000", FROM_DEFAULT)]
    );
    assert_eq!(value(find(&node, "log.dirs")), broker.data_dir().to_str().unwrap());
    let advertised = format!("PLAINTEXT://{}", broker.address());
    assert_eq!(value(find(&node, "advertised.listeners")), advertised);
    assert!(node.configs.iter().all(|setting| setting.read_only));
}

#[test]
fn a_reply_is_bounded_whatever_the_request_names() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    assert_eq!(c.call(4, &request(vec![resource(BROKER, "1"); 50_000])).results.len(), 1);
    let groups = (0..20_001).map(|group| resource(GROUP, &group.to_string())).collect();
    let results = c.call(4, &request(groups)).results;
    let errors = [19_999, 20_000].map(|place| error(results[place].error_code));
    assert_eq!(errors, [None, Some(PolicyViolation)]);
}

#[test]
fn resources_are_listed_by_type() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut list = |version, types: &[i8]| {
        let asked = ListConfigResourcesRequest::default().with_resource_types(types.to_vec());
        let response = c.call(version, &asked);
        let has = |kind, name: &str| {
            let mut all = response.config_resources.iter();
            all.any(|one| one.resource_type == kind && one.resource_name.as_str() == name)
        };
        (error(response.error_code), has(TOPIC, &topic.name), has(BROKER, "1"))
    };
    assert_eq!(list(1, &[]), (None, true, true));
    assert_eq!(list(1, &[TOPIC]), (None, true, false));
    assert_eq!(list(1, &[BROKER, GROUP]), (None, false, true));
    assert_eq!(list(1, &[TOPIC, 3]), (Some(UnsupportedVersion), false, false));
    assert_eq!(c.call(0, &ListConfigResourcesRequest::default()).config_resources, []);
}

#[test]
fn our_own_settings_are_read_only_so_that_mirror_maker_leaves_them_behind() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    c.create_topic("t", 1, &[("weirlog.copies", "1"), ("retention.ms", "1000")]);
    let resource =
        DescribeConfigsResource::default().with_resource_type(2).with_resource_name(text("t"));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let settings = c.call(4, &request).results.remove(0).configs;
    let read_only = settings.iter().filter(|one| one.read_only).map(|one| one.name.as_str());
    assert_eq!(Vec::from_iter(read_only), ["weirlog.copies"]);
}
