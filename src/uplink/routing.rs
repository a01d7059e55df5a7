//! Before a topic's records go: finds or creates it upstream, and compares the positions.

use std::collections::{BTreeMap, HashMap, HashSet};

use kafka_protocol::ResponseError;
use tokio::time::Instant;
use uuid::Uuid;

use super::forwarder::Forwarder;
use super::gather::load_bytes;
use super::position::{self, Evidence, Finding, Theirs};
use super::upstream::Upstream;
use crate::catalog::{self, Mark};
use crate::client::{Client, ClientError, Committed, NewTopic, Topic};
use crate::log::{LogId, ReadError};
use crate::record::Header;
use crate::shard::{Hold, Onward, Stretch, Watch};
use crate::stats::EventKind;

/// What a new topic takes over. Retention is left to the other cluster.
const COPIED_SETTINGS: [&str; 3] = ["cleanup.policy", "delete.retention.ms", "max.message.bytes"];

impl Forwarder<'_> {
    /// Sees to the topics that this session does not know, and to those whose trouble is due.
    pub(super) async fn find_routes(
        &mut self,
        upstream: &mut Upstream,
        now: Instant,
    ) -> Result<(), ClientError> {
        let ids = self.lanes.wake_unrouted(now);
        if ids.is_empty() {
            return Ok(());
        }
        let name = |id| format!("{}{}", self.uplink.link.prefix, self.lanes.routes[id].name);
        let names = Vec::from_iter(ids.iter().map(name));
        let (found, mut topics) = (upstream.client().topics(&names, false).await?, Vec::new());
        for ((id, name), mut found) in ids.into_iter().zip(&names).zip(found) {
            let code = found.as_ref().err().and_then(ClientError::code);
            if code == Some(ResponseError::UnknownTopicOrPartition)
                && let Some(ours) = self.shared.catalog.load_full().by_id(id)
            {
                found = self.create(upstream.client(), name, ours).await;
            }
            match found {
                Ok(topic) => topics.push((id, topic)),
                Err(error) if error.code().is_none() => return Err(error),
                Err(error) => {
                    self.lanes.route(id).hold_all(&error.to_string(), !error.is_retriable(), now)
                }
            }
        }
        let mut committed = None;
        for (id, topic) in topics {
            if self.uplink.link.exactly_once && !self.lanes.route(id).is_reconciled {
                if committed.is_none() {
                    let group = upstream.id.clone();
                    committed = Some(upstream.client().committed_with_metadata(&group).await?);
                }
                let theirs = committed.as_mut().and_then(|all| all.remove(topic.name.as_str()));
                if let Err(error) = self.reconcile(id, theirs.unwrap_or_default()).await {
                    self.lanes.route(id).hold_all(&error.to_string(), false, now);
                    continue;
                }
            }
            self.lanes.route(id).aim(topic, now);
        }
        Ok(())
    }

    async fn create(
        &self,
        client: &mut Client,
        name: &str,
        ours: &catalog::Topic,
    ) -> Result<Topic, ClientError> {
        let mut settings = ours.overrides.clone();
        settings.retain(|name, _| COPIED_SETTINGS.contains(&name.as_str()));
        let new =
            NewTopic { name, partitions: ours.partition_count(), replication_factor: -1, settings };
        match client.create_topic(&new).await {
            Err(error) if error.code() == Some(ResponseError::TopicAlreadyExists) => {
                client.topics(&[name.into()], false).await?.remove(0)
            }
            created => created
                .inspect(|_| self.tell(EventKind::Uplink, format_args!("created {name} upstream"))),
        }
    }

    async fn reconcile(
        &mut self,
        topic: Uuid,
        slots: BTreeMap<i32, Committed>,
    ) -> Result<(), ReadError> {
        let (mut marks, mut taken) = (HashMap::<i32, Mark>::new(), HashSet::new());
        for (target, committed) in slots {
            match position::decode(&committed.metadata, target) {
                Some((id, listed)) if id == topic => marks.extend(listed),
                Some(_) => drop(taken.insert(target)),
                None => {}
            }
        }
        let (mut forgotten, mut behind) = (0, 0);
        for partition in 0..self.lanes.route(topic).lanes.len() as i32 {
            let log = LogId { topic, partition };
            let ours = self.lanes.lane(log).mark;
            let theirs = match (ours, marks.get(&partition).copied()) {
                (Some(ours), Some(mark)) if position::are_same(ours, mark) => Theirs::Same,
                (_, Some(mark)) => Theirs::Other(mark, self.evidence(log, mark).await?),
                (Some(ours), None) if taken.contains(&ours.target) => Theirs::OtherTopic,
                (_, None) => Theirs::Nothing,
            };
            let (finding, lane) = (position::compare(ours, theirs), self.lanes.lane(log));
            match finding {
                Finding::Agreed => {}
                Finding::Ahead(mark) | Finding::Behind(mark) => {
                    lane.move_to(mark);
                    (lane.is_behind, lane.skip) = (true, None);
                    behind += usize::from(finding == Finding::Behind(mark));
                }
                Finding::Forgotten => {
                    lane.forget_upstream();
                    forgotten += 1;
                }
                Finding::Foreign => self.has_twin = true,
            }
        }
        let route = self.lanes.route(topic);
        route.is_reconciled = true;
        let name = route.name.clone();
        if forgotten > 0 {
            let message = format!(
                "upstream no longer has the positions of {forgotten} partition(s) of {name}, so \
                 those kept here count"
            );
            self.tell(EventKind::Uplink, message);
        }
        if behind > 0 {
            let message = format!(
                "upstream's positions in {behind} partition(s) of {name} have gone back, so \
                 records are sent again from there, as far as they are still here"
            );
            self.tell(EventKind::UplinkTrouble, message);
        }
        Ok(())
    }

    async fn evidence(&self, log: LogId, mark: Mark) -> Result<Evidence, ReadError> {
        let from = Hold { epoch: mark.epoch, offset: mark.offset - 1 };
        let onward = Onward { from, max_bytes: 1, watch: Watch::new(0, Default::default()) };
        let Stretch { offset, compacted_until, fetched, .. } =
            match self.shared.read_onward(vec![(log, onward)]).await.remove(0) {
                Err(_) if self.shared.damage(log, from).await.is_some() => {
                    return Ok(Evidence::Gone);
                }
                read => read?,
            };
        if offset > from.offset {
            return Ok(Evidence::Gone);
        }
        if offset < from.offset || offset >= fetched.bounds.stable_offset {
            return Ok(Evidence::OtherBatch);
        }
        let stored = load_bytes(&fetched.records)?;
        let changed = || ReadError::Unavailable("its segments changed while they were read".into());
        let header = Header::parse(&stored).ok_or_else(changed)?;
        let is_rewritten = offset < compacted_until || header.record_count() == 0;
        Ok(match header.crc() == mark.check {
            true => Evidence::SameBatch,
            false if is_rewritten || mark.check == 0 => Evidence::Gone,
            false => Evidence::OtherBatch,
        })
    }
}
