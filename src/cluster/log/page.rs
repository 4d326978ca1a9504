//! What one fetch returned, and the walk over its records that leaves out what was aborted.

use std::collections::HashSet;
use std::ops::Range;

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::wire::WireError;
use crate::wire::batch::Batch;
use crate::wire::read::Reader;
use crate::wire::record::{Record, Records};

/// What one batch may decompress to.
const PLAIN_BYTES_MAX: usize = 256 << 20;
/// The keys of control records: version 0, and a type.
const ABORT_MARKER: &[u8] = &[0, 0, 0, 0];
const COMMIT_MARKER: &[u8] = &[0, 0, 0, 1];

#[derive(Debug)]
pub struct Page {
    /// Every record in this range that the log still has is in the page.
    pub offsets: Range<i64>,
    batches: Bytes,
    /// The first offset and producer id of each aborted transaction, latest first.
    aborted: Vec<(i64, i64)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Logged<'a> {
    pub offset: i64,
    /// Milliseconds of Unix time, by the producer's word unless the topic uses LogAppendTime.
    pub timestamp: i64,
    /// The producer's id and epoch, if it is idempotent.
    pub producer: Option<(i64, i16)>,
    pub transactional: bool,
    pub record: Record<'a>,
}

/// The end of a producer's transaction in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub offset: i64,
    pub producer_id: i64,
    pub commits: bool,
}

/// A batch whose records, or some of them, were left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreadable {
    /// The offset after the batch.
    pub end_offset: i64,
    pub cause: WireError,
}

impl Page {
    pub(super) fn empty(offsets: Range<i64>) -> Self {
        Self { offsets, batches: Bytes::new(), aborted: Vec::new() }
    }

    /// `None` if no whole batch reaches into `wanted` or past it.
    pub(super) fn new(fetched: PartitionData, wanted: Range<i64>) -> Option<Self> {
        let mut batches = fetched.records.unwrap_or_default();
        let (mut end, mut len) = (wanted.start, 0);
        for entry in entries(&batches) {
            if end >= wanted.end {
                break;
            }
            end = end.max(end_offset(entry));
            len += entry.len();
        }
        batches.truncate(len);
        let aborted = fetched.aborted_transactions.into_iter().flatten();
        let mut aborted: Vec<_> = aborted.map(|abort| (abort.first_offset, abort.producer_id.0)).collect();
        aborted.sort_unstable_by(|a, b| b.cmp(a));
        (end > wanted.start).then(|| Self { offsets: wanted.start..end.min(wanted.end), batches, aborted })
    }

    /// As stored, so compressed.
    pub fn bytes(&self) -> usize {
        self.batches.len()
    }

    pub fn offset_count(&self) -> u64 {
        self.offsets.end.abs_diff(self.offsets.start)
    }

    pub(super) fn bytes_per_offset(&self) -> usize {
        (self.bytes() as u64).div_ceil(self.offset_count().max(1)) as usize
    }

    pub fn markers(&self) -> impl Iterator<Item = Marker> {
        let batches = entries(&self.batches).filter_map(|entry| Batch::parse(entry).ok());
        let markers = batches
            .filter(|batch| batch.header.is_control() && self.offsets.contains(&batch.header.base_offset));
        markers.map(|batch| {
            // Brokers never compress a control batch.
            let record = Records::new(batch.payload()).next().and_then(Result::ok);
            Marker {
                offset: batch.header.base_offset,
                producer_id: batch.header.numbering.producer_id,
                commits: record.is_some_and(|record| record.key == Some(COMMIT_MARKER)),
            }
        })
    }

    /// Visits the records in order. This takes CPU time, so keep it off the threads that serve clients.
    pub fn visit(&self, mut visit: impl FnMut(&Logged)) -> Vec<Unreadable> {
        let mut aborted = self.aborted.clone();
        let mut aborting = HashSet::new();
        let (mut unreadable, mut last_end) = (Vec::new(), i64::MIN);
        for entry in entries(&self.batches) {
            let end_offset = end_offset(entry);
            // The checksum does not cover the offset.
            if end_offset <= std::mem::replace(&mut last_end, end_offset) {
                let cause = WireError::Invalid("its offset is out of order");
                unreadable.push(Unreadable { end_offset, cause });
                continue;
            }
            while let Some((_, producer_id)) = aborted.pop_if(|(first_offset, _)| *first_offset < end_offset)
            {
                aborting.insert(producer_id);
            }
            if let Err(cause) = self.visit_batch(entry, &mut aborting, &mut visit) {
                unreadable.push(Unreadable { end_offset, cause });
            }
        }
        unreadable
    }

    fn visit_batch(
        &self,
        entry: &[u8],
        aborting: &mut HashSet<i64>,
        visit: &mut impl FnMut(&Logged),
    ) -> Result<(), WireError> {
        let batch = Batch::parse(entry)?;
        if !batch.crc_matches() {
            return Err(WireError::Invalid("its checksum is wrong"));
        }
        let header = batch.header;
        let (producer_id, transactional) = (header.numbering.producer_id, header.is_transactional());
        // Compaction keeps an empty batch to remember a producer's last sequence.
        if header.count == 0 || transactional && !header.is_control() && aborting.contains(&producer_id) {
            return Ok(());
        }
        for record in Records::new(&batch.plain(PLAIN_BYTES_MAX)?) {
            let record = record?;
            let offset = header.base_offset.wrapping_add(record.offset_delta.into());
            if header.is_control() {
                if record.key == Some(ABORT_MARKER) {
                    aborting.remove(&producer_id);
                }
            } else if self.offsets.contains(&offset) {
                let timestamp = if header.has_log_append_time() {
                    header.max_timestamp
                } else {
                    header.base_timestamp.wrapping_add(record.timestamp_delta)
                };
                let producer = (producer_id >= 0).then_some((producer_id, header.numbering.epoch));
                visit(&Logged { offset, timestamp, producer, transactional, record });
            }
        }
        Ok(())
    }
}

/// The whole batches. A broker cuts the last one off where the response is full.
fn entries(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let entry;
        (entry, rest) = Batch::split(rest)?;
        Some(entry)
    })
}

/// From the header, because compaction may have removed the batch's last records. An entry in an
/// older format carries its last offset where a batch has its first.
fn end_offset(entry: &[u8]) -> i64 {
    let last_delta = Batch::parse(entry).map_or(0, |batch| batch.header.last_offset_delta);
    Reader::new(entry, false).i64().unwrap_or(0).saturating_add(i64::from(last_delta) + 1)
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::AbortedTransaction;

    use super::*;
    use crate::wire::batch::{self, Numbering};
    use crate::wire::codec::Codec;
    use crate::wire::record;

    fn batch(base_offset: i64, producer_id: i64, keys: &[&[u8]]) -> Vec<u8> {
        let mut plain = Vec::new();
        for (delta, key) in (0..).zip(keys) {
            record::encode(delta, Some(key), Some(b"v"), &[], &mut plain);
        }
        let numbering = Numbering { producer_id, ..Numbering::NONE };
        let mut bytes =
            batch::encode(&plain, keys.len() as i32, Codec::None, numbering, producer_id >= 0, 7).unwrap();
        bytes[..8].copy_from_slice(&base_offset.to_be_bytes());
        bytes
    }

    fn marker(offset: i64, producer_id: i64, kind: &[u8]) -> Vec<u8> {
        let (mut bytes, mut sealed) = (batch(offset, producer_id, &[kind]), Vec::new());
        bytes[22] |= 0x20;
        let control = Batch::parse(&bytes).unwrap();
        control.write_renumbered(control.header.numbering, &mut sealed);
        sealed
    }

    fn page(bytes: Vec<u8>, aborted: &[(i64, i64)], wanted: Range<i64>) -> Option<Page> {
        let aborted = aborted.iter().map(|&(first, id)| {
            AbortedTransaction::default().with_first_offset(first).with_producer_id(id.into())
        });
        let fetched = PartitionData::default()
            .with_records(Some(bytes.into()))
            .with_aborted_transactions(Some(aborted.collect()));
        Page::new(fetched, wanted)
    }

    fn offsets(page: &Page) -> (Vec<i64>, usize) {
        let mut offsets = Vec::new();
        let unreadable = page.visit(|logged| offsets.push(logged.offset));
        (offsets, unreadable.len())
    }

    #[test]
    fn only_the_aborted_transactions_of_a_producer_are_left_out() {
        let log = [
            batch(10, 1, &[b"began before the page"]),
            batch(11, 2, &[b"committed"]),
            marker(12, 1, ABORT_MARKER),
            batch(13, 1, &[b"committed"]),
            marker(14, 1, COMMIT_MARKER),
            batch(15, 1, &[b"aborted"]),
            batch(16, -1, &[b"plain"]),
        ];
        let page = page(log.concat(), &[(15, 1), (3, 1)], 10..99).unwrap();
        let markers: Vec<_> = page.markers().map(|it| (it.offset, it.producer_id, it.commits)).collect();
        assert_eq!(markers, [(12, 1, false), (14, 1, true)]);
        assert_eq!((offsets(&page), page.offsets), ((vec![11, 13, 16], 0), 10..17));
    }

    #[test]
    fn a_page_keeps_to_its_range_and_to_whole_batches() {
        let log = [batch(0, -1, &[b"a", b"b", b"c"]), batch(50, -1, &[b"d", b"e"])].concat();
        assert_eq!(offsets(&page(log.clone(), &[], 1..51).unwrap()).0, [1, 2, 50]);
        assert_eq!(page(log[..log.len() - 1].to_vec(), &[], 1..51).unwrap().offsets, 1..3);
        assert!(page(log[..20].to_vec(), &[], 1..51).is_none());
        let gap = page(log, &[], 3..40).unwrap();
        assert_eq!((offsets(&gap).0, gap.offsets), (vec![], 3..40));
    }

    #[test]
    fn an_abort_whose_offset_is_damaged_is_not_passed_over() {
        let log = [batch(10, 1, &[b"aborted"]), marker(3, 1, ABORT_MARKER), marker(12, 1, COMMIT_MARKER)];
        assert_eq!(offsets(&page(log.concat(), &[], 10..99).unwrap()), (vec![10], 1));
    }

    #[test]
    fn damage_never_panics_or_invents_a_record() {
        let log = [batch(0, -1, &[b"a"]), batch(1, -1, &[b"b"])].concat();
        for at in 0..log.len() {
            let mut damaged = log.clone();
            damaged[at] ^= 0x81;
            if let Some(page) = page(damaged, &[], 0..2) {
                page.visit(|logged| assert!(matches!(logged.record.key, Some(b"a" | b"b")), "byte {at}"));
            }
        }
        let mut damaged = log;
        damaged[66] ^= 1;
        assert_eq!(offsets(&page(damaged, &[], 0..2).unwrap()), (vec![1], 1));
    }
}
