//! ACLs, users and quotas, and SASL on a listener that has none. Kafka must have an authorizer.

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::*;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;

use crate::side::*;

pub fn handshake(s: &mut Side) {
    s.ask("no SASL", &new!(SaslHandshakeRequest, mechanism = text("PLAIN")));
}

pub fn authenticate(s: &mut Side) {
    s.ask("no SASL", &SaslAuthenticateRequest::default());
}

/// Allows reading a topic of that very name.
fn acl(s: &Side, name: &str) -> AclCreation {
    new!(
        AclCreation,
        resource_type = 2,
        resource_name = s.name(name).0,
        resource_pattern_type = 3,
        principal = text(&format!("User:{}", s.name("user").as_str())),
        host = text("*"),
        operation = 3,
        permission_type = 3,
    )
}

/// All the ACLs of the side's user.
fn own_acls(s: &Side) -> DescribeAclsRequest {
    new!(
        DescribeAclsRequest,
        resource_type_filter = 1,
        resource_name_filter = None,
        pattern_type_filter = 1,
        principal_filter = Some(acl(s, "").principal),
        host_filter = None,
        operation = 1,
        permission_type = 1,
    )
}

fn removal(asked: &DescribeAclsRequest) -> DeleteAclsRequest {
    let filter = new!(
        DeleteAclsFilter,
        resource_type_filter = asked.resource_type_filter,
        resource_name_filter = asked.resource_name_filter.clone(),
        pattern_type_filter = asked.pattern_type_filter,
        principal_filter = asked.principal_filter.clone(),
        host_filter = asked.host_filter.clone(),
        operation = asked.operation,
        permission_type = asked.permission_type,
    );
    new!(DeleteAclsRequest, filters = vec![filter])
}

/// Each has a name of its own, by which it is compared.
fn store_acls(s: &mut Side) {
    let creations = vec![
        acl(s, "abc"),
        with!(acl(s, "ab"), resource_pattern_type = 4),
        with!(acl(s, "abcd"), resource_pattern_type = 4, operation = 2),
        with!(acl(s, ""), resource_name = text("*"), permission_type = 2),
        with!(acl(s, "a"), resource_type = 3, resource_pattern_type = 4, host = text("10.0.0.0/8")),
    ];
    let (count, all) = (creations.len(), own_acls(s));
    s.setup.call(3, &new!(CreateAclsRequest, creations = creations));
    wait_for(|| s.setup.call(3, &all).resources.len() == count);
}

fn filters(s: &Side) -> Vec<(String, DescribeAclsRequest)> {
    let all = own_acls(s);
    let mut cases = vec![
        ("groups".into(), with!(all, resource_type_filter = 3)),
        ("denials".into(), with!(all, permission_type = 2)),
        ("all operations".into(), with!(all, operation = 2)),
        ("reading".into(), with!(all, operation = 3)),
        ("any host".into(), with!(all, host_filter = Some(text("*")))),
        ("a host in the network".into(), with!(all, host_filter = Some(text("10.0.0.1")))),
    ];
    for pattern in 1..=4 {
        for name in [None, Some("ab"), Some("abc")] {
            let filter = with!(
                all,
                pattern_type_filter = pattern,
                resource_name_filter = name.map(|name| s.name(name).0)
            );
            cases.push((format!("pattern {pattern} of {name:?}"), filter));
        }
    }
    cases
}

pub fn describe_acls(s: &mut Side) {
    store_acls(s);
    for (case, filter) in filters(s) {
        s.ask(&case, &filter);
    }
    s.setup.call(3, &removal(&own_acls(s)));
}

pub fn create_acls(s: &mut Side) {
    let good = acl(s, "t");
    for (case, creation) in [
        ("good", good.clone()),
        ("again", good.clone()),
        ("network", with!(good, host = text("2001:db8::/32"))),
        ("bad network", with!(good, host = text("10.0.0.0/33"))),
        ("no host", with!(good, host = text(""))),
        ("no name", with!(good, resource_name = text(""))),
        ("no colon", with!(good, principal = text("user"))),
        ("other cluster", with!(good, resource_type = 4)),
        ("unknown operation", with!(good, operation = 99)),
        ("unknown type", with!(good, resource_type = 99)),
    ] {
        s.ask(case, &new!(CreateAclsRequest, creations = vec![creation]));
    }
    s.ask("none", &CreateAclsRequest::default());
    s.setup.call(3, &removal(&own_acls(s)));
}

pub fn delete_acls(s: &mut Side) {
    store_acls(s);
    let all = own_acls(s);
    s.ask("unknown operation", &removal(&with!(all, operation = 99)));
    s.ask("none", &DeleteAclsRequest::default());
    let mut overlapping =
        removal(&with!(all, pattern_type_filter = 2, resource_name_filter = Some(s.name("abc").0)));
    overlapping.filters.extend(removal(&with!(all, permission_type = 2)).filters);
    s.ask("overlapping", &overlapping);
    s.ask("the rest", &removal(&all));
    s.ask("nothing left", &removal(&all));
}

fn upsertion(s: &Side, name: &str) -> ScramCredentialUpsertion {
    let (salt, salted) = (Bytes::from_static(b"salt"), Bytes::from(vec![7; 32]));
    new!(
        ScramCredentialUpsertion,
        name = s.name(name).0,
        mechanism = 1,
        iterations = 5000,
        salt = salt,
        salted_password = salted
    )
}

fn deletion(s: &Side, name: &str) -> AlterUserScramCredentialsRequest {
    let deletion = new!(ScramCredentialDeletion, name = s.name(name).0, mechanism = 1);
    new!(AlterUserScramCredentialsRequest, deletions = vec![deletion])
}

pub fn describe_users(s: &mut Side) {
    s.setup.call(0, &new!(AlterUserScramCredentialsRequest, upsertions = vec![upsertion(s, "a")]));
    let named = |s: &Side, names: &[&str]| {
        let users = names.iter().map(|name| new!(UserName, name = s.name(name).0));
        new!(DescribeUserScramCredentialsRequest, users = Some(users.collect()))
    };
    let known = named(s, &["a"]);
    wait_for(|| s.setup.call(0, &known).results[0].error_code == 0);
    s.ask("known and unknown", &named(s, &["a", "b"]));
    s.ask("twice", &named(s, &["a", "a"]));
    for (case, users) in [("null", None), ("empty", Some(Vec::new()))] {
        s.ask_then(case, &new!(DescribeUserScramCredentialsRequest, users = users), |s, reply| {
            reply.results.retain(|result| s.is_own()(&result.user));
        });
    }
    s.setup.call(0, &deletion(s, "a"));
}

pub fn alter_users(s: &mut Side) {
    let good = upsertion(s, "a");
    for (case, upsertions) in [
        ("good", vec![good.clone()]),
        ("twice", vec![good.clone(), good.clone()]),
        ("no name", vec![with!(good, name = text(""))]),
        ("unknown mechanism", vec![with!(good, mechanism = 3)]),
        ("few iterations", vec![with!(good, iterations = 4095)]),
        ("negative iterations", vec![with!(good, iterations = -1)]),
        ("many iterations", vec![with!(good, iterations = 16385)]),
        ("none", vec![]),
    ] {
        s.ask(case, &new!(AlterUserScramCredentialsRequest, upsertions = upsertions));
    }
    s.ask("set and deleted", &with!(deletion(s, "a"), upsertions = vec![good]));
    s.ask("deleted", &deletion(s, "a"));
    s.ask("deleted again", &deletion(s, "a"));
}

fn part(kind: &str, name: Option<StrBytes>) -> EntityData {
    new!(EntityData, entity_type = text(kind), entity_name = name)
}

fn rate(value: f64) -> OpData {
    new!(OpData, key = text("producer_byte_rate"), value = value)
}

fn quota(entity: &[EntityData], ops: &[OpData]) -> AlterClientQuotasRequest {
    let entry = new!(EntryData, entity = entity.into(), ops = ops.into());
    new!(AlterClientQuotasRequest, entries = vec![entry])
}

pub fn describe_quotas(s: &mut Side) {
    let (name, is_own) = (s.name("a").0, s.is_own());
    let own = |kind| part(kind, Some(name.clone()));
    let entities = [
        vec![own("user")],
        vec![own("client-id")],
        vec![own("user"), part("client-id", None)],
        vec![part("user", None), own("client-id")],
    ];
    for (entity, value) in entities.iter().zip(1..) {
        s.setup.call(1, &quota(entity, &[rate(value.into())]));
    }
    let tidy = |reply: &mut DescribeClientQuotasResponse| {
        let Some(entries) = &mut reply.entries else { return };
        entries.retain(|entry| {
            entry.entity.iter().flat_map(|part| &part.entity_name).any(|name| is_own(name))
        });
        entries.sort_by_key(|entry| entry.values[0].value as i64);
        entries
            .iter_mut()
            .for_each(|entry| entry.entity.sort_by_key(|part| part.entity_type.clone()));
    };
    wait_for(|| {
        let mut reply = s.setup.call(1, &DescribeClientQuotasRequest::default());
        tidy(&mut reply);
        reply.entries.unwrap().len() == entities.len()
    });
    let component = |kind, how, is_named: bool| {
        new!(
            ComponentData,
            entity_type = text(kind),
            match_type = how,
            _match = is_named.then(|| name.clone())
        )
    };
    for (case, components) in [
        ("all", vec![]),
        ("exact", vec![component("user", 0, true)]),
        ("default", vec![component("user", 1, false)]),
        ("any", vec![component("client-id", 2, false)]),
        ("both", vec![component("user", 0, true), component("client-id", 1, false)]),
        ("ip", vec![component("ip", 2, false)]),
        ("ip and user", vec![component("ip", 2, false), component("user", 2, false)]),
        ("twice", vec![component("user", 2, false); 2]),
        ("no type", vec![component("", 2, false)]),
        ("unknown type", vec![component("group", 2, false)]),
        ("exact without a name", vec![component("user", 0, false)]),
        ("default with a name", vec![component("user", 1, true)]),
        ("unknown match", vec![component("user", 3, false)]),
    ] {
        for strict in [false, true] {
            let request =
                new!(DescribeClientQuotasRequest, components = components.clone(), strict = strict);
            s.ask_then(&format!("{case}, strict {strict}"), &request, |_, reply| tidy(reply));
        }
    }
    for entity in &entities {
        s.setup.call(1, &quota(entity, &[with!(rate(0.0), remove = true)]));
    }
}

pub fn alter_quotas(s: &mut Side) {
    let user = [part("user", Some(s.name("a").0))];
    s.ask("only checked", &with!(quota(&user, &[rate(5.0)]), validate_only = true));
    s.ask("no entity", &quota(&[], &[rate(5.0)]));
    s.ask("unknown type", &quota(&[part("group", None)], &[rate(5.0)]));
    s.ask("empty name", &quota(&[part("user", Some(text("")))], &[rate(5.0)]));
    for (case, ops) in [
        ("good", vec![rate(5.0)]),
        ("zero", vec![rate(0.0)]),
        ("negative", vec![rate(-1.0)]),
        ("fraction", vec![rate(1.5)]),
        ("huge", vec![rate(1e19)]),
        ("twice", vec![rate(5.0), rate(6.0)]),
        ("unknown key", vec![with!(rate(5.0), key = text("speed"))]),
        ("nothing", vec![]),
        ("removed", vec![with!(rate(0.0), remove = true)]),
    ] {
        s.ask(case, &quota(&user, &ops));
    }
}
