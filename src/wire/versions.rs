//! The newest versions that the proxy can read, and telling clients so.

use bytes::Bytes;

use super::WireError;
use super::read::Reader;
use super::request;
use super::write::patch;

const UNSUPPORTED_VERSION: i16 = 35;

/// None for an API that is relayed unread, at any version.
pub fn newest_readable(key: i16) -> Option<i16> {
    Some(match key {
        request::PRODUCE => super::produce::VERSION_MAX,
        request::METADATA => 13,
        request::FETCH => 18,
        request::FIND_COORDINATOR | request::INIT_PRODUCER_ID => 6,
        request::API_VERSIONS | request::END_TXN => 5,
        request::SASL_HANDSHAKE => 1,
        request::DESCRIBE_CLUSTER | request::SHARE_FETCH | request::SHARE_ACKNOWLEDGE => 2,
        _ => return None,
    })
}

/// Lowers the maxima in an ApiVersions response. Minima stay: older librdkafka turns compression off
/// if they rise.
pub fn cap(version: i16, frame: &[u8]) -> Result<Bytes, WireError> {
    // This header is never flexible, and a version error has the layout of version 0.
    let mut reader = Reader::new(frame, false);
    reader.take(8)?;
    reader.flexible = reader.i16()? != UNSUPPORTED_VERSION && version >= 3;

    let mut capped = frame.to_vec();
    for _ in 0..reader.count()? {
        let (key, _min) = (reader.i16()?, reader.i16()?);
        let at = reader.since(frame).len();
        let max = reader.i16()?;
        patch(&mut capped, at, max.min(newest_readable(key).unwrap_or(max)).to_be_bytes());
        reader.tags()?;
    }
    Ok(capped.into())
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiVersionsResponse;
    use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey};

    use super::*;
    use crate::wire::samples::frame;

    fn offering(error_code: i16, apis: &[(i16, i16, i16)], version: i16) -> Bytes {
        let api = |&(key, min, max)| {
            ApiVersion::default().with_api_key(key).with_min_version(min).with_max_version(max)
        };
        let feature = FinalizedFeatureKey::default().with_name("transaction.version".into());
        let response = ApiVersionsResponse::default()
            .with_error_code(error_code)
            .with_api_keys(apis.iter().map(api).collect())
            .with_finalized_features(if version >= 3 { vec![feature] } else { vec![] });
        frame(&response, version)
    }

    #[test]
    fn only_the_maxima_of_apis_that_are_read_are_lowered() {
        let offered = [(0, 0, 14), (1, 4, 17), (2, 1, 99), (3, 0, 20), (26, 0, 6), (78, 1, 3), (500, 2, 9)];
        let expected = [(0, 0, 13), (1, 4, 17), (2, 1, 99), (3, 0, 13), (26, 0, 5), (78, 1, 2), (500, 2, 9)];
        for version in 0..=5 {
            // Version 5 changed only the request.
            let layout = version.min(4);
            assert_eq!(cap(version, &offering(0, &offered, layout)), Ok(offering(0, &expected, layout)));
        }
    }

    #[test]
    fn a_version_error_has_the_oldest_layout() {
        assert_eq!(cap(9, &offering(35, &[(18, 0, 7)], 0)), Ok(offering(35, &[(18, 0, 5)], 0)));
    }
}
