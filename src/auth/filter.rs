//! Kafka's ACL filters, by which ACLs are listed and removed.

use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::acl::{ANY, USER_PREFIX};
use super::{Acl, Acls, Operation, Pattern, ResourceType, Rule};

/// How a filter's name is compared. With Kafka's codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Matching {
    /// That very name, as a prefix or not.
    #[default]
    Any = 1,
    /// All that apply to the resource of that name: the name itself, `*` and its prefixes.
    Match = 2,
    Literal = 3,
    Prefixed = 4,
}

impl Matching {
    pub const ALL: [Matching; 4] =
        [Matching::Any, Matching::Match, Matching::Literal, Matching::Prefixed];
}

/// `None` matches all. Anything else matches only itself, also `*` and [`Operation::All`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub kind: Option<ResourceType>,
    pub name: Option<Arc<str>>,
    pub matching: Matching,
    pub principal: Option<Arc<str>>,
    pub host: Option<Arc<str>>,
    pub operation: Option<Operation>,
    pub allows: Option<bool>,
}

#[derive(Default)]
pub struct Selection {
    /// Sorted, so those of one pattern are together.
    pub acls: Vec<Acl>,
    /// The work that it took, in entries looked at.
    pub steps: usize,
}

fn admits<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == found)
}

impl Filter {
    pub fn matches(&self, Acl { pattern, rule }: &Acl) -> bool {
        self.matches_pattern(pattern.kind, pattern.is_prefix, &pattern.name)
            && self.matches_rule(rule)
    }

    fn matches_pattern(&self, kind: ResourceType, is_prefix: bool, name: &str) -> bool {
        let unwanted = if is_prefix { Matching::Literal } else { Matching::Prefixed };
        let is_named = self.name.as_deref().is_none_or(|wanted| match self.matching {
            Matching::Match if is_prefix => wanted.starts_with(name),
            Matching::Match => wanted == name || name == ANY,
            _ => wanted == name,
        });
        admits(&self.kind, &kind) && self.matching != unwanted && is_named
    }

    fn matches_rule(&self, rule: &Rule) -> bool {
        admits(&self.principal, &rule.principal)
            && admits(&self.host, &rule.host)
            && admits(&self.operation, &rule.operation)
            && admits(&self.allows, &rule.allows)
    }
}

impl Acls {
    /// A filter that gives a principal and an exact name costs a logarithm of their number.
    pub fn select(&self, filter: &Filter) -> Selection {
        fn only(key: Option<&str>) -> (Bound<&str>, Bound<&str>) {
            let bound = key.map_or(Bound::Unbounded, Bound::Included);
            (bound, bound)
        }
        let principal = filter.principal.as_deref();
        let user = principal.map(|name| name.strip_prefix(USER_PREFIX).unwrap_or_default());
        let exact_name = filter.name.as_deref().filter(|_| filter.matching != Matching::Match);
        let mut found = Selection::default();
        let grants = self.by_user.range::<_, str>(only(user)).flat_map(|(_, grants)| grants);
        for (&(kind, is_prefix), names) in grants {
            found.steps += 1;
            for (name, rules) in names.range::<_, str>(only(exact_name)) {
                found.steps += rules.len();
                if filter.matches_pattern(kind, is_prefix, name) {
                    let acl = |rule: &Rule| Acl {
                        pattern: Pattern { kind, is_prefix, name: name.clone() },
                        rule: rule.clone(),
                    };
                    found
                        .acls
                        .extend(rules.iter().filter(|rule| filter.matches_rule(rule)).map(acl));
                }
            }
        }
        found.acls.sort_unstable();
        found
    }
}
