//! CreatePartitions.

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::distinct;
use super::refusal::Refusal;
use super::rights::for_allowed;
use crate::auth::{Operation, Resource};
use crate::catalog::Growth;
use crate::kafka::Context;

pub async fn answer(
    context: &Context<'_>,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let verdicts = request.topics.iter().map(|asked| {
        context.require(Operation::Alter, Resource::topic(&asked.name)).map(|()| growth(asked))
    });
    let grow = async |growths| {
        context.broker.grow_topics(context.caller, growths, request.validate_only).await
    };
    let outcomes =
        for_allowed(verdicts, grow).await.into_iter().map(|outcome| Ok::<_, Refusal>(outcome??));
    let outcomes = request.topics.into_iter().map(|topic| topic.name).zip(outcomes);
    let results = distinct(outcomes, |(name, _)| name.clone()).map(|(name, outcome)| {
        let result = CreatePartitionsTopicResult::default().with_name(name);
        match outcome {
            Ok(_) => result,
            Err(no) => result.with_error_code(no.code).with_error_message(Some(no.message)),
        }
    });
    CreatePartitionsResponse::default().with_results(results.collect())
}

fn growth(asked: &CreatePartitionsTopic) -> Growth {
    let nodes = |a: &CreatePartitionsAssignment| a.broker_ids.iter().map(|node| node.0).collect();
    Growth {
        name: asked.name.to_string(),
        partitions: asked.count,
        assignments: asked.assignments.as_ref().map(|all| all.iter().map(nodes).collect()),
    }
}
