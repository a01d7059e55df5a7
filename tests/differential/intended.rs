//! Where weirlog means to differ from Kafka. docs/compatibility.md gives the reasons.

/// Patterns for whole lines of the form `Api, case: path = weirlog's | Kafka's`.
pub const INTENDED: &[&str] = &[
    // What is not served.
    r"ApiVersions, .*: /api_keys/\d+ = absent \| present",
    r"ApiVersions, .*: /(supported|finalized)_features(/.* = absent \| present|_epoch = 0 \| \d+)",
    r"ListConfigResources, kinds \[8?\]: .*(= absent \| present|resource_type = 4 \| 8)",
    r"IncrementalAlterConfigs, broker: .*/error_code = 42 \| 0",
    r"Fetch, diverged: .*",
    r"DescribeQuorum, metadata: /nodes/_/listeners/(KAFKA = present \| absent|CONTROLLER = absent \| present)",
    r"DescribeQuorum, metadata: .*/leader_epoch = 0 \| \d+",
    // What is accepted though Kafka refuses it.
    r"CreateTopics, three-replicas: .*",
    r"Produce, far future: .*",
    r"Metadata, creates: /topics/new/(error_code = 0 \| 3|partitions/0 = present \| absent|topic_id = .*)",
    r"(Metadata, null list|OffsetFetch, all.*):  = present \| None",
    // Transactions.
    r"InitProducerId, (after )?expected when (next open at 1|open at 2): .*",
    r"WriteTxnMarkers, after the abort: /(producer_epoch|topics/t|transaction_state) = .*",
    r"WriteTxnMarkers, commit: .*/error_code = 42 \| 0",
    r"DescribeTransactions, .*/(empty\+|topics/__consumer_offsets) = absent \| present",
    r"DescribeProducers, .*/coordinator_epoch = -1 \| 0",
    r"DescribeProducers, (\w+ anew|fenced): .*/last_timestamp = -1 \| masked",
    // Defaults.
    r#".*/configs/message.timestamp.after.max.ms/value = "9223372036854775807" \| "3600000""#,
    r#".*/configs/segment.bytes/(value = "268435456" \| "1073741824"|config_source = 4 \| 5)"#,
    r".*/configs/min.insync.replicas/config_source = 5 \| 3",
    r"ConsumerGroupHeartbeat, .*: /heartbeat_interval_ms = 3000 \| 5000",
    r"ConsumerGroup(Heartbeat|Describe), .*_epoch = 1 \| 2",
    // Errors, and the fields beside them.
    r"Fetch, session of another connection: /(error_code = 70 \| 0|session_id = 0 \| masked)",
    r"Fetch, missing .*/aborted_transactions = None \| present",
    r"Fetch, isolation 1 at 6: .*/aborted_transactions = present \| None",
    r"Produce, (control batch|no key|old epoch|plain inside.*|unknown codec|wrong count): .*/log_start_offset = -1 \| 0",
    r"Produce, (repeated|added when next open at 2): .*/log_append_time_ms = -1 \| masked",
    r"Produce, unknown codec: .*/error_code = 87 \| -1",
    r"IncrementalAlterConfigs, unknown operation: .*/error_code = 42 \| -1",
];
