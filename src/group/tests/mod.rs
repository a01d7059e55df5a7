//! A coordinator with a made-up clock and catalog, and a log that can be replayed.

mod model;
mod scenarios;

use std::collections::{BTreeMap, HashMap};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ConsumerProtocolSubscription;
use kafka_protocol::protocol::Encodable;

use super::*;

const GROUP: &str = "g";
const SESSION_MS: i32 = 10_000;
const POLL_MS: i32 = 20_000;
const TOPIC: Uuid = Uuid::from_u128(77);

/// One topic, `t`, with this many partitions.
struct OneTopic(i32);

impl Topics for OneTopic {
    fn version(&self) -> u64 {
        self.0 as u64
    }

    fn find(&self, name: &str) -> Option<(Uuid, i32)> {
        (name == "t").then_some((TOPIC, self.0))
    }

    fn name(&self, id: Uuid) -> Option<&str> {
        (id == TOPIC).then_some("t")
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(["t"].into_iter())
    }

    fn shows(&self, _: &str, _: &str, _: std::net::IpAddr) -> bool {
        true
    }
}

struct World {
    coordinator: Coordinator,
    now: Now,
    topic: OneTopic,
    settings: config::Groups,
    log: Vec<Vec<u8>>,
    replies: HashMap<Ticket, Reply>,
    next_ticket: Ticket,
}

impl World {
    fn new(partitions: i32) -> World {
        let session_timeout = std::time::Duration::from_millis(SESSION_MS as u64);
        World {
            coordinator: Coordinator::new(Default::default()),
            now: Now { ms: 1, wall_ms: 1_800_000_000_000, wall_trusted: true },
            topic: OneTopic(partitions),
            settings: config::Groups { session_timeout, ..Default::default() },
            log: Vec::new(),
            replies: HashMap::new(),
            next_ticket: 0,
        }
    }

    fn call<T>(&mut self, work: impl FnOnce(&mut Coordinator, Env) -> T) -> T {
        let result = work(
            &mut self.coordinator,
            Env {
                now: self.now,
                topics: &self.topic,
                settings: &self.settings,
                given: &Default::default(),
            },
        );
        let effects = self.coordinator.take_effects();
        self.log.extend(effects.records);
        for (ticket, reply) in effects.replies {
            assert!(self.replies.insert(ticket, reply).is_none(), "a ticket is answered once");
        }
        result
    }

    /// Jumps from deadline to deadline, as the broker's timer does.
    fn pass(&mut self, ms: i64) {
        let end = self.now.ms + ms;
        loop {
            let next = self.coordinator.next_deadline().filter(|&at| at <= end);
            let step = next.unwrap_or(end).max(self.now.ms) - self.now.ms;
            (self.now.ms, self.now.wall_ms) = (self.now.ms + step, self.now.wall_ms + step);
            if next.is_none() {
                return;
            }
            self.call(Coordinator::expire);
            assert!(
                self.coordinator.next_deadline().is_none_or(|at| at > self.now.ms),
                "the timer spins"
            );
        }
    }

    fn restart(&mut self) {
        (self.coordinator, self.now.ms) = (Coordinator::new(Default::default()), 1);
        self.log.iter().for_each(|record| self.coordinator.replay(record).unwrap());
        self.call(Coordinator::resume);
    }

    fn ticket(&mut self) -> Ticket {
        self.next_ticket += 1;
        self.next_ticket
    }

    fn join(&mut self, name: &str, member_id: &str) -> Ticket {
        let mut metadata = BytesMut::new();
        metadata.put_i16(0);
        ConsumerProtocolSubscription::default()
            .with_topics(vec!["t".into()])
            .encode(&mut metadata, 0)
            .unwrap();
        let join = Join {
            member_id: member_id.into(),
            client: Client { id: name.into(), ..Client::default() },
            session_timeout_ms: SESSION_MS,
            rebalance_timeout_ms: POLL_MS,
            protocol_type: CONSUMER_PROTOCOL.into(),
            protocols: vec![("range".into(), metadata.freeze())],
            ..Join::default()
        };
        let ticket = self.ticket();
        self.call(|groups, env| groups.join(GROUP, join, ticket, env));
        ticket
    }

    fn joined(&mut self, ticket: Ticket) -> Option<JoinReply> {
        self.replies.remove(&ticket).map(|reply| match reply {
            Reply::Join(reply) => reply,
            Reply::Sync(_) => panic!("a join got the reply of a sync"),
        })
    }

    /// A leader deals the partitions out in turn.
    fn sync(&mut self, member_id: &str, joined: &Joined) -> Ticket {
        let mut shares = BTreeMap::<&str, Vec<i32>>::new();
        for (index, (id, ..)) in (0..self.topic.0).zip(joined.members.iter().cycle()) {
            shares.entry(id).or_default().push(index);
        }
        let encode = |(id, share): (&str, _)| -> (String, Bytes) {
            (id.into(), crate::wire::consumer::Assignment::encode(vec![("t".into(), share)]))
        };
        let assignments = shares.into_iter().map(encode).collect();
        let sync = Sync {
            identity: identity(member_id, joined.generation),
            assignments,
            ..Sync::default()
        };
        let ticket = self.ticket();
        self.call(|groups, env| groups.sync(GROUP, sync, ticket, env));
        ticket
    }

    fn heartbeat(&mut self, member_id: &str, generation: i32) -> Result<(), GroupError> {
        self.call(|groups, env| groups.heartbeat(GROUP, &identity(member_id, generation), env))
    }

    fn beat(
        &mut self,
        member_id: &str,
        epoch: i32,
        owned: &Partitions,
    ) -> Result<BeatReply, GroupError> {
        let beat = Beat {
            member_id: member_id.into(),
            epoch,
            rebalance_timeout_ms: Some(POLL_MS),
            topics: Some(["t".into()].into()),
            owned: Some(owned.clone()),
            ..Beat::default()
        };
        self.call(|groups, env| groups.beat(GROUP, beat, env))
    }

    fn commit(&mut self, identity: Identity, offset: i64) -> Result<(), GroupError> {
        let offsets =
            vec![((TOPIC, 0), Offset { offset, leader_epoch: -1, metadata: String::new() })];
        let commit = Commit { identity, knows_member_epochs: true, offsets, ..Commit::default() };
        self.call(|groups, env| groups.commit(GROUP, commit, env))
    }

    fn committed(&self) -> Option<i64> {
        let offsets = self.coordinator.offsets(GROUP, &OffsetQuery::default()).unwrap();
        offsets.get(&(TOPIC, 0)).map(|found| found.offset)
    }

    fn report(&mut self) -> (GroupReport, Vec<Progress>) {
        self.call(|groups, env| groups.reports(Some(GROUP), &env).remove(0))
    }
}

fn identity(member_id: &str, epoch: i32) -> Identity {
    Identity { member_id: member_id.into(), instance_id: None, epoch }
}
