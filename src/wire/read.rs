//! A cursor over Kafka's primitive types.

use super::WireError;

/// Reads fields in order. `flexible` selects the compact encodings and tagged fields of KIP-482.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    pub flexible: bool,
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], flexible: bool) -> Self {
        Self { rest: bytes, flexible }
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The bytes read since `rest` returned `earlier`.
    #[inline]
    pub fn since(&self, earlier: &'a [u8]) -> &'a [u8] {
        earlier.get(..earlier.len().saturating_sub(self.rest.len())).unwrap_or_default()
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], WireError> {
        let (taken, rest) = self.rest.split_at_checked(len).ok_or(WireError::Truncated)?;
        self.rest = rest;
        Ok(taken)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        let (taken, rest) = self.rest.split_first_chunk().ok_or(WireError::Truncated)?;
        self.rest = rest;
        Ok(*taken)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, WireError> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn i16(&mut self) -> Result<i16, WireError> {
        self.array().map(i16::from_be_bytes)
    }

    #[inline]
    pub fn i32(&mut self) -> Result<i32, WireError> {
        self.array().map(i32::from_be_bytes)
    }

    #[inline]
    pub fn i64(&mut self) -> Result<i64, WireError> {
        self.array().map(i64::from_be_bytes)
    }

    /// Like the broker, takes at most five bytes and ignores bits beyond the 32nd.
    #[inline(always)]
    pub fn uvarint(&mut self) -> Result<u32, WireError> {
        self.base128::<5>().map(|value| value as u32)
    }

    #[inline(always)]
    pub fn varint(&mut self) -> Result<i32, WireError> {
        self.uvarint().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }

    #[inline(always)]
    pub fn varlong(&mut self) -> Result<i64, WireError> {
        self.base128::<10>().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline(always)]
    fn base128<const BYTES_MAX: u32>(&mut self) -> Result<u64, WireError> {
        let mut value = 0;
        for position in 0..BYTES_MAX {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << (7 * position);
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(WireError::Invalid("a varint is too long"))
    }

    /// A nullable string, as its bytes.
    pub fn string(&mut self) -> Result<Option<&'a [u8]>, WireError> {
        let len = if self.flexible { i64::from(self.uvarint()?) - 1 } else { self.i16()?.into() };
        self.nullable(len)
    }

    pub fn bytes(&mut self) -> Result<Option<&'a [u8]>, WireError> {
        let len = self.length()?;
        self.nullable(len)
    }

    /// The nullable bytes of a record's key, value or header.
    #[inline(always)]
    pub fn varint_bytes(&mut self) -> Result<Option<&'a [u8]>, WireError> {
        let len = self.varint()?;
        self.nullable(len.into())
    }

    /// An array's length; a null array is empty. No element is shorter than a byte, so the result
    /// is bounded by the bytes received.
    pub fn count(&mut self) -> Result<usize, WireError> {
        let count = usize::try_from(self.length()?).unwrap_or(0);
        if count > self.rest.len() {
            return Err(WireError::Invalid("an array declares more elements than there are bytes"));
        }
        Ok(count)
    }

    /// A structure's tagged fields, as their bytes. Empty unless `flexible`.
    pub fn tags(&mut self) -> Result<&'a [u8], WireError> {
        let start = self.rest;
        if self.flexible {
            for _ in 0..self.uvarint()? {
                self.uvarint()?;
                let len = self.uvarint()?;
                self.take(len as usize)?;
            }
        }
        Ok(self.since(start))
    }

    fn length(&mut self) -> Result<i64, WireError> {
        Ok(if self.flexible { i64::from(self.uvarint()?) - 1 } else { self.i32()?.into() })
    }

    #[inline(always)]
    fn nullable(&mut self, len: i64) -> Result<Option<&'a [u8]>, WireError> {
        usize::try_from(len).ok().map(|len| self.take(len)).transpose()
    }
}
