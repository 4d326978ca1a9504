//! The framing of every file in the state directory: a header, then checksummed entries.
//!
//! An entry is its length and its CRC-32C, four little-endian bytes each, and then a postcard value
//! followed by any number of 12-byte fingerprints.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::FORMAT;
use crate::rules::Fingerprint;

pub const HEADER_BYTES: usize = 16;
const MAGIC: &[u8; 8] = b"kdedup\r\n";
const PREFIX_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it is not a kdedup state file")]
    Foreign,
    #[error("it has format {0}, and this kdedup reads formats up to {FORMAT}")]
    Format(u32),
    #[error("it is cut short after byte {0}")]
    Torn(usize),
    #[error("the entry at byte {0} does not match its checksum")]
    Corrupt(usize),
}

/// A value that files hold. Each file has a format of its own, so a directory may mix them.
pub trait Entry: DeserializeOwned {
    type V1: DeserializeOwned;

    fn upgrade(old: Self::V1, fingerprints: &mut [Fingerprint]) -> Self;
}

/// The magic, the format, and the format's complement: a flipped bit is no newer format.
pub fn header() -> Vec<u8> {
    [MAGIC.as_slice(), &FORMAT.to_le_bytes(), &(!FORMAT).to_le_bytes()].concat()
}

pub fn append<T: Serialize>(out: &mut Vec<u8>, value: &T, fingerprints: &[Fingerprint]) {
    let start = out.len();
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    *out = postcard::to_extend(value, std::mem::take(out)).expect("stored types serialize");
    out.reserve(fingerprints.len() * Fingerprint::LEN);
    for fingerprint in fingerprints {
        out.extend_from_slice(fingerprint.as_bytes());
    }
    let (prefix, body) = out[start..].split_at_mut(PREFIX_BYTES);
    prefix[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    prefix[4..].copy_from_slice(&crc_fast::crc32_iscsi(body).to_le_bytes());
}

/// The entries of a file. Damage is the last item.
pub fn read<T: Entry>(file: &[u8]) -> impl Iterator<Item = Result<(T, Vec<Fingerprint>), Damage>> {
    let mut next = Some(format_of(file).map(|format| (format, HEADER_BYTES)));
    std::iter::from_fn(move || {
        let (format, at) = match next.take()? {
            Ok((_, at)) if at == file.len() => return None,
            Ok(start) => start,
            Err(damage) => return Some(Err(damage)),
        };
        let entry = match format {
            1 => read_entry(file, at).map(|(old, mut tail, end)| (T::upgrade(old, &mut tail), tail, end)),
            _ => read_entry(file, at),
        };
        Some(entry.map(|(value, fingerprints, end)| {
            next = Some(Ok((format, end)));
            (value, fingerprints)
        }))
    })
}

pub fn format_of(file: &[u8]) -> Result<u32, Damage> {
    let header = file.get(..HEADER_BYTES).ok_or(Damage::Torn(0))?;
    let words = word(header, MAGIC.len()).zip(word(header, MAGIC.len() + 4));
    match words.filter(|&(format, check)| header.starts_with(MAGIC) && check == !format) {
        Some((format @ 1..=FORMAT, _)) => Ok(format),
        Some((format, _)) => Err(Damage::Format(format)),
        None => Err(Damage::Foreign),
    }
}

fn read_entry<T: DeserializeOwned>(file: &[u8], at: usize) -> Result<(T, Vec<Fingerprint>, usize), Damage> {
    let (len, crc) = word(file, at).zip(word(file, at + 4)).ok_or(Damage::Torn(at))?;
    let end = (at + PREFIX_BYTES).saturating_add(len as usize);
    let body = file.get(at + PREFIX_BYTES..end).ok_or(Damage::Torn(at))?;
    let intact = crc_fast::crc32_iscsi(body) == crc;
    let (value, tail) =
        intact.then(|| postcard::take_from_bytes(body).ok()).flatten().ok_or(Damage::Corrupt(at))?;
    match tail.as_chunks() {
        (fingerprints, []) => {
            Ok((value, fingerprints.iter().copied().map(Fingerprint::from_bytes).collect(), end))
        }
        _ => Err(Damage::Corrupt(at)),
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
}
