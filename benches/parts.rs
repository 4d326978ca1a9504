//! The parts of a batch's way through the proxy, each by itself. `cargo bench --bench parts` runs them.

#[path = "../tests/state/support.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod drive;
#[path = "../tests/fields/oracle.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod oracle;

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use kdedup::dedup::{Catalog as _, Contents, RuleHistory, Time, producer};
use kdedup::report::Report;
use kdedup::rules::value::NoRegistry;
use kdedup::rules::{Identifier, Rule};
use kdedup::store::memory::{Memory, MemoryLimits};
use kdedup::store::{Clock, Store, StoreSettings};
use kdedup::wire::batch::{self, Batch, Edit, Numbering};
use kdedup::wire::codec::Codec;
use kdedup::wire::record;

const PRODUCER: Numbering = Numbering { producer_id: 1, epoch: 0, sequence: 0 };
const HOUR: Duration = Duration::from_secs(3600);
const WINDOW_BYTES: usize = 256 << 20;

/// About 16 KB of records whose values are JSON.
fn json_batch(value_bytes: usize, codec: Codec) -> (Vec<u8>, u64) {
    let (mut random, mut plain) = (fastrand::Rng::with_seed(1), Vec::new());
    let count = 16_384 / (value_bytes + 45);
    for index in 0..count {
        let fields =
            (0..value_bytes / 16 - 2).map(|field| format!("\"field{field:02}\":{:5},", random.u16(..)));
        let value = format!("{{\"first\":{index},{}\"last\":{index}}}", fields.collect::<String>());
        record::encode(
            index as i32,
            Some(format!("{index:036}").as_bytes()),
            Some(value.as_bytes()),
            &[],
            &mut plain,
        );
    }
    (batch::encode(&plain, count as i32, codec, PRODUCER, false, 0).unwrap(), count as u64)
}

fn read(bytes: &[u8], rule: &Rule) -> Contents {
    let batch = Batch::parse(bytes).unwrap();
    assert!(batch.crc_matches());
    Contents::read(&batch, &batch.plain(1 << 20).unwrap(), Some(Identifier::new(rule, &NoRegistry, 0, 1)), 1)
        .unwrap()
}

fn walk(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("walk");
    for (identity, value_bytes) in [
        ("key", 100),
        ("key", 1024),
        ("json:/first", 1024),
        ("json:/last", 1024),
        ("json-except:/last", 1024),
    ] {
        let (bytes, count) = json_batch(value_bytes, Codec::None);
        let rule = Rule { identity: identity.parse().unwrap(), ..Rule::default() };
        assert_eq!(read(&bytes, &rule).identities.len() as u64, count);
        group.throughput(Throughput::Elements(count));
        group.bench_function(format!("{identity}, {value_bytes} B"), |bencher| {
            bencher.iter(|| read(black_box(&bytes), &rule))
        });
    }
}

/// The last field of a 1 KiB record, beside the libraries' decoding of all of it. A record has 40 fields: texts of
/// 48 bytes and numbers, in turn.
fn one_field(criterion: &mut Criterion) {
    let is_text = |field: &u8| field % 2 == 1;
    let (mut avro_fields, mut proto) = (Vec::new(), "syntax = 'proto3'; message R {".to_owned());
    let (mut avro, mut protobuf) = (Vec::new(), Vec::new());
    for field in 0..40 {
        let (avro_type, proto_type) = if is_text(&field) { ("string", "string") } else { ("long", "int64") };
        avro_fields.push(serde_json::json!({"name": format!("field{field}"), "type": avro_type}));
        proto += &format!("{proto_type} field{field} = {};", field + 1);
        let (number, text) = (70_000 + i64::from(field), format!("{field:048}"));
        if is_text(&field) {
            avro.extend([&[2 * 48], text.as_bytes()].concat());
            prost::encoding::string::encode(u32::from(field) + 1, &text, &mut protobuf);
        } else {
            prost::encoding::encode_varint(2 * number as u64, &mut avro);
            prost::encoding::int64::encode(u32::from(field) + 1, &number, &mut protobuf);
        }
    }
    let avsc = serde_json::json!({"type": "record", "name": "R", "fields": avro_fields}).to_string();
    let proto: &str = (proto + "}").leak();

    let mut group = criterion.benchmark_group("one field");
    for (name, text, value) in [("r.avsc", &*avsc, &avro), ("r.proto", proto, &protobuf)] {
        let schema = Some(oracle::file(&[(name, text)], None));
        let rule = Rule { identity: "field:/field39".parse().unwrap(), schema, ..Rule::default() };
        let (mut bytes, mut identifier) = (Vec::new(), Identifier::new(&rule, &NoRegistry, 0, 1));
        record::encode(0, None, Some(value), &[], &mut bytes);
        let record = record::Records::new(&bytes).next().unwrap().unwrap();
        group.bench_function(format!("kdedup, {name}, {} B", value.len()), |bencher| {
            bencher.iter(|| identifier.identify(black_box(&record)).identity.unwrap())
        });
    }
    let (schema, message) = (apache_avro::Schema::parse_str(&avsc).unwrap(), oracle::descriptor(proto, "R"));
    let reader = apache_avro::reader::datum::GenericDatumReader::builder(&schema).build().unwrap();
    group.bench_function("apache-avro", |bencher| {
        bencher.iter(|| reader.read_value(&mut black_box(&avro[..])).unwrap())
    });
    group.bench_function("prost-reflect", |bencher| {
        bencher.iter(|| {
            prost_reflect::DynamicMessage::decode(message.clone(), black_box(&protobuf[..])).unwrap()
        })
    });
}

fn rewrite(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("drop a tenth");
    for codec in [Codec::None, Codec::Lz4, Codec::SnappyRaw, Codec::SnappyXerial, Codec::Zstd, Codec::Gzip] {
        let (bytes, count) = json_batch(100, codec);
        group.throughput(Throughput::Elements(count));
        group.bench_function(format!("{codec:?}"), |bencher| {
            bencher.iter(|| {
                let (batch, mut out) =
                    (Batch::parse(black_box(&bytes)).unwrap(), Vec::with_capacity(bytes.len()));
                let dropped = (0..count as u32).step_by(10);
                batch
                    .write_edited(&batch.plain(1 << 20).unwrap(), Edit::Remove, dropped, PRODUCER, &mut out)
                    .unwrap();
                out
            })
        });
    }
}

/// Java and librdkafka declare the small blocks, and Go's clients the large ones.
fn lz4_blocks(criterion: &mut Criterion) {
    use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
    let mut group = criterion.benchmark_group("read lz4");
    for size in [BlockSize::Max64KB, BlockSize::Max4MB] {
        let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_size(size), Vec::new());
        std::io::Write::write_all(&mut encoder, &json_batch(100, Codec::None).0).unwrap();
        let frame = encoder.finish().unwrap();
        group.bench_function(format!("{size:?}"), |bencher| {
            bencher.iter(|| Codec::Lz4.decompress(black_box(&frame), 1 << 20).unwrap())
        });
    }
}

/// Decides and acknowledges batches of new keys, so the window fills and then evicts.
fn decide(
    criterion: &mut Criterion,
    name: &str,
    store: &impl kdedup::dedup::Store,
    mut numbering: Numbering,
    clock: &Clock,
) {
    let mut keys = (0u64..).map(|number| format!("{number:036}"));
    let mut next = || {
        let batch = drive::batch(&keys.by_ref().take(112).collect::<Vec<_>>(), numbering, false);
        numbering.sequence += if numbering.producer_id < 0 { 0 } else { 112 };
        batch
    };
    let write = |batch: Vec<u8>| {
        let attempt = drive::attempt(drive::offer_batch(store, &batch, None, clock.now()));
        drive::acknowledge(store, &attempt, clock.now());
    };
    let mut group = criterion.benchmark_group("decide");
    group.throughput(Throughput::Elements(112));
    group
        .bench_function(name, |bencher| bencher.iter_batched(&mut next, write, BatchSize::NumIterations(16)));
}

fn window(criterion: &mut Criterion) {
    let limits = MemoryLimits { window_bytes: WINDOW_BYTES, ledgers: 10, producer_idle: HOUR };
    let (memory, mut history) =
        (Memory::new(limits, (1, 2), Default::default(), Arc::new(Report::new())), RuleHistory::default());
    history.advance(drive::rules("key", HOUR));
    memory.set_history(history, Time(0));
    decide(criterion, "the window alone", &memory, Numbering::NONE, &Clock::start());
}

fn store(criterion: &mut Criterion) {
    let (dir, clock) = (tempfile::tempdir().unwrap(), Clock::start());
    let settings = StoreSettings {
        dir: dir.path().to_owned(),
        memory: WINDOW_BYTES,
        disk: None,
        ledgers: 10,
        producer_idle: HOUR,
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let store = runtime
        .block_on(Store::open(&settings, drive::rules("key", HOUR), clock.clone(), Arc::new(Report::new())))
        .unwrap();
    drive::ready(producer::issued(&store, (PRODUCER.producer_id, 0), None, clock.now(), clock.now()))
        .unwrap();
    decide(criterion, "with a ledger and the journal", &store, PRODUCER, &clock);
    store.flush().unwrap();
}

criterion_group!(parts, walk, one_field, rewrite, lz4_blocks, window, store);
criterion_main!(parts);
