//! With default limits the process lives through bad bytes in bulk, beside a producer that keeps working.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::{fill, unfinished_frame};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::process::allow_open_files;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Codec, Connection, Record, fetch_request, produce_request};
use crate::support::{retry, unique, wait_until};

const MIB: u64 = 1 << 20;
const MESSAGE_TOO_LARGE: i16 = 10;

/// Runs `flood` beside a producer whose one connection must see no error.
fn survive(flood: impl FnOnce(&Proxy)) {
    allow_open_files();
    let cluster = Cluster::shared();
    let topic = cluster.topic("flooded", 1);
    // The log reader's connections come and go, which would blur the count of descriptors.
    let mut proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", "flooded-*", "--warm=false"]).started();
    let mut healthy = proxy.connect(&topic, 0);
    let mut written = 0;
    let mut write = || {
        written += 1;
        let twice = vec![Record::new(written.to_string(), [0; 8000]); 2];
        assert_eq!(healthy.produce(&topic, 0, &Batch::of(twice)).error_code, 0);
    };
    write();
    let (memory, descriptors) = (proxy.process().memory_bytes("VmRSS"), proxy.process().descriptors());

    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                write();
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| flood(&proxy)));
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });
    write();

    assert_eq!(cluster.keys(&topic), (1..=written).map(|key| key.to_string()).collect::<Vec<_>>());
    let peak = proxy.process().memory_bytes("VmHWM");
    assert!(peak < 512 * MIB, "the proxy peaked at {} MiB", peak / MIB);
    // The state directory may open a file or two later than the first write.
    wait_until("the descriptors to return", || proxy.process().descriptors() <= descriptors + 2);
    retry("the memory to return", || match proxy.process().memory_bytes("VmRSS") {
        now if now < memory + 32 * MIB => Ok(()),
        now => Err(format!("{} MiB, from {}", now / MIB, memory / MIB)),
    });
    println!("{written} healthy writes; from {} MiB to a peak of {}", memory / MIB, peak / MIB);
}

#[test]
fn tiny_requests_that_declare_two_billion_topics() {
    survive(|proxy| {
        let header = |key: u8, version: u8| vec![0, key, 0, version, 0, 0, 0, 1, 0xff, 0xff];
        let requests = [
            [header(0, 3), vec![0xff, 0xff, 0xff, 0xff, 0, 0, 0, 9, 0x7f, 0xff, 0xff, 0xff]],
            [header(0, 9), vec![0, 0, 0xff, 0xff, 0, 0, 0, 9, 0x80, 0x80, 0x80, 0x80, 0x08]],
            [header(3, 1), vec![0x7f, 0xff, 0xff, 0xff]],
        ];
        for request in requests.map(|parts| parts.concat()) {
            for _ in 0..20 {
                let mut client = Connection::open(&proxy.bootstrap());
                client
                    .stream
                    .write_all(&[&(request.len() as u32).to_be_bytes()[..], &request].concat())
                    .unwrap();
                client.assert_closed();
            }
        }
        proxy.wait_for_log("declares more elements than there are bytes");
    });
}

/// A valid batch whose payload decompresses to 1 GiB of zeros.
fn bomb(codec: Codec) -> Vec<u8> {
    const GIB: u64 = 1 << 30;
    let compressed_mib = || {
        let batch = kdedup::wire::batch::encode(
            &vec![0; 1 << 20],
            1,
            codec,
            kdedup::wire::batch::Numbering::NONE,
            false,
            0,
        );
        batch.unwrap().split_off(61)
    };
    let payload = match codec {
        Codec::SnappyXerial => {
            let once = compressed_mib();
            [&once[..16], &once[16..].repeat(1024)].concat()
        }
        // The length, one zero, and then copies of 64 bytes from one byte back.
        Codec::SnappyRaw => {
            [&[0x81, 0x80, 0x80, 0x80, 0x04, 0, 0][..], &[0xfe, 1, 0].repeat(GIB as usize / 64)].concat()
        }
        Codec::Lz4 => {
            let mut frame = lz4_flex::frame::FrameEncoder::new(Vec::new());
            (0..1024).for_each(|_| frame.write_all(&vec![0; 1 << 20]).unwrap());
            frame.finish().unwrap()
        }
        _ => compressed_mib().repeat(1024),
    };
    let mut batch = Batch::keys(["placeholder"]).encode();
    batch.splice(61.., payload);
    let len = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&len.to_be_bytes());
    batch[21..23].copy_from_slice(&codec.id().to_be_bytes());
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &batch[21..]) as u32;
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

#[test]
fn a_gibibyte_of_zeros_in_each_codec() {
    // The broker turns these down by their size, so it is spared the work.
    let topic = Cluster::shared().create_topic(&unique("flooded"), 1, &[("max.message.bytes", "1000")]);
    survive(|proxy| {
        let mut sent = 0;
        for (codec, at_once) in [
            (Codec::Gzip, 4),
            (Codec::Lz4, 4),
            (Codec::Zstd, 12),
            (Codec::SnappyXerial, 2),
            (Codec::SnappyRaw, 2),
        ] {
            let request = produce_request(-1, &[(&topic, 0, bomb(codec))]);
            let send =
                || proxy.connect(&topic, 0).call(9, &request).responses[0].partition_responses[0].error_code;
            std::thread::scope(|scope| {
                for sender in (0..at_once).map(|_| scope.spawn(send)).collect::<Vec<_>>() {
                    assert_eq!(sender.join().unwrap(), MESSAGE_TOO_LARGE, "{codec:?}");
                }
            });
            sent += at_once;
            assert_eq!(proxy.limit_count("decompressed_bytes"), sent, "{codec:?}");
        }
    });
}

#[test]
fn two_thousand_connections_stalled_in_mid_frame() {
    survive(|proxy| {
        let starts = [
            unfinished_frame(100 << 20, 400_000),
            unfinished_frame(400_001, 400_000),
            unfinished_frame(100, 7),
        ];
        let mut stalled: Vec<_> = (starts.iter().cycle().take(2000))
            .map(|start| (TcpStream::connect(proxy.bootstrap()).unwrap(), &start[..]))
            .collect();
        // Each is given all that it will take, which together is more than the proxy may hold.
        wait_until("the buffers to fill", || {
            for (stream, unsent) in &mut stalled {
                stream.set_nonblocking(true).unwrap();
                *unsent = &unsent[stream.write(unsent).unwrap_or(0)..];
            }
            proxy.log().contains("limits.buffered")
        });
        let topic = Cluster::shared().topic("flooded", 1);
        assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &Batch::keys(["newcomer"])).error_code, 0);
    });
}

#[test]
fn clients_that_never_read() {
    let topic = Cluster::shared().topic("flooded", 1);
    fill(Cluster::shared(), &topic, 20);
    survive(|proxy| {
        let mut deaf = vec![];
        // Large responses, small ones, and replies that the proxy makes by itself.
        for kind in 0..3 {
            let mut client = proxy.connect(&topic, 0);
            let frame = match kind {
                0 => client.frame(16, &fetch_request(&topic, 0)),
                1 => client.frame(2, &kafka_protocol::messages::ApiVersionsRequest::default()),
                _ => client.frame(9, &known_keys(proxy, &topic)),
            };
            let frames = frame.repeat(1 + 100_000 / frame.len());
            client.stream.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
            let writes = (0..10_000).take_while(|_| client.stream.write_all(&frames).is_ok()).count();
            assert!(writes < 10_000, "the proxy took in a gigabyte without pushing back");
            deaf.push(client);
        }
        // It was held back, not cut off.
        deaf[0].stream.read_exact(&mut vec![0; 30_000_000]).unwrap();
    });
}

fn known_keys(proxy: &Proxy, topic: &Topic) -> kafka_protocol::messages::ProduceRequest {
    let request = produce_request(-1, &[(topic, 0, Batch::keys(["known"]).encode())]);
    proxy.connect(topic, 0).call(9, &request);
    request
}
