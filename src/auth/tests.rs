use std::net::{IpAddr, Ipv4Addr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fastrand::Rng;

use super::*;
use crate::config::Mechanism;
use crate::wire::scram::Hash;

const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
const OURS: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
const PROOF: &str = "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

fn with(changes: impl IntoIterator<Item = Change>) -> Access {
    let mut draft = Draft::new(Access::default());
    changes.into_iter().for_each(|change| draft.propose(change).unwrap());
    draft.access
}

/// The user of RFC 7677's example.
fn pencil() -> Access {
    let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
    let verifier = Verifier::new(
        Hash::Sha256,
        &Hash::Sha256.salted_password(b"pencil", &salt, 4096),
        &salt,
        4096,
    );
    with([Change::User {
        name: "user".into(),
        user: User { verifiers: [(Hash::Sha256, verifier)].into() },
    }])
}

fn challenged(access: &Access, first: &str) -> (String, Login) {
    match Login::new(Mechanism::ScramSha256).step(access, first.as_bytes(), || OURS.into()) {
        Ok(Step::Challenge(challenge, login)) => (String::from_utf8(challenge).unwrap(), login),
        _ => panic!("there is no challenge"),
    }
}

#[test]
fn scram_follows_rfc_7677_and_nothing_else_gets_in() {
    let (access, last) = (pencil(), format!("c=biws,r=rOprNGfwEbeRWgbNEkqO{OURS},p={PROOF}"));
    let conclude = |now: &Access, last: &str| {
        challenged(&access, FIRST).1.step(now, last.as_bytes(), String::new)
    };
    let Ok(Step::Accepted(name, signature)) = conclude(&access, &last) else {
        panic!("it is refused")
    };
    assert_eq!(
        (&*name, &signature[..]),
        ("user", &b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="[..])
    );
    for position in 0..last.len() {
        let (mut changed, cut) = (last.clone(), &last[..position]);
        changed.replace_range(
            position..=position,
            if &last[position..=position] == "A" { "E" } else { "A" },
        );
        assert!(
            conclude(&access, &changed).is_err() && conclude(&access, cut).is_err(),
            "{changed}"
        );
    }
    assert_eq!(conclude(&Access::default(), &last).err(), Some(LoginError::UnknownUser));
}

#[test]
fn a_user_that_does_not_exist_has_a_salt_of_its_own_that_outlasts_a_restart() {
    let access =
        with([Change::User { name: "real".into(), user: User::with_password(b"secret", 4096) }]);
    let salt = |access: &Access, name: &str| challenged(access, &format!("n,,n={name},r=x")).0;
    let mut restarted = Access::default();
    access.as_changes().for_each(|change| restarted.apply(&change));
    assert_eq!(salt(&access, "ghost"), salt(&restarted, "ghost"));
    assert_ne!(salt(&access, "ghost"), salt(&access, "phantom"));
    assert_ne!(salt(&access, "ghost"), salt(&pencil(), "ghost"));
    assert_eq!(salt(&access, "ghost").len(), salt(&access, "real").len());
    assert_eq!(salt(&pencil(), "ghost").len(), salt(&pencil(), "user").len());
}

#[test]
fn plain_is_checked_against_a_scram_verifier() {
    let log_in = |message: &str| match Login::new(Mechanism::Plain).step(
        &pencil(),
        message.as_bytes(),
        String::new,
    )? {
        Step::Check(check) => check.run()(&pencil()),
        _ => panic!("nothing is checked"),
    };
    assert_eq!(
        (log_in("\0user\0pencil"), log_in("user\0user\0pencil")),
        (Ok("user".into()), Ok("user".into()))
    );
    assert_eq!(log_in("\0user\0pen"), Err(LoginError::WrongPassword("user".into())));
    assert_eq!(log_in("\0ghost\0pencil"), Err(LoginError::UnknownUser));
    for bad in ["root\0user\0pencil", "\0user\0", "\0\0pencil", "user", "\0user\0pencil\0"] {
        assert!(matches!(log_in(bad), Err(LoginError::Malformed(_))), "{bad:?}");
    }
}

#[test]
fn decisions_and_selections_agree_with_a_scan_of_every_acl() {
    let mut rng = Rng::with_seed(1);
    let name = |rng: &mut Rng| {
        String::from_iter((0..rng.usize(1..4)).map(|_| ['a', 'é', 'è', '*'][rng.usize(..4)]))
    };
    let operation =
        |rng: &mut Rng| [Operation::Read, Operation::Describe, Operation::All][rng.usize(..3)];
    let (mut access, mut plain, mut allowed) =
        (Access::default(), std::collections::BTreeSet::new(), 0);
    for _ in 0..3000 {
        let pattern = Pattern {
            kind: ResourceType::Topic,
            is_prefix: rng.bool(),
            name: name(&mut rng).into(),
        };
        let (principal, host) = (
            ["User:u", "User:v", "User:*"][rng.usize(..3)].into(),
            ["*", "::ffff:127.0.0.1", "10.0.0.1"][rng.usize(..3)].into(),
        );
        let (mut acl, is_present) = (
            Acl {
                pattern,
                rule: Rule {
                    principal,
                    host,
                    operation: operation(&mut rng),
                    allows: rng.u8(..4) > 0,
                },
            },
            plain.len() < 25,
        );
        if !is_present {
            acl = rng.choice(plain.iter()).cloned().unwrap();
        }
        access.apply(&Change::Acl { acl: acl.clone(), is_present });
        let _ = if is_present { plain.insert(acl) } else { plain.remove(&acl) };
        assert_eq!((access.acls.len(), access.acls.all().collect()), (plain.len(), plain.clone()));

        let (topic, asked) =
            (name(&mut rng), [Operation::Read, Operation::Describe][rng.usize(..2)]);
        let applies = |Acl { pattern, rule }: &&Acl| {
            let is_named = if pattern.is_prefix {
                topic.starts_with(&*pattern.name)
            } else {
                [&topic[..], "*"].contains(&&*pattern.name)
            };
            let is_covered = [asked, Operation::All].contains(&rule.operation)
                || (rule.allows && rule.operation == Operation::Read);
            is_named && is_covered && &*rule.principal != "User:v" && &*rule.host != "10.0.0.1"
        };
        let expected = plain.iter().filter(applies).map(|acl| acl.rule.allows).min() == Some(true);
        assert_eq!(access.acls.allow("u", HERE, asked, Resource::topic(&topic)), expected);
        assert!(!expected || access.acls.allow_any("u", HERE, asked, ResourceType::Topic));
        allowed += usize::from(expected);

        let filter = Filter {
            name: rng.bool().then(|| topic.into()),
            matching: Matching::ALL[rng.usize(..4)],
            principal: rng
                .choice([None, Some("User:u"), Some("User:*"), Some("u")])
                .unwrap()
                .map(Into::into),
            operation: rng.bool().then_some(asked),
            ..Filter::default()
        };
        let scanned = Vec::from_iter(plain.iter().filter(|acl| filter.matches(acl)).cloned());
        assert_eq!(access.acls.select(&filter).acls, scanned);
    }
    assert!((300..2700).contains(&allowed));
}

#[test]
fn the_most_particular_quota_applies_and_its_debt_is_waited_off() {
    let quota = |user, client_id, rate| Change::Quota {
        entity: Entity { user, client_id },
        rates: Rates { produce: Some(rate), fetch: None },
    };
    let given = |name: &str| Some(Name::Given(name.into()));
    let quotas = with([
        quota(given("u"), given("c"), 1),
        quota(given("u"), None, 2),
        quota(Some(Name::Default), given("d"), 3),
        quota(None, Some(Name::Default), 4),
    ])
    .quotas;
    let find = |user, client_id| quotas.find(user, client_id, Direction::Produce).unwrap();
    assert_eq!(
        [("u", "c"), ("u", "d"), ("v", "d"), ("v", "c")].map(|(user, id)| find(user, id).1),
        [1, 2, 3, 4]
    );
    assert!(
        find("u", "x").0 == find("u", "y").0
            && find("v", "x").0 == find("w", "x").0
            && find("v", "x").0 != find("v", "y").0
    );
    assert!(quotas.find("u", "c", Direction::Fetch).is_none());

    let mut bucket = Bucket::default();
    assert_eq!(
        [(1000, 0), (500, 0), (0, 250), (1000, 60_000)]
            .map(|(bytes, now_ms)| bucket.take(bytes, 1000, now_ms)),
        [0, 500, 250, 0]
    );
}
