//! Each proxy's own CPU time for the same traffic.

use std::time::Instant;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kdedup::wire::batch::Batch;
use kdedup::wire::codec::{Codec, Effort};

use crate::figures::{Rounds, Table};
use crate::load::{Producer, Shape, Source};
use crate::rig::{Rig, cpu_micros};
use crate::support::admin::Topic;
use crate::support::process::{self, Process};
use crate::support::proxy::Proxy;
use crate::support::raw::{Connection, text};
use crate::support::wait_until;

const BATCHES: usize = 4_000;
const SMALL: Shape = Shape::of(100);
const LARGE: Shape = Shape::of(1024);

/// Microseconds for each batch.
struct Costs {
    haproxy: Rounds,
    kdedup: Rounds,
    /// The batches that went by in a second: straight to the broker, and through each.
    rates: [Rounds; 3],
}

pub fn measure(rig: &Rig, table: &mut Table) {
    let mut kdedup = rig.kdedup(&[]);
    for (label, prefix, shape) in [
        ("Relaying Produce, no rule", "relay", LARGE),
        ("Deduplicating 1 KiB records", "dedup", LARGE),
        ("Deduplicating 100-byte records", "dedup", SMALL),
    ] {
        let costs = produce(rig, &mut kdedup, prefix, shape, BATCHES);
        let [direct, haproxy, ours] = costs.rates.each_ref().map(Rounds::median);
        let rates = format!("; batches a second: {direct:.0} direct, {haproxy:.0} HAProxy, {ours:.0} kdedup");
        report(table, label, &costs, "batch", &rates);
        if shape.value_bytes == SMALL.value_bytes {
            let streams = streams_job(rig);
            let (ratio, theirs) = (streams.over(&costs.kdedup), streams.median());
            let figures = format!("the job takes {ratio:.1} times kdedup's CPU; {theirs:.0} µs a batch");
            table.row("The same, against a Kafka Streams job", &figures);
        }
    }
    report(table, "Relaying Fetch", &fetch(rig, &mut kdedup), "MiB", "");
}

fn report(table: &mut Table, label: &str, costs: &Costs, unit: &str, more: &str) {
    let (ratio, ours, theirs) =
        (costs.kdedup.over(&costs.haproxy), costs.kdedup.median(), costs.haproxy.median());
    let figures = format!("{ratio} times HAProxy's CPU; {ours:.1} against {theirs:.1} µs a {unit}{more}");
    table.row(label, &figures);
    table.bar(label, ratio.median());
}

pub fn measure_codecs(rig: &Rig, table: &mut Table) {
    let mut kdedup = rig.kdedup(&[]);
    let codecs =
        [("lz4", Codec::Lz4), ("snappy", Codec::SnappyXerial), ("zstd", Codec::Zstd), ("gzip", Codec::Gzip)];
    for (name, codec) in codecs {
        for (what, shape) in [
            ("1 KiB", LARGE),
            ("100-byte", SMALL),
            ("100-byte, no duplicates", Shape { duplicate_percent: 0, ..SMALL }),
        ] {
            let shape = Shape { codec, ..shape };
            let costs = produce(rig, &mut kdedup, "dedup", shape, BATCHES / 4);
            let own = Rounds((0..rig.rounds).map(|_| codec_micros(shape)).collect());
            let (ours, theirs, own) = (&costs.kdedup, costs.haproxy.median(), own.median());
            let figures = format!("{ours:.1} µs a batch, HAProxy {theirs:.1}, the codec {own:.1}");
            table.row(&format!("{name}, {what}"), &figures);
        }
    }
}

fn produce(rig: &Rig, kdedup: &mut Proxy, prefix: &str, shape: Shape, batches: usize) -> Costs {
    let ways = [
        (rig.direct(), std::process::id()),
        (rig.through_haproxy(), rig.haproxy.pid()),
        (kdedup.bootstrap(), kdedup.process().pid()),
    ];
    let mut lanes = ways.map(|(bootstrap, pid)| {
        // A topic that matches the rule but is written past the proxy would be read into its window.
        let topic = rig.topic(if bootstrap == kdedup.bootstrap() { prefix } else { "relay" });
        let mut source = Source::new(shape);
        let mut producer = Producer::new(&bootstrap, &topic);
        producer.produce(&mut source, batches / 4);
        (producer, source, topic, pid)
    });
    let (mut costs, mut rates) = <([Rounds; 3], [Rounds; 3])>::default();
    for _ in 0..rig.rounds {
        for (way, (producer, source, _, pid)) in lanes.iter_mut().enumerate() {
            let requests = producer.requests(source, batches);
            let started = Instant::now();
            costs[way].0.push(cpu_micros(*pid, || producer.send(requests)).0 / batches as f64);
            rates[way].0.push(batches as f64 / started.elapsed().as_secs_f64());
        }
    }
    for (way, (_, source, topic, _)) in lanes.iter().enumerate() {
        source.check(&rig.cluster, topic, way == 2 && prefix == "dedup");
    }
    let [_, haproxy, kdedup] = costs;
    Costs { haproxy, kdedup, rates }
}

fn fetch(rig: &Rig, kdedup: &mut Proxy) -> Costs {
    let (topic, mut source) = (rig.topic("relay"), Source::new(LARGE));
    Producer::new(&rig.direct(), &topic).produce(&mut source, 3 * BATCHES);
    let ways = [(rig.through_haproxy(), rig.haproxy.pid()), (kdedup.bootstrap(), kdedup.process().pid())];
    let mut costs = <[Rounds; 2]>::default();
    for _ in 0..rig.rounds {
        for (way, (bootstrap, pid)) in ways.iter().enumerate() {
            let mut connection = Connection::to_leader(bootstrap, &topic, 0);
            let (micros, bytes) = cpu_micros(*pid, || consume(&mut connection, &topic, source.records));
            costs[way].0.push(micros / (bytes as f64 / f64::from(1 << 20)));
        }
    }
    rig.cluster.delete_topic(&topic);
    let [haproxy, kdedup] = costs;
    Costs { haproxy, kdedup, rates: Default::default() }
}

/// Reads the whole topic, checking each batch, and returns its size.
fn consume(connection: &mut Connection, topic: &Topic, records: u64) -> usize {
    let (mut offset, mut bytes) = (0, 0);
    while offset < records as i64 {
        let partition = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20);
        let wanted = FetchTopic::default()
            .with_topic(text(&topic.name))
            .with_topic_id(topic.id)
            .with_partitions(vec![partition]);
        let response =
            connection.call(17, &FetchRequest::default().with_max_bytes(1 << 20).with_topics(vec![wanted]));
        let mut rest = &response.responses[0].partitions[0].records.as_ref().unwrap()[..];
        bytes += rest.len();
        while let Some((entry, after)) = Batch::split(rest) {
            let batch = Batch::parse(entry).unwrap();
            assert!(batch.crc_matches() && batch.header.base_offset == offset);
            (offset, rest) = (offset + i64::from(batch.header.count), after);
        }
    }
    bytes
}

/// What the codec alone costs for each batch: decompressing all, and compressing what survives of
/// those that lose a record.
fn codec_micros(shape: Shape) -> f64 {
    let mut source = Source::new(shape);
    let batch = |_| {
        let (before, mut payload) = (source.distinct, Vec::new());
        shape.codec.compress(&source.plain(), Effort::Fast, &mut payload).unwrap();
        (payload, (source.distinct - before) as usize)
    };
    let batches: Vec<_> = (0..300).map(batch).collect();
    let (started, mut out) = (Instant::now(), Vec::new());
    for (payload, kept) in &batches {
        let plain = shape.codec.decompress(payload, usize::MAX / 2).unwrap();
        if *kept < shape.records_a_batch() {
            out.clear();
            shape
                .codec
                .compress(&plain[..plain.len() * kept / shape.records_a_batch()], Effort::Fast, &mut out)
                .unwrap();
        }
    }
    started.elapsed().as_secs_f64() * 1e6 / batches.len() as f64
}

/// The job's CPU time for each batch of its input, once the JVM is warm.
fn streams_job(rig: &Rig) -> Rounds {
    let (input, output, mut source) = (rig.topic("in"), rig.topic("out"), Source::new(SMALL));
    let dir = process::scratch("streams");
    let mut java = rig.java("DedupJob");
    java.args([&rig.direct(), &input.name, &output.name]).arg(&dir);
    let job = Process::spawn(java, &dir.join("job.log"));
    let mut producer = Producer::new(&rig.direct(), &input);
    let mut round = |batches: usize| {
        let (micros, ()) = cpu_micros(job.pid(), || {
            producer.produce(&mut source, batches);
            wait_until("the job", || {
                producer.connection.log_end(&output, 0).unwrap() as u64 >= source.distinct
            });
        });
        micros / batches as f64
    };
    round(BATCHES);
    let rounds = Rounds((0..rig.rounds).map(|_| round(BATCHES / 4)).collect());
    drop(job);
    source.check(&rig.cluster, &output, true);
    rounds
}
