//! `weirlog acl`.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::output::{self, Confirmation};
use super::socket::Asking;
use super::user;
use crate::auth::{Acl, Filter, Matching, Operation, Pattern, Resource, ResourceType, Rule};
use crate::node::access::Edit;
use crate::node::admin::Request;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Allow or deny operations to a user
    Add(Rights),
    /// List the ACLs that apply to a user or to resources, or all
    List {
        #[arg(value_parser = user::name)]
        user: Option<String>,
        #[command(flatten)]
        resources: Resources,
        #[command(flatten)]
        asking: Asking,
    },
    /// Remove what the same flags add. Without operations, remove all of the user's that match
    Remove {
        #[command(flatten)]
        rights: Rights,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(clap::Args)]
pub struct Resources {
    /// A topic, or `*` for all. May be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// A group, or `*` for all. May be repeated
    #[arg(long, value_name = "ID")]
    group: Vec<String>,
    /// A transactional id, or `*` for all. May be repeated
    #[arg(long, value_name = "ID")]
    transactional_id: Vec<String>,
    /// The cluster
    #[arg(long)]
    cluster: bool,
}

#[derive(clap::Args)]
pub struct Rights {
    /// A user, a certificate's subject, or `*` for everyone who has logged in
    #[arg(value_parser = user::name)]
    user: String,
    #[command(flatten)]
    resources: Resources,
    /// The names are prefixes
    #[arg(long)]
    prefix: bool,
    /// Write, describe and create on the topics; write and describe on the transactional ids
    #[arg(long, requires = "topic", conflicts_with_all = ["operation", "deny"])]
    producer: bool,
    /// Read and describe on the topics; read on the groups
    #[arg(long, requires = "topic", conflicts_with_all = ["operation", "deny"])]
    consumer: bool,
    /// read, write, create, delete, alter, describe, describe-configs, alter-configs, all, ...
    #[arg(long, value_delimiter = ',', value_parser = operation)]
    operation: Vec<Operation>,
    /// Deny instead of allow. A denial wins
    #[arg(long)]
    deny: bool,
    /// Only from this IP address or network. May be repeated [default: from anywhere]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    host: Vec<String>,
    #[command(flatten)]
    asking: Asking,
}

fn operation(text: &str) -> Result<Operation, String> {
    let wanted = text.trim().replace(['-', '_'], "");
    let found = Operation::ALL.iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(&wanted));
    found
        .copied()
        .ok_or_else(|| format!("expected {}", output::list(Operation::ALL.map(word), ", ")))
}

/// As the flags spell it.
fn word(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().replace('_', "-")
}

/// Those that any request is ever checked against, as `kafka-acls` has them.
fn applies(operation: Operation, kind: ResourceType) -> bool {
    use Operation::*;
    match operation {
        All | Describe => true,
        Read | Delete => matches!(kind, ResourceType::Topic | ResourceType::Group),
        Write => matches!(kind, ResourceType::Topic | ResourceType::TransactionalId),
        Create | Alter => matches!(kind, ResourceType::Topic | ResourceType::Cluster),
        DescribeConfigs | AlterConfigs => kind != ResourceType::TransactionalId,
        ClusterAction | IdempotentWrite => kind == ResourceType::Cluster,
        TwoPhaseCommit => kind == ResourceType::TransactionalId,
        CreateTokens | DescribeTokens => false,
    }
}

impl Resources {
    fn all(&self) -> Vec<(ResourceType, Arc<str>)> {
        let named = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ];
        let named = named.into_iter().flat_map(|(kind, names)| {
            let tidy = move |name: &'_ String| match kind {
                ResourceType::Topic => name.trim().into(),
                _ => name.as_str().into(),
            };
            names.iter().map(move |name| (kind, tidy(name)))
        });
        let cluster = (ResourceType::Cluster, Resource::CLUSTER.name.into());
        named.chain(self.cluster.then_some(cluster)).collect()
    }

    /// `base` for each of them, or for every resource if there is none.
    fn filters(&self, base: &Filter) -> Vec<Filter> {
        let one = |(kind, name)| Filter {
            kind: Some(kind),
            name: Some(name),
            matching: if kind == ResourceType::Cluster { Matching::Any } else { base.matching },
            ..base.clone()
        };
        let all = Vec::from_iter(self.all().into_iter().map(one));
        if all.is_empty() { vec![base.clone()] } else { all }
    }
}

fn principal(user: &str) -> Arc<str> {
    format!("User:{user}").into()
}

impl Rights {
    fn names_operations(&self) -> bool {
        self.producer || self.consumer || !self.operation.is_empty()
    }

    fn operations(&self, kind: ResourceType) -> Result<Vec<Operation>> {
        use Operation::*;
        let (producer, consumer): (&[_], &[_]) = match kind {
            ResourceType::Topic => (&[Write, Describe, Create], &[Read, Describe]),
            ResourceType::Group => (&[], &[Read]),
            ResourceType::TransactionalId => (&[Write, Describe], &[]),
            _ => (&[], &[]),
        };
        let mut all = self.operation.clone();
        all.extend(producer.iter().filter(|_| self.producer));
        all.extend(consumer.iter().filter(|_| self.consumer));
        ensure!(!all.is_empty(), "no operation is given for --{}", word(kind));
        if let Some(odd) = all.iter().find(|&&operation| !applies(operation, kind)) {
            bail!("{} is no operation on a {}", word(odd), word(kind));
        }
        Ok(all)
    }

    fn acls(&self) -> Result<Vec<Acl>> {
        let (resources, mut acls) = (self.resources.all(), Vec::new());
        ensure!(self.names_operations(), "pass --producer, --consumer or --operation");
        ensure!(!resources.is_empty(), "pass --topic, --group, --transactional-id or --cluster");
        let hosts = if self.host.is_empty() { &["*".to_owned()][..] } else { &self.host };
        for (kind, name) in resources {
            let is_prefix = self.prefix && kind != ResourceType::Cluster;
            for operation in self.operations(kind)? {
                acls.extend(hosts.iter().map(|host| Acl {
                    pattern: Pattern { kind, is_prefix, name: name.clone() },
                    rule: Rule {
                        principal: principal(&self.user),
                        host: host.trim().into(),
                        operation,
                        allows: !self.deny,
                    },
                }));
            }
        }
        Ok(acls)
    }

    fn to_remove(&self) -> Result<Vec<Filter>> {
        let matching = |is_prefix| if is_prefix { Matching::Prefixed } else { Matching::Literal };
        let exactly = |Acl { pattern, rule }| Filter {
            kind: Some(pattern.kind),
            name: Some(pattern.name),
            matching: matching(pattern.is_prefix),
            principal: Some(rule.principal),
            host: Some(rule.host),
            operation: Some(rule.operation),
            allows: Some(rule.allows),
        };
        if self.names_operations() {
            return Ok(self.acls()?.into_iter().map(exactly).collect());
        }
        let hosts = self.host.iter().map(|host| Some(host.trim().into()));
        let from = |host| Filter {
            matching: if self.prefix { Matching::Prefixed } else { Matching::Any },
            principal: Some(principal(&self.user)),
            host,
            allows: self.deny.then_some(false),
            ..Filter::default()
        };
        let bases = hosts.chain(self.host.is_empty().then_some(None)).map(from);
        Ok(bases.flat_map(|base| self.resources.filters(&base)).collect())
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(rights) => add(&rights),
        Command::List { user, resources, asking } => {
            let users =
                user.map_or(vec![None], |user| vec![Some(principal(&user)), Some(principal("*"))]);
            let of =
                |principal| Filter { principal, matching: Matching::Match, ..Filter::default() };
            let filters = users.into_iter().flat_map(|it| resources.filters(&of(it))).collect();
            show(&asking, &asking.socket.ask::<Vec<Acl>>(&Request::Acls { filters })?)
        }
        Command::Remove { rights, confirmation } => {
            let (filters, asking) = (rights.to_remove()?, &rights.asking);
            let found: Vec<Acl> = asking.socket.ask(&Request::Acls { filters: filters.clone() })?;
            ensure!(!found.is_empty(), "no ACL matches; `weirlog acl list` shows them all");
            if !rights.names_operations() {
                let denials = found.iter().filter(|acl| !acl.rule.allows).count();
                let (count, user) = (found.len(), &rights.user);
                confirmation.ask(&format!(
                    "remove {count} ACL(s) of {user:?}, {denials} of them denials"
                ))?;
            }
            show(asking, &asking.edit(Edit::RemoveAcls(filters))?.acls)
        }
    }
}

fn add(rights: &Rights) -> Result<()> {
    let acls = rights.acls()?;
    // A denial that can never match is a hole.
    for Pattern { is_prefix, name, .. } in acls.iter().map(|acl| &acl.pattern) {
        ensure!(
            !name.contains('*') || (&**name == "*" && !is_prefix),
            "{name:?} is not a pattern: * alone is every name, and --prefix takes the start of a name"
        );
    }
    let added = rights.asking.edit(Edit::AddAcls(acls))?.acls;
    if added.is_empty() && !rights.asking.json {
        return output::line("Those ACLs exist already.");
    }
    show(&rights.asking, &added)
}

fn show(asking: &Asking, acls: &[Acl]) -> Result<()> {
    const FIELDS: [&str; 7] =
        ["principal", "permission", "operation", "resource", "name", "match", "host"];
    let row = |Acl { pattern, rule }: &Acl| {
        vec![
            rule.principal.to_string(),
            if rule.allows { "allow" } else { "deny" }.into(),
            word(rule.operation),
            word(pattern.kind),
            pattern.name.to_string(),
            if pattern.is_prefix { "prefix" } else { "literal" }.into(),
            rule.host.to_string(),
        ]
    };
    if asking.json {
        let object = |acl| Value::from_iter(FIELDS.into_iter().zip(row(acl)));
        return output::json(&Value::from_iter(acls.iter().map(object)));
    }
    let titles = FIELDS.map(str::to_uppercase);
    output::table(&titles.each_ref().map(String::as_str), acls.iter().map(row))
}
