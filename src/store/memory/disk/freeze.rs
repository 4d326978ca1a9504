//! Moves all identities and marks from memory to new slices, while the store goes on serving.
//!
//! They are copied, the slices are listed, and only then do they leave memory, unless they have changed. So
//! whoever looks in both, with no freeze listed in between, finds everything.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::build::{Builder, Shelf};
use super::slice::Slice;
use crate::dedup::Time;
use crate::rules::Fingerprint;
use crate::store::format::PackedMark;
use crate::store::format::directory::Change;
use crate::store::format::slice::{Dated, Holds, Key, SECTIONS};
use crate::store::memory::Memory;
use crate::store::memory::census::Census;
use crate::store::memory::slot::Kind;
use crate::store::memory::windows::Open;

/// Of what the table holds before it evicts. The rest takes what comes during a freeze.
const FREEZES_AT: f64 = 0.5;
const SHORT_OF_ROOM_AT: f64 = 0.7;
/// The part of the memory limit that is left to marks. Their maps double as they grow.
const MARKS_SHARE: usize = 4;

/// Slices that are written, and not yet in use.
pub struct Frozen {
    slices: Vec<Arc<Slice>>,
    /// Each window's marks as they were copied, and its count of identities.
    windows: Vec<Copied>,
}

impl Frozen {
    pub fn discard(self, shelf: &impl Shelf) {
        self.slices.iter().for_each(|slice| shelf.discard(slice.listed.number));
    }
}

struct Copied {
    open: Arc<Open>,
    marks: Vec<(Fingerprint, PackedMark)>,
    census: Census,
}

impl Memory {
    /// From now on the caller makes room by freezing, so the table's part of the limit is fixed.
    pub fn expect_freezes(&self) {
        self.disk.is_on.store(true, Relaxed);
        self.table.leave_free(self.limits.window_bytes / MARKS_SHARE);
    }

    pub fn wants_freeze(&self, now: Time) -> bool {
        self.fullness(now) >= FREEZES_AT
    }

    /// If so, the log reader is to wait for a freeze: an eviction would void all that is on disk.
    pub fn is_short_of_room(&self, now: Time) -> bool {
        self.disk.is_on() && self.fullness(now) >= SHORT_OF_ROOM_AT
    }

    fn fullness(&self, now: Time) -> f64 {
        let marks = self.marks_held.load(Relaxed) * crate::store::memory::floors::BYTES_A_SLOT;
        // A map that has just doubled is not half full.
        self.table.fullness(now).max(2.0 * marks as f64 / (self.limits.window_bytes / MARKS_SHARE) as f64)
    }

    pub fn freeze(&self, shelf: &impl Shelf, now: Time) -> io::Result<Frozen> {
        let copy = |open: Arc<Open>| {
            let (oldest, census) = (self.terms(&open, now).oldest, open.state.lock().census.clone());
            let marks = open.floors.get().into_iter().flat_map(|floors| &floors.marks);
            let marks =
                marks.map(|mark| (*mark.key(), *mark.value())).filter(|(_, mark)| mark.date() >= oldest);
            Copied { marks: marks.collect(), open, census }
        };
        let windows: Vec<_> = self.all_windows().into_iter().map(copy).collect();
        self.disk.changed_at.fetch_max(now.0, Relaxed);
        let identities = self.freeze_identities(shelf, now)?;
        let marks = freeze_marks(&windows, shelf)
            .inspect_err(|_| identities.iter().for_each(|slice| shelf.discard(slice.listed.number)))?;
        let slices = [identities, marks];
        Ok(Frozen { slices: slices.into_iter().flatten().map(Arc::new).collect(), windows })
    }

    fn freeze_identities(&self, shelf: &impl Shelf, now: Time) -> io::Result<Option<Slice>> {
        let (mut builder, mut section_entries) = (None, Vec::new());
        let (spans_ms, class_spans) = (Dated::spans_ms(), self.table.class_spans_ms());
        let codes =
            class_spans.map(|span| spans_ms.partition_point(|&code| code < span).min(Dated::SPANS - 1));
        let sizes = self.table.entries_to_freeze(now);
        for section in (0..SECTIONS).map(|section| section as u8) {
            self.table.freeze_section(section, now, |rest, entry, class| {
                section_entries.push((Key::in_section(section, rest), entry, class));
            });
            // A large table has several shards for each section, each of them sorted.
            section_entries.sort_by_key(|entry| entry.0);
            for (key, entry, class) in section_entries.drain(..) {
                let builder = match &mut builder {
                    Some(builder) => builder,
                    None => builder.insert(Builder::new(shelf, Holds::Identities, sizes)?),
                };
                let dated = Dated::new(entry.date, entry.kind == Kind::Replicated, codes[class] as u8);
                builder.push(key, &dated.0, (entry.date, Time(entry.date.0 + spans_ms[codes[class]])))?;
            }
        }
        builder.map_or(Ok(None), Builder::finish)
    }

    /// `is_whole` unless the archive has yet to be read back, and so is not about to be deleted.
    pub fn list_frozen(&self, frozen: &Frozen, is_whole: bool) {
        self.change_slices(|slices| slices.extend(frozen.slices.iter().cloned()));
        *self.disk.freezes.write() += 1;
        for Copied { open, census, .. } in frozen.windows.iter().filter(|_| is_whole) {
            let mut state = open.state.lock();
            state.frozen_census = census.clone();
            self.journal.append(&Change::Frozen(open.id, Cow::Borrowed(census.groups())), &[]);
        }
    }

    /// Comes after `list_frozen`.
    pub fn let_go_of(&self, frozen: Frozen, now: Time) {
        self.table.drop_frozen(now);
        for Copied { open, marks, .. } in frozen.windows {
            let Some(floors) = open.floors.get() else { continue };
            marks.iter().for_each(|(at, copied)| _ = floors.marks.remove_if(at, |_, mark| mark == copied));
            floors.marks.shrink_to_fit();
        }
        self.count_marks();
    }
}

fn freeze_marks(windows: &[Copied], shelf: &impl Shelf) -> io::Result<Option<Slice>> {
    let mut marks = Vec::new();
    for Copied { open, marks: copied, .. } in windows {
        marks.extend(copied.iter().map(|(at, mark)| (Key::of(at.salted(open.id.0)), mark)));
    }
    if marks.is_empty() {
        return Ok(None);
    }
    marks.sort_unstable_by_key(|mark| mark.0);
    let mut builder = Builder::new(shelf, Holds::Marks, (marks.len() as u64, marks.len() as u64))?;
    // A window may yet be lengthened, and no twin may then outlast its floor.
    marks
        .iter()
        .try_for_each(|(key, mark)| builder.push(*key, &mark.bytes(), (mark.date(), Time(u64::MAX))))?;
    builder.finish()
}
