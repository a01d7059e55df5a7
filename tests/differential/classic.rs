//! The classic group protocol, and the admin calls on groups of either kind.

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;

use crate::side::*;
use crate::{consumer, offsets};

const REBALANCE_IN_PROGRESS: i16 = 27;

/// The only member of its group. It is static, with the instance id `i`.
pub struct Member {
    pub group: GroupId,
    pub id: StrBytes,
}

/// Of a consumer that subscribes to the script's topic `t`.
fn join(s: &Side, group: &GroupId) -> JoinGroupRequest {
    let topic = s.name("t");
    let length = (topic.len() as i16).to_be_bytes();
    let subscription = [&[0, 0, 0, 0, 0, 1][..], &length, topic.as_bytes(), &[0xff; 4]].concat();
    new!(
        JoinGroupRequest,
        group_id = group.clone(),
        session_timeout_ms = TIMEOUT_MS,
        rebalance_timeout_ms = TIMEOUT_MS,
        protocol_type = text("consumer"),
        protocols = vec![new!(
            JoinGroupRequestProtocol,
            name = text("range"),
            metadata = subscription.into()
        )]
    )
}

impl Member {
    /// In generation 1, which awaits its assignment.
    pub fn joined(s: &mut Side, group: &str) -> Member {
        let group = s.group(group);
        let request = with!(join(s, &group), group_instance_id = Some(text("i")));
        let id = s.setup.call(9, &request).member_id;
        s.alias(&id, "member");
        Member { group, id }
    }

    pub fn stable(s: &mut Side, group: &str) -> Member {
        let member = Member::joined(s, group);
        assert_eq!(s.setup.call(3, &member.sync()).error_code, 0);
        member
    }

    /// Its group waits for it to join again, while the connection of a newcomer is held.
    pub fn rebalancing(s: &mut Side, group: &str) -> (Member, Connection) {
        let (member, mut newcomer) = (Member::stable(s, group), s.connect());
        newcomer.send(3, &join(s, &member.group));
        wait_for(|| s.setup.call(3, &member.heartbeat()).error_code == REBALANCE_IN_PROGRESS);
        (member, newcomer)
    }

    fn sync(&self) -> SyncGroupRequest {
        let nothing = Bytes::from_static(&[0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff]);
        let own =
            new!(SyncGroupRequestAssignment, member_id = self.id.clone(), assignment = nothing);
        let request = new!(SyncGroupRequest, group_id = self.group.clone(), generation_id = 1);
        let request = with!(
            request,
            protocol_type = Some(text("consumer")),
            protocol_name = Some(text("range"))
        );
        with!(request, member_id = self.id.clone(), assignments = vec![own])
    }

    fn heartbeat(&self) -> HeartbeatRequest {
        let request = new!(HeartbeatRequest, group_id = self.group.clone(), generation_id = 1);
        with!(request, member_id = self.id.clone())
    }
}

pub fn join_group(s: &mut Side) {
    let first = join(s, &s.group("g"));
    let ask = |s: &mut Side, case: &str, request: &JoinGroupRequest| {
        s.ask_then(case, request, |s, answer| {
            if answer.member_id != request.member_id {
                s.alias(&answer.member_id, case);
            }
        })
    };
    let unmade = with!(first, group_id = s.group("unmade"));
    for (case, request) in [
        ("no group id", with!(first, group_id = GroupId::default())),
        ("short session", with!(unmade, session_timeout_ms = 1)),
        ("long session", with!(unmade, session_timeout_ms = i32::MAX)),
        ("stranger to no group", with!(unmade, member_id = text("x"))),
        ("no protocols", with!(unmade, protocols = vec![])),
        ("no protocol type", with!(unmade, protocol_type = text(""))),
    ] {
        ask(s, case, &request);
    }
    let known = with!(first, member_id = ask(s, "first", &first).unwrap().member_id);
    ask(s, "with its id", &known);
    ask(s, "again", &known);
    ask(s, "stranger", &with!(first, member_id = text("x")));
    ask(s, "other type", &with!(first, protocol_type = text("connect")));
    let other = vec![new!(JoinGroupRequestProtocol, name = text("other"))];
    ask(s, "other protocol", &with!(first, protocols = other));
    let mut changed = known.clone();
    changed.protocols[0].metadata = Bytes::from_static(b"changed");
    ask(s, "changed", &changed);

    let fixed = Member::stable(s, "static");
    let returning = with!(join(s, &fixed.group), group_instance_id = Some(text("i")));
    ask(s, "static returns", &returning);
    ask(s, "static is fenced", &with!(returning, member_id = fixed.id));

    let (leader, mut newcomer) = Member::rebalancing(s, "two");
    let rejoin = with!(join(s, &leader.group), member_id = leader.id);
    s.ask_then("leader of two", &rejoin, |s, _| {
        let answer = newcomer.receive::<JoinGroupRequest>();
        s.alias(&answer.member_id, "follower");
        s.note::<JoinGroupRequest>("follower", &answer);
    });
}

/// The mistakes that SyncGroup, Heartbeat and OffsetCommit have in common.
macro_rules! ask_as_strangers {
    ($s:ident, $good:ident, $generation:ident) => {
        $s.ask("no group id", &with!($good, group_id = GroupId::default()));
        $s.ask("missing group", &with!($good, group_id = $s.group("missing")));
        $s.ask("stranger", &with!($good, member_id = text("x")));
        $s.ask("old generation", &with!($good, $generation = 0));
        $s.ask("future generation", &with!($good, $generation = 9));
        $s.ask("other instance", &with!($good, group_instance_id = Some(text("j"))));
        $s.ask("fenced", &with!($good, member_id = text("x"), group_instance_id = Some(text("i"))));
    };
}
pub(crate) use ask_as_strangers;

pub fn sync_group(s: &mut Side) {
    let good = Member::joined(s, "g").sync();
    ask_as_strangers!(s, good, generation_id);
    if s.version >= 5 {
        s.ask("no protocol", &with!(good, protocol_name = None));
        s.ask("other type", &with!(good, protocol_type = Some(text("connect"))));
        s.ask("other protocol", &with!(good, protocol_name = Some(text("other"))));
    }
    s.ask("good", &good);
    s.ask("again", &with!(good, assignments = vec![]));
    let left_out = Member::joined(s, "left-out").sync();
    s.ask("left out", &with!(left_out, assignments = vec![]));
    let (member, _newcomer) = Member::rebalancing(s, "rebalancing");
    s.ask("rebalancing", &member.sync());
}

pub fn heartbeat(s: &mut Side) {
    let good = Member::stable(s, "g").heartbeat();
    s.ask("good", &good);
    ask_as_strangers!(s, good, generation_id);
    let unsynced = Member::joined(s, "unsynced");
    s.ask("before its sync", &unsynced.heartbeat());
    let (member, _newcomer) = Member::rebalancing(s, "rebalancing");
    s.ask("rebalancing", &member.heartbeat());
}

pub fn leave_group(s: &mut Side) {
    let (member, other) = (Member::stable(s, "g"), Member::stable(s, "other"));
    for (case, group, id, instance) in [
        ("no group id", &GroupId::default(), &member.id, None),
        ("missing group", &s.group("missing"), &member.id, None),
        ("stranger", &member.group, &text("x"), None),
        ("fenced", &member.group, &text("x"), Some("i")),
        ("other instance", &member.group, &member.id, Some("j")),
        ("good", &member.group, &member.id, None),
        ("again", &member.group, &member.id, None),
        ("by instance", &other.group, &text(""), Some("i")),
    ] {
        let request = new!(LeaveGroupRequest, group_id = group.clone());
        let one =
            new!(MemberIdentity, member_id = id.clone(), group_instance_id = instance.map(text));
        if s.version >= 3 {
            s.ask(case, &with!(request, members = vec![one]));
        } else if instance.is_none() {
            s.ask(case, &with!(request, member_id = id.clone()));
        }
    }
    s.ask("nobody", &new!(LeaveGroupRequest, group_id = member.group));
}

/// A group of each kind and state, and two that do not exist.
pub fn assorted_groups(s: &mut Side) -> Vec<GroupId> {
    let topic = s.topic("t", &[]);
    let emptied = Member::stable(s, "emptied");
    s.setup.call(
        0,
        &new!(LeaveGroupRequest, group_id = emptied.group.clone(), member_id = emptied.id),
    );
    vec![
        Member::stable(s, "stable").group,
        Member::joined(s, "unsynced").group,
        emptied.group,
        offsets::committed_group(s, "offsets", &topic),
        consumer::stable(s, "consumer", &topic).group_id,
        s.group("missing"),
        GroupId::default(),
    ]
}

pub fn describe_groups(s: &mut Side) {
    let all = new!(DescribeGroupsRequest, groups = assorted_groups(s));
    s.ask("all", &all);
    s.ask("operations", &with!(all, include_authorized_operations = true));
    s.ask("none", &with!(all, groups = vec![]));
}

pub fn list_groups(s: &mut Side) {
    assorted_groups(s);
    for (case, states, types) in [
        ("all", &[][..], &[][..]),
        ("by state", &["stable", "Empty"], &[]),
        ("unknown state", &["none"], &[]),
        ("by type", &[], &["Consumer"]),
        ("by both", &["Stable"], &["classic"]),
        ("unknown type", &[], &["none"]),
    ] {
        let [states, types] =
            [states, types].map(|words| words.iter().map(|word| text(word)).collect());
        let request = new!(ListGroupsRequest, states_filter = states, types_filter = types);
        s.ask_then(case, &request, |s, answer| {
            answer.groups.retain(|group| s.is_own()(&group.group_id))
        });
    }
}

pub fn delete_groups(s: &mut Side) {
    let all = new!(DeleteGroupsRequest, groups_names = assorted_groups(s));
    s.ask("all", &all);
    s.ask("again", &all);
    s.ask("none", &with!(all, groups_names = vec![]));
}
