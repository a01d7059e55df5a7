//! The consumer group protocol.

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use crate::classic::{Member, assorted_groups};
use crate::side::*;

fn join(s: &Side, group: &str, topic: &Topic) -> ConsumerGroupHeartbeatRequest {
    new!(
        ConsumerGroupHeartbeatRequest,
        group_id = s.group(group),
        member_id = text("m"),
        rebalance_timeout_ms = TIMEOUT_MS,
        subscribed_topic_names = Some(vec![topic.name.clone()]),
        topic_partitions = Some(vec![])
    )
}

/// Joins, waits for both partitions of `topic` and acknowledges them. Returns the next heartbeat.
fn settle(
    s: &mut Side,
    join: &ConsumerGroupHeartbeatRequest,
    topic: &Topic,
) -> ConsumerGroupHeartbeatRequest {
    let mut request = join.clone();
    wait_for(|| {
        let answer = s.setup.call(1, &request);
        assert_eq!(answer.error_code, 0, "{:?}", answer.error_message);
        request.member_epoch = answer.member_epoch;
        answer.assignment.is_some_and(|assignment| !assignment.topic_partitions.is_empty())
    });
    let owned = new!(TopicPartitions, topic_id = topic.id, partitions = vec![0, 1]);
    s.setup.call(1, &with!(request, topic_partitions = Some(vec![owned])));
    let next = new!(ConsumerGroupHeartbeatRequest, group_id = request.group_id);
    with!(next, member_id = request.member_id, member_epoch = request.member_epoch)
}

/// A group whose one member owns `topic`. Returns that member's next heartbeat.
pub fn stable(s: &mut Side, group: &str, topic: &Topic) -> ConsumerGroupHeartbeatRequest {
    settle(s, &join(s, group, topic), topic)
}

pub fn heartbeat(s: &mut Side) {
    let topic = s.topic("t", &[]);
    let first = join(s, "unmade", &topic);
    let owned = Some(vec![new!(TopicPartitions, topic_id = topic.id, partitions = vec![0])]);
    for (case, request) in [
        ("no group id", with!(first, group_id = GroupId::default())),
        ("no timeout", with!(first, rebalance_timeout_ms = -1)),
        ("no subscription", with!(first, subscribed_topic_names = None)),
        ("no list of partitions", with!(first, topic_partitions = None)),
        ("owns at its join", with!(first, topic_partitions = owned)),
        ("empty instance id", with!(first, instance_id = Some(text("")))),
        ("empty rack", with!(first, rack_id = Some(text("")))),
        ("unknown assignor", with!(first, server_assignor = Some(text("none")))),
        ("bad pattern", with!(first, subscribed_topic_regex = Some(text("(")))),
        ("bad epoch", with!(first, member_epoch = -3)),
        ("missing group", with!(first, group_id = s.group("missing"), member_epoch = 1)),
        ("joins", join(s, "new", &topic)),
    ] {
        s.ask(case, &request);
    }
    let unnamed = with!(join(s, "unnamed", &topic), member_id = text(""));
    s.ask_then("no member id", &unnamed, |s, answer| {
        s.alias(answer.member_id.clone().unwrap_or_default(), "member");
    });

    let next = stable(s, "g", &topic);
    s.ask("steady", &next);
    s.ask("stranger", &with!(next, member_id = text("x")));
    s.ask("future epoch", &with!(next, member_epoch = 99));
    s.ask("away without instance id", &with!(next, member_epoch = -2));
    s.ask("leaves", &with!(next, member_epoch = -1));
    s.ask("after leaving", &next);

    let fixed = with!(join(s, "static", &topic), instance_id = Some(text("i")));
    let next = with!(settle(s, &fixed, &topic), instance_id = Some(text("i")));
    s.ask("instance in use", &with!(fixed, member_id = text("n")));
    s.ask("fenced", &with!(next, member_id = text("n")));
    s.ask("other instance", &with!(next, instance_id = Some(text("j"))));
    s.ask("away", &with!(next, member_epoch = -2));
    s.ask("returns", &with!(fixed, member_id = text("n")));

    let classic = Member::stable(s, "classic");
    s.ask("classic group", &with!(next, group_id = classic.group, instance_id = None));
}

pub fn describe(s: &mut Side) {
    let all = new!(ConsumerGroupDescribeRequest, group_ids = assorted_groups(s));
    s.ask("all", &all);
    s.ask("operations", &with!(all, include_authorized_operations = true));
    s.ask("none", &with!(all, group_ids = vec![]));
}
