//! The `[mqtt]` table: limits on sessions, and the rules that give a message its topic and key.

use std::time::Duration;

use super::document::{Problem, Table, Value};
use super::quoted;
use super::topic::check_name;

const RULES_MAX: usize = 1000;
const RULE_KEYS: [&str; 3] = ["filter", "topic", "key"];
/// Each may stand for 64 KiB.
const PLACEHOLDERS_MAX: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Mqtt {
    /// Of those that outlast their connection.
    pub max_sessions: usize,
    /// The longest that one does.
    pub session_expiry: Duration,
    /// The first that matches applies.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub filter: Filter,
    pub topic: Template,
    /// An empty one gives no key.
    pub key: Template,
}

/// An MQTT topic filter.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter(String);

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    text: String,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Topic,
    ClientId,
    User,
    /// Of the MQTT topic, from 0.
    Level(usize),
}

impl Default for Mqtt {
    fn default() -> Mqtt {
        Mqtt {
            max_sessions: 100_000,
            session_expiry: Duration::from_hours(90 * 24),
            rules: Vec::new(),
        }
    }
}

impl Filter {
    fn parse(text: &str) -> Result<Filter, String> {
        let refuse = |cause| Err(format!("{} is no topic filter: {cause}", quoted(text)));
        let mut levels = text.split('/');
        if text.is_empty() || text.trim() != text {
            refuse("it is empty, or has a space at one end")
        } else if levels.clone().any(|level| level.len() > 1 && level.contains(['+', '#'])) {
            refuse("+ and # stand for whole levels, as in plant/+/temperature")
        } else if levels.clone().any(|level| level == "*") {
            refuse("the wildcards are + for one level and # for all further ones, and not *")
        } else if levels.any(|level| level == "#") && levels.next().is_some() {
            refuse("# must be the last level")
        } else {
            Ok(Filter(text.into()))
        }
    }

    pub fn matches(&self, topic: &str) -> bool {
        if topic.starts_with('$') && self.0.starts_with(['+', '#']) {
            return false;
        }
        let is_slash = |byte: &u8| *byte == b'/';
        let mut levels = topic.as_bytes().split(is_slash);
        for wanted in self.0.as_bytes().split(is_slash) {
            match (wanted, levels.next()) {
                (b"#", _) => return true,
                (b"+", Some(_)) => {}
                (_, level) if level == Some(wanted) => {}
                _ => return false,
            }
        }
        levels.next().is_none()
    }

    fn levels_max(&self) -> usize {
        if self.0.ends_with('#') { usize::MAX } else { self.0.split('/').count() }
    }
}

impl Template {
    fn parse(text: &str, filter: &Filter) -> Result<Template, String> {
        let mut pieces = text.split('{');
        let mut parts = vec![Part::Text(pieces.next().unwrap_or_default().into())];
        for piece in pieces {
            let unclosed = || format!("{} has a {{ without its }}", quoted(text));
            let (name, rest) = piece.split_once('}').ok_or_else(unclosed)?;
            parts.extend([Part::named(name, filter)?, Part::Text(rest.into())]);
        }
        if parts.len() > 2 * PLACEHOLDERS_MAX + 1 {
            return Err(format!("{} has over {PLACEHOLDERS_MAX} placeholders", quoted(text)));
        }
        parts.retain(|part| *part != Part::Text(String::new()));
        Ok(Template { text: text.into(), parts })
    }

    /// What a message fills in is checked when it comes.
    fn parse_topic(text: &str, filter: &Filter) -> Result<Template, String> {
        let template = Template::parse(text, filter)?;
        let own = String::from_iter(template.parts.iter().map(|part| match part {
            Part::Text(text) => text.as_str(),
            _ => "x",
        }));
        check_name(&own).map_err(|error| format!("{} is no Kafka topic: {error}", quoted(text)))?;
        Ok(template)
    }
}

impl Part {
    fn named(name: &str, filter: &Filter) -> Result<Part, String> {
        match (name.trim().to_ascii_lowercase().as_str(), name.trim().parse::<usize>()) {
            ("topic", _) => Ok(Part::Topic),
            ("client_id", _) => Ok(Part::ClientId),
            ("user", _) => Ok(Part::User),
            (_, Ok(level)) if (1..=filter.levels_max()).contains(&level) => {
                Ok(Part::Level(level - 1))
            }
            (_, Ok(level)) => {
                Err(format!("{} has no level {level}; they count from 1", quoted(&filter.0)))
            }
            _ => Err(format!(
                "{} is unknown; use {{topic}}, {{client_id}}, {{user}} or the number of a level, as in {{2}}",
                quoted(&format!("{{{name}}}"))
            )),
        }
    }
}

impl Rule {
    /// As an inline table.
    pub(super) fn shown(&self) -> String {
        let [filter, topic, key] = [&self.filter.0, &self.topic.text, &self.key.text]
            .map(|text| toml::Value::String(text.clone()));
        format!("{{ filter = {filter}, topic = {topic}, key = {key} }}")
    }
}

pub(super) fn read(table: &Table<'_>, mqtt: &mut Mqtt) -> Result<(), Problem> {
    table.set("max_sessions", &mut mqtt.max_sessions, |value| value.count(1..=10_000_000))?;
    table.set("session_expiry", &mut mqtt.session_expiry, |value| {
        value.duration(Duration::from_secs(1)..=Duration::from_hours(365 * 24))
    })?;
    table.set("rule", &mut mqtt.rules, |list| match list.elements() {
        rules if rules.len() > RULES_MAX => {
            Err(list.problem(format!("give at most {RULES_MAX} rules")))
        }
        rules => rules.into_iter().map(read_rule).collect(),
    })
}

fn read_rule(entry: Value<'_>) -> Result<Rule, Problem> {
    let table = entry.table_with("[[mqtt.rule]]", &RULE_KEYS)?;
    let required = |key, example| {
        let missing = format!("the key {key:?} is missing, such as {key} = {example:?}");
        table.get(key).ok_or_else(|| entry.problem(missing))
    };
    let filter = required("filter", "plant/+/temperature")?.read(Filter::parse)?;
    let topic = required("topic", "readings")?.read(|text| Template::parse_topic(text, &filter))?;
    let mut key = Template { text: "{topic}".into(), parts: vec![Part::Topic] };
    table.set("key", &mut key, |value| value.read(|text| Template::parse(text, &filter)))?;
    Ok(Rule { filter, topic, key })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::{Config, Overrides, keys};
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(Path::new("f"), text, &Overrides::default()).map_err(|e| e.to_string())
    }

    #[test]
    fn filters_match_as_the_standard_says() {
        for (filter, matched, unmatched) in [
            ("a/b/#", &["a/b", "a/b/", "a/b/c/d"][..], &["a", "a/bc", "A/b"][..]),
            ("a/+", &["a/b", "a/"], &["a", "a/b/c"]),
            ("+/+", &["/a", "a/b"], &["a", "$SYS/a"]),
            ("#", &["a", "/", "a/$b"], &["$SYS"]),
            ("$SYS/#", &["$SYS/a"], &["SYS/a"]),
        ] {
            let filter = Filter::parse(filter).unwrap();
            assert!(matched.iter().all(|topic| filter.matches(topic)), "{filter:?}");
            assert!(!unmatched.iter().any(|topic| filter.matches(topic)), "{filter:?}");
        }
    }

    #[test]
    fn rules_are_shown_as_a_file_that_gives_them_again() {
        let text = "[[mqtt.rule]]\r\nfilter = 'a/+/\"'\r\ntopic = 't.{2}'\r\n\r\n\
                    [[mqtt.rule]]\nfilter = '#'\ntopic = 'u'\nkey = '{ User }:{9}'\n";
        let config = parse(text).unwrap();
        assert_eq!(
            config.mqtt.rules[1].key.parts,
            [Part::User, Part::Text(":".into()), Part::Level(8)]
        );
        assert_eq!(parse(&keys::show(&config)).unwrap().mqtt, config.mqtt);
    }

    #[test]
    fn a_bad_rule_is_refused_with_its_line_and_cause() {
        for (lines, cause) in [
            ("topic = 't'", "\"filter\" is missing"),
            ("filter = 'a/b+'\ntopic = 't'", "line 2: filter: \"a/b+\" is no topic filter"),
            ("filter = '#/a'\ntopic = 't'", "# must be the last"),
            ("filter = 'a/*'\ntopic = 't'", "and not *"),
            ("filter = 'a'\ntopic = 'a/b'", "line 3: topic: \"a/b\" is no Kafka topic"),
            ("filter = 'a/+'\ntopic = 't'\nkey = '{3}'", "has no level 3"),
            ("filter = 'a'\ntopic = '{client}'", "\"{client}\" is unknown"),
            ("filter = 'a'\ntopic = '{1'", "without its }"),
            ("filtr = 'a'", "did you mean \"filter\"?"),
        ] {
            let error = parse(&format!("[[mqtt.rule]]\n{lines}\n")).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
