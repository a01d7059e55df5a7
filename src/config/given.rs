//! The settings that clients have given to a group or to the broker. The catalog stores them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::shown::{Layer, Shown, Source, ValueType};
use super::topic::Edit;
use super::{Groups, quoted};

pub const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";
pub const SESSION: &str = "consumer.session.timeout.ms";

/// No group may have its members call more often than they do in a rebalance.
const HEARTBEAT_MS_MIN: i64 = 100;
/// As in every request about groups.
const GROUP_NAME_BYTES_MAX: usize = 32_767;
const INT_MAX: i64 = i32::MAX as i64;

/// Settings of the broker that tune what only Kafka has, and promise a client nothing.
const HINTS: [(&str, ValueType, RangeInclusive<i64>); 4] = [
    ("background.threads", ValueType::Int, 1..=INT_MAX),
    ("num.recovery.threads.per.data.dir", ValueType::Int, 1..=INT_MAX),
    ("num.replica.fetchers", ValueType::Int, 1..=INT_MAX),
    ("sasl.kerberos.min.time.before.relogin", ValueType::Long, 0..=i64::MAX),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Broker,
    /// The broker's own settings win over these.
    AllBrokers,
    Group(Arc<str>),
}

pub type Values = BTreeMap<String, i64>;

/// What a request asks for one owner.
pub struct Amendment {
    pub owner: Owner,
    /// All that the edits do not set is dropped.
    pub replace: bool,
    pub edits: Vec<(String, Edit)>,
}

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Given {
    broker: Arc<Values>,
    all_brokers: Arc<Values>,
    groups: imbl::OrdMap<Arc<str>, Arc<Values>>,
}

impl Owner {
    pub fn takes(&self, name: &str) -> bool {
        match self {
            Owner::Group(_) => name == HEARTBEAT || name == SESSION,
            _ => HINTS.iter().any(|hint| hint.0 == name),
        }
    }
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Owner::Group(name) => write!(f, "group {}", quoted(name)),
            _ => f.write_str("the broker"),
        }
    }
}

impl Given {
    /// These are now all that `owner` has.
    pub fn set(&mut self, owner: &Owner, values: Values) {
        match owner {
            Owner::Broker => self.broker = values.into(),
            Owner::AllBrokers => self.all_brokers = values.into(),
            Owner::Group(name) if values.is_empty() => drop(self.groups.remove(name)),
            Owner::Group(name) => drop(self.groups.insert(name.clone(), values.into())),
        }
    }

    pub fn of(&self, owner: &Owner) -> Values {
        match owner {
            Owner::Broker => Values::clone(&self.broker),
            Owner::AllBrokers => Values::clone(&self.all_brokers),
            Owner::Group(name) => self.groups.get(name).map(|v| (**v).clone()).unwrap_or_default(),
        }
    }

    /// Those that have been given anything.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let brokers = [Owner::Broker, Owner::AllBrokers].into_iter();
        let brokers = brokers.filter(|owner| !self.of(owner).is_empty());
        brokers.chain(self.groups.keys().cloned().map(Owner::Group))
    }

    /// The settings that hold for one group.
    pub fn for_group(&self, name: &str, usual: &Groups) -> Groups {
        let Some(values) = self.groups.get(name) else { return usual.clone() };
        let mut own = overlay(values, usual);
        // The config file may have changed since the two were checked together.
        if own.heartbeat_interval >= own.session_timeout {
            own.heartbeat_interval = own.session_timeout / 3;
        }
        own
    }

    /// What the owner would have after the amendment, or why it is refused.
    pub fn amended(&self, amendment: &Amendment, usual: &Groups) -> Result<Values, String> {
        let Amendment { owner, replace, edits } = amendment;
        let mut values = if *replace { Values::new() } else { self.of(owner) };
        for (name, edit) in edits {
            match edit {
                Edit::Delete => values.remove(name),
                Edit::Set(text) => values.insert(name.clone(), read(name, text, usual)?),
                _ => return Err(format!("{} is not a list", quoted(name))),
            };
        }
        match owner {
            Owner::Group(name) if !values.is_empty() => self.check_group(name, &values, usual)?,
            _ => {}
        }
        Ok(values)
    }

    fn check_group(&self, name: &str, values: &Values, usual: &Groups) -> Result<(), String> {
        let own = overlay(values, usual);
        if own.heartbeat_interval >= own.session_timeout {
            Err(format!("{SESSION} must be greater than {HEARTBEAT}"))
        } else if name.len() > GROUP_NAME_BYTES_MAX {
            Err(format!("a group's name has at most {GROUP_NAME_BYTES_MAX} bytes"))
        } else if self.groups.len() >= usual.max && !self.groups.contains_key(name) {
            Err(format!("as many groups have settings as groups.max allows, {}", usual.max))
        } else {
            Ok(())
        }
    }

    /// Puts what `owner` was given over the settings that it `inherits`. In name order.
    pub fn show(&self, owner: &Owner, inherits: Vec<Shown>) -> Vec<Shown> {
        let (mut shown, source) = match owner {
            Owner::Broker => (self.show(&Owner::AllBrokers, inherits), Source::OneBroker),
            Owner::AllBrokers => (inherits, Source::AllBrokers),
            Owner::Group(_) => (inherits, Source::Group),
        };
        let values = self.of(owner);
        for (name, value_type, _) in HINTS {
            if values.contains_key(name) && !shown.iter().any(|setting| setting.name == name) {
                let (value, layers) = Default::default();
                let about = "a hint, with nothing to act on".into();
                shown.push(Shown { name, value, source, value_type, layers, about });
            }
        }
        for setting in &mut shown {
            if let Some(value) = values.get(setting.name).map(i64::to_string) {
                (setting.value, setting.source) = (value.clone(), source);
                setting.layers.insert(0, Layer { name: setting.name, value, source });
            }
        }
        shown.sort_unstable_by_key(|setting| setting.name);
        shown
    }
}

fn overlay(values: &Values, usual: &Groups) -> Groups {
    let time = |name| values.get(name).map(|ms| Duration::from_millis(ms.unsigned_abs()));
    Groups {
        session_timeout: time(SESSION).unwrap_or(usual.session_timeout),
        heartbeat_interval: time(HEARTBEAT).unwrap_or(usual.heartbeat_interval),
        ..usual.clone()
    }
}

fn read(name: &str, text: &str, usual: &Groups) -> Result<i64, String> {
    let ms = |time: Duration| time.as_millis() as i64;
    let range = match (name, HINTS.into_iter().find(|hint| hint.0 == name)) {
        (SESSION, _) => ms(usual.min_session_timeout)..=ms(usual.max_session_timeout),
        (HEARTBEAT, _) => HEARTBEAT_MS_MIN..=INT_MAX,
        (_, Some((_, _, range))) => range,
        (_, None) => return Err(format!("{} cannot be set", quoted(name))),
    };
    text.trim().parse().ok().filter(|value| range.contains(value)).ok_or_else(|| {
        format!("{name} must be from {} to {}, not {}", range.start(), range.end(), quoted(text))
    })
}
