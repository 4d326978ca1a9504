//! Half an hour with a one-minute window, and a new producer five times a second.

use std::fs;
use std::time::{Duration, Instant};

use crate::figures::Table;
use crate::load::{Producer, Shape, Source};
use crate::rig::Rig;
use crate::support::proxy::Proxy;

const MINUTES: u32 = 30;
const PRODUCERS_A_MINUTE: u32 = 300;
const BATCHES_EACH: usize = 5;
/// A departed producer cannot be told from an idle one, so its ledger stays for this long.
const SETTINGS: &str = "[limits]\nproducer_idle = \"2m\"";

pub fn measure(rig: &Rig, table: &mut Table) {
    let rule = ["--topic", "dedup*", "--window", "1m"];
    let mut kdedup = Proxy::to(&rig.direct()).config(SETTINGS).args(&rule).started();
    let (topic, mut source) = (rig.topic("dedup"), Source::new(Shape::of(10)));
    let (started, mut peaks) = (Instant::now(), Vec::new());
    for minute in 0..MINUTES {
        let mut peak = [0; 3];
        for turn in 0..PRODUCERS_A_MINUTE {
            let due = Duration::from_secs(60) * (minute * PRODUCERS_A_MINUTE + turn) / PRODUCERS_A_MINUTE;
            std::thread::sleep(due.saturating_sub(started.elapsed()));
            Producer::new(&kdedup.bootstrap(), &topic).produce(&mut source, BATCHES_EACH);
            let files =
                fs::read_dir(kdedup.state_dir()).unwrap().filter_map(|file| file.ok()?.metadata().ok());
            let descriptors = fs::read_dir(format!("/proc/{}/fd", kdedup.process().pid())).unwrap().count();
            let now = [
                kdedup.process().memory_bytes("VmRSS") >> 20,
                files.map(|file| file.len()).sum::<u64>() >> 20,
                descriptors as u64,
            ];
            peak = std::array::from_fn(|kind| peak[kind].max(now[kind]));
        }
        eprintln!("minute {}: memory and disk in MiB, and descriptors: {peak:?}", minute + 1);
        peaks.push(peak);
    }
    let forwarded = kdedup.records(&topic, "forwarded");
    assert_eq!(forwarded + kdedup.records(&topic, "dropped"), source.records);
    crate::load::check(&rig.cluster, &topic, source.distinct, forwarded);
    let peak =
        |minutes: &[[u64; 3]]| [0, 1, 2].map(|kind| minutes.iter().map(|peak| peak[kind]).max().unwrap());
    let (early, late) = (peak(&peaks[4..14]), peak(&peaks[peaks.len() - 10..]));
    let figures = format!(
        "peaks in minutes 5 to 14, then in the last ten: memory {} then {} MiB, disk {} then {} MiB, {} then {} descriptors",
        early[0], late[0], early[1], late[1], early[2], late[2]
    );
    table.row(&format!("A {MINUTES}-minute soak, {} million records", source.records / 1_000_000), &figures);
}
