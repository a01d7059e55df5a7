//! A setting as Kafka's admin API shows it, be it a topic's, a group's or the broker's.

use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shown {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
    pub value_type: ValueType,
    /// Every place that gives it a value, the winner first. Kafka calls them synonyms.
    pub layers: Vec<Layer>,
    pub about: Cow<'static, str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

/// The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    /// Given by a client, to this broker or to all.
    OneBroker = 2,
    AllBrokers = 3,
    /// From the broker's configuration, where that differs from Kafka's default.
    Broker = 4,
    Default = 5,
    Group = 8,
}

/// The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

impl Layer {
    /// The layers of a broker's setting that has `value`. Kafka has no default for some.
    pub(super) fn of_broker(name: &'static str, value: &str, default: Option<&str>) -> Vec<Layer> {
        let layer = |value: &str, source| Layer { name, value: value.to_owned(), source };
        let configured = (Some(value) != default).then(|| layer(value, Source::Broker));
        configured.into_iter().chain(default.map(|value| layer(value, Source::Default))).collect()
    }
}
