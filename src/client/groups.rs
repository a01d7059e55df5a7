//! Finding a group's coordinator, and what anyone may ask it: descriptions, offsets and deletion.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest,
    FindCoordinatorRequest, GroupId, ListGroupsRequest, OffsetCommitRequest, OffsetCommitResponse,
    OffsetFetchRequest, TopicName, consumer_group_describe_response, describe_groups_response,
};
use kafka_protocol::protocol::Request;
use serde::Serialize;

use super::{Client, ClientError, Coordinated, address, call_on, text};
use crate::wire::consumer::Assignment;

/// The protocol type of consumers, and also the name of the KIP-848 protocol.
pub(super) const CONSUMER: &str = "consumer";

/// By topic, then by partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, i64>>;

pub struct Committed {
    pub offset: i64,
    pub metadata: String,
}

/// A field is empty where the broker is too old to give it.
#[derive(Serialize)]
pub struct GroupListing {
    pub group: String,
    pub state: String,
    /// `classic` or `consumer`.
    pub protocol: String,
    pub protocol_type: String,
}

#[derive(Serialize)]
pub struct GroupDescription {
    #[serde(flatten)]
    pub listing: GroupListing,
    pub assignor: String,
    pub members: Vec<MemberDescription>,
}

#[derive(Serialize)]
pub struct MemberDescription {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub assignment: BTreeMap<String, Vec<i32>>,
}

/// A commit from outside the group, until a member adds its id and generation.
pub(super) fn commit_request(group: &str, offsets: &Offsets) -> OffsetCommitRequest {
    let partition = |(&index, &offset)| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset)
    };
    let topics = offsets.iter().map(|(name, partitions)| {
        OffsetCommitRequestTopic::default()
            .with_name(TopicName(text(name)))
            .with_partitions(partitions.iter().map(partition).collect())
    });
    OffsetCommitRequest::default().with_group_id(GroupId(text(group))).with_topics(topics.collect())
}

/// Fails if any partition of a commit did.
pub fn check_commit(reply: OffsetCommitResponse) -> Result<(), ClientError> {
    for topic in &reply.topics {
        for partition in &topic.partitions {
            let (index, name) = (partition.partition_index, topic.name.as_str());
            let action = || format!("commit an offset for partition {index} of {name:?}");
            ClientError::check(partition.error_code, None, action)?;
        }
    }
    Ok(())
}

impl Client {
    /// The groups of every broker, by name.
    pub async fn list_groups(&mut self) -> Result<Vec<GroupListing>, ClientError> {
        let mut groups = Vec::new();
        for broker in self.cluster().await?.brokers {
            let address = address(&broker.host, broker.port);
            let ask = async |client: &mut Client| {
                let reply = client.call(&address, |_| ListGroupsRequest::default()).await?;
                ClientError::check(reply.error_code, None, || "list groups".into())?;
                Ok(reply.groups)
            };
            groups.extend(self.retry(ask).await?.into_iter().map(|listed| GroupListing {
                group: listed.group_id.to_string(),
                state: listed.group_state.to_string(),
                protocol: listed.group_type.to_lowercase(),
                protocol_type: listed.protocol_type.to_string(),
            }));
        }
        groups.sort_by(|a, b| a.group.cmp(&b.group));
        Ok(groups)
    }

    /// A group of either protocol, or `None` if there is none of that name.
    pub async fn describe_group(
        &mut self,
        group: &str,
    ) -> Result<Option<GroupDescription>, ClientError> {
        let action = || format!("describe group {group:?}");
        let ids = vec![GroupId(text(group))];
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(ids.clone());
        let outcome = self.call_coordinator(
            group,
            |_| request.clone(),
            |mut reply| {
                let found = reply.groups.pop().unwrap_or_default();
                ClientError::check(found.error_code, found.error_message.as_ref(), action)?;
                Ok(Some(consumer_group(found)))
            },
        );
        match outcome.await {
            Err(
                ClientError::Unsupported { .. }
                | ClientError::Refused {
                    error: ResponseError::GroupIdNotFound | ResponseError::UnsupportedVersion,
                    ..
                },
            ) => {}
            other => return other,
        }
        let request = DescribeGroupsRequest::default().with_groups(ids);
        let outcome = self.call_coordinator(
            group,
            |_| request.clone(),
            |mut reply| {
                let found = reply.groups.pop().unwrap_or_default();
                if found.error_code == ResponseError::GroupIdNotFound.code() {
                    return Ok(None);
                }
                ClientError::check(found.error_code, found.error_message.as_ref(), action)?;
                // Before version 6 a missing group is a dead one.
                Ok((found.group_state.as_str() != "Dead").then(|| classic_group(found)))
            },
        );
        outcome.await
    }

    /// All that the group has committed.
    pub async fn committed(&mut self, group: &str) -> Result<Offsets, ClientError> {
        let offsets = |(topic, partitions): (_, BTreeMap<i32, Committed>)| {
            (topic, partitions.into_iter().map(|(index, one)| (index, one.offset)).collect())
        };
        Ok(self.committed_with_metadata(group).await?.into_iter().map(offsets).collect())
    }

    pub async fn committed_with_metadata(
        &mut self,
        group: &str,
    ) -> Result<BTreeMap<String, BTreeMap<i32, Committed>>, ClientError> {
        let action = || format!("read the offsets of group {group:?}");
        let request =
            OffsetFetchRequest::default().with_group_id(GroupId(text(group))).with_topics(None);
        let build = |version| request.clone().with_require_stable(version >= 7);
        let outcome = self.call_coordinator(group, build, |reply| {
            ClientError::check(reply.error_code, None, action)?;
            let mut offsets = BTreeMap::<_, BTreeMap<_, _>>::new();
            for topic in reply.topics {
                for partition in topic.partitions {
                    ClientError::check(partition.error_code, None, action)?;
                    if partition.committed_offset >= 0 {
                        let known = offsets.entry(topic.name.to_string()).or_default();
                        let metadata = partition.metadata.unwrap_or_default().to_string();
                        let offset = partition.committed_offset;
                        known.insert(partition.partition_index, Committed { offset, metadata });
                    }
                }
            }
            Ok(offsets)
        });
        outcome.await
    }

    /// Sets the offsets of a group that has no members.
    pub async fn commit(&mut self, group: &str, offsets: &Offsets) -> Result<(), ClientError> {
        self.call_coordinator(group, |_| commit_request(group, offsets), check_commit).await
    }

    pub async fn delete_group(&mut self, group: &str) -> Result<(), ClientError> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![GroupId(text(group))]);
        let outcome = self.call_coordinator(
            group,
            |_| request.clone(),
            |reply| {
                reply.results.iter().try_for_each(|result| {
                    let action = || format!("delete group {group:?}");
                    ClientError::check(result.error_code, result.error_message.as_ref(), action)
                })
            },
        );
        outcome.await
    }

    /// Asks the group's coordinator, and finds it again after a failure that may pass.
    pub async fn call_coordinator<R: Request, T>(
        &mut self,
        group: &str,
        build: impl Fn(i16) -> R,
        read: impl Fn(R::Response) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        self.await_coordinator((Coordinated::Group, group), Duration::ZERO, build, read).await
    }

    /// For a request that the coordinator may hold for `hold` before it answers.
    pub(super) async fn await_coordinator<R: Request, T>(
        &mut self,
        key: (Coordinated, &str),
        hold: Duration,
        build: impl Fn(i16) -> R,
        read: impl Fn(R::Response) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let ask = async |client: &mut Client| {
            let address = client.coordinator(key).await?;
            let kept = client.idle.remove(&address);
            let outcome = call_on(kept, &address, &client.terms, hold, &build).await;
            let outcome = outcome.and_then(|(connection, reply)| {
                client.idle.insert(address, connection);
                read(reply)
            });
            let may_have_moved =
                |error: &ClientError| error.is_retriable() && !error.awaits_markers();
            client.coordinators[key.0 as usize]
                .take_if(|_| outcome.as_ref().is_err_and(may_have_moved));
            outcome
        };
        self.retry(ask).await
    }

    pub(super) async fn coordinator(
        &mut self,
        (kind, name): (Coordinated, &str),
    ) -> Result<String, ClientError> {
        if let Some((known, address)) = &self.coordinators[kind as usize]
            && known == name
        {
            return Ok(address.clone());
        }
        let request = FindCoordinatorRequest::default().with_key(text(name));
        let reply = self.call_any(|_| request.with_key_type(kind as i8)).await?;
        let noun = if kind == Coordinated::Group { "group" } else { "transactional id" };
        let action = || format!("find the coordinator of {noun} {name:?}");
        ClientError::check(reply.error_code, reply.error_message.as_ref(), action)?;
        let address = address(&reply.host, reply.port);
        self.coordinators[kind as usize] = Some((name.into(), address.clone()));
        Ok(address)
    }
}

fn consumer_group(found: consumer_group_describe_response::DescribedGroup) -> GroupDescription {
    let members = found.members.into_iter().map(|member| MemberDescription {
        id: member.member_id.to_string(),
        instance_id: member.instance_id.map(|id| id.to_string()),
        client_id: member.client_id.to_string(),
        host: member.client_host.to_string(),
        assignment: (member.assignment.topic_partitions.into_iter())
            .map(|topic| (topic.topic_name.to_string(), topic.partitions))
            .collect(),
    });
    let listing = GroupListing {
        group: found.group_id.to_string(),
        state: found.group_state.to_string(),
        protocol: CONSUMER.into(),
        protocol_type: CONSUMER.into(),
    };
    GroupDescription {
        listing,
        assignor: found.assignor_name.to_string(),
        members: members.collect(),
    }
}

fn classic_group(found: describe_groups_response::DescribedGroup) -> GroupDescription {
    // Other protocol types, such as Connect's, assign other things than partitions.
    let is_consumer = found.protocol_type.as_str() == CONSUMER;
    let members = found.members.into_iter().map(|member| {
        let assignment = is_consumer.then(|| Assignment::decode(&member.member_assignment));
        MemberDescription {
            assignment: assignment.flatten().unwrap_or_default().partitions.into_iter().collect(),
            id: member.member_id.to_string(),
            instance_id: member.group_instance_id.map(|id| id.to_string()),
            client_id: member.client_id.to_string(),
            host: member.client_host.to_string(),
        }
    });
    let listing = GroupListing {
        group: found.group_id.to_string(),
        state: found.group_state.to_string(),
        protocol: "classic".into(),
        protocol_type: found.protocol_type.to_string(),
    };
    GroupDescription {
        listing,
        assignor: found.protocol_data.to_string(),
        members: members.collect(),
    }
}
