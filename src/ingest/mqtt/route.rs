//! Gives a message its Kafka topic and its key, by the rules in the config.

use std::borrow::Cow;
use std::sync::Arc;

use crate::broker::Principal;
use crate::catalog::check_name;
use crate::config::Config;
use crate::config::mqtt::{Part, Rule, Template};
use crate::door::Entrance;
use crate::ingest::Sender;

/// What decides for one client, as it stands now.
pub struct Routing {
    pub config: Arc<Config>,
    pub entrance: Arc<Entrance>,
    principal: Principal,
}

/// What a template can name.
struct Origin<'a> {
    topic: &'a str,
    client_id: &'a str,
    user: &'a str,
}

#[derive(Debug, PartialEq)]
pub struct Route<'a> {
    pub topic: Cow<'a, str>,
    pub key: Option<Cow<'a, str>>,
}

impl Routing {
    pub fn of(sender: &Sender) -> Routing {
        let (config, principal) = (sender.broker.config(), sender.caller.principal());
        Routing { config, entrance: sender.entrance(), principal }
    }

    pub fn route<'a>(&'a self, topic: &'a str, client_id: &'a str) -> Route<'a> {
        let user = match &self.principal {
            Principal::User(name) | Principal::Subject(name) => name,
            Principal::Anonymous | Principal::Stranger => "",
        };
        let default = self.entrance.listener.topic();
        Origin { topic, client_id, user }.route(&self.config.mqtt.rules, default)
    }
}

impl<'a> Origin<'a> {
    /// A rule that would give this message an illegal topic name does not apply to it.
    fn route(&self, rules: &'a [Rule], default: &'a str) -> Route<'a> {
        let apply = |rule: &'a Rule| {
            let topic = Some(self.fill(&rule.topic)).filter(|name| check_name(name).is_ok())?;
            Some(Route { topic, key: (!rule.key.parts.is_empty()).then(|| self.fill(&rule.key)) })
        };
        let mut matching = rules.iter().filter(|rule| rule.filter.matches(self.topic));
        matching
            .find_map(apply)
            .unwrap_or(Route { topic: default.into(), key: Some(self.topic.into()) })
    }

    fn fill(&self, template: &'a Template) -> Cow<'a, str> {
        let text = |part: &'a Part| match part {
            Part::Text(text) => text,
            Part::Topic => self.topic,
            Part::ClientId => self.client_id,
            Part::User => self.user,
            Part::Level(index) => self.topic.split('/').nth(*index).unwrap_or_default(),
        };
        match &template.parts[..] {
            [only] => text(only).into(),
            parts => String::from_iter(parts.iter().map(text)).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Overrides;

    #[test]
    fn the_first_rule_that_gives_a_legal_name_applies_and_otherwise_the_default() {
        let text = "mqtt.rule = [{ filter = 'a/+/#', topic = 'a.{2}', key = '{user}:{3}' },\
                    { filter = 'a/+', topic = 'rest', key = '' },\
                    { filter = 'b', topic = '{client_id}' }]";
        let config = Config::parse("f".as_ref(), text, &Overrides::default()).unwrap();
        for (topic, expected, key) in [
            ("a/x/y", "a.x", Some("ann:y")),
            ("a/x", "a.x", Some("ann:")),
            ("a/x y", "rest", None),
            ("a/x y/z", "mqtt", Some("a/x y/z")),
            ("b", "pump", Some("b")),
            ("$SYS", "mqtt", Some("$SYS")),
        ] {
            let route =
                Origin { topic, client_id: "pump", user: "ann" }.route(&config.mqtt.rules, "mqtt");
            assert_eq!(route, Route { topic: expected.into(), key: key.map(Into::into) });
        }
    }
}
