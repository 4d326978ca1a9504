//! The archive's files: appended to in the background, deleted as they expire, read back at start.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::time::Duration;
use std::{iter, thread};

use parking_lot::Mutex;

use super::directory::{ARCHIVE, Directory, ignore_missing};
use crate::dedup::Time;
use crate::store::Clock;
use crate::store::format::directory::{Fact, Segment};
use crate::store::format::frames::{self, Damage, HEADER_BYTES};
use crate::store::memory::Memory;

/// A segment is read back whole, so it stays small beside the window's memory.
pub const SEGMENT_BYTES: u64 = 4 << 20;
/// The disk holds at most this fraction of a window more than the window.
const SEGMENTS_A_WINDOW: u32 = 8;
/// So a full segment is restored by up to five.
const IDENTITIES_A_THREAD: usize = 64_000;

#[derive(Default)]
pub struct Segments {
    /// Oldest first.
    pub listed: Vec<Segment>,
    /// Identities that the windows hold have been lost from these files, when this was the next number.
    lost_at: Option<u64>,
    /// The segment being written for each length of window, and when it was begun.
    open: BTreeMap<Duration, (u64, File, Time)>,
    synced_below: u64,
    next_number: u64,
}

impl Segments {
    /// Deletes the files that the journal does not list: it holds their contents itself.
    pub fn adopt(directory: &Directory, listed: Vec<Segment>) -> io::Result<Self> {
        let numbers = directory.numbers(ARCHIVE)?;
        for &number in
            numbers.iter().filter(|&&number| !listed.iter().any(|segment| segment.number == number))
        {
            fs::remove_file(directory.numbered(ARCHIVE, number))?;
        }
        let last = listed.iter().map(|segment| segment.number).chain(numbers).max();
        Ok(Self { listed, next_number: last.map_or(1, |last| last + 1), ..Self::default() })
    }

    /// Writes what is queued. What cannot be written stays queued.
    pub fn write(&mut self, directory: &Directory, memory: &Memory, now: Time) -> io::Result<()> {
        let mut queue = memory.archive.take();
        if queue.overflowed {
            tracing::warn!(
                "the disk did not keep up with the window: after a restart it is read from the log again"
            );
            self.lost_at = Some(self.next_number);
            queue.overflowed = false;
            self.delete(directory, memory, |_| true)?;
        }
        while let Some((span, (entries, newest))) = queue.by_span.pop_first() {
            if let Err(error) = self.append(directory, span, &entries, newest, now) {
                queue.by_span.insert(span, (entries, newest));
                memory.archive.put_back(queue);
                return Err(error);
            }
        }
        Ok(())
    }

    fn append(
        &mut self,
        directory: &Directory,
        span: Duration,
        entries: &[u8],
        newest: Time,
        now: Time,
    ) -> io::Result<()> {
        let current = self.open.remove(&span).and_then(|(number, file, begun_at)| {
            let at = self.listed.iter().rposition(|segment| segment.number == number)?;
            let young = now.since(begun_at) < (span / SEGMENTS_A_WINDOW).max(Duration::from_secs(1));
            (young && self.listed[at].bytes < SEGMENT_BYTES).then_some((at, file, begun_at))
        });
        let (at, mut file, begun_at) = match current {
            Some(current) => current,
            None => {
                let number = self.next_number;
                let file = directory.create(&directory.numbered(ARCHIVE, number))?;
                self.next_number += 1;
                self.listed.push(Segment { number, span, bytes: HEADER_BYTES as u64, newest: Time(0) });
                (self.listed.len() - 1, file, now)
            }
        };
        let segment = &mut self.listed[at];
        let written = file.write_all(entries);
        match written {
            Ok(()) => {
                (segment.bytes, segment.newest) =
                    (segment.bytes + entries.len() as u64, segment.newest.max(newest))
            }
            Err(_) => file.set_len(segment.bytes)?,
        }
        self.open.insert(span, (segment.number, file, begun_at));
        written
    }

    /// Later entries go to new files. Returns the number of the next.
    pub fn seal(&mut self) -> u64 {
        self.open.clear();
        self.next_number += 1;
        self.next_number
    }

    /// For when slices have all that came before `seal` returned this number.
    pub fn delete_sealed(&mut self, directory: &Directory, memory: &Memory, below: u64) -> io::Result<()> {
        self.lost_at.take_if(|&mut at| at < below);
        self.delete(directory, memory, |segment| segment.number < below)
    }

    /// Makes every file last at least so long. Later entries go to new ones.
    pub fn keep_for(&mut self, span: Duration) {
        self.open.clear();
        self.listed.iter_mut().for_each(|segment| segment.span = segment.span.max(span));
    }

    pub fn sync(&mut self, directory: &Directory) -> io::Result<()> {
        for segment in self.listed.iter().filter(|segment| segment.number >= self.synced_below) {
            ignore_missing(
                File::open(directory.numbered(ARCHIVE, segment.number)).and_then(|file| file.sync_data()),
            )?;
        }
        self.synced_below = self.open.values().map(|(number, ..)| *number).min().unwrap_or(self.next_number);
        Ok(())
    }

    /// A segment goes only after all older ones of its length, whose entries may be below its floors.
    pub fn delete_expired(&mut self, directory: &Directory, memory: &Memory, now: Time) -> io::Result<()> {
        let (horizon, mut kept_spans) = (memory.horizon(), Vec::new());
        self.delete(directory, memory, |segment| {
            let expired =
                segment.newest < (now - segment.span).max(horizon) && !kept_spans.contains(&segment.span);
            if !expired && !kept_spans.contains(&segment.span) {
                kept_spans.push(segment.span);
            }
            expired
        })
    }

    pub fn delete(
        &mut self,
        directory: &Directory,
        memory: &Memory,
        mut goes: impl FnMut(&Segment) -> bool,
    ) -> io::Result<()> {
        let gone: Vec<_> = self.listed.extract_if(.., |segment| goes(segment)).collect();
        if gone.is_empty() {
            return Ok(());
        }
        self.open.retain(|_, (number, ..)| !gone.iter().any(|segment| segment.number == *number));
        self.note(memory)?;
        gone.iter().try_for_each(|segment| {
            ignore_missing(fs::remove_file(directory.numbered(ARCHIVE, segment.number)))
        })
    }

    /// Tells the journal how far the archive counts.
    pub fn note(&self, memory: &Memory) -> io::Result<()> {
        memory.note_archive(&self.listed, self.lost_at.is_some());
        memory.journal.flush().map_err(io::Error::other)
    }
}

/// Reads one segment into the windows, newest entry first. Applies nothing of a damaged one.
/// Returns how many identities it had.
pub fn restore(directory: &Directory, segment: &Segment, memory: &Memory, clock: &Clock) -> io::Result<u64> {
    let file = fs::read(directory.numbered(ARCHIVE, segment.number))?;
    let listed =
        file.get(..segment.bytes as usize).ok_or(Damage::Torn(file.len())).map_err(io::Error::other)?;
    let facts: Vec<(Fact, _)> = frames::read(listed).collect::<Result<_, _>>().map_err(io::Error::other)?;
    drop(file);
    let (marks, entries): (Vec<_>, Vec<_>) =
        facts.into_iter().partition(|(fact, _)| matches!(fact, Fact::Marked { .. }));
    let identities = entries.iter().map(|(_, keys)| keys.len()).sum::<usize>();
    // Writes wait for this, and it waits mostly for memory. Entries need an order only beside removals in format 1.
    let threads = match entries.iter().any(|(fact, _)| matches!(fact, Fact::Erased { .. })) {
        true => 1,
        false => thread::available_parallelism().map_or(1, usize::from).min(identities / IDENTITIES_A_THREAD),
    };
    let left = Mutex::new(entries);
    let work = || {
        for (fact, keys) in iter::from_fn(|| left.lock().pop()) {
            memory.restore(&fact, &keys, clock.now());
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            thread::Builder::new().name("restore".into()).spawn_scoped(scope, work).ok();
        }
        marks.iter().rev().for_each(|(fact, keys)| memory.restore(fact, keys, clock.now()));
        work();
    });
    Ok(identities as u64)
}
