//! The store's reader. An input is read as a file as it is, and then as entries that are given
//! their checksums, so that damage which a checksum misses is reached too.

use std::io;
use std::sync::Arc;

use kdedup::store::format::directory::{Catalog, Fact};
use kdedup::store::format::frames::{self, HEADER_BYTES};
use kdedup::store::memory::Memory;
use kdedup::store::memory::journal::Sink;
use kdedup::store::memory::replay::{Replayed, Verdict};
use parking_lot::Mutex;

use crate::requests::{self, START};

#[derive(Clone)]
struct File(Arc<Mutex<Vec<u8>>>);

impl Sink for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().extend(bytes);
        Ok(())
    }

    fn give_up(&mut self) -> io::Result<()> {
        unreachable!("no write fails")
    }
}

pub fn check(input: &[u8]) {
    requests::memory().replay(input, &mut Replayed::default()).ok();

    let entry = |body: &[u8]| {
        [&(body.len() as u32).to_le_bytes(), &crc32c::crc32c(body).to_le_bytes(), body].concat()
    };
    let (memory, mut whole) = (requests::memory(), true);
    // Each entry is a file of its own, so that one which is turned down does not hide the rest.
    let first_format = [b"kdedup\r\n".as_slice(), &1u32.to_le_bytes(), &(!1u32).to_le_bytes()].concat();
    let in_both =
        |body| [frames::header(), first_format.clone()].map(|header| [header, entry(body)].concat());
    for file in crate::pieces(input).flat_map(in_both) {
        whole &= memory.replay(&file, &mut Replayed::default()).is_ok();
        frames::read::<Fact>(&file).flatten().for_each(|(fact, keys)| memory.restore(&fact, &keys, START));
        for (Catalog { history, .. }, _) in frames::read::<Catalog>(&file).flatten() {
            history.rule_unchanged_since("orders", 1);
        }
    }
    memory.recover(Verdict { whole, dates_hold: true }, false, START);
    memory.set_history(requests::history(), START);
    memory.take_expired(START);
    memory.expire_producers(START);

    // Whatever was taken in must be written out in a form that reads back.
    let copy = requests::memory();
    copy.replay(&snapshot(&memory), &mut Replayed::default()).unwrap();
    assert_eq!(copy.windows(), memory.windows());
    assert_eq!(copy.status(START).ledgers, memory.status(START).ledgers);
}

fn snapshot(memory: &Memory) -> Vec<u8> {
    let file = File(Arc::new(Mutex::new(frames::header())));
    memory.journal.switch_to(Box::new(file.clone())).unwrap();
    memory.snapshot(START);
    memory.journal.flush().unwrap();
    file.0.lock().clone()
}

fn bodies(mut entries: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let (len, rest) = entries.split_first_chunk()?;
        let body;
        (body, entries) = rest[4..].split_at(u32::from_le_bytes(*len) as usize);
        Some(body)
    };
    std::iter::from_fn(next).collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for input in requests::seeds().iter().take(3) {
        let file = File(Arc::new(Mutex::new(frames::header())));
        let shared = requests::play(input, Some(Box::new(file.clone())));
        let (journal, archive) = (file.0.lock().clone(), shared.store.archive.take());
        let facts = archive.by_span.values().flat_map(|(entries, _)| bodies(entries));
        seeds.push(crate::joined(bodies(&journal[HEADER_BYTES..]).into_iter().chain(facts)));
        seeds.push(crate::joined(bodies(&snapshot(&shared.store)[HEADER_BYTES..])));
        seeds.push(journal);
    }
    let mut history = Vec::new();
    frames::append(&mut history, &Catalog { history: requests::history(), ..Catalog::default() }, &[]);
    seeds.push(crate::joined(bodies(&history)));
    seeds
}
