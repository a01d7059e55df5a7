//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: the classic protocol.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{client, code, identity, kept, kept_if_given};
use crate::group::{self, GroupError, Join, JoinReply, Leave};
use crate::kafka::Context;
use crate::wire::Malformed;

const REBALANCE_TIMEOUT_SINCE: i16 = 1;
const ID_FIRST_SINCE: i16 = 4;
pub const NULL_PROTOCOL_SINCE: i16 = 7;
const SKIP_ASSIGNMENT_SINCE: i16 = 9;
const SYNC_PROTOCOL_SINCE: i16 = 5;
const MANY_LEAVERS_SINCE: i16 = 3;

pub async fn join(
    context: &Context<'_>,
    request: JoinGroupRequest,
) -> Result<JoinGroupResponse, Malformed> {
    let (group, join) = read_join(context, request)?;
    let JoinReply { member_id, outcome } = context.broker.join_group(group, join).await;
    let response = JoinGroupResponse::default()
        .with_error_code(code(&outcome))
        .with_member_id(member_id.into());
    let Ok(joined) = outcome else {
        let no_protocol = (context.version < NULL_PROTOCOL_SINCE).then(StrBytes::default);
        return Ok(response.with_protocol_name(no_protocol));
    };
    let member = |(id, instance_id, metadata): (String, Option<String>, Bytes)| {
        JoinGroupResponseMember::default()
            .with_member_id(id.into())
            .with_group_instance_id(instance_id.map(Into::into))
            .with_metadata(metadata)
    };
    Ok(response
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol_name.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skip_assignment)
        .with_members(joined.members.into_iter().map(member).collect()))
}

/// Takes the request, so that it is not held while the member waits.
fn read_join(
    context: &Context<'_>,
    request: JoinGroupRequest,
) -> Result<(String, Join), Malformed> {
    let protocol = |protocol: &JoinGroupRequestProtocol| {
        Ok((kept(&protocol.name)?, Bytes::copy_from_slice(&protocol.metadata)))
    };
    let join = Join {
        member_id: kept(&request.member_id)?,
        instance_id: kept_if_given(&request.group_instance_id)?,
        client: client(context),
        session_timeout_ms: request.session_timeout_ms,
        rebalance_timeout_ms: match context.version >= REBALANCE_TIMEOUT_SINCE {
            true => request.rebalance_timeout_ms,
            false => request.session_timeout_ms,
        },
        protocol_type: kept(&request.protocol_type)?,
        protocols: request.protocols.iter().map(protocol).collect::<Result<_, _>>()?,
        reason: kept_if_given(&request.reason)?,
        takes_id_first: context.version >= ID_FIRST_SINCE,
        can_skip_assignment: context.version >= SKIP_ASSIGNMENT_SINCE,
    };
    Ok((kept(&request.group_id)?, join))
}

pub async fn sync(
    context: &Context<'_>,
    request: SyncGroupRequest,
) -> Result<SyncGroupResponse, Malformed> {
    let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
    let (group, sync) = read_sync(request)?;
    if context.version >= SYNC_PROTOCOL_SINCE && !names_protocol {
        let error = ResponseError::InconsistentGroupProtocol;
        return Ok(SyncGroupResponse::default().with_error_code(error.code()));
    }
    let outcome = context.broker.sync_group(group, sync).await;
    let response = SyncGroupResponse::default().with_error_code(code(&outcome));
    Ok(match outcome {
        Ok(synced) => response
            .with_protocol_type(Some(synced.protocol_type.into()))
            .with_protocol_name(Some(synced.protocol_name.into()))
            .with_assignment(synced.assignment),
        Err(_) => response,
    })
}

fn read_sync(request: SyncGroupRequest) -> Result<(String, group::Sync), Malformed> {
    let assignment = |entry: &SyncGroupRequestAssignment| {
        Ok((kept(&entry.member_id)?, Bytes::copy_from_slice(&entry.assignment)))
    };
    let sync = group::Sync {
        identity: identity(&request.member_id, &request.group_instance_id, request.generation_id)?,
        protocol_type: kept_if_given(&request.protocol_type)?,
        protocol_name: kept_if_given(&request.protocol_name)?,
        assignments: request.assignments.iter().map(assignment).collect::<Result<_, _>>()?,
    };
    Ok((kept(&request.group_id)?, sync))
}

pub async fn heartbeat(
    context: &Context<'_>,
    request: HeartbeatRequest,
) -> Result<HeartbeatResponse, Malformed> {
    let member = identity(&request.member_id, &request.group_instance_id, request.generation_id)?;
    let outcome = context.broker.heartbeat(kept(&request.group_id)?, member).await;
    Ok(HeartbeatResponse::default().with_error_code(code(&outcome)))
}

pub async fn leave(
    context: &Context<'_>,
    request: LeaveGroupRequest,
) -> Result<LeaveGroupResponse, Malformed> {
    let members = match context.version >= MANY_LEAVERS_SINCE {
        true => request.members,
        false => vec![MemberIdentity::default().with_member_id(request.member_id)],
    };
    let read = |member: &MemberIdentity| {
        Ok(Leave {
            member_id: kept(&member.member_id)?,
            instance_id: kept_if_given(&member.group_instance_id)?,
            reason: kept_if_given(&member.reason)?,
        })
    };
    let leavers = members.iter().map(read).collect::<Result<_, _>>()?;
    let response = LeaveGroupResponse::default();
    let outcomes = match context.broker.leave_group(kept(&request.group_id)?, leavers).await {
        Ok(outcomes) => outcomes,
        // There is no such group, so each member is unknown.
        Err(error @ GroupError::UnknownMemberId) => vec![Err(error); members.len()],
        failure => return Ok(response.with_error_code(code(&failure))),
    };
    if context.version < MANY_LEAVERS_SINCE {
        return Ok(response.with_error_code(outcomes.first().map_or(0, code)));
    }
    let entry = |(member, outcome): (MemberIdentity, _)| {
        MemberResponse::default()
            .with_member_id(member.member_id)
            .with_group_instance_id(member.group_instance_id)
            .with_error_code(code(outcome))
    };
    Ok(response.with_members(members.into_iter().zip(&outcomes).map(entry).collect()))
}
