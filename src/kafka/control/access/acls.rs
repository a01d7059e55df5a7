//! DescribeAcls, CreateAcls and DeleteAcls.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{CHANGES_MAX, change, refusal, too_many_changes};
use crate::auth::{Acl, Change, Draft, Filter, Matching, Operation, Pattern, ResourceType, Rule};
use crate::kafka::Context;
use crate::kafka::control::refusal::{Refusal, with_outcome};
use crate::kafka::control::text;

/// In a filter, for a resource type, an operation or a permission.
const ANY: i8 = 1;
const DENY: i8 = 2;
const ALLOW: i8 = 3;
/// The entries that the filters of one request may look at: fifty passes over the most ACLs.
const STEPS_MAX: usize = 50 * crate::auth::ACLS_MAX;
/// Those that are looked at before other tasks get a turn.
const STEPS_PER_TURN: usize = 10_000;

fn known<T: Copy>(what: &str, code: i8, all: &[T], code_of: fn(T) -> i8) -> Result<T, Refusal> {
    let found = all.iter().copied().find(|&one| code_of(one) == code);
    found.ok_or_else(|| Refusal::invalid(&format!("{code} is not {what}")))
}

fn kind(code: i8) -> Result<ResourceType, Refusal> {
    known("a type of resource", code, &ResourceType::ALL, |kind| kind as i8)
}

fn operation(code: i8) -> Result<Operation, Refusal> {
    known("an operation", code, &Operation::ALL, |operation| operation as i8)
}

fn allows(code: i8) -> Result<bool, Refusal> {
    known("a permission", code, &[false, true], permission_code)
}

fn permission_code(allows: bool) -> i8 {
    if allows { ALLOW } else { DENY }
}

fn pattern_code(is_prefix: bool) -> i8 {
    (if is_prefix { Matching::Prefixed } else { Matching::Literal }) as i8
}

fn filter(asked: &DeleteAclsFilter) -> Result<Filter, Refusal> {
    let copy = |text: &Option<StrBytes>| text.as_deref().map(Into::into);
    let given = |code: i8| (code != ANY).then_some(code);
    Ok(Filter {
        kind: given(asked.resource_type_filter).map(kind).transpose()?,
        name: copy(&asked.resource_name_filter),
        matching: known("a type of pattern", asked.pattern_type_filter, &Matching::ALL, |way| {
            way as i8
        })?,
        principal: copy(&asked.principal_filter),
        host: copy(&asked.host_filter),
        operation: given(asked.operation).map(operation).transpose()?,
        allows: given(asked.permission_type).map(allows).transpose()?,
    })
}

pub async fn describe(context: &Context<'_>, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let asked = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let description = |Acl { rule, .. }: &Acl| {
        AclDescription::default()
            .with_principal(text(&rule.principal))
            .with_host(text(&rule.host))
            .with_operation(rule.operation as i8)
            .with_permission_type(permission_code(rule.allows))
    };
    let resource = |acls: &[Acl]| {
        DescribeAclsResource::default()
            .with_resource_type(acls[0].pattern.kind as i8)
            .with_resource_name(text(&acls[0].pattern.name))
            .with_pattern_type(pattern_code(acls[0].pattern.is_prefix))
            .with_acls(acls.iter().map(description).collect())
    };
    let mut response = DescribeAclsResponse::default();
    let outcome = filter(&asked).map(|filter| {
        let acls = context.broker.catalog().access().acls.select(&filter).acls;
        response.resources = acls.chunk_by(|a, b| a.pattern == b.pattern).map(resource).collect();
    });
    with_outcome!(response, outcome)
}

pub async fn create(context: &Context<'_>, request: CreateAclsRequest) -> CreateAclsResponse {
    let read = |asked: &AclCreation| {
        let (code, choices) = (asked.resource_pattern_type, [false, true]);
        let pattern = Pattern {
            kind: kind(asked.resource_type)?,
            is_prefix: known("a literal or a prefixed pattern", code, &choices, pattern_code)?,
            name: asked.resource_name.as_str().into(),
        };
        let rule = Rule {
            principal: asked.principal.as_str().into(),
            host: asked.host.as_str().into(),
            operation: operation(asked.operation)?,
            allows: allows(asked.permission_type)?,
        };
        Ok(Change::Acl { acl: Acl { pattern, rule }, is_present: true })
    };
    let outcomes = change(context, request.creations.iter().map(read).collect(), false, propose);
    let result = |outcome| with_outcome!(AclCreationResult::default(), outcome);
    CreateAclsResponse::default().with_results(outcomes.await.into_iter().map(result).collect())
}

fn propose(draft: &mut Draft, change: Change) -> Result<(), Refusal> {
    draft.propose(change).map_err(|error| refusal(error, ResponseError::InvalidRequest))
}

/// The filters see the ACLs as they were when the request began, so that they hold up no other change.
pub async fn delete(context: &Context<'_>, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let outcome = async {
        let found = select_each(context, &request.filters).await?;
        let doomed = BTreeSet::from_iter(found.iter().flatten().flatten().cloned());
        let changes = doomed.into_iter().map(|acl| Ok(Change::Acl { acl, is_present: false }));
        let outcomes = change(context, changes.collect(), false, propose).await;
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| found)
    };
    let found = outcome.await.unwrap_or_else(|no| vec![Err(no); request.filters.len()]);
    let removed = |Acl { pattern, rule }: &Acl| {
        DeleteAclsMatchingAcl::default()
            .with_error_message(None)
            .with_resource_type(pattern.kind as i8)
            .with_resource_name(text(&pattern.name))
            .with_pattern_type(pattern_code(pattern.is_prefix))
            .with_principal(text(&rule.principal))
            .with_host(text(&rule.host))
            .with_operation(rule.operation as i8)
            .with_permission_type(permission_code(rule.allows))
    };
    let result = |acls: Result<Vec<Acl>, Refusal>| {
        let matching = acls.iter().flatten().map(removed).collect();
        with_outcome!(DeleteAclsFilterResult::default().with_matching_acls(matching), acls)
    };
    DeleteAclsResponse::default().with_filter_results(found.into_iter().map(result).collect())
}

/// What each filter matches, unless together they pass a limit.
async fn select_each(
    context: &Context<'_>,
    filters: &[DeleteAclsFilter],
) -> Result<Vec<Result<Vec<Acl>, Refusal>>, Refusal> {
    let acls = context.broker.catalog().access().acls.clone();
    let (mut found, mut matches, mut steps, mut turn_ends) = (Vec::new(), 0, 0, STEPS_PER_TURN);
    for asked in filters {
        found.push(filter(asked).map(|filter| {
            let selection = acls.select(&filter);
            matches += selection.acls.len();
            steps += 1 + selection.steps;
            selection.acls
        }));
        if matches > CHANGES_MAX {
            return Err(too_many_changes());
        }
        if steps > STEPS_MAX {
            return Err(Refusal::invalid("the filters are too many and too broad for one request"));
        }
        if steps > turn_ends {
            turn_ends = steps + STEPS_PER_TURN;
            tokio::task::yield_now().await;
        }
    }
    Ok(found)
}
