//! The records inside a batch, read in place.

use super::WireError;
use super::read::Reader;
use super::write::{put_varint, varint_len};

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub timestamp_delta: i64,
    pub offset_delta: i32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Key, value and headers as encoded: what stays the same when a client re-encodes a retry.
    pub content: &'a [u8],
    /// The header count and the headers.
    headers: &'a [u8],
}

/// A record whose content is left unread, which is enough to move it within its batch.
pub(super) struct Envelope<'a> {
    pub timestamp_delta: i64,
    offset_delta: i32,
    /// The attributes and the timestamp delta.
    lead: &'a [u8],
    content: &'a [u8],
}

impl<'a> Envelope<'a> {
    // Left to itself the compiler calls this and the varints, and passes each record through memory.
    #[inline(always)]
    pub fn read(records: &mut Reader<'a>) -> Result<Self, WireError> {
        let body = records.varint_bytes()?.ok_or(WireError::Invalid("a record's length is negative"))?;
        let mut fields = Reader::new(body, false);
        fields.u8()?;
        let timestamp_delta = fields.varlong()?;
        let lead = fields.since(body);
        Ok(Self { timestamp_delta, offset_delta: fields.varint()?, lead, content: fields.rest() })
    }

    /// Appends the record with another offset delta.
    #[inline(always)]
    pub fn write(&self, offset_delta: i32, out: &mut Vec<u8>) {
        put_varint(out, (self.lead.len() + varint_len(offset_delta) + self.content.len()) as i32);
        // Too short to be worth a call to copy.
        self.lead.iter().for_each(|&byte| out.push(byte));
        put_varint(out, offset_delta);
        out.extend_from_slice(self.content);
    }

    /// Appends the record with another offset delta and one more header.
    pub fn write_with_header(
        &self,
        offset_delta: i32,
        (name, value): (&[u8], &[u8]),
        out: &mut Vec<u8>,
    ) -> Result<(), WireError> {
        let mut old_headers = Reader::new(self.open()?.headers, false);
        let mut content = old_headers.since(self.content).to_vec();
        put_varint(&mut content, old_headers.varint()?.saturating_add(1));
        content.extend_from_slice(old_headers.rest());
        for field in [name, value] {
            put_varint(&mut content, field.len() as i32);
            content.extend_from_slice(field);
        }
        Envelope { content: &content, ..*self }.write(offset_delta, out);
        Ok(())
    }

    #[inline(always)]
    fn open(&self) -> Result<Record<'a>, WireError> {
        let Self { timestamp_delta, offset_delta, content, .. } = *self;
        let mut fields = Reader::new(content, false);
        let key = fields.varint_bytes()?;
        let value = fields.varint_bytes()?;
        let headers = fields.rest();
        let header_count = fields.varint()?;
        for _ in 0..header_count {
            read_header(&mut fields)?;
        }
        if header_count < 0 || !fields.rest().is_empty() {
            return Err(WireError::Invalid("a record's length disagrees with its fields"));
        }
        Ok(Record { timestamp_delta, offset_delta, key, value, content, headers })
    }
}

impl<'a> Record<'a> {
    /// A message in format 0 or 1, which has no headers.
    pub(super) fn of_message(key: Option<&'a [u8]>, value: Option<&'a [u8]>, content: &'a [u8]) -> Self {
        Self { timestamp_delta: 0, offset_delta: 0, key, value, content, headers: &[0] }
    }

    #[inline]
    pub fn has_headers(&self) -> bool {
        self.headers != [0]
    }

    /// Names and values in order, repeated names included.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut fields = Reader::new(self.headers, false);
        let count = fields.varint().unwrap_or(0);
        (0..count).map_while(move |_| read_header(&mut fields).ok())
    }
}

#[inline]
fn read_header<'a>(fields: &mut Reader<'a>) -> Result<(&'a [u8], Option<&'a [u8]>), WireError> {
    let name = fields.varint_bytes()?.ok_or(WireError::Invalid("a header's name is null"))?;
    Ok((name, fields.varint_bytes()?))
}

/// Walks uncompressed records to the end of their bytes. An error is the last item.
pub struct Records<'a>(Reader<'a>);

impl<'a> Records<'a> {
    pub fn new(plain: &'a [u8]) -> Self {
        Self(Reader::new(plain, false))
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, WireError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.rest().is_empty() {
            return None;
        }
        let record = match Envelope::read(&mut self.0) {
            Ok(envelope) => envelope.open(),
            Err(error) => Err(error),
        };
        Some(record.inspect_err(|_| self.0 = Reader::new(&[], false)))
    }
}

/// Appends a record.
pub fn encode(
    offset_delta: i32,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
    headers: &[(&[u8], Option<&[u8]>)],
    out: &mut Vec<u8>,
) {
    fn put_field(body: &mut Vec<u8>, field: Option<&[u8]>) {
        put_varint(body, field.map_or(-1, |field| field.len() as i32));
        body.extend_from_slice(field.unwrap_or_default());
    }
    let mut body = Vec::with_capacity(64 + value.map_or(0, <[u8]>::len));
    body.extend_from_slice(&[0, 0]);
    put_varint(&mut body, offset_delta);
    put_field(&mut body, key);
    put_field(&mut body, value);
    put_varint(&mut body, headers.len() as i32);
    for &(name, value) in headers {
        put_field(&mut body, Some(name));
        put_field(&mut body, value);
    }
    put_field(out, Some(&body));
}
