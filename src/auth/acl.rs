//! Kafka's ACLs. What no rule allows is denied, and a denial wins.

use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{AccessError, check_name};

pub const ANY: &str = "*";
pub(super) const USER_PREFIX: &str = "User:";

/// With Kafka's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResourceType {
    Topic = 2,
    Group = 3,
    Cluster = 4,
    TransactionalId = 5,
    DelegationToken = 6,
    User = 7,
}

/// With Kafka's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    All = 2,
    Read = 3,
    Write = 4,
    Create = 5,
    Delete = 6,
    Alter = 7,
    Describe = 8,
    ClusterAction = 9,
    DescribeConfigs = 10,
    AlterConfigs = 11,
    IdempotentWrite = 12,
    CreateTokens = 13,
    DescribeTokens = 14,
    TwoPhaseCommit = 15,
}

impl ResourceType {
    pub const ALL: [ResourceType; 6] = {
        use ResourceType::*;
        [Topic, Group, Cluster, TransactionalId, DelegationToken, User]
    };
}

impl Operation {
    pub const ALL: [Operation; 14] = {
        use Operation::*;
        [
            All,
            Read,
            Write,
            Create,
            Delete,
            Alter,
            Describe,
            ClusterAction,
            DescribeConfigs,
            AlterConfigs,
            IdempotentWrite,
            CreateTokens,
            DescribeTokens,
            TwoPhaseCommit,
        ]
    };
}

/// What a request acts on.
#[derive(Clone, Copy, Debug)]
pub struct Resource<'a> {
    pub kind: ResourceType,
    pub name: &'a str,
}

impl<'a> Resource<'a> {
    pub const CLUSTER: Resource<'static> =
        Resource { kind: ResourceType::Cluster, name: "kafka-cluster" };

    pub fn topic(name: &'a str) -> Self {
        Resource { kind: ResourceType::Topic, name }
    }

    pub fn group(name: &'a str) -> Self {
        Resource { kind: ResourceType::Group, name }
    }

    pub fn transactional_id(name: &'a str) -> Self {
        Resource { kind: ResourceType::TransactionalId, name }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pattern {
    pub kind: ResourceType,
    pub is_prefix: bool,
    /// `*` is every resource, unless it is a prefix.
    pub name: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    /// `User:` and a name, or `User:*`.
    pub principal: Arc<str>,
    /// An IP address, a network such as `10.0.0.0/8`, or `*`.
    pub host: Arc<str>,
    pub operation: Operation,
    pub allows: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub pattern: Pattern,
    pub rule: Rule,
}

impl Acl {
    /// Refuses one that could never match, since a denial that does not is a hole.
    pub fn check(&self) -> Result<(), AccessError> {
        let Acl { pattern, rule } = self;
        check_name("a resource's name", &pattern.name)?;
        check_name("a principal", &rule.principal)?;
        let fault = match () {
            () if pattern.kind == ResourceType::Cluster
                && &*pattern.name != Resource::CLUSTER.name =>
            {
                "the cluster's name is kafka-cluster"
            }
            () if rule.principal.strip_prefix(USER_PREFIX).is_none_or(str::is_empty) => {
                "a principal is User: and a name, or User:*"
            }
            () if &*rule.host != ANY && network(&rule.host).is_none() => {
                "a host is an IP address, a network such as 10.0.0.0/8, or *"
            }
            () => return Ok(()),
        };
        Err(AccessError::Invalid(fault.into()))
    }
}

impl std::fmt::Display for Acl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Pattern { kind, is_prefix, name }, Rule { principal, host, operation, allows }) =
            (&self.pattern, &self.rule);
        let (verb, prefix) =
            (if *allows { "allow" } else { "deny" }, if *is_prefix { "prefix " } else { "" });
        write!(f, "{verb} {principal} from {host} to {operation:?} {kind:?} {prefix}{name}")
    }
}

/// An IPv4 client is compared as such, so an IPv4 network in IPv6's form would hold nobody.
fn network(host: &str) -> Option<IpNet> {
    match host.parse::<IpAddr>() {
        Ok(address) => Some(address.to_canonical().into()),
        Err(_) => host.parse().ok().filter(|net: &IpNet| net.addr().to_canonical() == net.addr()),
    }
}

impl Rule {
    fn covers(&self, host: IpAddr, asked: Operation) -> bool {
        use Operation::*;
        let is_implied = matches!(
            (self.operation, asked),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        (self.operation == All || self.operation == asked || (self.allows && is_implied))
            && (&*self.host == ANY
                || network(&self.host)
                    .is_some_and(|network| network.contains(&host.to_canonical())))
    }
}

/// One principal's, by the kind of resource and whether the name is a prefix.
type Grants = imbl::OrdMap<(ResourceType, bool), imbl::OrdMap<Arc<str>, imbl::OrdSet<Rule>>>;

/// A decision costs a logarithm of their number.
#[derive(Clone, Default)]
pub struct Acls {
    /// By the name after `User:`.
    pub(super) by_user: imbl::OrdMap<Arc<str>, Grants>,
    count: usize,
}

impl Acls {
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn all(&self) -> impl Iterator<Item = Acl> {
        self.by_user.values().flatten().flat_map(|(&(kind, is_prefix), names)| {
            let rules =
                names.iter().flat_map(|(name, rules)| rules.iter().map(move |rule| (name, rule)));
            rules.map(move |(name, rule)| Acl {
                pattern: Pattern { kind, is_prefix, name: name.clone() },
                rule: rule.clone(),
            })
        })
    }

    pub(super) fn set(&mut self, Acl { pattern, rule }: &Acl, is_present: bool) {
        let (user, key) = (
            rule.principal.strip_prefix(USER_PREFIX).unwrap_or_default(),
            (pattern.kind, pattern.is_prefix),
        );
        let grants = self.by_user.entry(user.into()).or_default();
        let names = grants.entry(key).or_default();
        let rules = names.entry(pattern.name.clone()).or_default();
        let before = rules.len();
        drop(if is_present { rules.insert(rule.clone()) } else { rules.remove(rule) });
        self.count = self.count + rules.len() - before;
        if rules.is_empty()
            && names.remove(&pattern.name).is_some()
            && names.is_empty()
            && grants.remove(&key).is_some()
            && grants.is_empty()
        {
            self.by_user.remove(user);
        }
    }

    fn names(
        &self,
        user: &str,
        key: (ResourceType, bool),
    ) -> impl Iterator<Item = &imbl::OrdMap<Arc<str>, imbl::OrdSet<Rule>>> {
        [self.by_user.get(user), self.by_user.get(ANY)]
            .into_iter()
            .flatten()
            .filter_map(move |grants| grants.get(&key))
    }

    /// Those of the user that apply to the resource.
    fn rules<'a>(
        &'a self,
        user: &'a str,
        Resource { kind, name }: Resource<'a>,
    ) -> impl Iterator<Item = &'a Rule> {
        let literal = self
            .names(user, (kind, false))
            .flat_map(move |names| [names.get(name), names.get(ANY)])
            .flatten();
        let prefixed =
            self.names(user, (kind, true)).flat_map(move |names| prefixes_of(name, names));
        literal.chain(prefixed).flatten()
    }

    pub fn allow(
        &self,
        user: &str,
        host: IpAddr,
        operation: Operation,
        resource: Resource,
    ) -> bool {
        let mut is_allowed = false;
        for rule in self.rules(user, resource).filter(|rule| rule.covers(host, operation)) {
            if !rule.allows {
                return false;
            }
            is_allowed = true;
        }
        is_allowed
    }

    /// Whether there is any resource of the kind, existing or not, on which it is allowed.
    pub fn allow_any(
        &self,
        user: &str,
        host: IpAddr,
        operation: Operation,
        kind: ResourceType,
    ) -> bool {
        [false, true].into_iter().any(|is_prefix| {
            // No topic has this in its name, so no literal denial is about it.
            let example = |name: &Arc<str>| {
                if is_prefix || &**name == ANY { format!("{name}\0") } else { name.to_string() }
            };
            let mut names = self.names(user, (kind, is_prefix)).flat_map(imbl::OrdMap::keys);
            names.any(|name| {
                self.allow(user, host, operation, Resource { kind, name: &example(name) })
            })
        })
    }
}

/// Each step passes over all the keys that cannot be a prefix of `name`.
fn prefixes_of<'a, T: Clone>(
    name: &'a str,
    keys: &'a imbl::OrdMap<Arc<str>, T>,
) -> impl Iterator<Item = &'a T> {
    let mut longest = name;
    std::iter::from_fn(move || {
        while !longest.is_empty() {
            let (key, value) =
                keys.range::<_, str>((Bound::Unbounded, Bound::Included(longest))).next_back()?;
            let shared = key.bytes().zip(longest.bytes()).take_while(|(a, b)| a == b).count();
            longest =
                &longest[..longest.floor_char_boundary(shared.min(key.len().saturating_sub(1)))];
            if shared == key.len() {
                return Some(value);
            }
        }
        None
    })
}
