//! The numbers and lengths that Avro and Protobuf share. Nothing is allocated by a declared size.

use super::canonical::{Flaw, Outcome};

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn varint(&mut self) -> Outcome<u64> {
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*byte).into());
        }
        let mut value = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * index);
            // The tenth byte has one bit left to give.
            if byte < if index < 9 { 0x80 } else { 2 } {
                self.0 = &self.0[index + 1..];
                return Ok(value);
            }
        }
        Err(Flaw::Malformed)
    }

    #[inline(always)]
    pub fn zigzag(&mut self) -> Outcome<i64> {
        self.varint().map(unzigzag)
    }

    #[inline(always)]
    pub fn take(&mut self, len: impl TryInto<usize>) -> Outcome<&'a [u8]> {
        len.try_into().ok().and_then(|len| self.0.split_off(..len)).ok_or(Flaw::Malformed)
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Flaw::Malformed)?;
        self.0 = rest;
        Ok(*bytes)
    }
}

#[inline(always)]
pub fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}
