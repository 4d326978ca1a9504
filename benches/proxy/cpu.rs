//! Each proxy's own CPU time for the same traffic.

use std::time::Instant;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kdedup::wire::batch::Batch;
use kdedup::wire::codec::{Codec, Effort};

use crate::contest::{Contest, Costs};
use crate::figures::{Rounds, Table};
use crate::load::{Producer, Shape, Source};
use crate::rig::{Rig, cpu_micros};
use crate::support::admin::Topic;
use crate::support::process::{self, Process};
use crate::support::raw::{Connection, text};
use crate::support::wait_until;

pub const BATCHES: usize = 4_000;
pub const SMALL: Shape = Shape::of(100);
pub const LARGE: Shape = Shape::of(1024);

pub fn measure(rig: &Rig, table: &mut Table) {
    let contest = Contest::plain(rig);
    for (label, has_rule, shape) in [
        ("Relaying Produce, no rule", false, LARGE),
        ("Deduplicating 1 KiB records", true, LARGE),
        ("Deduplicating 100-byte records", true, SMALL),
    ] {
        let costs = contest.produce(rig, has_rule, shape, BATCHES);
        let [direct, haproxy, ours, _] = costs.rates.each_ref().map(Rounds::median);
        let rates = format!("; batches a second: {direct:.0} direct, {haproxy:.0} HAProxy, {ours:.0} kdedup");
        report(table, label, &costs, "batch", &rates);
    }
    report(table, "Relaying Fetch", &fetch(rig, &contest), "MiB", "");
}

pub fn measure_streams(rig: &Rig, table: &mut Table) {
    let contest = Contest::new(rig, &rig.direct(), false, |proxy| proxy);
    let (ours, streams) = (contest.produce(rig, true, SMALL, BATCHES).kdedup, streams_job(rig));
    let (ratio, theirs) = (streams.over(&ours), streams.median());
    let figures = format!("the job takes {ratio:.1} times kdedup's CPU; {theirs:.0} µs a batch");
    table.row("100-byte records, against a Kafka Streams job", &figures);
}

fn report(table: &mut Table, label: &str, costs: &Costs, unit: &str, more: &str) {
    table.row(label, &(costs.figures(unit) + more));
    table.bar(label, costs.kdedup.over(&costs.haproxy).median());
}

pub fn measure_codecs(rig: &Rig, table: &mut Table) {
    let contest = Contest::plain(rig);
    let codecs =
        [("lz4", Codec::Lz4), ("snappy", Codec::SnappyXerial), ("zstd", Codec::Zstd), ("gzip", Codec::Gzip)];
    for (name, codec) in codecs {
        for (what, shape) in [
            ("1 KiB", LARGE),
            ("100-byte", SMALL),
            ("100-byte, no duplicates", Shape { duplicate_percent: 0, ..SMALL }),
        ] {
            let shape = Shape { codec, ..shape };
            let figures = contest.produce(rig, true, shape, BATCHES / 4).figures("batch");
            let own = Rounds((0..rig.rounds).map(|_| codec_micros(shape)).collect()).median();
            table.row(&format!("{name}, {what}"), &format!("{figures}; the codec takes {own:.1} µs"));
        }
    }
}

fn fetch(rig: &Rig, contest: &Contest) -> Costs {
    let (topic, mut source) = (rig.topic("relay"), Source::new(LARGE));
    Producer::new(&rig.direct(), &topic).produce(&mut source, 3 * BATCHES);
    let mut costs = <[Rounds; 3]>::default();
    for _ in 0..rig.rounds {
        for (costs, way) in costs.iter_mut().zip(&contest.ways[1..]) {
            let mut connection = Connection::to_leader(&way.address, &topic, 0);
            let (micros, bytes) = cpu_micros(way.pid, || consume(&mut connection, &topic, source.records));
            costs.0.push(micros / (bytes as f64 / f64::from(1 << 20)));
        }
    }
    rig.cluster.delete_topic(&topic);
    let [haproxy, kdedup, released] = costs;
    Costs { haproxy, kdedup, released, ..Costs::default() }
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
