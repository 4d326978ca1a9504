//! Kafka's primitive types, appended to a buffer.

use bytes::{BufMut, Bytes};

/// Builds one frame, length prefix included.
pub struct FrameWriter {
    pub out: Vec<u8>,
    flexible: bool,
}

impl FrameWriter {
    pub fn new(flexible: bool, capacity: usize) -> Self {
        let mut out = Vec::with_capacity(capacity + 4);
        out.put_i32(0);
        Self { out, flexible }
    }

    /// The length of an array or of bytes.
    pub fn count(&mut self, count: usize) {
        if self.flexible {
            put_uvarint(&mut self.out, count as u32 + 1);
        } else {
            self.out.put_i32(count as i32);
        }
    }

    pub fn string(&mut self, text: Option<&[u8]>) {
        let len = text.map_or(-1, |text| text.len() as i32);
        if self.flexible {
            put_uvarint(&mut self.out, (len + 1) as u32);
        } else {
            self.out.put_i16(len as i16);
        }
        self.out.put_slice(text.unwrap_or_default());
    }

    /// Tagged fields as `Reader::tags` returned them; empty for none.
    pub fn tags(&mut self, tags: &[u8]) {
        if self.flexible {
            self.out.put_slice(if tags.is_empty() { &[0] } else { tags });
        }
    }

    pub fn finish(mut self) -> Bytes {
        let len = self.out.len() - 4;
        patch(&mut self.out, 0, (len as u32).to_be_bytes());
        self.out.into()
    }
}

#[inline]
pub fn put_uvarint(out: &mut Vec<u8>, mut value: u32) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline(always)]
pub fn put_varint(out: &mut Vec<u8>, value: i32) {
    put_uvarint(out, zigzag(value));
}

#[inline]
pub fn varint_len(value: i32) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
fn zigzag(value: i32) -> u32 {
    ((value << 1) ^ (value >> 31)) as u32
}

/// Overwrites a field that was written earlier.
#[expect(clippy::indexing_slicing, reason = "the position is ours, not a peer's")]
pub fn patch<const N: usize>(out: &mut [u8], at: usize, field: [u8; N]) {
    out[at..at + N].copy_from_slice(&field);
}
