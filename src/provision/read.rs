//! Reads a file, and checks all that can be checked without a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::fields::{Fields, unknown};
use super::{Entry, Fault, Manifest, WantedTopic, word};
use crate::auth::{
    Acl, Entity, Name, Operation, Pattern, Rates, Resource, ResourceType, Rule, User, Verifier,
};
use crate::config::document::{self, Problem, Value};
use crate::config::topic::{self, typed};
use crate::config::{quoted, units};

const TABLES: [&str; 4] = ["topic", "user", "acl", "quota"];

/// The error has the first fault of each entry, in the order of the file.
pub fn read(text: &str) -> Result<Manifest, Vec<Fault>> {
    let line_ends = Vec::from_iter(memchr::memchr_iter(b'\n', text.as_bytes()));
    let line = |position| 1 + line_ends.partition_point(|&end| end < position);
    let fault = |problem: Problem| Fault { line: line(problem.position), cause: problem.message };
    let root = document::parse_unquoted(text).map_err(|problem| vec![fault(problem)])?;
    let (mut manifest, mut faults) = (Manifest::default(), Vec::new());
    for table in document::members(&root) {
        let key = table.key().to_lowercase();
        let Some(kind) = TABLES.into_iter().find(|known| *known == key) else {
            faults.push(fault(unknown(table.key(), table, &TABLES)));
            continue;
        };
        for entry in table.named(kind).elements() {
            faults.extend(manifest.add(entry, line(entry.position())).err().map(fault));
        }
    }
    faults.extend(repeats(&manifest.topics, "topic", |topic| &topic.name));
    faults.extend(repeats(&manifest.users, "user", |(name, _)| name));
    faults.extend(repeats(&manifest.quotas, "quota", |(entity, _)| entity));
    faults.sort_by_key(|fault| fault.line);
    if faults.is_empty() { Ok(manifest) } else { Err(faults) }
}

fn repeats<T, K: Ord>(entries: &[Entry<T>], what: &str, key: impl Fn(&T) -> &K) -> Vec<Fault> {
    let mut seen = BTreeMap::new();
    let repeated = entries.iter().filter_map(|Entry { line, wanted }| {
        let other = seen.insert(key(wanted), line)?;
        Some(Fault { line: *line, cause: format!("the same {what} is on line {other} too") })
    });
    repeated.collect()
}

impl Manifest {
    fn add(&mut self, entry: Value<'_>, line: usize) -> Result<(), Problem> {
        let fields = &mut Fields::of(entry)?;
        match entry.key() {
            "topic" => self.topics.push(Entry { line, wanted: topic(fields)? }),
            "user" => self.users.push(Entry { line, wanted: user(fields)? }),
            "quota" => self.quotas.push(Entry { line, wanted: quota(fields)? }),
            _ => self.acls.extend(acls(fields)?.into_iter().map(|wanted| Entry { line, wanted })),
        }
        Ok(())
    }
}

fn topic(fields: &mut Fields<'_>) -> Result<WantedTopic, Problem> {
    let [name, partitions, factor] =
        ["name", "partitions", "replication_factor"].map(|key| fields.take(key));
    let mut settings = BTreeMap::new();
    for (key, value) in fields.rest() {
        if let Err(error) = topic::check_known(&key) {
            return Err(match fields.guess(&key) {
                Some(guess) => unknown(&key, value, &[guess]),
                None => Problem { position: value.position(), message: error.to_string() },
            });
        }
        let value = setting(value.named(&key))?;
        settings.insert(key, value);
    }
    let name = fields.require("name", name)?;
    topic::check_name(name.text()?).map_err(|error| name.problem(error.to_string()))?;
    let count = |value: Option<Value<'_>>, most| value.map(|it| it.count(1..=most)).transpose();
    Ok(WantedTopic {
        name: name.text()?.into(),
        partitions: count(partitions, i32::MAX as usize)?.map(|count| count as i32),
        replication_factor: count(factor, i16::MAX as usize)?.map(|count| count as i16),
        settings,
    })
}

fn setting(value: Value<'_>) -> Result<Option<String>, Problem> {
    if value.is_word("default") {
        return Ok(None);
    }
    let name = value.key();
    let items = value.elements().into_iter().map(|item| item.read(|text| typed::read(name, text)));
    let plain = topic::plain_value(name, &items.collect::<Result<Vec<_>, _>>()?.join(","));
    plain
        .map(Some)
        .map_err(|error| Problem { position: value.position(), message: error.to_string() })
}

fn user(fields: &mut Fields<'_>) -> Result<(Arc<str>, User), Problem> {
    let (name, verifiers) =
        (NameKeys::take(fields, ["name", "name.verbatim"]), fields.take("verifiers"));
    fields.finish().map_err(|problem| Problem {
        message: format!("{} (verifiers come from `weirlog export`)", problem.message),
        ..problem
    })?;
    let name = name.read(Role::User)?.ok_or_else(|| fields.problem("the key name is missing"))?;
    let (list, mut user) = (fields.require("verifiers", verifiers)?, User::default());
    for value in list.elements() {
        let (hash, verifier) = Verifier::from_text(value.text()?).ok_or_else(|| {
            value.problem("this is not a verifier as `weirlog export` writes them")
        })?;
        if user.verifiers.insert(hash, verifier).is_some() {
            return Err(value.problem("there is already one for this mechanism"));
        }
    }
    if user.verifiers.is_empty() {
        return Err(list.problem("a user needs at least one"));
    }
    user.check(&name).map_err(|error| fields.problem(error))?;
    Ok((name, user))
}

fn acls(fields: &mut Fields<'_>) -> Result<Vec<Acl>, Problem> {
    let principal = NameKeys::take(fields, ["principal", "principal.verbatim"]);
    let name = NameKeys::take(fields, ["name", "name.verbatim"]);
    let [permission, operations, resource, matching, host] =
        ["permission", "operation", "resource", "match", "host"].map(|key| fields.take(key));
    fields.finish()?;
    let either = |value: Option<Value<'_>>, usual, other| {
        value.map_or(Ok(false), |value| value.choice(&[(usual, false), (other, true)]))
    };
    let kind = one_of(fields.require("resource", resource)?, &ResourceType::ALL)?;
    let is_prefix = either(matching, "literal", "prefix")?;
    let name = name.read(if is_prefix { Role::Prefix } else { Role::Pattern })?;
    let name = name.or((kind == ResourceType::Cluster).then(|| Resource::CLUSTER.name.into()));
    let missing = |key| fields.problem(format!("the key {key} is missing"));
    let pattern = Pattern { kind, is_prefix, name: name.ok_or_else(|| missing("name"))? };
    let principal = principal.read(Role::Principal)?.ok_or_else(|| missing("principal"))?;
    let host: Arc<str> = host.map_or(Ok("*"), Value::text)?.trim().into();
    let allows = !either(permission, "allow", "deny")?;
    let operations = fields.require("operation", operations)?;
    let acl = |value| {
        let operation = one_of(value, &Operation::ALL)?;
        let rule = Rule { principal: principal.clone(), host: host.clone(), operation, allows };
        let acl = Acl { pattern: pattern.clone(), rule };
        acl.check().map(|()| acl).map_err(|error| fields.problem(error))
    };
    match operations.elements() {
        none if none.is_empty() => Err(operations.problem("name at least one")),
        some => some.into_iter().map(acl).collect(),
    }
}

/// In any of the spellings of the commands and of Kafka: `alter-configs`, `ALTER_CONFIGS`, `AlterConfigs`.
fn one_of<T: Copy + serde::Serialize>(value: Value<'_>, all: &[T]) -> Result<T, Problem> {
    let bare = |text: &str| text.trim().replace(['-', '_'], "").to_lowercase();
    value.read(|text| {
        let typed = bare(text);
        all.iter().copied().find(|&it| bare(&word(it)) == typed).ok_or_else(|| {
            let words = Vec::from_iter(all.iter().map(word));
            format!("{} is not one of {}", quoted(text), words.join(", "))
        })
    })
}

fn quota(fields: &mut Fields<'_>) -> Result<(Entity, Rates), Problem> {
    let user = NameKeys::take(fields, ["user", "user.verbatim"]);
    let client_id = NameKeys::take(fields, ["client_id", "client_id.verbatim"]);
    let [produce, consume] = ["produce", "consume"].map(|key| fields.take(key));
    fields.finish()?;
    let whose = |keys: NameKeys<'_>, role| match keys.plain.map(Value::text) {
        Some(Ok("*")) if keys.verbatim.is_none() => Ok(Some(Name::Default)),
        _ => keys.read(role).map(|name| name.map(Name::Given)),
    };
    let rate = |value: Option<Value<'_>>| value.map(|it| it.read(units::rate)).transpose();
    let entity =
        Entity { user: whose(user, Role::User)?, client_id: whose(client_id, Role::Prefix)? };
    let rates = Rates { produce: rate(produce)?, fetch: rate(consume)? };
    if rates == Rates::default() {
        return Err(fields.problem("give produce, consume or both"));
    }
    entity.check(rates).map_err(|error| fields.problem(error))?;
    Ok((entity, rates))
}

/// What a name stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    User,
    Principal,
    /// `*` is every name.
    Pattern,
    /// The start of a name, or any other in which `*` is only a character.
    Prefix,
}

impl Role {
    /// Why a name is more likely a slip than meant. A denial or a quota with it would match nobody.
    pub fn doubt(self, name: &str) -> Option<&'static str> {
        let name = match self {
            Role::Principal => name.strip_prefix("User:").unwrap_or(name),
            _ => name,
        };
        let is_all = name == "*" && matches!(self, Role::Principal | Role::Pattern);
        match () {
            () if name.trim() != name => Some("begins or ends with white space"),
            () if name.contains('*') && !is_all => Some("has a *, which is no wildcard here"),
            () if self == Role::User && name.starts_with("User:") => Some("begins with User:"),
            () => None,
        }
    }
}

/// A name, which `KEY.verbatim` gives where it is in doubt.
#[derive(Clone, Copy)]
struct NameKeys<'a> {
    plain: Option<Value<'a>>,
    verbatim: Option<Value<'a>>,
}

impl<'a> NameKeys<'a> {
    fn take(fields: &mut Fields<'a>, keys: [&'static str; 2]) -> NameKeys<'a> {
        let [plain, verbatim] = keys.map(|key| fields.take(key));
        NameKeys { plain, verbatim }
    }

    fn read(self, role: Role) -> Result<Option<Arc<str>>, Problem> {
        match (self.plain, self.verbatim) {
            (None, None) => Ok(None),
            (Some(_), Some(second)) => Err(second.problem("the name is given twice")),
            (None, Some(value)) => Ok(Some(value.text()?.into())),
            (Some(value), None) => match (value.text()?, value.key()) {
                (name, key) if let Some(doubt) = role.doubt(name) => Err(value.problem(format!(
                    "{} {doubt}; if that is the very name, give it as {key}.verbatim",
                    quoted(name)
                ))),
                (name, _) => Ok(Some(name.into())),
            },
        }
    }
}
