//! The bytes that model clients and brokers exchange. Messages go through kafka-protocol, not
//! through the proxy's own readers and writers.

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use kdedup::wire::batch::{self, Batch, Header, Numbering, TAG_HEADER};
use kdedup::wire::codec::Codec;
use kdedup::wire::record::Records;
use kdedup::wire::write::put_varint;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Record {
    /// Names one call of a producer's `send`. It travels as the timestamp, which the proxy keeps
    /// and does not compare, so two sends can be the same to it and still be told apart.
    pub send: usize,
    pub key: Option<u8>,
    pub value: Option<Value>,
    /// The header `i`.
    pub header: Option<u16>,
    pub tagged: bool,
}

/// Travels as `{"i":ID,"t":TIME}`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value {
    pub id: u16,
    /// One digit.
    pub time: u8,
}

impl Record {
    pub fn has_contents_of(&self, other: &Self) -> bool {
        (self.key, self.value, self.header) == (other.key, other.value, other.header)
    }
}

impl std::fmt::Debug for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "#{}", self.send)?;
        self.key.map_or(Ok(()), |key| write!(f, ":k{key}"))?;
        match self.value {
            Some(Value { id, time }) => write!(f, ":v{id}.{time}")?,
            None => f.write_str(":tombstone")?,
        }
        self.header.map_or(Ok(()), |header| write!(f, ":h{header}"))?;
        f.write_str(if self.tagged { ":tagged" } else { "" })
    }
}

impl Value {
    /// The id is padded with spaces, so that every value has one length.
    fn encode(self) -> [u8; 17] {
        let mut json = *br#"{"i":    0,"t":0}"#;
        let digits = std::iter::successors(Some(self.id), |rest| Some(rest / 10).filter(|&rest| rest > 0));
        json[5..10].iter_mut().rev().zip(digits).for_each(|(byte, rest)| *byte = b'0' + (rest % 10) as u8);
        json[15] += self.time;
        json
    }

    fn decode(json: &[u8]) -> Self {
        let digits = json[5..10].trim_ascii_start().iter();
        Self { id: digits.fold(0, |id, digit| id * 10 + u16::from(digit - b'0')), time: json[15] - b'0' }
    }
}

pub fn encode_batch(
    records: &[Record],
    codec: Codec,
    numbering: Numbering,
    transactional: bool,
    timestamp: i64,
) -> Bytes {
    let (mut plain, mut body) = (Vec::with_capacity(160), Vec::with_capacity(40));
    for (index, record) in (0..).zip(records) {
        body.push(0);
        put_varint(&mut body, record.send as i32);
        put_varint(&mut body, index);
        let (key, value) = (record.key.map(|key| [key]), record.value.map(Value::encode));
        for field in [key.as_ref().map(|key| &key[..]), value.as_ref().map(|value| &value[..])] {
            put_field(&mut body, field);
        }
        put_varint(&mut body, record.header.is_some().into());
        if let Some(header) = record.header {
            put_field(&mut body, Some(b"i"));
            put_field(&mut body, Some(&header.to_be_bytes()));
        }
        put_varint(&mut plain, body.len() as i32);
        plain.append(&mut body);
    }
    batch::encode(&plain, records.len() as i32, codec, numbering, transactional, timestamp).unwrap().into()
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |field| field.len() as i32));
    out.extend_from_slice(field.unwrap_or_default());
}

/// Panics unless the batch is well formed: every model client's is.
pub fn decode_batch(bytes: &[u8]) -> (Header, Vec<Record>) {
    let batch = Batch::parse(bytes).unwrap();
    assert!(batch.crc_matches(), "a batch has a wrong checksum");
    let plain = batch.plain(1 << 20).unwrap();
    let records = (0..).zip(Records::new(&plain)).map(|(index, record)| {
        let record = record.unwrap();
        assert_eq!(record.offset_delta, index, "a batch's offsets have a gap");
        let header = |name: &[u8]| record.headers().find(|header| header.0 == name)?.1;
        Record {
            send: record.timestamp_delta as usize,
            key: record.key.map(|key| key[0]),
            value: record.value.map(Value::decode),
            header: header(b"i").map(|id| u16::from_be_bytes([id[0], id[1]])),
            tagged: header(TAG_HEADER.0).is_some(),
        }
    });
    let records: Vec<_> = records.collect();
    assert_eq!(batch.header.count as usize, records.len());
    (batch.header, records)
}

pub fn encode_request<R: Request>(version: i16, correlation_id: i32, request: &R) -> Bytes {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(text("model")));
    frame((&header, R::header_version(version)), (request, version))
}

/// Decodes a request, and encodes what `answer` makes of it and its version.
pub fn serve<R: Request>(request: &Bytes, answer: impl FnOnce(R, i16) -> R::Response) -> Bytes {
    let (version, mut body) = (i16::from_be_bytes([request[6], request[7]]), request.slice(4..));
    let header = RequestHeader::decode(&mut body, R::header_version(version)).unwrap();
    let response = answer(R::decode(&mut body, version).unwrap(), version);
    assert!(body.is_empty(), "bytes follow a request");
    let header = ResponseHeader::default().with_correlation_id(header.correlation_id);
    frame((&header, R::Response::header_version(version)), (&response, version))
}

pub fn decode_response<R: Decodable + HeaderVersion>(frame: &Bytes, version: i16) -> R {
    let mut body = frame.slice(4..);
    ResponseHeader::decode(&mut body, R::header_version(version)).unwrap();
    let response = R::decode(&mut body, version).unwrap();
    assert!(body.is_empty(), "bytes follow a response");
    response
}

fn frame(header: (&impl Encodable, i16), body: (&impl Encodable, i16)) -> Bytes {
    let mut frame = Vec::with_capacity(256);
    frame.extend([0; 4]);
    header.0.encode(&mut frame, header.1).unwrap();
    body.0.encode(&mut frame, body.1).unwrap();
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_be_bytes());
    frame.into()
}

/// Any of kafka-protocol's string types.
pub fn text<T: From<StrBytes>>(text: &'static str) -> T {
    StrBytes::from_static_str(text).into()
}
