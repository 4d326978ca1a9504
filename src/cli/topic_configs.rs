//! How long topics keep their records, as the brokers describe it.

use std::time::Duration;

use kafka_protocol::error::{ParseResponseErrorCode, ResponseError};
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::protocol::StrBytes;

use crate::cluster::{Client, ClusterError};

const TOPIC_RESOURCE: i8 = 2;
const RETENTION: &str = "retention.ms";
const CLEANUP_POLICY: &str = "cleanup.policy";

pub struct TopicConfigs {
    /// `None` if records are never deleted for their age.
    pub retention: Option<Duration>,
    pub compacted: bool,
}

/// A topic's name, with its configs or why the broker withheld them.
pub type Described = (String, Result<TopicConfigs, ResponseError>);

pub async fn describe(
    client: &mut Client,
    topics: impl Iterator<Item = &str>,
) -> Result<Vec<Described>, ClusterError> {
    let mut request = DescribeConfigsRequest::default();
    request.resources.extend(topics.map(resource));
    if request.resources.is_empty() {
        return Ok(Vec::new());
    }
    let results = client.call(1..=4, &request).await?.results;
    Ok(results.iter().map(|result| (result.resource_name.to_string(), read(result))).collect())
}

fn resource(topic: &str) -> DescribeConfigsResource {
    DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(topic.to_owned().into())
        .with_configuration_keys(Some([RETENTION, CLEANUP_POLICY].map(StrBytes::from_static_str).into()))
}

fn read(result: &DescribeConfigsResult) -> Result<TopicConfigs, ResponseError> {
    if let Some(error) = result.error_code.err() {
        return Err(error);
    }
    let config = |name| result.configs.iter().find(|config| config.name.as_str() == name)?.value.as_deref();
    let policy = config(CLEANUP_POLICY).unwrap_or_default();
    let retention = config(RETENTION).and_then(|ms| ms.parse().ok()).map(Duration::from_millis);
    Ok(TopicConfigs {
        retention: retention.filter(|_| policy.contains("delete")),
        compacted: policy.contains("compact"),
    })
}
