//! DescribeClientQuotas and AlterClientQuotas.

use std::collections::{BTreeMap, HashMap};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as asked,
    alter_client_quotas_response as answered,
};

use super::{change, refusal};
use crate::auth::{Change, Draft, Entity, Name, Rates};
use crate::config::quoted;
use crate::kafka::Context;
use crate::kafka::control::refusal::{Refusal, with_outcome};
use crate::kafka::control::text;

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
const IP: &str = "ip";
const PRODUCE: &str = "producer_byte_rate";
const FETCH: &str = "consumer_byte_rate";

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

/// By key, the new rate, or `None` if it is to go.
type Edits = BTreeMap<&'static str, Option<u64>>;

fn parts(entity: &Entity) -> impl Iterator<Item = (&'static str, &Name)> {
    let both = [(USER, &entity.user), (CLIENT_ID, &entity.client_id)];
    both.into_iter().filter_map(|(kind, name)| Some((kind, name.as_ref()?)))
}

pub async fn describe(
    context: &Context<'_>,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let mut response = DescribeClientQuotasResponse::default().with_entries(None);
    let outcome = read_filter(&request).map(|wanted| {
        let is_wanted = |(entity, _): &(&Entity, Rates)| {
            let is_met = |&(kind, name): &(&str, &Name)| {
                wanted.get(kind).is_some_and(|only| only.as_ref().is_none_or(|only| only == name))
            };
            parts(entity).filter(is_met).count() == wanted.len()
                && (!request.strict || parts(entity).count() == wanted.len())
        };
        let catalog = context.broker.catalog();
        let quotas = catalog.access().quotas.all().filter(is_wanted);
        response.entries = Some(quotas.map(|(entity, rates)| described(entity, rates)).collect());
    });
    with_outcome!(response, outcome)
}

/// For each type that an entity must have, the name that it must have, if any.
fn read_filter(
    request: &DescribeClientQuotasRequest,
) -> Result<HashMap<&str, Option<Name>>, Refusal> {
    let mut wanted = HashMap::new();
    for component in &request.components {
        let kind = component.entity_type.as_str();
        if ![USER, CLIENT_ID, IP].contains(&kind) {
            let error = match kind {
                "" => ResponseError::InvalidRequest,
                _ => ResponseError::UnsupportedVersion,
            };
            return Err(Refusal::new(error, &format!("{} is not a type of entity", quoted(kind))));
        }
        let name = match (component.match_type, component._match.as_deref()) {
            (MATCH_EXACT, Some(name)) => Some(Name::Given(name.into())),
            (MATCH_DEFAULT, None) => Some(Name::Default),
            (MATCH_ANY, None) => None,
            (0..=MATCH_ANY, _) => {
                return Err(Refusal::invalid("only an exact match has a name, and it must"));
            }
            (other, _) => return Err(Refusal::invalid(&format!("{other} is not a type of match"))),
        };
        if wanted.insert(kind, name).is_some() {
            return Err(Refusal::invalid(&format!("the filter has {kind} twice")));
        }
    }
    if wanted.contains_key(IP) && wanted.len() > 1 {
        return Err(Refusal::invalid("an ip does not combine with a user or a client id"));
    }
    Ok(wanted)
}

fn described(entity: &Entity, rates: Rates) -> EntryData {
    let part = |(kind, name): (&'static str, &Name)| {
        EntityData::default().with_entity_type(kind.into()).with_entity_name(match name {
            Name::Default => None,
            Name::Given(name) => Some(text(name)),
        })
    };
    let value = |(key, rate): (&'static str, Option<u64>)| {
        Some(ValueData::default().with_key(key.into()).with_value(rate? as f64))
    };
    let values = [(PRODUCE, rates.produce), (FETCH, rates.fetch)].into_iter().filter_map(value);
    EntryData::default()
        .with_entity(parts(entity).map(part).collect())
        .with_values(values.collect())
}

pub async fn alter(
    context: &Context<'_>,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let entities = Vec::from_iter(request.entries.iter().map(|entry| read_entity(&entry.entity)));
    let mut mentions = BTreeMap::<Entity, usize>::new();
    for entity in entities.iter().flatten() {
        *mentions.entry(entity.clone()).or_default() += 1;
    }
    let read = |(entity, entry): (Result<Entity, Refusal>, &asked::EntryData)| match entity? {
        entity if mentions[&entity] > 1 => Err(Refusal::invalid("the entity is named twice")),
        entity => Ok((entity, read_edits(&entry.ops)?)),
    };
    let items = entities.into_iter().zip(&request.entries).map(read).collect();
    let outcomes = change(context, items, request.validate_only, propose).await;
    altered(&request, outcomes)
}

pub fn altered(
    request: &AlterClientQuotasRequest,
    outcomes: impl IntoIterator<Item = Result<(), Refusal>>,
) -> AlterClientQuotasResponse {
    let part = |part: &asked::EntityData| {
        answered::EntityData::default()
            .with_entity_type(part.entity_type.clone())
            .with_entity_name(part.entity_name.clone())
    };
    let result = |(entry, outcome): (&asked::EntryData, _)| {
        let entity = entry.entity.iter().map(part).collect();
        with_outcome!(answered::EntryData::default().with_entity(entity), outcome)
    };
    AlterClientQuotasResponse::default()
        .with_entries(request.entries.iter().zip(outcomes).map(result).collect())
}

fn read_entity(parts: &[asked::EntityData]) -> Result<Entity, Refusal> {
    let mut entity = Entity { user: None, client_id: None };
    for part in parts {
        let place = match part.entity_type.as_str() {
            USER => &mut entity.user,
            CLIENT_ID => &mut entity.client_id,
            other => {
                let cause =
                    format!("a quota is for a user or a client-id, and not for {}", quoted(other));
                return Err(Refusal::invalid(&cause));
            }
        };
        let name =
            part.entity_name.as_deref().map_or(Name::Default, |name| Name::Given(name.into()));
        if place.replace(name).is_some() {
            return Err(Refusal::invalid("the entity has one type twice"));
        }
    }
    Ok(entity)
}

fn read_edits(operations: &[asked::OpData]) -> Result<Edits, Refusal> {
    let mut edits = Edits::new();
    for asked::OpData { key, value, remove, .. } in operations {
        let Some(key) = [PRODUCE, FETCH].into_iter().find(|known| *known == key.as_str()) else {
            let cause =
                format!("weirlog's quotas are {PRODUCE} and {FETCH}, and not {}", quoted(key));
            return Err(Refusal::invalid(&cause));
        };
        let is_a_rate = (1.0..=i64::MAX as f64).contains(value) && value.fract() == 0.0;
        if !remove && !is_a_rate {
            return Err(Refusal::invalid(&format!("{key} must be a whole number from 1 to 2^63")));
        }
        if edits.insert(key, (!remove).then_some(*value as u64)).is_some() {
            return Err(Refusal::invalid(&format!("{key} is given twice")));
        }
    }
    Ok(edits)
}

fn propose(draft: &mut Draft, (entity, edits): (Entity, Edits)) -> Result<(), Refusal> {
    let old = draft.access.quotas.get(&entity);
    let edited = |key, old| edits.get(key).copied().unwrap_or(old);
    let rates = Rates { produce: edited(PRODUCE, old.produce), fetch: edited(FETCH, old.fetch) };
    let proposed = draft.propose(Change::Quota { entity, rates });
    proposed.map_err(|error| refusal(error, ResponseError::InvalidRequest))
}
