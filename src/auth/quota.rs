//! Kafka's client quotas: which one applies, and how long a client that is past it must wait.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{AccessError, check_name};

/// What may go at once after a quiet time, in seconds' worth.
const BURST_SECONDS: f64 = 1.0;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Name {
    /// Each that has no quota of its own has one like this.
    Default,
    Given(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entity {
    pub user: Option<Name>,
    pub client_id: Option<Name>,
}

/// Bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub produce: Option<u64>,
    pub fetch: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Direction {
    Produce,
    Fetch,
}

/// The connections that draw on one quota together: those of a user, of a client id, or of both.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharers {
    user: Option<Arc<str>>,
    client_id: Option<Arc<str>>,
    direction: Direction,
}

impl std::fmt::Display for Entity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let part = |(what, name): (&str, &Option<Name>)| match name.as_ref()? {
            Name::Default => Some(format!("every {what}")),
            Name::Given(name) => Some(format!("{what} {name:?}")),
        };
        f.write_str(
            &Vec::from_iter(
                [("user", &self.user), ("client id", &self.client_id)].into_iter().filter_map(part),
            )
            .join(" with "),
        )
    }
}

impl Entity {
    pub fn check(&self, rates: Rates) -> Result<(), AccessError> {
        for (what, name) in [("a user's name", &self.user), ("a client id", &self.client_id)] {
            if let Some(Name::Given(name)) = name {
                check_name(what, name)?;
            }
        }
        let fault = match () {
            () if self.user.is_none() && self.client_id.is_none() => {
                "a quota is for a user, a client id or both"
            }
            () if [rates.produce, rates.fetch].contains(&Some(0)) => "a rate must be at least 1",
            () => return Ok(()),
        };
        Err(AccessError::Invalid(fault.into()))
    }
}

#[derive(Clone, Default)]
pub struct Quotas(imbl::OrdMap<Entity, Rates>);

impl Quotas {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = (&Entity, Rates)> {
        self.0.iter().map(|(entity, &rates)| (entity, rates))
    }

    pub fn get(&self, entity: &Entity) -> Rates {
        self.0.get(entity).copied().unwrap_or_default()
    }

    pub(super) fn set(&mut self, entity: &Entity, rates: Rates) {
        let _ = if rates == Rates::default() {
            self.0.remove(entity)
        } else {
            self.0.insert(entity.clone(), rates)
        };
    }

    /// The most particular, in Kafka's order.
    pub fn find(
        &self,
        user: &str,
        client_id: &str,
        direction: Direction,
    ) -> Option<(Sharers, u64)> {
        let (user, client_id) = (Arc::<str>::from(user), Arc::<str>::from(client_id));
        let choices =
            |name: &Arc<str>| [Some(Name::Given(name.clone())), Some(Name::Default), None];
        let entities = choices(&user).into_iter().flat_map(|user| {
            choices(&client_id).map(|client_id| Entity { user: user.clone(), client_id })
        });
        entities.into_iter().find_map(|entity| {
            let Rates { produce, fetch } = self.get(&entity);
            let rate = if direction == Direction::Produce { produce } else { fetch }?;
            Some((
                Sharers {
                    user: entity.user.map(|_| user.clone()),
                    client_id: entity.client_id.map(|_| client_id.clone()),
                    direction,
                },
                rate,
            ))
        })
    }
}

/// What its sharers have taken beyond their rate.
#[derive(Default)]
pub struct Bucket {
    bytes: f64,
    as_of_ms: i64,
    rate: f64,
}

impl Bucket {
    /// Returns how many milliseconds they must now wait.
    pub fn take(&mut self, bytes: u64, rate: u64, now_ms: i64) -> u64 {
        (self.bytes, self.as_of_ms, self.rate) =
            (self.left(now_ms) + bytes as f64, now_ms.max(self.as_of_ms), rate as f64);
        ((self.bytes / self.rate - BURST_SECONDS) * 1000.0).ceil() as u64
    }

    fn left(&self, now_ms: i64) -> f64 {
        (self.bytes - self.rate * (now_ms - self.as_of_ms).max(0) as f64 / 1000.0).max(0.0)
    }

    /// If so, forgetting it changes nothing.
    pub fn is_drained(&self, now_ms: i64) -> bool {
        self.left(now_ms) == 0.0
    }
}
