//! Request and response headers, and the small requests that the proxy reads beside Produce.

use super::WireError;
use super::read::Reader;

pub const PRODUCE: i16 = 0;
pub const FETCH: i16 = 1;
pub const METADATA: i16 = 3;
pub const FIND_COORDINATOR: i16 = 10;
pub const SASL_HANDSHAKE: i16 = 17;
pub const API_VERSIONS: i16 = 18;
pub const INIT_PRODUCER_ID: i16 = 22;
pub const END_TXN: i16 = 26;
pub const SASL_AUTHENTICATE: i16 = 36;
pub const DESCRIBE_CLUSTER: i16 = 60;
pub const SHARE_FETCH: i16 = 78;
pub const SHARE_ACKNOWLEDGE: i16 = 79;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Api {
    pub key: i16,
    pub version: i16,
}

impl Api {
    /// Whether a SASL listener answers it only after a login.
    pub fn needs_login(self) -> bool {
        ![API_VERSIONS, SASL_HANDSHAKE, SASL_AUTHENTICATE].contains(&self.key)
    }
}

/// What every request starts with.
#[derive(Clone, Copy, Debug)]
pub struct RequestHeader {
    pub api: Api,
    pub correlation_id: i32,
}

impl RequestHeader {
    const BYTES: usize = 12;

    pub fn parse(frame: &[u8]) -> Result<Self, WireError> {
        let mut fields = Reader::new(frame, false);
        fields.i32()?;
        Ok(Self { api: Api { key: fields.i16()?, version: fields.i16()? }, correlation_id: fields.i32()? })
    }
}

/// A request's client id, and a reader at its body.
pub fn request_body(frame: &[u8], flexible: bool) -> Result<(Option<&[u8]>, Reader<'_>), WireError> {
    // The client id keeps the old encoding in flexible headers too.
    let mut fields = Reader::new(frame, false);
    fields.take(RequestHeader::BYTES)?;
    let client_id = fields.string()?;
    fields.flexible = flexible;
    fields.tags()?;
    Ok((client_id, fields))
}

pub fn response_correlation_id(frame: &[u8]) -> Result<i32, WireError> {
    let mut fields = Reader::new(frame, false);
    fields.i32()?;
    fields.i32()
}

pub fn response_body(frame: &[u8], flexible: bool) -> Result<Reader<'_>, WireError> {
    let mut fields = Reader::new(frame, flexible);
    fields.take(8)?;
    fields.tags()?;
    Ok(fields)
}

/// The client library's name in an ApiVersions request, if it gives one.
pub fn software_name(frame: &[u8], version: i16) -> Option<&[u8]> {
    request_body(frame, true).ok().filter(|_| version >= 3)?.1.string().ok()?
}

pub fn sasl_mechanism(frame: &[u8]) -> Result<&[u8], WireError> {
    Ok(request_body(frame, false)?.1.string()?.unwrap_or_default())
}

#[derive(Clone, Copy, Debug)]
pub struct InitProducerId<'a> {
    pub transactional_id: Option<&'a [u8]>,
    pub timeout_ms: i32,
}

impl<'a> InitProducerId<'a> {
    const FLEXIBLE_FROM: i16 = 2;

    pub fn parse(frame: &'a [u8], version: i16) -> Result<Self, WireError> {
        let (_, mut body) = request_body(frame, version >= Self::FLEXIBLE_FROM)?;
        Ok(Self { transactional_id: body.string()?, timeout_ms: body.i32()? })
    }

    pub fn parse_response(frame: &[u8], version: i16) -> Result<CoordinatorAnswer, WireError> {
        CoordinatorAnswer::parse(frame, version >= Self::FLEXIBLE_FROM, true)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct EndTxn<'a> {
    pub client_id: &'a [u8],
    pub transactional_id: &'a [u8],
    pub producer_id: i64,
    pub epoch: i16,
    pub commit: bool,
}

impl<'a> EndTxn<'a> {
    const FLEXIBLE_FROM: i16 = 3;
    /// From this version on, the end of a transaction starts a new epoch (KIP-890).
    pub const BUMPS_EPOCH_FROM: i16 = 5;

    pub fn parse(frame: &'a [u8], version: i16) -> Result<Self, WireError> {
        let (client_id, mut body) = request_body(frame, version >= Self::FLEXIBLE_FROM)?;
        Ok(Self {
            client_id: client_id.unwrap_or_default(),
            transactional_id: body.string()?.unwrap_or_default(),
            producer_id: body.i64()?,
            epoch: body.i16()?,
            commit: body.u8()? != 0,
        })
    }

    pub fn parse_response(frame: &[u8], version: i16) -> Result<CoordinatorAnswer, WireError> {
        CoordinatorAnswer::parse(frame, version >= Self::FLEXIBLE_FROM, version >= Self::BUMPS_EPOCH_FROM)
    }
}

/// The response to InitProducerId or EndTxn.
#[derive(Clone, Copy, Debug)]
pub struct CoordinatorAnswer {
    pub error: i16,
    /// The producer id and epoch to use from now on.
    pub issued: Option<(i64, i16)>,
}

impl CoordinatorAnswer {
    fn parse(frame: &[u8], flexible: bool, names_producer: bool) -> Result<Self, WireError> {
        let mut body = response_body(frame, flexible)?;
        body.i32()?;
        let error = body.i16()?;
        let named = if names_producer { Some((body.i64()?, body.i16()?)) } else { None };
        Ok(Self { error, issued: named.filter(|&(id, _)| error == 0 && id >= 0) })
    }
}
