//! Records in message formats 0 and 1, which clients from before Kafka 0.11 write and brokers
//! before 4.0 accept. They are only ever read, never written again.
//!
//! A message set is a run of messages. A compressed message is a wrapper: its value is another
//! message set, whose messages are not compressed.

use super::WireError;
use super::batch::Batch;
use super::codec::Codec;
use super::lz4;
use super::read::Reader;
use super::record::Record;

/// Where every format, the record batch included, has its version.
const MAGIC_AT: usize = 16;
/// Setting up a codec is work too, so a wrapper uses up this much of the limit however little it holds.
const WRAPPER_BYTES_MIN: usize = 64 * 1024;

/// Whether a partition's records begin with a message in format 0 or 1.
pub fn is_message_set(records: &[u8]) -> bool {
    matches!(records.get(MAGIC_AT), Some(0 | 1))
}

/// Calls `visit` for each record in order. A record has its key and value, no headers, and deltas
/// of zero. `limit` bounds what all wrappers together decompress to.
///
/// After an error some records may have been visited, and a broker may still write others: it
/// ignores a last message that is cut short, for one.
pub fn visit(records: &[u8], limit: usize, mut visit: impl FnMut(&Record<'_>)) -> Result<(), WireError> {
    let mut left = limit;
    each_message(records, |message| {
        if message.codec == Codec::None {
            visit(&message.record);
            return Ok(());
        }
        let inner = message.decompress(left).map_err(|error| match error {
            WireError::TooLarge { .. } => WireError::TooLarge { limit },
            other => other,
        })?;
        left = left.saturating_sub(inner.len().max(WRAPPER_BYTES_MIN));
        each_message(&inner, |message| {
            if message.codec != Codec::None {
                return Err(WireError::Invalid("a compressed message holds another"));
            }
            visit(&message.record);
            Ok(())
        })
    })
}

fn each_message(
    mut set: &[u8],
    mut visit: impl FnMut(&Message<'_>) -> Result<(), WireError>,
) -> Result<(), WireError> {
    while !set.is_empty() {
        let (entry, rest) = Batch::split(set).ok_or(WireError::Truncated)?;
        visit(&Message::parse(entry)?)?;
        set = rest;
    }
    Ok(())
}

struct Message<'a> {
    magic: u8,
    codec: Codec,
    record: Record<'a>,
}

impl<'a> Message<'a> {
    fn parse(entry: &'a [u8]) -> Result<Self, WireError> {
        let mut fields = Reader::new(entry, false);
        let (_offset, _length, crc) = (fields.i64()?, fields.i32()?, fields.i32()? as u32);
        let checked = fields.rest();
        let (magic, attributes) = (fields.u8()?, fields.u8()?);
        if magic > 1 {
            return Err(WireError::Invalid("its message format is not version 0 or 1"));
        }
        if crc_fast::crc32_iso_hdlc(checked) != crc {
            return Err(WireError::Invalid("a message's checksum is wrong"));
        }
        if magic == 1 {
            let _timestamp = fields.i64()?;
        }
        let content = fields.rest();
        let (key, value) = (fields.bytes()?, fields.bytes()?);
        if !fields.rest().is_empty() {
            return Err(WireError::Invalid("a message's length disagrees with its fields"));
        }
        let codec = Codec::detect(attributes.into(), value.unwrap_or_default())?;
        Ok(Self { magic, codec, record: Record::of_message(key, value, content) })
    }

    fn decompress(&self, limit: usize) -> Result<Vec<u8>, WireError> {
        let payload = self.record.value.ok_or(WireError::Invalid("a compressed message has no value"))?;
        let inner = match self.codec {
            Codec::Zstd => return Err(WireError::Invalid("zstd needs message format 2")),
            Codec::Lz4 if self.magic == 0 => Codec::Lz4.decompress(&with_lz4_checksum(payload)?, limit)?,
            codec => codec.decompress(payload, limit)?,
        };
        if inner.is_empty() { Err(WireError::Invalid("a compressed message is empty")) } else { Ok(inner) }
    }
}

/// In format 0 Kafka took the checksum of an lz4 frame's header over the wrong bytes (KIP-57), so
/// brokers ignore it. The decoder cannot be told to, and gets a copy with the right one.
fn with_lz4_checksum(frame: &[u8]) -> Result<Vec<u8>, WireError> {
    let (header, blocks) = lz4::split(frame)?;
    Ok([&lz4::sealed(header.to_vec()), blocks].concat())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::wire::batch::{self, Numbering};
    use crate::wire::codec::Effort;

    type Pair = (Option<Vec<u8>>, Option<Vec<u8>>);

    fn read(set: &[u8], limit: usize) -> Result<Vec<Pair>, WireError> {
        let mut pairs = Vec::new();
        visit(set, limit, |record| {
            assert!(!record.has_headers() && record.headers().next().is_none());
            pairs.push((record.key.map(Vec::from), record.value.map(Vec::from)));
        })?;
        Ok(pairs)
    }

    fn written_by_kafka() -> Vec<(&'static str, Vec<u8>)> {
        let lines = include_str!("../../tests/fixtures/message-sets.txt").lines();
        let sets = lines.filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        sets.map(|(name, set)| (name, BASE64_STANDARD.decode(set).unwrap())).collect()
    }

    /// Puts the offset, the length and a true checksum before `body`.
    fn entry(body: &[u8]) -> Vec<u8> {
        let (length, crc) = (body.len() as u32 + 4, crc_fast::crc32_iso_hdlc(body));
        [&[0; 8][..], &length.to_be_bytes(), &crc.to_be_bytes(), body].concat()
    }

    fn message(magic: u8, codec: Codec, value: &[u8]) -> Vec<u8> {
        let timestamp = &[0; 8][..8 * usize::from(magic)];
        let (null_key, length) = ([0xff; 4], (value.len() as u32).to_be_bytes());
        entry(&[&[magic, codec.id() as u8], timestamp, &null_key, &length, value].concat())
    }

    fn wrapper(codec: Codec, inner: &[u8]) -> Vec<u8> {
        let mut compressed = Vec::new();
        codec.compress(inner, Effort::Fast, &mut compressed).unwrap();
        message(1, codec, &compressed)
    }

    #[test]
    fn what_kafka_writes_is_read_in_both_formats_and_every_codec() {
        let key = Some(b"k".to_vec());
        let records = [(key.clone(), Some(b"one".to_vec())), (key, None), (None, Some(Vec::new()))];
        assert_eq!(written_by_kafka().len(), 8);
        for (name, set) in written_by_kafka() {
            assert!(is_message_set(&set), "{name}");
            assert_eq!(read(&set, 1 << 20).as_deref(), Ok(&records[..]), "{name}");
            assert_eq!(
                read(&set.repeat(2), 1 << 20),
                Ok([records.clone(), records.clone()].concat()),
                "{name}"
            );
        }
    }

    #[test]
    fn the_checksum_of_an_lz4_header_counts_only_in_format_1() {
        let inner = message(0, Codec::None, b"v");
        for (size, checksum_at) in [(None, 6), (Some(inner.len() as u64), 14)] {
            let info = lz4_flex::frame::FrameInfo::new().content_size(size);
            let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(info, Vec::new());
            encoder.write_all(&inner).unwrap();
            let mut frame = encoder.finish().unwrap();
            let reads =
                |frame: &[u8]| [0, 1].map(|magic| read(&message(magic, Codec::Lz4, frame), 99).is_ok());
            assert_eq!(reads(&frame), [true, true]);
            frame[checksum_at] ^= 1;
            assert_eq!(reads(&frame), [true, false]);
        }
    }

    #[test]
    fn the_limit_is_for_all_wrappers_together() {
        let inner = message(1, Codec::None, &[0; 100_000]);
        for codec in [Codec::Gzip, Codec::SnappyRaw, Codec::SnappyXerial, Codec::Lz4] {
            let (set, limit) = (wrapper(codec, &inner).repeat(3), 3 * inner.len());
            assert_eq!(read(&set, limit).map(|records| records.len()), Ok(3), "{codec:?}");
            assert_eq!(read(&set, limit - 1), Err(WireError::TooLarge { limit: limit - 1 }), "{codec:?}");
        }
        let many_small = wrapper(Codec::Gzip, &message(1, Codec::None, b"v")).repeat(100);
        assert_eq!(read(&many_small, 1 << 20), Err(WireError::TooLarge { limit: 1 << 20 }));
        assert!(read(&inner, 0).is_ok(), "what is not compressed takes no memory");
    }

    #[test]
    fn what_a_broker_refuses_is_an_error() {
        let plain = message(1, Codec::None, b"v");
        let record_batch = batch::encode(&[], 0, Codec::None, Numbering::NONE, false, 0).unwrap();
        assert!(!is_message_set(&record_batch) && !is_message_set(&[]));
        for (set, reason) in [
            (wrapper(Codec::Gzip, &wrapper(Codec::Gzip, &plain)), "a compressed message holds another"),
            (wrapper(Codec::Gzip, &[]), "a compressed message is empty"),
            (wrapper(Codec::Zstd, &plain), "zstd needs message format 2"),
            (entry(&[&[0, 1][..], &[0xff; 8]].concat()), "a compressed message has no value"),
            (entry(&[&[0, 0][..], &[0xff; 9]].concat()), "a message's length disagrees with its fields"),
            ([plain, record_batch].concat(), "its message format is not version 0 or 1"),
        ] {
            assert_eq!(read(&set, 1 << 20), Err(WireError::Invalid(reason)));
        }
    }

    #[test]
    fn damage_is_an_error_and_never_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for (name, set) in written_by_kafka() {
            let (first, _) = Batch::split(&set).unwrap();
            assert!((1..first.len()).all(|len| read(&first[..len], 1 << 20).is_err()), "{name}");
            for at in 8..first.len() {
                let mut flipped = first.to_vec();
                flipped[at] ^= 1;
                assert!(read(&flipped, 1 << 20).is_err(), "{name}, byte {at}");
            }
            // Under a true checksum the damage reaches the fields and the codecs.
            let refused = (0..2000).filter(|_| {
                let mut body = first[MAGIC_AT..].to_vec();
                for _ in 0..random.usize(1..4) {
                    let at = random.usize(..body.len());
                    body[at] = random.u8(..);
                }
                read(&entry(&body), 1 << 20).is_err()
            });
            assert!(refused.count() > 0, "{name}");
        }
    }
}
