use proptest::prelude::*;

use super::*;

type Outcome = Result<Arc<Topic>, CatalogError>;

fn catalog() -> Catalog {
    let mut config = Config::default();
    config.limits.partitions = 20;
    config.topic_defaults.partitions = 2;
    Catalog::new(&config, 3, 7)
}

fn sized(name: &str, partitions: i32) -> NewTopic {
    NewTopic { partitions: Some(partitions), ..NewTopic::named(name) }
}

fn assigned(assignments: &[(i32, &[i32])]) -> NewTopic {
    let assignment =
        |&(partition, nodes): &(i32, &[i32])| Assignment { partition, nodes: nodes.to_vec() };
    NewTopic { assignments: assignments.iter().map(assignment).collect(), ..NewTopic::named("t") }
}

fn growth(name: &str, partitions: i32) -> Growth {
    Growth { name: name.into(), partitions, assignments: None }
}

fn by_name(name: &str) -> TopicRef {
    TopicRef::Name(name.into())
}

fn commit(catalog: &mut Catalog, plan: Plan) -> Vec<Outcome> {
    plan.changes.iter().for_each(|change| catalog.apply(change));
    plan.outcomes
}

fn create(catalog: &mut Catalog, topic: NewTopic) -> Outcome {
    let plan = catalog.plan_create(vec![topic], Uuid::new_v4);
    commit(catalog, plan).remove(0)
}

fn delete(catalog: &mut Catalog, topic: TopicRef) -> Outcome {
    let plan = catalog.plan_delete(vec![topic]);
    commit(catalog, plan).remove(0)
}

fn grow(catalog: &mut Catalog, growth: Growth) -> Outcome {
    let plan = catalog.plan_grow(vec![growth]);
    commit(catalog, plan).remove(0)
}

fn errors(plan: &Plan) -> Vec<Option<CatalogError>> {
    plan.outcomes.iter().map(|outcome| outcome.clone().err()).collect()
}

#[test]
fn names_follow_kafkas_rules() {
    for legal in ["a", "...", "A-z_0.9", &"x".repeat(249)] {
        assert_eq!(check_name(legal), Ok(()));
    }
    assert_eq!(check_name(""), Err(NameError::Empty));
    assert_eq!(check_name("."), Err(NameError::Dots));
    assert_eq!(check_name(".."), Err(NameError::Dots));
    assert_eq!(check_name(&"x".repeat(250)), Err(NameError::TooLong(250)));
    for illegal in ['/', ' ', 'é', '\0', '\x1b'] {
        let error = check_name(&format!("a{illegal}b")).unwrap_err();
        assert_eq!(error, NameError::Character(illegal));
        assert!(!error.to_string().contains(char::is_control));
    }
}

#[test]
fn dot_and_underscore_collide_until_the_first_topic_is_deleted() {
    let mut catalog = catalog();
    let plan = catalog.plan_create(vec![sized("a.b_c", 1), sized("a_b.c", 1)], Uuid::new_v4);
    let collision = CatalogError::NameCollision("a.b_c".into());
    assert_eq!(errors(&plan), [None, Some(collision.clone())]);
    commit(&mut catalog, plan);
    assert_eq!(create(&mut catalog, sized("a_b_c", 1)).unwrap_err(), collision);
    let exists = CatalogError::AlreadyExists("a.b_c".into());
    assert_eq!(create(&mut catalog, sized("a.b_c", 1)).unwrap_err(), exists);
    delete(&mut catalog, by_name("a.b_c")).unwrap();
    create(&mut catalog, sized("a_b_c", 1)).unwrap();
}

#[test]
fn neither_a_plan_nor_a_later_change_alters_a_snapshot() {
    let mut catalog = catalog();
    let plan = catalog.plan_create(vec![NewTopic::named("t")], Uuid::new_v4);
    let before = catalog.snapshot();
    let planned = commit(&mut catalog, plan).remove(0).unwrap();
    assert_eq!((before.topic_count(), before.partition_count()), (0, 0));
    assert_eq!((planned.partition_count(), planned.replication_factor), (2, UNNAMED_FACTOR));
    assert_eq!(catalog.snapshot().by_id(planned.id).unwrap().partitions, planned.partitions);
}

#[test]
fn partitions_go_round_the_shards_across_topics() {
    let mut catalog = catalog();
    let shards = |t: Outcome| t.unwrap().partitions.iter().map(|p| p.shard).collect::<Vec<_>>();
    assert_eq!(shards(create(&mut catalog, sized("a", 1))), [0]);
    assert_eq!(shards(create(&mut catalog, sized("b", 3))), [1, 2, 0]);
    assert_eq!(shards(grow(&mut catalog, growth("a", 3))), [0, 1, 2]);
}

#[test]
fn counts_must_be_positive_and_any_factor_is_remembered() {
    let mut catalog = catalog();
    let copies = |factor| NewTopic { replication_factor: Some(factor), ..NewTopic::named("t") };
    let mut refusal = |topic| create(&mut catalog, topic).unwrap_err();
    assert_eq!(refusal(sized("t", 0)), CatalogError::InvalidPartitions(0));
    assert_eq!(refusal(sized("t", i32::MIN)), CatalogError::InvalidPartitions(i32::MIN));
    assert_eq!(refusal(copies(0)), CatalogError::InvalidReplicationFactor(0));
    assert_eq!(create(&mut catalog, copies(3)).unwrap().replication_factor, 3);
}

#[test]
fn a_manual_assignment_puts_each_partition_on_the_one_node() {
    let mut catalog = catalog();
    let wrong: [&[(i32, &[i32])]; 6] = [
        &[(0, &[2])],
        &[(0, &[])],
        &[(0, &[1, 1])],
        &[(1, &[1])],
        &[(-1, &[1])],
        &[(0, &[1]), (0, &[1])],
    ];
    for assignments in wrong {
        let outcome = create(&mut catalog, assigned(assignments));
        assert!(matches!(outcome, Err(CatalogError::InvalidAssignment(_))), "{assignments:?}");
    }
    let right = assigned(&[(2, &[1]), (0, &[1]), (1, &[1])]);
    let counted = NewTopic { partitions: Some(3), ..right.clone() };
    assert_eq!(create(&mut catalog, counted).unwrap_err(), CatalogError::AssignmentWithCounts);
    assert_eq!(create(&mut catalog, right).unwrap().partition_count(), 3);

    let placed = |nodes| Growth { assignments: Some(nodes), ..growth("t", 4) };
    for nodes in [vec![], vec![vec![2]], vec![vec![1], vec![1]]] {
        let outcome = grow(&mut catalog, placed(nodes));
        assert!(matches!(outcome, Err(CatalogError::InvalidAssignment(_))));
    }
    assert_eq!(grow(&mut catalog, placed(vec![vec![1]])).unwrap().partition_count(), 4);
}

#[test]
fn settings_are_checked_and_resolved() {
    let mut catalog = catalog();
    let with = |value: &str| NewTopic {
        overrides: [("max.message.bytes".to_owned(), value.to_owned())].into(),
        ..NewTopic::named("t")
    };
    let error = create(&mut catalog, with("many")).unwrap_err();
    assert!(error.to_string().contains("max.message.bytes"), "{error}");
    assert_eq!(create(&mut catalog, with("500")).unwrap().settings.max_message_bytes, 500);
}

#[test]
fn the_partition_limit_counts_the_whole_request_and_deletion_frees_it() {
    let mut catalog = catalog();
    let topics = vec![sized("a", 15), sized("b", 6), sized("c", 5), sized("d", i32::MAX)];
    let plan = catalog.plan_create(topics, Uuid::new_v4);
    let over = |added, held| Some(CatalogError::PartitionLimit { added, held, limit: 20 });
    assert_eq!(errors(&plan), [None, over(6, 15), None, over(i32::MAX as usize, 20)]);
    commit(&mut catalog, plan);
    assert_eq!(grow(&mut catalog, growth("c", 6)).err(), over(1, 20));
    delete(&mut catalog, by_name("a")).unwrap();
    assert_eq!(grow(&mut catalog, growth("c", 20)).unwrap().partition_count(), 20);
}

#[test]
fn a_topic_only_grows() {
    let mut catalog = catalog();
    assert_eq!(grow(&mut catalog, growth("t", 3)).unwrap_err(), CatalogError::UnknownName);
    create(&mut catalog, sized("t", 3)).unwrap();
    assert_eq!(grow(&mut catalog, growth("t", 3)).unwrap_err(), CatalogError::NoGrowth(3));
    for asked in [2, i32::MIN] {
        let error = grow(&mut catalog, growth("t", asked)).unwrap_err();
        assert_eq!(error, CatalogError::Shrinkage { name: "t".into(), current: 3, asked });
    }
}

#[test]
fn a_topic_named_twice_in_a_request_is_left_alone() {
    let mut catalog = catalog();
    let id = create(&mut catalog, sized("a", 1)).unwrap().id;
    create(&mut catalog, sized("b", 1)).unwrap();
    for plan in [
        catalog.plan_create(vec![sized("c", 1), sized("d", 1), sized("c", 2)], Uuid::new_v4),
        catalog.plan_grow(vec![growth("a", 2), growth("b", 2), growth("a", 3)]),
        catalog.plan_delete(vec![by_name("a"), by_name("b"), TopicRef::Id(id)]),
    ] {
        let duplicate = Some(CatalogError::Duplicate);
        assert_eq!(errors(&plan), [duplicate.clone(), None, duplicate]);
        assert_eq!(plan.changes.len(), 1);
    }
}

#[test]
fn a_deletion_is_remembered_until_purged_and_its_id_is_not_used_again() {
    let mut catalog = catalog();
    let old = create(&mut catalog, sized("t", 1)).unwrap().id;
    assert_eq!(&*delete(&mut catalog, TopicRef::Id(old)).unwrap().name, "t");
    assert_eq!(delete(&mut catalog, TopicRef::Id(old)).unwrap_err(), CatalogError::UnknownId);
    assert_eq!(catalog.deleting(), [old]);

    let fresh = Uuid::from_u128(2);
    let mut ids = [Uuid::nil(), old, Uuid::from_bytes([0xf8; 16]), fresh].into_iter();
    let plan = catalog.plan_create(vec![sized("t", 1)], || ids.next().unwrap());
    assert_eq!(commit(&mut catalog, plan).remove(0).unwrap().id, fresh);
    catalog.apply(&Change::Purged { id: old });
    assert!(catalog.deleting().is_empty());
    assert_eq!(catalog.snapshot().by_name("t").unwrap().id, fresh);
}

#[test]
fn recovered_epochs_survive_growth() {
    let mut catalog = catalog();
    let id = create(&mut catalog, sized("t", 2)).unwrap().id;
    catalog
        .set_leader_epochs([(id, 1, 9), (id, 2, 9), (id, -1, 9), (Uuid::nil(), 0, 9)].into_iter());
    let topic = grow(&mut catalog, growth("t", 3)).unwrap();
    assert_eq!(topic.partitions.iter().map(|p| p.leader_epoch).collect::<Vec<_>>(), [7, 9, 7]);
}

#[test]
fn producer_id_blocks_never_overlap() {
    let mut catalog = catalog();
    let (first, first_change) = catalog.plan_producer_ids();
    catalog.apply(&first_change);
    let (second, second_change) = catalog.plan_producer_ids();
    catalog.apply(&second_change);
    catalog.apply(&first_change);
    assert_eq!([first, second, catalog.plan_producer_ids().0], [0..1000, 1000..2000, 2000..3000]);
}

#[test]
fn topics_are_listed_in_name_order_from_any_name() {
    let mut catalog = catalog();
    for name in ["c", "a", "d"] {
        create(&mut catalog, sized(name, 1)).unwrap();
    }
    let snapshot = catalog.snapshot();
    let from = |first| snapshot.topics_from(first).map(|t| &*t.name).collect::<String>();
    assert_eq!([from(""), from("b"), from("c"), from("e")], ["acd", "cd", "cd", ""]);
}

#[test]
fn the_stored_form_of_a_change_is_stable() {
    let stored = r#"{"change":"created","id":"00000000-0000-0000-0000-000000000002","name":"t",
        "partitions":4,"replication_factor":3,"overrides":{"cleanup.policy":"compact"}}"#;
    let mut catalog = catalog();
    catalog.apply(&serde_json::from_str(stored).unwrap());
    let topic = catalog.snapshot().by_id(Uuid::from_u128(2)).cloned().unwrap();
    assert_eq!((&*topic.name, topic.partition_count(), topic.replication_factor), ("t", 4, 3));
    assert!(topic.settings.compact);

    let stored = r#"{"change":"configured","id":"00000000-0000-0000-0000-000000000002",
        "overrides":{"segment.ms":"7"}}"#;
    catalog.apply(&serde_json::from_str(stored).unwrap());
    let settings = catalog.snapshot().by_name("t").unwrap().settings;
    assert_eq!((settings.compact, settings.segment_ms), (false, 7));
}

fn step(catalog: &Catalog, (kind, name, count): (u8, &str, i32)) -> Vec<Change> {
    match kind {
        0 | 1 => catalog.plan_create(vec![sized(name, count)], Uuid::new_v4).changes,
        2 => catalog.plan_grow(vec![growth(name, count)]).changes,
        3 => catalog.plan_delete(vec![by_name(name)]).changes,
        4 => catalog.deleting().into_iter().take(1).map(|id| Change::Purged { id }).collect(),
        5 => {
            let edits = vec![("segment.ms".into(), topic::Edit::Set(count.to_string()))];
            let asked = Reconfiguration { name: name.into(), replace: false, edits };
            catalog.plan_configure(vec![asked]).changes
        }
        _ => vec![catalog.plan_producer_ids().1],
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_way_of_replaying_gives_the_same_state(
        steps in prop::collection::vec(
            (0..7u8, prop::sample::select(vec!["a", "b", "c.d", "c_d"]), 0..9),
            0..60,
        ),
    ) {
        let mut live = catalog();
        let mut history = Vec::new();
        for input in steps {
            for change in step(&live, input) {
                live.apply(&change);
                history.push(change);
            }
        }
        let state = live.as_changes();
        let stuttered = history.iter().flat_map(|change| [change.clone(), change.clone()]).collect();
        for changes in [state.clone(), stuttered, [history, state.clone()].concat()] {
            let mut replayed = catalog();
            for change in &changes {
                let stored = serde_json::to_vec(change).unwrap();
                replayed.apply(&serde_json::from_slice(&stored).unwrap());
            }
            prop_assert_eq!(&replayed.as_changes(), &state);
            prop_assert_eq!(&replayed.lookalikes, &live.lookalikes);
            let snapshot = replayed.snapshot();
            let partitions: usize = snapshot.topics().map(|t| t.partitions.len()).sum();
            prop_assert_eq!(snapshot.partition_count(), partitions);
        }
    }
}

#[test]
fn only_a_new_topic_of_that_name_is_the_offsets_topic_and_no_uplink_takes_it() {
    let config = Config::default();
    let mut catalog = Catalog::new(&config, 1, 0);
    let view = create(&mut catalog.clone(), sized(OFFSETS_TOPIC, 3)).unwrap();
    assert!(view.is_internal() && view.settings.compact && !view.settings.delete);
    assert_eq!(view.partition_count(), OFFSETS_PARTITIONS);

    let (id, name, overrides) = (Uuid::new_v4(), OFFSETS_TOPIC.into(), view.overrides.clone());
    catalog.apply(&Change::Created { id, name, partitions: 1, replication_factor: 1, overrides });
    let stored = catalog.snapshot().by_id(id).unwrap().clone();
    assert!(!stored.is_internal());

    let uplink = crate::config::Uplink::to(vec!["localhost:1".into()], vec!["*".into()]);
    assert_eq!([view.goes_by(&uplink), stored.goes_by(&uplink)], [false, true]);
}
