//! Transactions. Each request meets a transactional id in each state, at each nearby epoch.

use std::fmt::Debug;

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::protocol::Request;
use weirlog::record::{Builder, Codec};

use crate::classic::Member;
use crate::consumer;
use crate::offsets::{self, note_offsets};
use crate::side::Protocol::{Original, Second};
use crate::side::*;

const STATES: [&str; 10] = [
    "empty",
    "bumped",
    "replaced",
    "open",
    "committed",
    "aborted",
    "committed anew",
    "aborted anew",
    "next open",
    "fenced",
];

/// The last version of each protocol meets every state. The others differ only in their error codes.
const THOROUGH: [(ApiKey, i16); 9] = [
    (ApiKey::InitProducerId, 5),
    (ApiKey::AddPartitionsToTxn, 5),
    (ApiKey::AddOffsetsToTxn, 4),
    (ApiKey::Produce, 11),
    (ApiKey::Produce, 13),
    (ApiKey::TxnOffsetCommit, 4),
    (ApiKey::TxnOffsetCommit, 6),
    (ApiKey::EndTxn, 4),
    (ApiKey::EndTxn, 5),
];
const BRIEF: [(&str, i16); 3] = [("empty", 1), ("open", 1), ("replaced", 1)];

/// A producer that began at epoch 1 and has not heard of a later one. "Anew" is by the second
/// protocol. What it writes is in partition 0, and in the group of its own name.
fn in_state(s: &Side, name: &str, state: &str, topic: &Topic) -> Transactor {
    let protocol = if state.ends_with("anew") || state == "next open" { Second } else { Original };
    let mut t = Transactor::start(s.address(), &s.name(name), protocol);
    t.init();
    if !STATES[..3].contains(&state) {
        t.write(topic, 0, "value");
        t.offset(&s.name(name), topic, 1);
    }
    let mut later = t.twin();
    match state {
        "bumped" => _ = later.try_init(4, t.identity()).unwrap(),
        "replaced" | "fenced" => later.init(),
        "committed" | "committed anew" | "next open" => later.commit(),
        "aborted" | "aborted anew" => later.abort(),
        _ => {}
    }
    if state == "next open" {
        later.write(topic, 0, "value");
    }
    t
}

/// Compares the answers, and what each leaves of the transaction.
fn ask_in_every_state<R: Request<Response: Debug>>(
    s: &mut Side,
    case: &str,
    request: impl Fn(&Transactor, &Topic) -> R,
) {
    let topic = s.topic(case, &[]);
    let is_thorough = THOROUGH.contains(&(ApiKey::try_from(R::KEY).unwrap(), s.version));
    let all = STATES.into_iter().flat_map(|state| [(state, 1), (state, 2)]);
    for (state, epoch) in all.filter(|case| is_thorough || BRIEF.contains(case)) {
        let case = format!("{case} when {state} at {epoch}");
        let mut t = in_state(s, &case, state, &topic);
        t.adopt((t.producer_id, epoch));
        ask_patiently(s, &case, &mut t, |t| request(t, &topic));
    }
    let mut t = in_state(s, case, "committed", &topic);
    t.producer_id += 1_000_000;
    s.ask(&format!("{case} from another producer"), &request(&t, &topic));
    for (who, id) in [("an unknown id", s.name(&format!("no {case}")).0), ("an empty id", text(""))]
    {
        t.id = id.into();
        s.ask(&format!("{case} from {who}"), &request(&t, &topic));
    }
}

/// Asks again if Kafka first has a transaction to abort.
fn ask_patiently<R: Request<Response: Debug>>(
    s: &mut Side,
    case: &str,
    t: &mut Transactor,
    request: impl Fn(&Transactor) -> R,
) {
    let request = request(t);
    if request.encode(&mut Vec::new(), s.version).is_err() {
        return;
    }
    let answer = wait_for_some(|| {
        let answer = t.c.call(s.version, &request);
        (!(t.is_on_kafka() && format!("{answer:?}").contains("error_code: 51,"))).then_some(answer)
    });
    s.note::<R>(case, &answer);
    note_state(s, &format!("after {case}"), t);
}

fn note_state(s: &mut Side, case: &str, t: &mut Transactor) {
    wait_for(|| !t.state().starts_with("Prepare"));
    let mut state = t.describe();
    state.topics.retain(|one| s.is_own()(&one.topic));
    s.note::<DescribeTransactionsRequest>(case, &state);
}

pub fn init_producer_id(s: &mut Side) {
    ask_in_every_state(s, "new", |t, _| t.init_request((-1, -1)));
    ask_in_every_state(s, "expected", |t, _| t.init_request(t.identity()));
    let t = Transactor::new(s.address(), &s.name("x"), Original);
    for timeout in [-1, 0, 1, 900_000, 900_001] {
        let request = with!(t.init_request((-1, -1)), transaction_timeout_ms = timeout);
        s.ask(&format!("timeout {timeout}"), &request);
    }
    s.ask("transactional epoch without id", &t.init_request((-1, 0)));
}

pub fn add_partitions(s: &mut Side) {
    let version = s.version;
    ask_in_every_state(s, "add", |t, topic| t.add_request(version, topic, &[0, 1]));
    if version >= 4 {
        ask_in_every_state(s, "verify", |t, topic| {
            let mut request = t.add_request(version, topic, &[0, 1]);
            request.transactions[0].verify_only = true;
            request
        });
    }
    let (topic, missing) = (s.topic("t", &[]), s.missing_topic());
    for (case, topic, partitions) in [
        ("missing partition", &topic, &[0, 2][..]),
        ("missing topic", &missing, &[0]),
        ("twice", &topic, &[1, 1]),
        ("no partitions", &topic, &[]),
    ] {
        let mut t = in_state(s, case, "empty", topic);
        ask_patiently(s, case, &mut t, |t| t.add_request(version, topic, partitions));
    }
}

pub fn add_offsets(s: &mut Side) {
    ask_in_every_state(s, "add", |t, _| t.add_group_request(&t.id));
    let mut t = Transactor::start(s.address(), &s.name("x"), Original);
    ask_patiently(s, "empty group id", &mut t, |t| t.add_group_request(""));
}

pub fn end(s: &mut Side) {
    ask_in_every_state(s, "commit", |t, _| t.end_request(true));
    ask_in_every_state(s, "abort", |t, _| t.end_request(false));
}

pub fn produce(s: &mut Side) {
    for (case, partition) in [("added", 0), ("other", 1)] {
        ask_in_every_state(s, case, |t, topic| {
            t.produce_request(topic, &[(partition, t.batch(topic, partition, "value"))])
        });
    }
    let topic = s.topic("open", &[]);
    let t = in_state(s, "x", "open", &topic);
    let to = |partition, batch| t.produce_request(&topic, &[(partition, batch)]);
    let mut plain = Builder::new(Codec::None);
    plain.producer(t.producer_id, t.epoch, 1);
    s.ask("plain inside a transaction", &to(0, batch_from(plain, &["value"])));
    s.ask("first of a transaction lost", &to(1, batch_from(t.builder(1), &["v"])));
    s.ask(
        "transactional without id",
        &with!(to(0, t.batch(&topic, 0, "v")), transactional_id = None),
    );
    s.ask("transactional to a missing partition", &to(2, t.batch(&topic, 2, "v")));
}

pub fn commit_offsets(s: &mut Side) {
    ask_in_every_state(s, "commit", |t, topic| t.offset_request(&t.id, topic, 7));
    let topic = s.topic("t", &[]);
    let (mut t, own) = (in_state(s, "x", "open", &topic), s.group("x"));
    let good = t.offset_request(&own, &topic, 7);
    for (case, index, note) in [
        ("null metadata", 1, None),
        ("long metadata", 0, Some("x".repeat(4097))),
        ("missing partition", 2, None),
        ("metadata", 0, Some("note".to_owned())),
    ] {
        let mut request = good.clone();
        let one = &mut request.topics[0].partitions[0];
        (one.partition_index, one.committed_leader_epoch) = (index, 3);
        one.committed_metadata = note.as_deref().map(text);
        s.ask(case, &request);
    }
    s.ask("missing topic", &t.offset_request(&own, &s.missing_topic(), 7));
    s.ask("no topics", &with!(good, topics = vec![]));

    let (stable, unsynced) = (Member::stable(s, "stable"), Member::joined(s, "unsynced"));
    let (rebalancing, _newcomer) = Member::rebalancing(s, "rebalancing");
    let (next, missing, nameless) =
        (consumer::stable(s, "consumers", &topic), s.group("no"), text(""));
    for (case, group, id, instance, generation) in [
        ("member", &stable.group, &*stable.id, Some("i"), 1),
        ("old generation", &stable.group, &stable.id, None, 0),
        ("member without generation", &stable.group, &stable.id, None, -1),
        ("stranger", &stable.group, "x", None, 1),
        ("replaced instance", &stable.group, "x", Some("i"), 1),
        ("outsider", &stable.group, "", None, -1),
        ("before its sync", &unsynced.group, &unsynced.id, None, 1),
        ("rebalancing", &rebalancing.group, &rebalancing.id, None, 1),
        ("consumer", &next.group_id, "m", None, next.member_epoch),
        ("consumer's old epoch", &next.group_id, "m", None, 0),
        ("consumer's future epoch", &next.group_id, "m", None, 99),
        ("stranger to consumers", &next.group_id, "x", None, next.member_epoch),
        ("outsider to consumers", &next.group_id, "", None, -1),
        ("member of a missing group", &missing, "m", None, 1),
        ("empty group id", &GroupId(nameless), "", None, -1),
    ] {
        t.try_add_group(3, group).unwrap();
        let request = with!(good, group_id = group.clone(), member_id = text(id));
        let request = with!(request, generation_id_or_member_epoch = generation);
        s.ask(case, &with!(request, group_instance_id = instance.map(text)));
    }
    t.commit();
    note_offsets(s, "what was committed", &own);
}

pub fn fetch_offsets(s: &mut Side) {
    let topic = s.topic("pending", &[]);
    offsets::committed_group(s, "pending again", &topic);
    for name in ["pending", "pending again"] {
        in_state(s, name, "open", &topic);
        for (which, topic) in [("some", Some(&topic)), ("all", None)] {
            let request = offsets::fetch_request(s.version, &s.group(name), topic);
            s.ask(&format!("{which} {name}"), &request);
            s.ask(&format!("{which} {name}, stable"), &with!(request, require_stable = true));
        }
    }
}

/// Partition 0 holds a committed, an aborted and an open transaction, and ends at offset 5.
fn mixed_topic(s: &mut Side) -> Topic {
    let topic = s.topic("mixed", &[]);
    for state in ["committed", "aborted anew", "open"] {
        in_state(s, state, state, &topic);
    }
    topic
}

pub fn fetch(s: &mut Side) {
    let topic = mixed_topic(s);
    for (level, offset) in [0, 1].into_iter().flat_map(|level| (0..7).map(move |at| (level, at))) {
        let request = with!(fetch_request(&topic, &[(0, offset)]), isolation_level = level);
        s.ask_then(&format!("isolation {level} at {offset}"), &request, |_, answer| {
            // The batches hold producer ids and the time.
            let bytes = &mut answer.responses[0].partitions[0].records;
            let found = records_in(bytes.as_deref().unwrap_or_default());
            let kept = Vec::from_iter(found.into_iter().map(|one| (one.offset, one.key)));
            *bytes = bytes.as_ref().map(|_| format!("{kept:?}").into());
        });
    }
}

pub fn list_offsets(s: &mut Side) {
    let topic = mixed_topic(s);
    for level in [0, 1] {
        let request = with!(list_offsets_request(&topic, &[(0, LATEST)]), isolation_level = level);
        s.ask(&format!("isolation {level}"), &request);
    }
}

pub fn describe(s: &mut Side) {
    let topic = s.topic("t", &[]);
    let mut ids = Vec::from(STATES.map(|state| in_state(s, state, state, &topic).id));
    ids.extend([s.name("missing").0.into(), text("").into(), ids[0].clone()]);
    s.ask("each state", &new!(DescribeTransactionsRequest, transactional_ids = ids));
    s.ask("no ids", &DescribeTransactionsRequest::default());
}

pub fn list(s: &mut Side) {
    let topic = s.topic("t", &[]);
    let first = STATES.map(|state| in_state(s, state, state, &topic))[0].producer_id;
    let all = ListTransactionsRequest::default();
    let states =
        |states: &[&str]| with!(all, state_filters = states.iter().map(|s| text(s)).collect());
    let pattern = |pattern| with!(all, transactional_id_pattern = Some(text(pattern)));
    for (case, request) in [
        ("all", all.clone()),
        ("states", states(&["Ongoing", "CompleteAbort"])),
        ("passing states", states(&["PrepareCommit", "PrepareAbort", "PrepareEpochFence", "Dead"])),
        ("unknown states", states(&["ongoing", "Unknown", ""])),
        ("producers", with!(all, producer_id_filters = vec![first.into(), (-1).into()])),
        ("older than an hour", with!(all, duration_filter = 3_600_000)),
        ("pattern", pattern(".*(open|anew)")),
        ("part of an id", pattern("open")),
        ("empty pattern", pattern("")),
        ("bad pattern", pattern("(")),
    ] {
        s.ask_then(case, &request, |s, answer| {
            answer.transaction_states.retain(|one| s.is_own()(&one.transactional_id));
        });
    }
}

pub fn describe_producers(s: &mut Side) {
    let ask = |s: &mut Side, case: &str, name: TopicName| {
        let topic = new!(TopicRequest, name = name, partition_indexes = vec![0, 1, 2]);
        s.ask(case, &new!(DescribeProducersRequest, topics = vec![topic]));
    };
    for state in STATES {
        let topic = s.topic(&state.replace(' ', "_"), &[]);
        in_state(s, state, state, &topic);
        ask(s, state, topic.name);
    }
    ask(s, "missing topic", s.name("missing"));
    ask(s, "bad name", s.name("a b"));
    s.ask("no topics", &DescribeProducersRequest::default());
}

pub fn write_markers(s: &mut Side) {
    let topic = s.topic("t", &[]);
    let mut t = in_state(s, "x", "open", &topic);
    let good = t.forced_abort(&topic, 0);
    let changed = |marker| with!(good, markers = vec![marker]);
    s.ask("old epoch", &changed(with!(good.markers[0], producer_epoch = 0)));
    s.ask("missing partition", &t.forced_abort(&topic, 2));
    s.ask("missing topic", &t.forced_abort(&s.missing_topic(), 0));
    s.ask("no markers", &with!(good, markers = vec![]));
    s.ask("abort", &good);
    let request = with!(list_offsets_request(&topic, &[(0, LATEST)]), isolation_level = 1);
    let stable = s.setup.call(9, &request);
    s.note::<ListOffsetsRequest>("after the abort", &stable);
    note_state(s, "after the abort", &mut t);
    s.ask("again", &good);
    let other = in_state(s, "y", "open", &topic).forced_abort(&topic, 0);
    s.ask("commit", &changed(with!(other.markers[0], transaction_result = true)));
}
