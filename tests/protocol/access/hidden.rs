//! Users with some rights and not others, and what they are not shown.

use std::collections::BTreeSet;

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use weirlog::auth::Operation::*;

use super::requests::{commit_request, init_request, joining};
use super::*;

fn on_topic(user: &str, operation: Operation, topic: &Topic) -> AclCreation {
    acl(user, (operation, ResourceType::Topic), &topic.name, LITERAL)
}

fn bits(operations: &[Operation]) -> i32 {
    operations.iter().map(|&operation| 1 << operation as i32).sum()
}

#[test]
fn a_denial_wins_and_hosts_and_networks_are_heeded() {
    let Some(mut site) = Site::start("") else { return };
    let user = site.user(&[(Write, ResourceType::Topic)]);
    let mut c = site.log_in(&user);
    let hosts = [
        ("*", true),
        ("127.0.0.1", true),
        ("127.0.0.0/8", true),
        ("127.0.0.9", false),
        ("10.0.0.0/8", false),
        ("::1/128", false),
    ];
    for (host, applies) in hosts {
        let topic = site.topic();
        site.grant(vec![with!(
            on_topic(&user, Write, &topic),
            permission_type = DENY,
            host = text(host)
        )]);
        let outcome = error(c.try_produce(&topic, 0, batch(&["a"])).error_code);
        assert_eq!(outcome, applies.then_some(TopicAuthorizationFailed), "{host}");
        assert_eq!(site.admin.end_offset(&topic, 0), i64::from(!applies));
    }
}

#[test]
fn a_super_user_needs_no_acl_and_a_denial_is_logged() {
    let Some(mut site) = Site::own("") else { return };
    let (topic, user) = (site.topic(), site.user(&[]));
    let mut c = site.log_in(&user);
    assert_eq!(error(c.fetch(&topic, 0, 0).error_code), Some(TopicAuthorizationFailed));
    let broker = site.broker();
    wait_for(|| {
        broker.stderr().lines().any(|line| line.contains(&user) && line.contains("Read Topic"))
    });
    let config = format!("[security]\nsuper_users = [{user:?}]\n{}", listeners(&MECHANISMS));
    std::fs::write(broker.config_path(), config).unwrap();
    broker.run(&["reload"]).unwrap();
    assert_eq!(error(c.fetch(&topic, 0, 0).error_code), None);
}

#[test]
fn authorized_operations_are_those_of_the_user() {
    let Some(mut site) = Site::start("") else { return };
    let topic = site.topic();
    let rights = [
        (Write, ResourceType::Topic),
        (AlterConfigs, ResourceType::Topic),
        (Read, ResourceType::Group),
        (Create, ResourceType::Cluster),
    ];
    let user = site.user(&rights);
    let mut c = site.log_in(&user);
    let on_topic = bits(&[Write, Describe, AlterConfigs, DescribeConfigs]);
    let metadata = with!(
        metadata_request(&[&topic.name]),
        include_topic_authorized_operations = true,
        include_cluster_authorized_operations = true
    );
    let reply = c.call(10, &metadata);
    // Without Describe, nothing of the cluster is told.
    assert_eq!(
        (reply.topics[0].topic_authorized_operations, reply.cluster_authorized_operations),
        (on_topic, 0)
    );
    let described = c.call(0, &DescribeTopicPartitionsRequest::default()).topics;
    assert_eq!(described[0].topic_authorized_operations, on_topic);
    let groups = new!(
        DescribeGroupsRequest,
        groups = vec![GroupId(topic.name.0)],
        include_authorized_operations = true
    );
    assert_eq!(c.call(5, &groups).groups[0].authorized_operations, bits(&[Read, Describe]));

    site.grant(vec![acl(&user, (Describe, ResourceType::Cluster), "", LITERAL)]);
    let cluster = new!(DescribeClusterRequest, include_cluster_authorized_operations = true);
    assert_eq!(c.call(1, &cluster).cluster_authorized_operations, bits(&[Create, Describe]));
}

#[test]
fn a_request_is_served_for_the_topics_that_are_allowed() {
    let Some(mut site) = Site::start("") else { return };
    let (open, secret) = (site.topic(), site.topic());
    let user = site.user(&[(Read, ResourceType::Group), (Write, ResourceType::TransactionalId)]);
    site.grant(vec![on_topic(&user, All, &open)]);
    let (mut c, group) = (site.log_in(&user), GroupId(text(&site.name())));

    let mut produce = produce_request(&secret, &[(0, batch(&["a"]))]);
    produce.topic_data.extend(produce_request(&open, &[(0, batch(&["b"]))]).topic_data);
    c.call(BY_NAME, &produce);
    assert_eq!([&open, &secret].map(|topic| site.admin.end_offset(topic, 0)), [1, 0]);

    // Commits overlap on a connection, and each is judged.
    let mut both = commit_request(&group, &secret);
    both.topics.extend(commit_request(&group, &open).topics);
    let foreign = commit_request(&GroupId(text("foreign")), &open);
    [&both, &foreign, &both].into_iter().for_each(|request| c.send(9, request));
    let (mixed, denied) =
        (vec![0, TopicAuthorizationFailed.code()], vec![GroupAuthorizationFailed.code()]);
    for expected in [&mixed, &denied, &mixed] {
        let topics = c.receive::<OffsetCommitRequest>().topics;
        assert_eq!(sorted(topics.iter().map(|topic| topic.partitions[0].error_code)), *expected);
    }
    let stored =
        site.admin.call(7, &new!(OffsetFetchRequest, group_id = group, topics = None)).topics;
    assert_eq!(Vec::from_iter(stored.iter().map(|topic| &topic.name)), [&open.name]);

    // A transaction takes all its partitions or none, and shows only those that may be seen.
    let id = TransactionalId(text(&site.name()));
    let producer = c.call(4, &init_request(Some(&id)));
    let entry = |topic: &Topic| {
        new!(
            add_partitions_to_txn_request::AddPartitionsToTxnTopic,
            name = topic.name.clone(),
            partitions = vec![0]
        )
    };
    let add = new!(
        AddPartitionsToTxnRequest,
        v3_and_below_transactional_id = id.clone(),
        v3_and_below_producer_id = producer.producer_id,
        v3_and_below_topics = vec![entry(&open), entry(&secret)],
    );
    let added = c.call(3, &add).results_by_topic_v3_and_below;
    let codes =
        sorted(added.iter().map(|topic| topic.results_by_partition[0].partition_error_code));
    assert_eq!(codes, [TopicAuthorizationFailed.code(), OperationNotAttempted.code()]);
    site.admin.call(3, &add);
    let shown = c
        .call(0, &new!(DescribeTransactionsRequest, transactional_ids = vec![id]))
        .transaction_states;
    assert_eq!(Vec::from_iter(shown[0].topics.iter().map(|topic| &topic.topic)), [&open.name]);
}

#[test]
fn neither_an_id_nor_a_cursor_gives_a_name_away() {
    let Some(mut site) = Site::start("") else { return };
    let [first, secret, last] = [(); 3].map(|()| site.topic());
    let (user, missing) = (site.user(&[]), Topic::named(&site.name()));
    site.grant([&first, &last, &missing].map(|topic| on_topic(&user, Describe, topic)).into());
    let mut c = site.log_in(&user);

    let page = c.call(0, &new!(DescribeTopicPartitionsRequest, response_partition_limit = 1));
    assert_eq!(page.next_cursor.unwrap().topic_name, last.name);
    let by_id = new!(metadata_request::MetadataRequestTopic, name = None, topic_id = secret.id);
    assert_eq!(c.call(12, &new!(MetadataRequest, topics = Some(vec![by_id]))).topics[0].name, None);

    let mut delete = |name: Option<&Topic>, id| {
        let topic = new!(
            delete_topics_request::DeleteTopicState,
            name = name.map(|topic| topic.name.clone()),
            topic_id = id
        );
        let told =
            c.call(6, &delete_request(Vec::new()).with_topics(vec![topic])).responses.remove(0);
        (error(told.error_code).unwrap(), told.name, told.topic_id)
    };
    assert_eq!(delete(None, secret.id), (TopicAuthorizationFailed, None, secret.id));
    assert_eq!(delete(None, first.id), (TopicAuthorizationFailed, Some(first.name), first.id));
    let nil = Uuid::nil();
    assert_eq!(
        delete(Some(&secret), nil),
        (TopicAuthorizationFailed, Some(secret.name.clone()), nil)
    );
    assert_eq!(
        delete(Some(&missing), nil),
        (UnknownTopicOrPartition, Some(missing.name.clone()), nil)
    );
}

#[test]
fn a_fetch_that_claims_to_be_a_replicas_needs_cluster_action() {
    let Some(mut site) = Site::start("") else { return };
    let (topic, read, act) =
        (site.topic(), (Read, ResourceType::Topic), (ClusterAction, ResourceType::Cluster));
    let mut cases =
        vec![(vec![read], TopicAuthorizationFailed), (vec![read, act], UnknownTopicOrPartition)];
    // Kafka asks for no more, since it serves only brokers that it knows.
    cases.extend(site.broker.is_some().then(|| (vec![act], TopicAuthorizationFailed)));
    for (rights, expected) in cases {
        let user = site.user(&rights);
        let mut c = site.log_in(&user);
        for version in versions::<FetchRequest>() {
            let mut request = fetch_request(&topic, &[(9, 0)]);
            match version {
                ..15 => request.replica_id = BrokerId(2),
                _ => request.replica_state.replica_id = BrokerId(2),
            }
            let code = c.call(version, &request).responses[0].partitions[0].error_code;
            assert_eq!(error(code), Some(expected), "v{version} with {rights:?}");
        }
    }
}

#[test]
fn a_fetch_session_ends_with_the_right_to_read() {
    let Some(mut site) = Site::start("") else { return };
    let (topic, user) = (site.topic(), site.user(&[]));
    site.grant(vec![on_topic(&user, Read, &topic)]);
    let mut c = site.log_in(&user);
    let session =
        c.call(13, &with!(fetch_request(&topic, &[(0, 0)]), session_epoch = 0)).session_id;
    site.revoke(&on_topic(&user, Read, &topic));
    site.admin.produce(&topic, 0, batch(&["secret"]));
    let next = new!(
        FetchRequest,
        session_id = session,
        session_epoch = 1,
        min_bytes = 1,
        max_wait_ms = FOREVER_MS
    );
    let told = c.call(13, &next).responses.remove(0).partitions.remove(0);
    assert_eq!(
        (error(told.error_code), values(&told.records)),
        (Some(TopicAuthorizationFailed), vec![])
    );
}

/// Of the consumer protocol.
struct Member {
    c: Connection,
    beat: ConsumerGroupHeartbeatRequest,
    /// Every topic that it was ever given.
    told: BTreeSet<Uuid>,
}

impl Member {
    fn by_pattern(site: &Site, user: &str) -> Member {
        let pattern = Some(text(&format!("{}.*", site.prefix)));
        let beat = with!(joining(&site.prefix), subscribed_topic_regex = pattern);
        Member { c: site.log_in(user), beat, told: BTreeSet::new() }
    }

    /// Returns the topics that it holds.
    fn beat(&mut self) -> BTreeSet<Uuid> {
        let reply = self.c.call(1, &self.beat);
        assert_eq!(error(reply.error_code), None);
        self.beat.member_epoch = reply.member_epoch;
        if let Some(given) = reply.assignment {
            let own = |topic: consumer_group_heartbeat_response::TopicPartitions| {
                new!(TopicPartitions, topic_id = topic.topic_id, partitions = topic.partitions)
            };
            self.beat.topic_partitions =
                Some(given.topic_partitions.into_iter().map(own).collect());
        }
        let held = BTreeSet::from_iter(
            self.beat.topic_partitions.iter().flatten().map(|topic| topic.topic_id),
        );
        self.told.extend(&held);
        held
    }
}

#[test]
fn a_pattern_matches_only_what_its_member_may_describe() {
    let Some(mut site) = Site::start("") else { return };
    let (open, _secret, user) =
        (site.topic(), site.topic(), site.user(&[(Read, ResourceType::Group)]));
    site.grant(vec![on_topic(&user, Read, &open)]);
    let mut member = Member::by_pattern(&site, &user);
    wait_for(|| !member.beat().is_empty());
    assert_eq!(member.told, [open.id].into());
}

/// Kafka resolves all the patterns of a group with the rights of one member.
#[test]
fn members_with_one_pattern_follow_their_own_rights_as_those_change_and_across_a_restart() {
    let Some(mut site) = Site::own("") else { return };
    let users = [(); 2].map(|()| site.user(&[(Read, ResourceType::Group)]));
    let topics = [(); 3]
        .map(|()| site.admin.create_topic(&format!("{}{}", site.prefix, Uuid::new_v4()), 4, &[]));
    let [a, b, shared] = &topics;
    let right = |user: usize, topic| on_topic(&users[user], Describe, topic);
    site.grant(vec![right(0, a), right(1, b), right(0, shared)]);
    let mut members = users.each_ref().map(|user| Member::by_pattern(&site, user));
    let settle = |members: &mut [Member; 2], shares: [&[&Topic]; 2]| {
        let shares = shares.map(|topics| BTreeSet::from_iter(topics.iter().map(|topic| topic.id)));
        wait_for(|| members.each_mut().map(Member::beat) == shares);
    };
    settle(&mut members, [&[a, shared], &[b]]);
    site.grant(vec![right(1, shared)]);
    settle(&mut members, [&[a, shared], &[b, shared]]);

    let restart = |site: &mut Site, members: &mut [Member; 2]| {
        site.kill_and_restart();
        members.iter_mut().zip(&users).for_each(|(member, user)| member.c = site.log_in(user));
    };
    restart(&mut site, &mut members);
    site.revoke(&right(0, shared));
    settle(&mut members, [&[a], &[b, shared]]);
    restart(&mut site, &mut members);
    site.revoke(&right(1, b));
    settle(&mut members, [&[a], &[shared]]);
    assert!(!members[0].told.contains(&b.id) && !members[1].told.contains(&a.id));
}

#[test]
fn a_classic_member_of_a_consumer_group_is_not_assigned_what_it_may_not_describe() {
    let Some(mut site) = Site::own("") else { return };
    let (secret, user) = (site.topic(), site.user(&[(Read, ResourceType::Group)]));
    let mut modern = Member::by_pattern(&site, &user);
    modern.beat();
    let (mut c, group) = (site.log_in(&user), modern.beat.group_id.clone());
    let protocols =
        vec![crate::groups::protocol("range", crate::groups::subscription(&secret, &[]))];
    let join = new!(
        JoinGroupRequest,
        group_id = group.clone(),
        session_timeout_ms = 30_000,
        protocol_type = text("consumer"),
        protocols = protocols
    );
    let joined = c.call(3, &with!(join, rebalance_timeout_ms = 60_000));
    let sync = new!(
        SyncGroupRequest,
        group_id = group,
        member_id = joined.member_id,
        generation_id = joined.generation_id
    );
    let synced = c.call(3, &sync);
    assert_eq!(
        (error(synced.error_code), crate::groups::assigned(synced.assignment)),
        (None, vec![])
    );
}

#[test]
fn only_one_who_may_read_the_offsets_topic_brings_it_about() {
    let Some(mut site) = Site::own("") else { return };
    let topic = Topic::named("__consumer_offsets");
    let request = metadata_request(&[&topic.name]).with_allow_auto_topic_creation(false);
    for (operation, expected) in [(Describe, Some(UnknownTopicOrPartition)), (Read, None)] {
        let user = site.user(&[]);
        site.grant(vec![on_topic(&user, operation, &topic)]);
        assert_eq!(error(site.log_in(&user).call(12, &request).topics[0].error_code), expected);
    }
}
