//! One connection for the proxy's own requests, one at a time.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::error::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiVersionsRequest, MetadataRequest, MetadataResponse, RequestHeader, ResponseHeader,
    SaslAuthenticateRequest, SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use rustls::ClientConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::bearer::TokenError;
use super::sasl::Login;
use super::tls::{explain, looks_like_tls};
use super::{Address, ClusterError, Sasl, Stream, connect};

const RESPONSE_BYTES_MAX: usize = 256 << 20;

/// Drop it after any error, or after cancelling a call: a response may be half read.
pub struct Client {
    /// How long one request may take.
    pub timeout: Duration,
    stream: Stream,
    address: Address,
    tls: Option<Arc<ClientConfig>>,
    versions: Vec<ApiVersion>,
    correlation_id: i32,
    sasl: Option<Sasl>,
    log_in_again_at: Option<Instant>,
    answered: bool,
}

impl Client {
    pub(super) async fn start(
        address: Address,
        tls: Option<Arc<ClientConfig>>,
        sasl: Option<Sasl>,
    ) -> Result<Self, ClusterError> {
        let mut client = Self {
            timeout: Duration::from_secs(10),
            stream: connect::open(&address, tls.clone()).await?,
            address,
            tls,
            versions: Vec::new(),
            correlation_id: 0,
            sasl,
            log_in_again_at: None,
            answered: false,
        };
        client.versions = client.round_trip(0, &ApiVersionsRequest::default()).await?.api_keys;
        client.log_in().await?;
        client.timeout = Duration::from_secs(30);
        Ok(client)
    }

    /// The newest of `usable` that both the broker and the library have.
    pub fn version<R: Request>(&self, usable: RangeInclusive<i16>) -> Result<i16, ClusterError> {
        let common = self.versions.iter().find(|api| api.api_key == R::KEY).and_then(|offered| {
            let newest = offered.max_version.min(R::VERSIONS.max).min(*usable.end());
            (newest >= offered.min_version.max(R::VERSIONS.min).max(*usable.start())).then_some(newest)
        });
        common.ok_or_else(|| self.protocol(format!("it has no version of API {} in {usable:?}", R::KEY)))
    }

    /// Metadata has carried them since version 10 (KIP-516).
    pub fn predates_topic_ids(&self) -> bool {
        self.version::<MetadataRequest>(10..=i16::MAX).is_err()
    }

    /// Sends the request in the newest usable version.
    pub async fn call<R: Request>(
        &mut self,
        usable: RangeInclusive<i16>,
        request: &R,
    ) -> Result<R::Response, ClusterError> {
        let version = self.version::<R>(usable)?;
        if self.log_in_again_at.is_some_and(|due| Instant::now() >= due) {
            self.log_in().await?;
        }
        let response = self.round_trip(version, request).await;
        let first = !std::mem::replace(&mut self.answered, true);
        // A SASL listener answers ApiVersions, and hangs up on anything else before a login. So does
        // a broker that is just stopping.
        let may_want_login =
            first && self.sasl.is_none() && matches!(response, Err(ClusterError::Lost { .. }));
        if may_want_login && Box::pin(self.listener_uses_sasl()).await == Ok(true) {
            return Err(ClusterError::WantsLogin { address: self.address.clone() });
        }
        response
    }

    /// Asks on a new connection. A listener without SASL answers a handshake with ILLEGAL_SASL_STATE.
    async fn listener_uses_sasl(&mut self) -> Result<bool, ClusterError> {
        self.stream = connect::open(&self.address, self.tls.clone()).await?;
        let handshake = SaslHandshakeRequest::default().with_mechanism(StrBytes::from_static_str("PLAIN"));
        let error = ResponseError::try_from_code(self.round_trip(1, &handshake).await?.error_code);
        Ok(matches!(error, None | Some(ResponseError::UnsupportedSaslMechanism)))
    }

    async fn log_in(&mut self) -> Result<(), ClusterError> {
        let Some(sasl) = self.sasl.clone() else { return Ok(()) };
        let address = self.address.clone();
        let failed = |cause: String| ClusterError::Login { address: address.clone(), cause };
        let (mut login, mut token) = match &sasl {
            Sasl::Password(password) => Login::start(password).map_err(|cause| failed(cause.to_owned()))?,
            Sasl::Bearer(bearer) => match bearer.greeting().await {
                Ok(greeting) => (Login::Silence, greeting),
                Err(TokenError::Refused(cause)) => return Err(failed(cause)),
                Err(TokenError::Away(cause)) => return Err(ClusterError::NoToken(cause)),
            },
        };
        let started = Instant::now();

        let mechanism = sasl.mechanism().name();
        let handshake = SaslHandshakeRequest::default().with_mechanism(StrBytes::from_static_str(mechanism));
        let reply = self.round_trip(1, &handshake).await?;
        match ResponseError::try_from_code(reply.error_code) {
            None => {}
            Some(ResponseError::IllegalSaslState) => {
                return Err(failed("that port does not use SASL; remove upstream.sasl".to_owned()));
            }
            Some(_) => return Err(failed(format!("it offers {:?}, not {mechanism}", reply.mechanisms))),
        }

        let version = self.version::<SaslAuthenticateRequest>(0..=2)?;
        loop {
            let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
            let reply = self.round_trip(version, &request).await?;
            if reply.error_code != 0 {
                let message = reply.error_message.unwrap_or_default();
                if let Sasl::Bearer(bearer) = &sasl {
                    bearer.discard().await;
                }
                return Err(failed(format!("{sasl:?}: {}", message.escape_debug())));
            }
            match login.answer(&reply.auth_bytes).map_err(|cause| failed(cause.to_owned()))? {
                Some(next) => token = next,
                None => {
                    // The broker hangs up on a session that outlives its lifetime (KIP-368).
                    let lifetime_ms = u64::try_from(reply.session_lifetime_ms).ok().filter(|&ms| ms > 0);
                    self.log_in_again_at =
                        lifetime_ms.and_then(|ms| started.checked_add(Duration::from_millis(ms / 4 * 3)));
                    return Ok(());
                }
            }
        }
    }

    async fn round_trip<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<R::Response, ClusterError> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let frame = encode(self.correlation_id, version, request).map_err(|error| self.protocol(error))?;
        let waited = self.timeout;
        let mut body = match timeout(waited, self.transfer(&frame)).await {
            Ok(body) => body?,
            Err(_) => return Err(ClusterError::TimedOut { address: self.address.clone(), waited }),
        };
        let header = ResponseHeader::decode(&mut body, R::Response::header_version(version));
        if !header.is_ok_and(|header| header.correlation_id == self.correlation_id) {
            return Err(self.protocol("its answer is not to our request"));
        }
        R::Response::decode(&mut body, version).map_err(|error| self.protocol(error))
    }

    async fn transfer(&mut self, frame: &[u8]) -> Result<Bytes, ClusterError> {
        let mut prefix = [0; 4];
        self.stream.write_all(frame).await.map_err(|error| self.lost(&error))?;
        self.stream.flush().await.map_err(|error| self.lost(&error))?;
        self.stream.read_exact(&mut prefix).await.map_err(|error| self.lost(&error))?;
        let len = match u32::from_be_bytes(prefix) as usize {
            _ if looks_like_tls(&prefix) => {
                return Err(ClusterError::WantsTls { address: self.address.clone() });
            }
            _ if prefix == *b"HTTP" => return Err(self.protocol("it answered with HTTP")),
            len @ ..=RESPONSE_BYTES_MAX => len,
            len => return Err(self.protocol(format!("it declared a response of {len} bytes"))),
        };
        // Pages of this buffer are only taken as bytes arrive.
        let mut body = BytesMut::with_capacity(len).limit(len);
        while body.has_remaining_mut() {
            if self.stream.read_buf(&mut body).await.map_err(|error| self.lost(&error))? == 0 {
                return Err(self.lost(&io::ErrorKind::UnexpectedEof.into()));
            }
        }
        Ok(body.into_inner().freeze())
    }

    fn lost(&self, error: &io::Error) -> ClusterError {
        let address = self.address.clone();
        match error.kind() {
            // Under TLS 1.3 a broker's verdict on our certificate comes after the handshake.
            io::ErrorKind::InvalidData => ClusterError::Tls { address, cause: explain(error) },
            io::ErrorKind::UnexpectedEof => ClusterError::Lost { address, cause: "it hung up".to_owned() },
            _ => ClusterError::Lost { address, cause: error.to_string() },
        }
    }

    fn protocol(&self, cause: impl ToString) -> ClusterError {
        ClusterError::Protocol { address: self.address.clone(), cause: cause.to_string() }
    }
}

/// Some brokers leave it null or empty.
pub fn cluster_id(metadata: &MetadataResponse) -> Option<&str> {
    metadata.cluster_id.as_deref().filter(|id| !id.is_empty())
}

fn encode<R: Request>(correlation_id: i32, version: i16, request: &R) -> anyhow::Result<Bytes> {
    let mut frame = crate::wire::write::FrameWriter::new(false, 256);
    RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(StrBytes::from_static_str("kdedup")))
        .encode(&mut frame.out, R::header_version(version))?;
    request.encode(&mut frame.out, version)?;
    Ok(frame.finish())
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{ApiVersionsResponse, SaslHandshakeResponse};
    use tokio::net::TcpListener;

    use super::*;

    /// A broker that hangs up on Metadata, and on a handshake too unless it has an answer to that.
    async fn serve(listener: TcpListener, handshake_error: Option<i16>) {
        while let Ok((mut socket, _)) = listener.accept().await {
            while let Ok(len) = socket.read_u32().await {
                let mut request = vec![0; len as usize];
                socket.read_exact(&mut request).await.unwrap();
                let mut answer = request[4..8].to_vec();
                match (i16::from(request[1]), handshake_error) {
                    (ApiVersionsRequest::KEY, _) => {
                        let metadata =
                            ApiVersion::default().with_api_key(MetadataRequest::KEY).with_max_version(4);
                        ApiVersionsResponse::default().with_api_keys(vec![metadata]).encode(&mut answer, 0)
                    }
                    (SaslHandshakeRequest::KEY, Some(code)) => {
                        SaslHandshakeResponse::default().with_error_code(code).encode(&mut answer, 1)
                    }
                    _ => break,
                }
                .unwrap();
                socket
                    .write_all(&[&(answer.len() as u32).to_be_bytes(), &answer[..]].concat())
                    .await
                    .unwrap();
            }
        }
    }

    #[tokio::test]
    async fn a_hang_up_means_a_login_only_if_the_broker_says_that_it_uses_sasl() {
        for (handshake_error, wants_login) in [
            (Some(0), true),
            (Some(ResponseError::UnsupportedSaslMechanism.code()), true),
            (Some(ResponseError::IllegalSaslState.code()), false),
            (None, false),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = Address::new("127.0.0.1", listener.local_addr().unwrap().port());
            tokio::spawn(serve(listener, handshake_error));
            let mut client = Client::start(address, None, None).await.unwrap();
            match client.call(4..=4, &MetadataRequest::default()).await {
                Err(ClusterError::WantsLogin { .. }) if wants_login => {}
                Err(ClusterError::Lost { .. }) if !wants_login => {}
                other => panic!("{handshake_error:?}: {other:?}"),
            }
        }
    }
}
