//! Group requests. Each goes to the shard that owns its group's state log, and is answered when the
//! records that its answer rests on are durable.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::future::{LocalBoxFuture, join_all};

use super::group_log::{GroupLog, Needs, unavailable};
use super::logs::{STATE_LOGS, log_of, shard_of};
use super::{AppendError, Broker, Reply, Shared};
use crate::group::{self, *};
use crate::log::LogId;

type Outcomes = Result<Vec<Result<(), GroupError>>, GroupError>;

impl Shared {
    /// Returns once `work` is on its way, so two calls for one group run in order.
    pub(super) async fn send_to_group<T: Send + 'static>(
        &self,
        id: String,
        needs: Needs,
        work: impl FnOnce(&mut Coordinator, &str, Env) -> Result<T, GroupError> + Send + 'static,
    ) -> impl Future<Output = Result<T, GroupError>> + 'static {
        let log = log_of(&id);
        let start = move |broker: Rc<Broker>| {
            broker
                .group_log(log)
                .call(&broker, needs, move |coordinator, env| work(coordinator, &id, env))
        };
        received(self.send(shard_of(log, self.shard_count()), start).await)
    }

    /// For requests that may have to wait for other members.
    async fn park_in_group(
        &self,
        id: String,
        work: impl FnOnce(&mut Coordinator, &str, Ticket, Env) + Send + 'static,
    ) -> Result<group::Reply, GroupError> {
        let log = log_of(&id);
        let start = move |broker: Rc<Broker>| {
            broker
                .group_log(log)
                .park(&broker, move |coordinator, ticket, env| work(coordinator, &id, ticket, env))
        };
        received(self.send(shard_of(log, self.shard_count()), start).await).await
    }

    /// What `work` finds in every coordinator, with one message for each shard.
    async fn ask_all_groups<T: Send + 'static>(
        &self,
        needs: Needs,
        work: impl Fn(&Coordinator, Env) -> Vec<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>, GroupError> {
        let mut replies = Vec::new();
        for shard in 0..self.shard_count().min(STATE_LOGS as usize) as u16 {
            let work = work.clone();
            let ask = async move |broker: Rc<Broker>| {
                let ask = |log: &Rc<GroupLog>| {
                    log.call(&broker, needs, |groups, env| Ok(work(groups, env)))
                };
                join_all(broker.group_logs.values().map(ask))
                    .await
                    .into_iter()
                    .collect::<Result<Vec<_>, _>>()
            };
            replies.push(received(self.send(shard, ask).await));
        }
        let found = join_all(replies).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(found.into_iter().flatten().flatten().collect())
    }
}

async fn received<T>(reply: Reply<Result<T, GroupError>>) -> Result<T, GroupError> {
    reply.await.unwrap_or_else(|_| Err(unavailable(AppendError::Stopping)))
}

impl Broker {
    pub(super) fn group_log(&self, log: i32) -> &GroupLog {
        &self.group_logs[&log]
    }

    pub async fn join_group(&self, group: String, join: Join) -> JoinReply {
        let member_id = join.member_id.clone();
        match self
            .shared
            .park_in_group(group, |groups, id, ticket, env| groups.join(id, join, ticket, env))
            .await
        {
            Ok(group::Reply::Join(reply)) => reply,
            Ok(group::Reply::Sync(_)) => unreachable!("a ticket is answered in kind"),
            Err(error) => JoinReply { member_id, outcome: Err(error) },
        }
    }

    pub async fn sync_group(&self, group: String, sync: group::Sync) -> Result<Synced, GroupError> {
        match self
            .shared
            .park_in_group(group, |groups, id, ticket, env| groups.sync(id, sync, ticket, env))
            .await?
        {
            group::Reply::Sync(reply) => reply,
            group::Reply::Join(_) => unreachable!("a ticket is answered in kind"),
        }
    }

    /// Never waits for the disk.
    pub async fn heartbeat(&self, group: String, identity: Identity) -> Result<(), GroupError> {
        let work = move |groups: &mut Coordinator, id: &str, env: Env| {
            groups.heartbeat(id, &identity, env)
        };
        self.shared.send_to_group(group, Needs::NOTHING, work).await.await
    }

    pub async fn leave_group(&self, group: String, members: Vec<Leave>) -> Outcomes {
        let work =
            move |groups: &mut Coordinator, id: &str, env: Env| groups.leave(id, &members, env);
        self.shared.send_to_group(group, Needs::CHANGE_MEMBERS, work).await.await
    }

    pub async fn consumer_heartbeat(
        &self,
        group: String,
        beat: Beat,
    ) -> Result<BeatReply, GroupError> {
        self.shared
            .send_to_group(group, Needs::CHANGE_MEMBERS, |groups, id, env| {
                groups.beat(id, beat, env)
            })
            .await
            .await
    }

    /// Two stages, as for appends: the next commit may begin when this returns.
    pub async fn begin_commit(
        &self,
        group: String,
        commit: Commit,
    ) -> LocalBoxFuture<'static, Result<(), GroupError>> {
        Box::pin(
            self.shared
                .send_to_group(group, Needs::CHANGE_ALL, |groups, id, env| {
                    groups.commit(id, commit, env)
                })
                .await,
        )
    }

    /// With the partitions whose offset a transaction may yet change.
    pub async fn fetch_offsets(
        &self,
        group: String,
        query: group::OffsetQuery,
    ) -> Result<(Offsets, BTreeSet<Partition>), GroupError> {
        self.shared
            .send_to_group(group, Needs::READ_ALL, move |groups, id, _| {
                Ok((groups.offsets(id, &query)?, groups.unstable(id)))
            })
            .await
            .await
    }

    /// The partitions must exist.
    pub async fn delete_offsets(&self, group: String, partitions: Vec<Partition>) -> Outcomes {
        let work = move |groups: &mut Coordinator, id: &str, env: Env| {
            groups.delete_offsets(id, &partitions, env)
        };
        self.shared.send_to_group(group, Needs::CHANGE_ALL, work).await.await
    }

    pub async fn delete_groups(&self, groups: Vec<String>) -> Vec<Result<(), GroupError>> {
        let mut replies = Vec::new();
        for group in groups {
            replies.push(
                self.shared.send_to_group(group, Needs::CHANGE_ALL, Coordinator::delete).await,
            );
        }
        join_all(replies).await
    }

    /// `None` for a group that does not exist.
    pub async fn describe_groups(
        &self,
        groups: Vec<String>,
    ) -> Vec<Result<Option<Description>, GroupError>> {
        let mut replies = Vec::new();
        for group in groups {
            replies.push(
                self.shared
                    .send_to_group(group, Needs::READ_MEMBERS, |groups, id, _| {
                        Ok(groups.describe(id))
                    })
                    .await,
            );
        }
        join_all(replies).await
    }

    pub async fn list_groups(&self) -> Result<Vec<Listing>, GroupError> {
        self.shared.ask_all_groups(Needs::READ_MEMBERS, |groups, _| groups.list().collect()).await
    }

    /// One group or all, by id, each with its lag and its rebalances. It shows accepted state, so
    /// that a hanging sync does not blind the operator.
    pub async fn report_groups(
        &self,
        only: Option<String>,
    ) -> Result<Vec<GroupReport>, GroupError> {
        let mut found = self
            .shared
            .ask_all_groups(Needs::NOTHING, move |groups, env| {
                groups.reports(only.as_deref(), &env)
            })
            .await?;
        found.sort_by(|(a, _), (b, _)| a.listing.id.cmp(&b.listing.id));
        let ask = |&Progress { partition: (topic, partition), committed, .. }: &Progress| {
            (LogId { topic, partition }, committed)
        };
        let mut positions = self
            .log_positions(found.iter().flat_map(|(_, progress)| progress).map(ask))
            .await
            .into_iter();
        let complete = |(report, progress): (GroupReport, Vec<Progress>)| {
            let pairs = progress.into_iter().zip(positions.by_ref());
            GroupReport {
                partitions: pairs
                    .filter_map(|(progress, log)| Some(progress.report(log.ok()?)))
                    .collect(),
                ..report
            }
        };
        Ok(found.into_iter().map(complete).collect())
    }
}
