//! Finds the member that a request names, in a group of either protocol.

use std::collections::BTreeMap;

use super::{GroupError, Leave};

pub trait Member {
    /// Of a static member.
    fn instance_id(&self) -> Option<&str>;
}

/// The id of the member that has an instance id.
pub fn holder_of<'a>(
    members: &'a BTreeMap<String, impl Member>,
    instance: &str,
) -> Option<&'a str> {
    let holder = members.iter().find(|(_, member)| member.instance_id() == Some(instance));
    holder.map(|(id, _)| id.as_str())
}

pub fn find<'a, M: Member>(
    members: &'a BTreeMap<String, M>,
    id: &str,
    instance: Option<&str>,
) -> Result<&'a M, GroupError> {
    match (members.get(id), instance) {
        (Some(member), None) => Ok(member),
        (Some(member), _) if member.instance_id() == instance => Ok(member),
        (_, Some(instance)) if holder_of(members, instance).is_some() => {
            Err(GroupError::FencedInstanceId)
        }
        _ => Err(GroupError::UnknownMemberId),
    }
}

/// The id of the member that is to leave. An operator may name a static one by its instance id alone.
pub fn leaver<'a>(
    members: &'a BTreeMap<String, impl Member>,
    leave: &'a Leave,
) -> Result<&'a str, GroupError> {
    let instance = leave.instance_id.as_deref();
    let named =
        instance.filter(|_| leave.member_id.is_empty()).and_then(|it| holder_of(members, it));
    let id = named.unwrap_or(&leave.member_id);
    find(members, id, instance).map(|_| id)
}
