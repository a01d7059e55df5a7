//! ConsumerGroupHeartbeat: the one request of a member of the consumer protocol.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions as Owned;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::{Refusal, by_topic, client, kept, kept_if_given};
use crate::group::{Assignor, Beat, Partitions};
use crate::kafka::Context;
use crate::wire::Malformed;

const OWN_MEMBER_ID_SINCE: i16 = 1;
const UNCHANGED: i32 = -1;

pub async fn heartbeat(
    context: &Context<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, Malformed> {
    let (group, beat) = (kept(&request.group_id)?, read(context, &request)?);
    let outcome = async {
        check(context.version, &request)
            .map_err(|fault| Refusal::new(ResponseError::InvalidRequest, fault))?;
        let assignor = request.server_assignor.as_ref().map(find_assignor).transpose()?;
        let beat = Beat { assignor, ..beat };
        Ok(context.broker.consumer_heartbeat(group, beat).await?)
    };
    let response = ConsumerGroupHeartbeatResponse::default();
    Ok(match outcome.await {
        Ok(reply) => response
            .with_member_id(Some(reply.member_id.into()))
            .with_member_epoch(reply.epoch)
            .with_heartbeat_interval_ms(reply.interval_ms)
            .with_assignment(reply.assignment.map(|partitions| assignment(context, partitions))),
        Err(Refusal { code, message }) => {
            response.with_error_code(code).with_error_message(Some(message))
        }
    })
}

fn read(context: &Context<'_>, request: &ConsumerGroupHeartbeatRequest) -> Result<Beat, Malformed> {
    let names = |names: &Vec<TopicName>| names.iter().map(|name| kept(name)).collect();
    let owned = |topics: &Vec<Owned>| {
        let pairs = topics.iter().flat_map(|t| t.partitions.iter().map(|&p| (t.topic_id, p)));
        pairs.collect()
    };
    Ok(Beat {
        member_id: kept(&request.member_id)?,
        epoch: request.member_epoch,
        instance_id: kept_if_given(&request.instance_id)?,
        client: client(context),
        rack: kept_if_given(&request.rack_id)?,
        rebalance_timeout_ms: Some(request.rebalance_timeout_ms).filter(|&ms| ms != UNCHANGED),
        topics: request.subscribed_topic_names.as_ref().map(names).transpose()?,
        pattern: kept_if_given(&request.subscribed_topic_regex)?,
        assignor: None,
        owned: request.topic_partitions.as_ref().map(owned),
    })
}

fn check(version: i16, request: &ConsumerGroupHeartbeatRequest) -> Result<(), &'static str> {
    let blank = |text: &StrBytes| text.trim().is_empty();
    let (epoch, joins) = (request.member_epoch, request.member_epoch == 0);
    let needs_id = version >= OWN_MEMBER_ID_SINCE || epoch > 0 || epoch == -1;
    let subscribes =
        request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let owns_nothing = request.topic_partitions.as_ref().is_some_and(Vec::is_empty);
    let faults = [
        (needs_id && blank(&request.member_id), "the member id is empty"),
        (blank(&request.group_id), "the group id is empty"),
        (request.instance_id.as_ref().is_some_and(blank), "the instance id is empty"),
        (request.rack_id.as_ref().is_some_and(blank), "the rack id is empty"),
        (
            joins && request.rebalance_timeout_ms == UNCHANGED,
            "a member that joins must give a rebalance timeout",
        ),
        (joins && !owns_nothing, "a member that joins must give an empty list of partitions"),
        (joins && !subscribes, "a member that joins must give topics or a regular expression"),
        (
            epoch == -2 && request.instance_id.is_none(),
            "only a static member may leave for a while",
        ),
        (epoch < -2, "the member epoch is below -2"),
    ];
    faults.into_iter().find(|&(found, _)| found).map_or(Ok(()), |(_, fault)| Err(fault))
}

fn find_assignor(name: &StrBytes) -> Result<Assignor, Refusal> {
    Assignor::named(name).ok_or_else(|| {
        let message = format!("the assignors are uniform and range, and not {:?}", &**name);
        Refusal::new(ResponseError::UnsupportedAssignor, &message)
    })
}

/// A member that is still giving up partitions has not been moved off a topic that it may no longer see.
fn assignment(context: &Context<'_>, partitions: Partitions) -> Assignment {
    let (catalog, mut topics) = (context.broker.catalog(), by_topic(partitions));
    topics.retain(|&(id, _)| {
        catalog.by_id(id).is_none_or(|topic| context.may_see_topic(&topic.name))
    });
    let topic =
        |(id, indexes)| TopicPartitions::default().with_topic_id(id).with_partitions(indexes);
    Assignment::default().with_topic_partitions(topics.into_iter().map(topic).collect())
}
