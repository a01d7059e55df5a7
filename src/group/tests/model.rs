//! Members of both protocols come, go, die and lose replies, while the broker restarts and the topic
//! grows.

use fastrand::Rng;

use super::*;
use crate::wire::consumer::Assignment;

#[derive(Clone, Copy)]
enum Phase {
    Beating,
    MustJoin,
    Joining(Ticket),
    Syncing(Ticket),
    Reading,
}

struct Member {
    id: String,
    epoch: i32,
    phase: Phase,
    owned: Partitions,
}

impl Member {
    fn act(&mut self, world: &mut World, loses_reply: bool) {
        match self.phase {
            Phase::Beating => match world.beat(&self.id, self.epoch, &self.owned) {
                _ if loses_reply => {}
                Ok(reply) => (self.epoch, self.owned) = (reply.epoch, reply.assignment.unwrap()),
                Err(_) => (self.epoch, self.owned) = (0, Partitions::new()),
            },
            Phase::MustJoin => {
                self.owned.clear();
                self.phase = Phase::Joining(world.join("classic", &self.id));
            }
            Phase::Joining(ticket) => match world.joined(ticket) {
                None => {}
                Some(JoinReply { member_id, outcome: Ok(joined) }) if !loses_reply => {
                    (self.id, self.epoch) = (member_id, joined.generation);
                    self.phase = Phase::Syncing(world.sync(&self.id, &joined));
                }
                Some(reply) => self.start_over(reply.outcome.err()),
            },
            Phase::Syncing(ticket) => match world.replies.remove(&ticket) {
                None => {}
                Some(Reply::Sync(Ok(synced))) if !loses_reply => {
                    let shares = Assignment::decode(&synced.assignment).unwrap().partitions;
                    self.owned = shares
                        .into_iter()
                        .flat_map(|(_, share)| share)
                        .map(|index| (TOPIC, index))
                        .collect();
                    self.phase = Phase::Reading;
                }
                Some(Reply::Sync(reply)) => self.start_over(reply.err()),
                Some(Reply::Join(_)) => panic!("a sync got the reply of a join"),
            },
            Phase::Reading => {
                if let Err(error) = world.heartbeat(&self.id, self.epoch) {
                    self.start_over(Some(error));
                }
            }
        }
    }

    fn start_over(&mut self, error: Option<GroupError>) {
        if error == Some(GroupError::UnknownMemberId) {
            self.id.clear();
        }
        self.phase = Phase::MustJoin;
    }

    fn leave(self, world: &mut World) {
        match self.phase {
            Phase::Beating => drop(world.beat(&self.id, -1, &Partitions::new())),
            _ => {
                let leave = [Leave { member_id: self.id, ..Leave::default() }];
                drop(world.call(|groups, env| groups.leave(GROUP, &leave, env)));
            }
        }
    }
}

fn disturb(world: &mut World, members: &mut Vec<Member>, classic_share: u8, rng: &mut Rng) {
    match rng.u8(..40) {
        0..4 => {
            let classic = rng.u8(..100) < classic_share;
            let (id, phase) = if classic {
                (String::new(), Phase::MustJoin)
            } else {
                (rng.u64(..).to_string(), Phase::Beating)
            };
            members.push(Member { id, epoch: 0, phase, owned: Partitions::new() });
        }
        4..6 if members.len() > 1 => members.swap_remove(rng.usize(..members.len())).leave(world),
        6 if members.len() > 1 => drop(members.swap_remove(rng.usize(..members.len()))),
        7 if world.topic.0 < 30 => world.topic.0 += i32::from(classic_share == 0),
        8 => {
            let snapshot = world.coordinator.snapshot(&world.topic);
            world.log.drain(..if rng.bool() { world.log.len() } else { 0 });
            world.log.extend(snapshot);
        }
        9 => {
            world.restart();
            for member in members
                .iter_mut()
                .filter(|m| matches!(m.phase, Phase::Joining(_) | Phase::Syncing(_)))
            {
                member.phase = Phase::MustJoin;
            }
        }
        _ => {}
    }
}

#[test]
fn no_partition_has_two_owners_and_in_the_end_each_has_one() {
    let seeds = std::env::var("WEIRLOG_SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let (mut rng, mut world, mut members) = (Rng::with_seed(seed), World::new(12), Vec::new());
        let classic_share = [0, 100, 50, 85][seed as usize % 4];
        for round in 0..700 {
            let stormy = round < 300;
            if stormy {
                disturb(&mut world, &mut members, classic_share, &mut rng);
            }
            for index in 0..members.len() {
                if rng.u8(..10) < 7 {
                    members[index].act(&mut world, stormy && rng.u8(..15) == 0);
                }
                let owned: Vec<_> = members.iter().flat_map(|member| &member.owned).collect();
                assert_eq!(
                    owned.len(),
                    Partitions::from_iter(owned.iter().map(|&&p| p)).len(),
                    "seed {seed}, round {round}"
                );
            }
            world.pass(100);
        }
        let loads = || members.iter().map(|member| member.owned.len());
        assert_eq!(loads().sum::<usize>(), world.topic.0 as usize, "seed {seed}");
        assert!(loads().max().unwrap() - loads().min().unwrap() <= 1, "seed {seed}");
        let (report, _) = world.report();
        assert_eq!(
            (report.listing.state, report.members),
            (State::Stable, members.len()),
            "seed {seed}"
        );
        assert!(
            report.rebalances.iter().all(|rebalance| rebalance.duration_ms.is_some()),
            "seed {seed}"
        );
    }
}
