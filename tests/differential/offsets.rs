//! Committed offsets.

use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::*;

use crate::classic::{Member, ask_as_strangers, assorted_groups};
use crate::side::*;
use crate::{consumer, transactions};

/// From outside the group.
fn commit_request(
    group: &GroupId,
    topic: &Topic,
    index: i32,
    note: Option<&str>,
) -> OffsetCommitRequest {
    let partition = new!(
        OffsetCommitRequestPartition,
        partition_index = index,
        committed_offset = 7,
        committed_leader_epoch = 3,
        committed_metadata = note.map(text)
    );
    let topic = new!(OffsetCommitRequestTopic, name = topic.name.clone(), topic_id = topic.id);
    let topics = vec![with!(topic, partitions = vec![partition])];
    new!(OffsetCommitRequest, group_id = group.clone(), topics = topics)
}

/// A group without members that has an offset for partition 0.
pub fn committed_group(s: &mut Side, name: &str, topic: &Topic) -> GroupId {
    let group = s.group(name);
    let answer = s.setup.call(8, &commit_request(&group, topic, 0, Some("note")));
    assert_eq!(answer.topics[0].partitions[0].error_code, 0);
    group
}

/// For partitions 0 to 2 of `topic`, or for all that have an offset.
pub fn fetch_request(version: i16, group: &GroupId, topic: Option<&Topic>) -> OffsetFetchRequest {
    if version < 8 {
        let one = |topic: &Topic| {
            vec![new!(
                OffsetFetchRequestTopic,
                name = topic.name.clone(),
                partition_indexes = vec![0, 1, 2]
            )]
        };
        return new!(OffsetFetchRequest, group_id = group.clone(), topics = topic.map(one));
    }
    let one = |topic: &Topic| {
        let topic = new!(OffsetFetchRequestTopics, name = topic.name.clone(), topic_id = topic.id);
        vec![with!(topic, partition_indexes = vec![0, 1, 2])]
    };
    let group = new!(OffsetFetchRequestGroup, group_id = group.clone(), topics = topic.map(one));
    new!(OffsetFetchRequest, groups = vec![group])
}

pub fn note_offsets(s: &mut Side, case: &str, group: &GroupId) {
    let answer = s.setup.call(8, &fetch_request(8, group, None));
    s.note::<OffsetFetchRequest>(case, &answer);
}

pub fn commit(s: &mut Side) {
    let (topic, group) = (s.topic("t", &[]), s.group("outside"));
    let outside = commit_request(&group, &topic, 0, Some("note"));
    s.ask("from outside", &outside);
    s.ask("null metadata", &commit_request(&group, &topic, 1, None));
    s.ask("long metadata", &commit_request(&group, &topic, 0, Some(&"x".repeat(4097))));
    s.ask("missing partition", &commit_request(&group, &topic, 2, None));
    s.ask("missing topic", &commit_request(&group, &s.missing_topic(), 0, None));
    s.ask("no topics", &with!(outside, topics = vec![]));
    note_offsets(s, "what was committed", &group);

    let from = |group: &GroupId, id: &StrBytes, generation| {
        let request = with!(outside, group_id = group.clone(), member_id = id.clone());
        with!(request, generation_id_or_member_epoch = generation)
    };
    let member = Member::stable(s, "g");
    let good = from(&member.group, &member.id, 1);
    s.ask("member", &good);
    s.ask("outsider", &from(&member.group, &text(""), -1));
    ask_as_strangers!(s, good, generation_id_or_member_epoch);
    let member = Member::joined(s, "unsynced");
    s.ask("before its sync", &from(&member.group, &member.id, 1));
    let (member, _newcomer) = Member::rebalancing(s, "rebalancing");
    s.ask("rebalancing", &from(&member.group, &member.id, 1));

    let next = consumer::stable(s, "consumer", &topic);
    for (case, id, epoch) in [
        ("consumer", "m", next.member_epoch),
        ("consumer's old epoch", "m", 0),
        ("consumer's future epoch", "m", 99),
        ("stranger to consumers", "x", next.member_epoch),
        ("outsider to consumers", "", -1),
    ] {
        s.ask(case, &from(&next.group_id, &text(id), epoch));
    }
}

pub fn fetch(s: &mut Side) {
    let (topic, missing) = (s.topic("t", &[]), s.missing_topic());
    let group = committed_group(s, "g", &topic);
    for (case, group, topic) in [
        ("some", &group, Some(&topic)),
        ("all", &group, None),
        ("missing topic", &group, Some(&missing)),
        ("missing group", &s.group("missing"), Some(&topic)),
        ("all of a missing group", &s.group("missing"), None),
    ] {
        s.ask(case, &fetch_request(s.version, group, topic));
    }
    s.ask("stable", &with!(fetch_request(s.version, &group, None), require_stable = true));
    transactions::fetch_offsets(s);
    if s.version >= 9 {
        let next = consumer::stable(s, "g", &topic);
        for (case, id, epoch) in
            [("member", "m", next.member_epoch), ("wrong epoch", "m", 99), ("stranger", "x", 1)]
        {
            let mut request = fetch_request(s.version, &group, Some(&topic));
            (request.groups[0].member_id, request.groups[0].member_epoch) = (Some(text(id)), epoch);
            s.ask(case, &request);
        }
    }
}

pub fn delete(s: &mut Side) {
    let groups = assorted_groups(s);
    let topic = |name| {
        let partitions =
            [0, 2].map(|index| new!(OffsetDeleteRequestPartition, partition_index = index));
        new!(OffsetDeleteRequestTopic, name = name, partitions = partitions.to_vec())
    };
    s.topic("unread", &[]);
    let topics = ["t", "unread", "missing"].map(|name| topic(s.name(name))).to_vec();
    for group in groups {
        let case = format!("group {:?}", group.rsplit('-').next().unwrap());
        s.ask(&case, &new!(OffsetDeleteRequest, group_id = group, topics = topics.clone()));
    }
    note_offsets(s, "what is left", &s.group("offsets"));
}
