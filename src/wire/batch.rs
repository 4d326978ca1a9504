//! A record batch (magic 2): its header, its checksum, and writing it again with changes.

use std::borrow::Cow;

use super::WireError;
use super::codec::{Codec, Effort};
use super::read::Reader;
use super::record::Envelope;
use super::write::patch;

pub const HEADER_BYTES: usize = 61;
/// The base offset and the length, which the length does not count.
const PREFIX_BYTES: usize = 12;
const LENGTH_AT: usize = 8;
const CRC_AT: usize = 17;
const ATTRIBUTES_AT: usize = 21;
const LAST_OFFSET_DELTA_AT: usize = 23;
const MAX_TIMESTAMP_AT: usize = 35;
const PRODUCER_ID_AT: usize = 43;
const EPOCH_AT: usize = 51;
const SEQUENCE_AT: usize = 53;
const COUNT_AT: usize = 57;

const LOG_APPEND_TIME: i16 = 0x08;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

pub const TAG_HEADER: (&[u8], &[u8]) = (b"kdedup-duplicate", b"true");

#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub header: Header,
    /// The whole batch.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub base_offset: i64,
    crc: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub numbering: Numbering,
    pub count: i32,
}

/// The fields by which a broker recognises a producer's batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numbering {
    /// Negative if the producer is not idempotent.
    pub producer_id: i64,
    pub epoch: i16,
    pub sequence: i32,
}

impl Numbering {
    pub const NONE: Self = Self { producer_id: -1, epoch: -1, sequence: -1 };
}

/// What to do to the records at some indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Remove,
    Tag,
}

impl Header {
    /// Stands for the header that records in message format 0 or 1 do not have.
    pub const OF_MESSAGE_SET: Self = Self {
        base_offset: 0,
        crc: 0,
        attributes: 0,
        last_offset_delta: 0,
        base_timestamp: -1,
        max_timestamp: -1,
        numbering: Numbering::NONE,
        count: 1,
    };

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// If so, `max_timestamp` is the time of every record.
    pub fn has_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }
}

impl<'a> Batch<'a> {
    /// Splits off the first log entry, of any magic. `None` if `bytes` end before it does, as the
    /// records of a Fetch response may.
    pub fn split(bytes: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let len = Reader::new(bytes.get(LENGTH_AT..)?, false).i32().ok()?;
        bytes.split_at_checked(PREFIX_BYTES + usize::try_from(len).ok()?)
    }

    /// Reads the header of one entry that `split` returned. The checksum is not yet checked.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, WireError> {
        let mut fields = Reader::new(bytes, false);
        let base_offset = fields.i64()?;
        fields.take(8)?;
        if fields.u8()? != 2 {
            return Err(WireError::Invalid("its message format is not version 2"));
        }
        let header = Header {
            base_offset,
            crc: fields.i32()? as u32,
            attributes: fields.i16()?,
            last_offset_delta: fields.i32()?,
            base_timestamp: fields.i64()?,
            max_timestamp: fields.i64()?,
            numbering: Numbering {
                producer_id: fields.i64()?,
                epoch: fields.i16()?,
                sequence: fields.i32()?,
            },
            count: fields.i32()?,
        };
        Ok(Self { header, bytes })
    }

    pub fn crc_matches(&self) -> bool {
        checksum(self.bytes) == self.header.crc
    }

    /// The records as sent, compressed or not.
    pub fn payload(&self) -> &'a [u8] {
        self.bytes.get(HEADER_BYTES..).unwrap_or_default()
    }

    /// The records, for `Records::new`. `limit` bounds decompression only.
    pub fn plain(&self, limit: usize) -> Result<Cow<'a, [u8]>, WireError> {
        match self.codec()? {
            Codec::None => Ok(Cow::Borrowed(self.payload())),
            codec => codec.decompress(self.payload(), limit).map(Cow::Owned),
        }
    }

    fn codec(&self) -> Result<Codec, WireError> {
        Codec::detect(self.header.attributes, self.payload())
    }

    /// Appends the batch with other numbering and its records untouched.
    pub fn write_renumbered(&self, numbering: Numbering, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(self.bytes);
        seal(out.get_mut(start..).unwrap_or_default(), numbering);
    }

    /// Appends the batch with `edit` applied to the records at `indexes`, which ascend. `plain`
    /// is what `Self::plain` returned. At least one record must remain.
    pub fn write_edited(
        &self,
        plain: &[u8],
        edit: Edit,
        indexes: impl Iterator<Item = u32>,
        numbering: Numbering,
        out: &mut Vec<u8>,
    ) -> Result<(), WireError> {
        let codec = self.codec()?;
        let start = out.len();
        out.extend_from_slice(self.bytes.get(..HEADER_BYTES).ok_or(WireError::Truncated)?);
        let (count, timestamp_delta_max) = if codec == Codec::None {
            edit_records(plain, edit, indexes, out)?
        } else {
            let mut edited = Vec::with_capacity(plain.len());
            let summary = edit_records(plain, edit, indexes, &mut edited)?;
            // A batch that grows could pass the broker's size limit, so it is worth a second try.
            for effort in [Effort::Fast, Effort::Thorough] {
                out.truncate(start + HEADER_BYTES);
                codec
                    .compress(&edited, effort, out)
                    .map_err(|_| WireError::Invalid("its records do not compress"))?;
                let grew_large = out.len() - start > self.bytes.len().max(REFIT_ABOVE_BYTES);
                if !grew_large || !matches!(codec, Codec::Gzip | Codec::Zstd) {
                    break;
                }
            }
            summary
        };
        let batch = out.get_mut(start..).unwrap_or_default();
        patch(batch, LAST_OFFSET_DELTA_AT, (count - 1).to_be_bytes());
        patch(batch, COUNT_AT, count.to_be_bytes());
        if !self.header.has_log_append_time() {
            let max_timestamp = self.header.base_timestamp.wrapping_add(timestamp_delta_max);
            patch(batch, MAX_TIMESTAMP_AT, max_timestamp.to_be_bytes());
        }
        seal(batch, numbering);
        Ok(())
    }
}

/// Smaller batches are far from any limit that brokers are run with.
const REFIT_ABOVE_BYTES: usize = 32 * 1024;

/// Returns the number of records written and their greatest timestamp delta.
fn edit_records(
    plain: &[u8],
    edit: Edit,
    mut indexes: impl Iterator<Item = u32>,
    out: &mut Vec<u8>,
) -> Result<(i32, i64), WireError> {
    let mut next_edited = indexes.next();
    let (mut count, mut timestamp_delta_max) = (0, i64::MIN);
    let mut records = Reader::new(plain, false);
    for index in 0.. {
        if records.rest().is_empty() {
            break;
        }
        let record = Envelope::read(&mut records)?;
        // Deltas are renumbered because a broker accepts gaps, and then two records share an offset.
        if next_edited == Some(index) {
            next_edited = indexes.next();
            match edit {
                Edit::Remove => continue,
                Edit::Tag => record.write_with_header(count, TAG_HEADER, out)?,
            }
        } else {
            record.write(count, out);
        }
        count += 1;
        timestamp_delta_max = timestamp_delta_max.max(record.timestamp_delta);
    }
    Ok((count, timestamp_delta_max))
}

fn seal(batch: &mut [u8], numbering: Numbering) {
    patch(batch, LENGTH_AT, ((batch.len() - PREFIX_BYTES) as i32).to_be_bytes());
    patch(batch, PRODUCER_ID_AT, numbering.producer_id.to_be_bytes());
    patch(batch, EPOCH_AT, numbering.epoch.to_be_bytes());
    patch(batch, SEQUENCE_AT, numbering.sequence.to_be_bytes());
    patch(batch, CRC_AT, checksum(batch).to_be_bytes());
}

fn checksum(batch: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(batch.get(ATTRIBUTES_AT..).unwrap_or_default())
}

/// Builds a batch from `count` records that `record::encode` wrote. For tests and benchmarks.
#[cfg(feature = "internals")]
pub fn encode(
    plain: &[u8],
    count: i32,
    codec: Codec,
    numbering: Numbering,
    transactional: bool,
    timestamp: i64,
) -> std::io::Result<Vec<u8>> {
    let mut batch = vec![0; HEADER_BYTES];
    codec.compress(plain, Effort::Fast, &mut batch)?;
    patch(&mut batch, PREFIX_BYTES, [0xff, 0xff, 0xff, 0xff, 2]);
    let attributes = codec.id() | if transactional { TRANSACTIONAL } else { 0 };
    patch(&mut batch, ATTRIBUTES_AT, attributes.to_be_bytes());
    patch(&mut batch, LAST_OFFSET_DELTA_AT, (count - 1).to_be_bytes());
    patch(&mut batch, MAX_TIMESTAMP_AT - 8, timestamp.to_be_bytes());
    patch(&mut batch, MAX_TIMESTAMP_AT, timestamp.to_be_bytes());
    patch(&mut batch, COUNT_AT, count.to_be_bytes());
    seal(&mut batch, numbering);
    Ok(batch)
}
