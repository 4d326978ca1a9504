//! Batches and Produce frames against an independent codec, and against bytes that are wrong.

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{self, RequestHeader, ResponseHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};
use kdedup::wire::WireError;
use kdedup::wire::batch::{self, Batch, Edit, Numbering, TAG_HEADER};
use kdedup::wire::codec::{Codec, Effort};
use kdedup::wire::produce::ProduceRequest;
use kdedup::wire::produce_response::{Answer, ProduceResponse};
use kdedup::wire::record::{self, Records};

const CODECS: [Codec; 6] =
    [Codec::None, Codec::Gzip, Codec::SnappyRaw, Codec::SnappyXerial, Codec::Lz4, Codec::Zstd];
const NUMBERING: Numbering = Numbering { producer_id: 7, epoch: 2, sequence: 40 };

/// Record `i` has the key `i`, and a header name that repeats and is not UTF-8.
fn batch_of(count: i32, codec: Codec, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut plain = Vec::new();
    for index in 0..count {
        let value = vec![random.u8(..); random.usize(..700)];
        let headers: [(&[u8], _); 2] = [(b"\xff", Some(&b"1"[..])), (b"\xff", None)];
        record::encode(index, Some(&index.to_be_bytes()), Some(&value), &headers, &mut plain);
    }
    batch::encode(&plain, count, codec, Numbering::NONE, false, 1_000).unwrap()
}

fn edited(original: &[u8], edit: Edit, indexes: &[u32]) -> Vec<u8> {
    let (batch, mut out) = (Batch::parse(original).unwrap(), Vec::new());
    batch
        .write_edited(&batch.plain(1 << 24).unwrap(), edit, indexes.iter().copied(), NUMBERING, &mut out)
        .unwrap();
    out
}

#[test]
fn survivors_keep_their_bytes_and_codec_and_are_numbered_afresh() {
    let mut random = fastrand::Rng::with_seed(1);
    for codec in CODECS.into_iter().cycle().take(60) {
        // Beyond 63 an offset delta takes two bytes, so renumbering changes lengths.
        let count = random.u32(2..200);
        let original = batch_of(count as i32, codec, &mut random);
        let survivor = random.u32(..count);
        let dropped: Vec<u32> = (0..count).filter(|&index| index != survivor && random.bool()).collect();
        let rewritten = edited(&original, Edit::Remove, &dropped);
        let (before, after) = (Batch::parse(&original).unwrap(), Batch::parse(&rewritten).unwrap());
        assert_eq!(Batch::split(&rewritten), Some((&rewritten[..], &[][..])));
        assert!(after.crc_matches());
        assert_eq!(Codec::detect(after.header.attributes, after.payload()), Ok(codec));
        let kept = (count as usize - dropped.len()) as i32;
        assert_eq!((after.header.count, after.header.last_offset_delta), (kept, kept - 1));
        assert_eq!(after.header.numbering, NUMBERING);
        let (plain_before, plain_after) = (before.plain(1 << 24).unwrap(), after.plain(1 << 24).unwrap());
        let expected =
            Records::new(&plain_before).flatten().filter(|old| !dropped.contains(&(old.offset_delta as u32)));
        let expected: Vec<_> = (0..).zip(expected.map(|old| old.content)).collect();
        let found: Vec<_> = Records::new(&plain_after)
            .map(Result::unwrap)
            .map(|new| (new.offset_delta, new.content))
            .collect();
        assert_eq!(found, expected, "{codec:?}");
    }
}

#[test]
fn a_tag_is_one_more_header_after_the_others() {
    let tagged = edited(&batch_of(3, Codec::Lz4, &mut fastrand::Rng::with_seed(2)), Edit::Tag, &[1]);
    let plain = Batch::parse(&tagged).unwrap().plain(1 << 20).unwrap();
    let headers: Vec<Vec<_>> =
        Records::new(&plain).map(|record| record.unwrap().headers().collect()).collect();
    assert_eq!(headers[0], headers[2]);
    assert_eq!(headers[1], [&headers[0][..], &[(TAG_HEADER.0, Some(TAG_HEADER.1))]].concat());
}

#[test]
fn decompression_stops_exactly_at_its_limit() {
    let zeros = vec![0; 300_000];
    for codec in CODECS {
        let mut compressed = Vec::new();
        codec.compress(&zeros, Effort::Fast, &mut compressed).unwrap();
        assert_eq!(codec.decompress(&compressed, 300_000).as_deref(), Ok(&zeros[..]), "{codec:?}");
        assert_eq!(
            codec.decompress(&compressed, 299_999),
            Err(WireError::TooLarge { limit: 299_999 }),
            "{codec:?}"
        );
    }
}

#[test]
fn any_flipped_bit_after_the_checksum_is_noticed() {
    let original = batch_of(2, Codec::None, &mut fastrand::Rng::with_seed(3));
    for at in 17..original.len() {
        let mut damaged = original.clone();
        damaged[at] ^= 1;
        assert!(!Batch::parse(&damaged).unwrap().crc_matches(), "byte {at}");
    }
}

fn library_request(version: i16, acks: i16, partitions: &[(u8, i32, &'static [u8])]) -> Bytes {
    let topics = partitions.chunk_by(|a, b| a.0 == b.0).map(|same| {
        let data = same.iter().map(|&(_, index, records)| {
            PartitionProduceData::default().with_index(index).with_records(Some(Bytes::from_static(records)))
        });
        let topic = TopicProduceData::default().with_partition_data(data.collect());
        match version {
            13 => topic.with_topic_id(uuid::Uuid::from_bytes([same[0].0; 16])),
            _ => topic.with_name(TopicName(StrBytes::from_string(char::from(same[0].0).into()))),
        }
    });
    let mut request = messages::ProduceRequest::default()
        .with_acks(acks)
        .with_timeout_ms(9)
        .with_topic_data(topics.collect());
    if version >= 9 {
        request.unknown_tagged_fields.insert(5, Bytes::from_static(b"kept"));
    }
    let header = RequestHeader::default().with_request_api_version(version).with_client_id(Some("me".into()));
    let mut body = BytesMut::new();
    header.encode(&mut body, messages::ProduceRequest::header_version(version)).unwrap();
    request.encode(&mut body, version).unwrap();
    [&(body.len() as u32).to_be_bytes()[..], &body].concat().into()
}

#[test]
fn a_rebuilt_request_is_what_another_encoder_writes_in_every_version() {
    for version in 3..=13 {
        let frame = library_request(
            version,
            1,
            &[(b'a', 0, b"one"), (b'a', 1, b"two"), (b'b', 0, b"three"), (b'c', 4, b"four")],
        );
        let request = ProduceRequest::parse(frame, version).unwrap();
        assert_eq!((request.client_id(), request.acks, request.timeout_ms), (&b"me"[..], 1, 9));
        assert!(!request.repeats_a_partition());
        let [_, second, _, fourth] = &request.partitions[..] else { panic!("four partitions") };
        let rebuilt =
            request.rebuild(-1, request.timeout_ms, &[(second, b"new"), (fourth, request.records(fourth))]);
        assert_eq!(
            rebuilt,
            library_request(version, -1, &[(b'a', 1, b"new"), (b'c', 4, b"four")]),
            "v{version}"
        );
    }
}

#[test]
fn every_cut_request_is_an_error_and_a_repeated_partition_is_noticed() {
    for version in [3, 9, 13] {
        let frame = library_request(version, 1, &[(b'a', 0, b"one"), (b'b', 0, b"two"), (b'a', 0, b"three")]);
        assert!((0..frame.len()).all(|len| ProduceRequest::parse(frame.slice(..len), version).is_err()));
        assert!(ProduceRequest::parse(frame, version).unwrap().repeats_a_partition());
    }
}

#[test]
fn a_merged_response_decodes_elsewhere_in_every_version() {
    for version in 3..=13 {
        let failed =
            Answer { record_errors: vec![(3, Some(b"bad".to_vec()))], ..Answer::failure(87, Some("why")) };
        let answers = vec![
            (&[b'a'; 16][..], 0, Answer::success(12)),
            (&[b'a'; 16], 1, failed),
            (&[b'b'; 16], 2, Answer::success(-1)),
        ];
        let frame = ProduceResponse { answers, throttle_ms: 5, tags: &[] }.encode(version, 77);
        let mut body = frame.slice(4..);
        let header =
            ResponseHeader::decode(&mut body, messages::ProduceResponse::header_version(version)).unwrap();
        let decoded = messages::ProduceResponse::decode(&mut body, version).unwrap();
        assert_eq!(
            (header.correlation_id, decoded.throttle_time_ms, decoded.responses.len(), body.len()),
            (77, 5, 2, 0)
        );
        let partitions: Vec<_> =
            decoded.responses.iter().flat_map(|topic| &topic.partition_responses).collect();
        let summary: Vec<_> =
            partitions.iter().map(|answer| (answer.index, answer.error_code, answer.base_offset)).collect();
        assert_eq!(summary, [(0, 0, 12), (1, 87, -1), (2, 0, -1)]);
        assert_eq!(partitions[1].record_errors.len(), usize::from(version >= 8));
        assert_eq!(ProduceResponse::parse(&frame, version).unwrap().encode(version, 77), frame);
    }
}

#[test]
fn a_codec_that_has_been_used_still_frames_empty_input() {
    for plain in [&b"records"[..], b"", b"", b"more"] {
        let mut framed = Vec::new();
        Codec::Lz4.compress(plain, kdedup::wire::codec::Effort::Fast, &mut framed).unwrap();
        assert_eq!(Codec::Lz4.decompress(&framed, 100).unwrap(), plain);
    }
}

#[test]
fn lz4_is_read_whatever_size_of_block_it_declares() {
    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
    let mut random = fastrand::Rng::with_seed(1);
    for len in [1, 16_000, 65_536, 65_537, 300_000, 1_100_000] {
        let plain: Vec<_> = (0..len).map(|_| random.u8(..3)).collect();
        for (size, mode, has_size) in [
            (BlockSize::Max64KB, BlockMode::Independent, false),
            (BlockSize::Max256KB, BlockMode::Linked, true),
            (BlockSize::Max4MB, BlockMode::Independent, false),
        ] {
            let info = FrameInfo::new().block_size(size).block_mode(mode).content_checksum(true);
            let mut encoder =
                FrameEncoder::with_frame_info(info.content_size(has_size.then_some(len)), Vec::new());
            std::io::Write::write_all(&mut encoder, &plain).unwrap();
            let mut frame = encoder.finish().unwrap();
            assert!(
                Codec::Lz4.decompress(&frame, len as usize) == Ok(plain.clone()),
                "{len} bytes in {size:?}"
            );
            let limit = len as usize - 1;
            assert_eq!(Codec::Lz4.decompress(&frame, limit), Err(WireError::TooLarge { limit }));
            frame[if has_size { 14 } else { 6 }] ^= 1;
            assert!(Codec::Lz4.decompress(&frame, 1 << 21).is_err(), "a broker would turn it down");
        }
    }
}
