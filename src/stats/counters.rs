//! What a shard counts.

macro_rules! counters {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Counter { $($variant,)* }

        impl Counter {
            pub const ALL: &[Counter] = &[$(Counter::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Counter::$variant => $name,)* }
            }
        }
    };
}

counters! {
    ConnectionsOpened = "connections_opened",
    ConnectionsClosed = "connections_closed",
    ConnectionsMovedIn = "connections_moved_in",
    ConnectionsMovedOut = "connections_moved_out",
    Logins = "logins",
    FailedLogins = "failed_logins",
    Denials = "denials",
    ThrottledRequests = "throttled_requests",
    TlsBytes = "tls_bytes",
    BatchesIn = "batches_in",
    RecordsIn = "records_in",
    BytesIn = "bytes_in",
    PlainBytesIn = "plain_bytes_in",
    RecordsOut = "records_out",
    BytesOut = "bytes_out",
    DuplicateBatches = "duplicate_batches",
    RecompressedBatches = "recompressed_batches",
    RefusedBatches = "refused_batches",
    FailedReads = "failed_reads",
    WritevBytes = "writev_bytes",
    SendfileBytes = "sendfile_bytes",
    SpliceBytes = "splice_bytes",
    CheckedBytes = "checked_bytes",
    JournalRounds = "journal_rounds",
    JournalBytes = "journal_bytes",
    DirectCommits = "direct_commits",
    SegmentWrites = "segment_writes",
    SegmentBytes = "segment_bytes",
    UringWrites = "uring_writes",
    ThreadWrites = "thread_writes",
    Checkpoints = "checkpoints",
    Compactions = "compactions",
    FailedCompactions = "failed_compactions",
    CompactedRecords = "compacted_records",
    DeletedBytes = "deleted_bytes",
    DroppedBytes = "dropped_bytes",
    CopiedBytes = "copied_bytes",
    ScrubbedBytes = "scrubbed_bytes",
    MendedBytes = "mended_bytes",
    DiskStalls = "disk_stalls",
    Rebalances = "rebalances",
    TransactionsCommitted = "transactions_committed",
    TransactionsAborted = "transactions_aborted",
    TransactionTimeouts = "transaction_timeouts",
    ShardMessages = "shard_messages",
}
