//! ApiVersions: what is served, from the table in `wire`.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use crate::kafka::{Context, NODE_ID};
use crate::text::clipped;
use crate::wire::api::{self, Api};

const FEATURES_SINCE: i16 = 3;
const SOFTWARE_SINCE: i16 = 3;
/// Of the name of a client's software, and of its version.
const LABEL_BYTES_KEPT: usize = 64;

fn own_api() -> Option<&'static Api> {
    api::find(ApiKey::ApiVersions as i16)
}

pub fn is_served(version: i16) -> bool {
    own_api().is_some_and(|api| api.versions.contains(&version))
}

/// Tells the client at which versions it may ask again.
pub fn unsupported_version() -> ApiVersionsResponse {
    ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(own_api().into_iter().map(advertised).collect())
}

pub async fn answer(context: &Context<'_>, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let response = ApiVersionsResponse::default();
    match check(context, &request) {
        Ok(()) => with_features(response, context.version)
            .with_api_keys(api::SERVED.iter().map(advertised).collect()),
        Err(error) => response.with_error_code(error.code()),
    }
}

/// Clients that know the second transaction protocol use it once they see this.
fn with_features(response: ApiVersionsResponse, version: i16) -> ApiVersionsResponse {
    const NAME: &str = "transaction.version";
    if version < FEATURES_SINCE {
        return response;
    }
    let supported = SupportedFeatureKey::default().with_name(NAME.into()).with_max_version(2);
    let finalized = FinalizedFeatureKey::default()
        .with_name(NAME.into())
        .with_min_version_level(2)
        .with_max_version_level(2);
    response
        // Older clients refuse a range that starts at 0.
        .with_supported_features(Vec::from_iter((version > FEATURES_SINCE).then_some(supported)))
        .with_finalized_features(vec![finalized])
        .with_finalized_features_epoch(0)
}

fn advertised(api: &Api) -> ApiVersion {
    ApiVersion::default()
        .with_api_key(api.key as i16)
        .with_min_version(api.advertised_min)
        .with_max_version(*api.versions.end())
}

fn check(context: &Context<'_>, request: &ApiVersionsRequest) -> Result<(), ResponseError> {
    let labels = [&request.client_software_name, &request.client_software_version];
    let [name, version] = labels.map(|label| clipped(label, LABEL_BYTES_KEPT));
    context.caller.usage.borrow_mut().software = format!("{name} {version}").trim().into();
    if context.version >= SOFTWARE_SINCE && !labels.iter().all(|label| is_software_label(label)) {
        return Err(ResponseError::InvalidRequest);
    }
    // A client may say whom it means to reach, in case the address has passed to another broker.
    match (request.cluster_id.as_deref(), request.node_id) {
        (None, -1) => Ok(()),
        (None, _) | (_, -1) => Err(ResponseError::InvalidRequest),
        (Some(cluster), NODE_ID) if cluster == context.broker.cluster_id() => Ok(()),
        _ => Err(ResponseError::RebootstrapRequired),
    }
}

/// Letters and digits, with '-' and '.' allowed between them.
fn is_software_label(label: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    let inner = |c: char| plain(c) || c == '-' || c == '.';
    label.starts_with(plain) && label.ends_with(plain) && label.chars().all(inner)
}
