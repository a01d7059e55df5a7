use proptest::prelude::*;

use super::*;

/// `a=1;b=2`
fn overrides(text: &str) -> Overrides {
    let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

#[test]
fn the_table_is_sorted_and_its_defaults_pass() {
    assert!(TABLE.is_sorted_by(|a, b| a.name < b.name));
    let all = describe(&TopicDefaults::default(), &Overrides::new());
    assert_eq!(all.len(), 37, "as many as Kafka 4.4 lists");
    assert_eq!(check(&all.into_iter().map(|one| (one.name.into(), one.value)).collect()), Ok(()));
}

#[test]
fn spellings_that_kafka_accepts_are_accepted() {
    for text in [
        "cleanup.policy=",
        "cleanup.policy= compact , delete",
        "cleanup.policy=compact,compact",
        "retention.ms= +05 ",
        "retention.bytes=-5",
        "preallocate=FALSE",
        "compression.lz4.level=+09",
        "file.delete.delay.ms=0",
        "min.cleanable.dirty.ratio=1e-1",
        "compression.gzip.level=-1",
        "leader.replication.throttled.replicas= ",
        "remote.storage.enable=False",
        "min.insync.replicas=5",
    ] {
        assert_eq!(check(&overrides(text)), Ok(()), "{text}");
    }
}

#[test]
fn refusals_name_the_setting_and_the_cause() {
    for (text, expected) in [
        ("retention_ms=1", "name: \"retention_ms\"; did you mean retention.ms?"),
        ("\x1b[2J=1", r#"name: "\u{1b}[2J""#),
        ("cleanup.policy=Compact", "cleanup.policy: String must be one of: compact, delete"),
        ("cleanup.policy=compact,", "cleanup.policy: String must be one of"),
        ("retention.ms=-2", "retention.ms: Value must be at least -1"),
        ("retention.ms=7d", "retention.ms: Not a number of type LONG"),
        ("segment.bytes=1000", "segment.bytes: Value must be at least 1048576"),
        ("segment.bytes=2147483648", "segment.bytes: Not a number of type INT"),
        ("preallocate=1", "either true or false"),
        ("min.cleanable.dirty.ratio=1.1", "no more than 1"),
        ("min.cleanable.dirty.ratio=NaN", "at least 0"),
        ("compression.gzip.level=0", "between 1 and 9"),
        ("leader.replication.throttled.replicas=x", "the literal '*'"),
        ("min.compaction.lag.ms=10;max.compaction.lag.ms=5", "(10) is greater than"),
        ("preallocate=true", "preallocate can only be false"),
        ("remote.storage.enable=true", "remote.storage.enable can only be false"),
        ("leader.replication.throttled.replicas=*", "replicas can only be empty"),
        ("leader.replication.throttled.replicas=0:1,, 1:2", "replicas can only be empty"),
        ("local.retention.ms=1000", "local.retention.ms can only be -2"),
        ("file.delete.delay.ms=60001", "file.delete.delay.ms can be at most 60000"),
        (&format!("segment.ms={}1", " ".repeat(VALUE_BYTES_MAX)), "no longer than 32767"),
    ] {
        let message = check(&overrides(text)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_topic_wins_over_the_broker_and_the_broker_over_the_table() {
    let defaults = TopicDefaults { retention: None, segment_size: 2 << 20, ..Default::default() };
    let own = overrides("cleanup.policy=delete, compact ;message.timestamp.type= LogAppendTime");
    let expected = Settings {
        copies: None,
        min_in_sync: 1,
        unclean_election: false,
        segment_bytes: 2 << 20,
        segment_ms: 604_800_000,
        max_message_bytes: 1_048_588,
        codec: None,
        levels: Default::default(),
        delete: true,
        retention_ms: None,
        retention_bytes: None,
        retention_by_timestamp: false,
        drop_oldest: false,
        compact: true,
        delete_retention_ms: 86_400_000,
        min_compaction_lag_ms: 0,
        max_compaction_lag_ms: i64::MAX,
        min_dirty_ratio: 0.5,
        log_append_time: true,
        timestamp_before_max_ms: i64::MAX,
        timestamp_after_max_ms: i64::MAX,
    };
    assert_eq!(Settings::resolve(&defaults, &own), expected);

    let described = describe(&defaults, &overrides("segment.bytes=3000000"));
    for (name, value, source) in [
        ("segment.bytes", "3000000", Source::Topic),
        ("retention.ms", "-1", Source::Broker),
        ("cleanup.policy", "delete", Source::Default),
    ] {
        assert!(described.contains(&Described { name, value: value.into(), source }), "{name}");
    }
    let tiny = overrides("internal.segment.bytes=1000;segment.bytes=3000000");
    assert_eq!(Settings::resolve(&defaults, &tiny).segment_bytes, 1000);
}

#[test]
fn a_value_is_shown_in_its_plain_spelling_above_the_layers_that_it_hides() {
    let defaults = TopicDefaults { retention: None, ..Default::default() };
    for (text, expected) in [
        ("retention.ms= +05 ", "retention.ms=5 log.retention.ms=-1"),
        (
            "segment.bytes=2000000",
            "segment.bytes=2000000 log.segment.bytes=268435456 log.segment.bytes=1073741824",
        ),
        ("remote.storage.enable=FALSE", "remote.storage.enable=false"),
        ("cleanup.policy=compact, compact", "cleanup.policy=compact log.cleanup.policy=delete"),
    ] {
        let shown = show(&defaults, &overrides(text));
        let own = shown.iter().find(|setting| setting.source == Source::Topic).unwrap();
        let layers = own.layers.iter().map(|layer| format!("{}={}", layer.name, layer.value));
        assert_eq!(Vec::from_iter(layers).join(" "), expected);
    }
    let ratios = ["1", "0", ".25", "0.001", "1e-4", "0.00025"];
    let plain = ratios.map(|ratio| kind::Kind::Ratio.read(ratio).unwrap());
    assert_eq!(plain, ["1.0", "0.0", "0.25", "0.001", "1.0E-4", "2.5E-4"]);
}

#[test]
fn lists_are_edited_by_item_however_they_were_spaced() {
    let policy = |before: &str, change| {
        let after = edit(overrides(before), vec![("cleanup.policy".into(), change)]);
        after.map(|after| after["cleanup.policy"].clone())
    };
    assert_eq!(policy("", Edit::Append(" compact, delete".into())).unwrap(), "delete,compact");
    assert_eq!(policy("cleanup.policy= ", Edit::Append("compact".into())).unwrap(), "compact");
    let spaced = "cleanup.policy= compact , delete,compact";
    assert_eq!(policy(spaced, Edit::Subtract("compact,other".into())).unwrap(), "delete");
    assert!(matches!(policy("", Edit::Append(String::new())), Err(SettingError::Invalid { .. })));
}

#[test]
fn every_setting_is_documented() {
    let page = include_str!("../../../docs/configuration.md");
    for definition in TABLE {
        assert!(page.contains(&format!("`{}`", definition.name)), "{}", definition.name);
        assert!(!definition.about.is_empty(), "{}", definition.name);
    }
}

proptest! {
    #![proptest_config(crate::config::tests::seeded())]

    #[test]
    fn a_value_takes_effect_exactly_when_it_passes(
        index in 0..TABLE.len(),
        value in " ?[-+]?[0-9]{0,20} ?|\\PC{0,8}",
    ) {
        let own = Overrides::from([(TABLE[index].name.into(), value)]);
        let defaults = TopicDefaults::default();
        let in_effect = describe(&defaults, &own).iter().any(|one| one.source == Source::Topic);
        prop_assert_eq!(in_effect, check(&own).is_ok());
        prop_assert!(Settings::resolve(&defaults, &own).segment_bytes > 0);
    }
}
