//! The limits of the APIs for ACLs, users and quotas, and that what they store lasts.

use super::requests::quota_request;
use super::*;

const READ_TOPIC: (Operation, ResourceType) = (Operation::Read, ResourceType::Topic);

fn many(count: usize) -> Vec<AclCreation> {
    (0..count).map(|n| acl("u", READ_TOPIC, &format!("t{n}"), LITERAL)).collect()
}

fn delete(site: &mut Site, filters: Vec<DeleteAclsFilter>) -> Vec<(Option<ResponseError>, usize)> {
    let results = site.admin.call(3, &new!(DeleteAclsRequest, filters = filters)).filter_results;
    let mut told =
        Vec::from_iter(results.iter().map(|one| (error(one.error_code), one.matching_acls.len())));
    told.dedup();
    told
}

#[test]
fn an_acl_that_could_never_match_is_refused_and_its_neighbours_are_not() {
    let Some(mut site) = Site::own("") else { return };
    let good = acl("u", READ_TOPIC, "t", LITERAL);
    let cases = [
        (with!(good, host = text("example.org")), "IP address"),
        (with!(good, host = text("10.0.0.0/33")), "IP address"),
        (with!(good, host = text("::ffff:10.0.0.0/104")), "IP address"),
        (with!(good, principal = text("Group:u")), "User:"),
        (with!(good, resource_name = text(&"t".repeat(1025))), "1024"),
        (with!(good, operation = 0), "operation"),
        (with!(good, resource_pattern_type = MATCH), "pattern"),
    ];
    for (bad, cause) in cases {
        let results = site
            .admin
            .call(3, &new!(CreateAclsRequest, creations = vec![bad, good.clone()]))
            .results;
        assert_eq!([0, 1].map(|at| error(results[at].error_code)), [Some(InvalidRequest), None]);
        assert!(results[0].error_message.as_ref().unwrap().contains(cause), "{results:?}");
    }
    assert_eq!(site.admin.acls(&everything()), ["t"]);
}

#[test]
fn a_quota_that_would_not_be_enforced_is_refused_by_name() {
    let Some(mut site) = Site::own("") else { return };
    for (kind, name, key, cause) in [
        ("user", "u", "request_percentage", "request_percentage"),
        ("user", "u", "controller_mutation_rate", "controller_mutation_rate"),
        ("ip", "127.0.0.1", "connection_creation_rate", "\"ip\""),
    ] {
        let told = site.admin.call(1, &quota_request(kind, name, key, Some(5.0))).entries.remove(0);
        assert_eq!(error(told.error_code), Some(InvalidRequest));
        assert!(told.error_message.unwrap().contains(cause));
    }
    assert_eq!(site.admin.call(1, &DescribeClientQuotasRequest::default()).entries, Some(vec![]));
}

#[test]
fn a_user_is_changed_as_a_whole_or_not_at_all() {
    let Some(mut site) = Site::own("") else { return };
    let [weak, strong] = Hash::ALL.map(|hash| upsertion("u", hash));
    let mut alter = |upsertions| {
        let told =
            site.admin.call(0, &new!(AlterUserScramCredentialsRequest, upsertions = upsertions));
        (error(told.results[0].error_code), site.admin.credentials("u").len())
    };
    for bad in [with!(strong, salted_password = "short".into()), with!(strong, salt = Bytes::new())]
    {
        assert_eq!(alter(vec![weak.clone(), bad]), (Some(UnacceptableCredential), 0));
    }
    assert_eq!(alter(vec![weak, strong]), (None, 2));
}

#[test]
fn many_filters_against_many_acls_are_bounded() {
    let Some(mut site) = Site::own("") else { return };
    let told = site.admin.call(3, &new!(CreateAclsRequest, creations = many(10_001))).results;
    assert!(told.iter().all(|one| error(one.error_code) == Some(InvalidRequest)));
    site.grant(many(5_001));

    // Too long a reply, and too much work.
    assert_eq!(delete(&mut site, vec![everything(); 50_000]), [(Some(InvalidRequest), 0)]);
    let fruitless = with!(everything(), resource_type_filter = ResourceType::Group as i8);
    assert_eq!(delete(&mut site, vec![fruitless; 50_000]), [(Some(InvalidRequest), 0)]);
    assert_eq!(site.admin.acls(&everything()).len(), 5_001);

    assert_eq!(delete(&mut site, many(5_001).iter().map(exactly).collect()), [(None, 1)]);
    assert_eq!(site.admin.acls(&everything()).len(), 0);
}

/// The names of the catalog's segments.
fn catalog_segments(broker: &Broker) -> Vec<std::ffi::OsString> {
    let dir = broker.data_dir().join(format!("logs/{:032}-0", 1));
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let segments = paths.filter(|path| path.extension().is_some_and(|ending| ending == "log"));
    sorted(segments.map(|path| path.file_name().unwrap().to_owned()))
}

#[test]
fn users_acls_and_quotas_outlast_a_kill_and_a_snapshot_of_the_catalog() {
    let Some(mut site) = Site::own("") else { return };
    let (topic, user, gone) = (site.topic(), site.user(&[READ_TOPIC]), site.user(&[]));
    Hash::ALL.into_iter().for_each(|hash| site.delete_credential(&gone, hash));
    site.admin.call(1, &quota_request("user", &user, "consumer_byte_rate", Some(1e9)));
    let check = |site: &mut Site| {
        site.kill_and_restart();
        for mechanism in MECHANISMS {
            let mut c = site.connect();
            c.log_in(NEWEST, mechanism, (&user, &PASSWORD)).unwrap();
            assert_eq!(error(c.fetch(&topic, 0, 0).error_code), None);
        }
        assert_eq!(site.admin.credentials(&gone), []);
        assert_eq!(site.admin.acls(&everything()), [site.prefix.as_str()]);
        let quotas = site.admin.call(1, &DescribeClientQuotasRequest::default()).entries.unwrap();
        assert_eq!(Vec::from_iter(quotas.iter().map(|quota| quota.values[0].value)), [1e9]);
    };
    check(&mut site);

    // A snapshot replaces the log once that has grown.
    let first = catalog_segments(site.broker()).remove(0);
    let bulky = Vec::from_iter(
        many(300).into_iter().map(|acl| acl.with_principal(text(&format!("User:{:01000}", 0)))),
    );
    wait_for(|| {
        site.grant(bulky.clone());
        delete(&mut site, bulky.iter().map(exactly).collect());
        !catalog_segments(site.broker()).contains(&first)
    });
    check(&mut site);
}
