//! Reading and changing settings.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{
    alter_configs_request as whole, incremental_alter_configs_request as edit,
};

use crate::side::*;

// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
// Operations of IncrementalAlterConfigs.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

const RETENTION: &str = "retention.ms";
const POLICY: &str = "cleanup.policy";

fn describe(kind: i8, name: &StrBytes, keys: Option<&[&str]>) -> DescribeConfigsRequest {
    let keys = keys.map(|keys| keys.iter().map(|key| text(key)).collect());
    let resource =
        new!(DescribeConfigsResource, resource_type = kind, resource_name = name.clone());
    new!(DescribeConfigsRequest, resources = vec![with!(resource, configuration_keys = keys)])
}

pub fn describe_configs(s: &mut Side) {
    let name = s.topic("t", &[(RETENTION, "1000")]).name;
    let some = describe(TOPIC, &name, Some(&[RETENTION, POLICY, "no.such"]));
    s.ask("all", &describe(TOPIC, &name, None));
    s.ask("no keys", &describe(TOPIC, &name, Some(&[])));
    s.ask("some", &some);
    s.ask("synonyms", &with!(some, include_synonyms = true));
    s.ask("documentation", &with!(some, include_documentation = true));
    for (case, kind, name) in [
        ("missing topic", TOPIC, s.name("missing").0),
        ("bad name", TOPIC, s.name("a b").0),
        ("broker", BROKER, text("1")),
        ("all brokers", BROKER, text("")),
        ("other broker", BROKER, text("2")),
        ("broker by name", BROKER, text("one")),
        ("unknown kind", 99, text("1")),
    ] {
        s.ask(case, &describe(kind, &name, Some(&["num.partitions", "auto.create.topics.enable"])));
    }
}

/// Notes what a change left behind. Kafka shows it a little after it answers, but in order, so it
/// is there once a topic made later is.
fn note_settings(s: &mut Side, case: &str, name: &StrBytes) {
    s.topic(&format!("after-{}", case.replace(' ', "-")), &[]);
    let settings = s.setup.call(4, &describe(TOPIC, name, Some(&[RETENTION, POLICY])));
    s.note::<DescribeConfigsRequest>(&format!("after {case}"), &settings);
}

pub fn alter_configs(s: &mut Side) {
    let name = s.topic("t", &[(POLICY, "compact")]).name.0;
    let request = |kind, name: &StrBytes, settings: &[(&str, Option<&str>)]| {
        let one = |&(name, value): &(&str, Option<&str>)| {
            new!(whole::AlterableConfig, name = text(name), value = value.map(text))
        };
        let resource =
            new!(whole::AlterConfigsResource, resource_type = kind, resource_name = name.clone());
        let resources = vec![with!(resource, configs = settings.iter().map(one).collect())];
        new!(AlterConfigsRequest, resources = resources)
    };
    let good = (RETENTION, Some("1000"));
    let replace = request(TOPIC, &name, &[good]);
    for (case, request) in [
        ("dry run", with!(replace, validate_only = true)),
        ("setting twice", request(TOPIC, &name, &[good, good])),
        ("unknown setting", request(TOPIC, &name, &[("no.such", Some("1"))])),
        ("bad value", request(TOPIC, &name, &[(RETENTION, Some("soon"))])),
        ("null value", request(TOPIC, &name, &[(RETENTION, None)])),
        ("missing topic", request(TOPIC, &s.name("missing"), &[good])),
        ("unknown kind", request(99, &name, &[good])),
        ("other broker", request(BROKER, &text("2"), &[])),
    ] {
        s.ask(case, &request);
    }
    note_settings(s, "refusals", &name);
    s.ask("replace", &replace);
    note_settings(s, "replace", &name);
}

pub fn incremental_alter_configs(s: &mut Side) {
    let name = s.topic("t", &[]).name.0;
    let request = |kind, name: &StrBytes, edits: &[(i8, &str, Option<&str>)]| {
        let one = |&(operation, name, value): &(i8, &str, Option<&str>)| {
            let setting = new!(edit::AlterableConfig, name = text(name), value = value.map(text));
            with!(setting, config_operation = operation)
        };
        let resource =
            new!(edit::AlterConfigsResource, resource_type = kind, resource_name = name.clone());
        let resources = vec![with!(resource, configs = edits.iter().map(one).collect())];
        new!(IncrementalAlterConfigsRequest, resources = resources)
    };
    let good = (SET, RETENTION, Some("1000"));
    s.ask("dry run", &with!(request(TOPIC, &name, &[good]), validate_only = true));
    s.ask("setting twice", &request(TOPIC, &name, &[good, good]));
    s.ask("missing topic", &request(TOPIC, &s.name("missing"), &[good]));
    s.ask("unknown kind", &request(99, &name, &[good]));
    let broker = request(BROKER, &text("1"), &[(SET, "log.retention.ms", Some("1000"))]);
    s.ask("broker", &with!(broker, validate_only = true));
    for (case, edit) in [
        ("unknown setting", (SET, "no.such", Some("1"))),
        ("bad value", (SET, RETENTION, Some("-2"))),
        ("null value", (SET, RETENTION, None)),
        ("unknown operation", (9, RETENTION, Some("1"))),
        ("append to a number", (APPEND, RETENTION, Some("1"))),
        ("set", good),
        ("append", (APPEND, POLICY, Some("compact"))),
        ("append again", (APPEND, POLICY, Some("compact"))),
        ("subtract", (SUBTRACT, POLICY, Some("delete"))),
        ("delete", (DELETE, RETENTION, None)),
        ("delete unknown", (DELETE, "no.such", None)),
    ] {
        s.ask(case, &request(TOPIC, &name, &[edit]));
        note_settings(s, case, &name);
    }
}

pub fn list_config_resources(s: &mut Side) {
    s.topic("t", &[]);
    for kinds in [&[][..], &[TOPIC], &[BROKER], &[8], &[16], &[32], &[99]] {
        let request = new!(ListConfigResourcesRequest, resource_types = kinds.to_vec());
        s.ask_then(&format!("kinds {kinds:?}"), &request, |s, answer| {
            let is_ours = |name: &str| name == "1" || s.is_own()(name);
            answer.config_resources.retain(|resource| is_ours(&resource.resource_name));
        });
    }
}
