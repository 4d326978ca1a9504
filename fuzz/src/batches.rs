//! Walking and rewriting a batch, in every codec, against kafka-protocol's decoder.
//!
//! An input is a mode, a codec, a mask of records to edit, and then either a whole batch or records
//! that are compressed here.

use bytes::Bytes;
use kafka_protocol::records::{Record, RecordBatchDecoder};
use kdedup::dedup::Contents;
use kdedup::rules::value::NoRegistry;
use kdedup::rules::{Identifier, Rule};
use kdedup::wire::batch::{self, Batch, Edit, Numbering, TAG_HEADER};
use kdedup::wire::codec::Codec;
use kdedup::wire::record::{self, Records};

pub const CODECS: [Codec; 6] =
    [Codec::None, Codec::Gzip, Codec::SnappyRaw, Codec::SnappyXerial, Codec::Lz4, Codec::Zstd];
const LIMIT: usize = 64 << 10;
const WHOLE_BATCH: u8 = 1;
const TAG: u8 = 2;
const RENUMBERED: Numbering = Numbering { producer_id: 77, epoch: 3, sequence: 1000 };

pub fn check(input: &[u8]) {
    let Some((&[mode, codec, mask], rest)) = input.split_first_chunk() else { return };
    let mut bytes = match mode & WHOLE_BATCH {
        0 => compressed(rest, CODECS[usize::from(codec) % CODECS.len()]),
        _ => rest.to_vec(),
    };
    // The other decoder adds deltas to the base offset and timestamp without checking.
    if let Some(header) = bytes.get_mut(..35) {
        header[..8].fill(0);
        header[27..].fill(0);
    }
    let Some(len) = Batch::split(&bytes).map(|(first, _)| first.len()) else { return };
    bytes.truncate(len);
    crate::seal(&mut bytes);
    let Ok(batch) = Batch::parse(&bytes) else { return };
    assert!(batch.crc_matches());
    let Ok(plain) = batch.plain(LIMIT) else { return };
    assert!(plain.len() <= LIMIT.max(bytes.len()));
    let rule = Rule::default();
    let Ok(contents) = Contents::read(&batch, &plain, Some(Identifier::new(&rule, &NoRegistry, 0, 0)), 0)
    else {
        return;
    };
    let edit = if mode & TAG == 0 { Edit::Remove } else { Edit::Tag };
    let is_edited = |index: u32| mask >> (index % 8) & 1 == 1;
    let survives = |index: u32| edit == Edit::Tag || !is_edited(index);
    if !(0..contents.count).any(survives) {
        return;
    }
    let mut out = Vec::new();
    let edited = (0..contents.count).filter(|&index| is_edited(index));
    batch.write_edited(&plain, edit, edited, RENUMBERED, &mut out).unwrap();

    let rewritten = Batch::parse(&out).unwrap();
    assert_eq!(rewritten.header.attributes, batch.header.attributes);
    assert_eq!(rewritten.header.last_offset_delta, rewritten.header.count - 1);
    let survivors = (0..).zip(Records::new(&plain)).filter(|(index, _)| survives(*index));
    let rewritten_plain = rewritten.plain(usize::MAX).unwrap();
    assert_eq!(Records::new(&rewritten_plain).count(), rewritten.header.count as usize);
    for ((index, before), after) in survivors.zip(Records::new(&rewritten_plain)) {
        // The other decoder folds repeated header names, so their bytes are compared here.
        assert!(is_edited(index) || before.unwrap().content == after.unwrap().content);
    }

    // Compressed anew, since libraries differ in which damaged streams they let pass.
    let Some(mut expected) = decode(&uncompressed(&batch, &plain)) else { return };
    let mut index = 0..;
    expected.retain_mut(|record| {
        let index = index.next().unwrap();
        if is_edited(index) {
            let name = str::from_utf8(TAG_HEADER.0).unwrap();
            record.headers.insert(name.into(), Some(Bytes::from_static(TAG_HEADER.1)));
        }
        survives(index)
    });
    for (offset, record) in (0..).zip(&mut expected) {
        (record.producer_id, record.producer_epoch) = (RENUMBERED.producer_id, RENUMBERED.epoch);
        (record.offset, record.sequence) = (offset.into(), RENUMBERED.sequence + offset);
    }
    assert_eq!(decode(&out), Some(expected));
}

fn decode(batch: &[u8]) -> Option<Vec<Record>> {
    RecordBatchDecoder::decode(&mut Bytes::copy_from_slice(batch)).ok().map(|set| set.records)
}

fn compressed(plain: &[u8], codec: Codec) -> Vec<u8> {
    batch::encode(plain, Records::new(plain).count() as i32, codec, Numbering::NONE, false, 0).unwrap()
}

fn uncompressed(batch: &Batch<'_>, plain: &[u8]) -> Vec<u8> {
    let mut bytes =
        [&batch.bytes[..8], &crate::framed(&[&batch.bytes[12..batch::HEADER_BYTES], plain].concat())]
            .concat();
    bytes[22] &= !7;
    crate::seal(&mut bytes);
    bytes
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut plain = Vec::new();
    record::encode(0, Some(b"key"), Some(&[b'v'; 200]), &[], &mut plain);
    record::encode(1, None, Some(b""), &[(b"id", Some(b"1")), (b"id", None)], &mut plain);
    record::encode(2, Some(b"key"), None, &[(b"", Some(b""))], &mut plain);
    let mut seeds = Vec::new();
    for (number, codec) in (0..).zip(CODECS) {
        let batch = compressed(&plain, codec);
        assert!(decode(&batch).is_some(), "the other decoder must read {codec:?}");
        seeds.push([&[0, number, 0b001][..], &plain].concat());
        seeds.push([&[WHOLE_BATCH | TAG, number, 0b110][..], &batch].concat());
    }
    seeds
}
