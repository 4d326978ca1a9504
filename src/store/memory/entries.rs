//! Changes to a window that no claim brings about: tombstones, sightings, the log and the archive.

use std::sync::Arc;

use super::Memory;
use super::archive::Fact;
use super::journal::Change;
use super::shard::Kind;
use super::table::Entry;
use super::windows::Window;
use crate::dedup::{Claim, Time, WindowId};
use crate::rules::{Fingerprint, OldIdentified};

impl Memory {
    pub(super) fn bury_in_topic(&self, topic: &str, keys: &[Fingerprint], claim: Option<&Claim>, now: Time) {
        for window in self.by_topic.get(topic).map(|windows| windows.clone()).unwrap_or_default() {
            self.bury_in(&window, keys, claim.filter(|claim| claim.window == window.id), now);
        }
    }

    pub(super) fn bury_in(
        &self,
        window: &Arc<Window>,
        keys: &[Fingerprint],
        claim: Option<&Claim>,
        at: Time,
    ) {
        let _in_order = window.order.write();
        let terms = self.terms(window, at);
        let mut removed = Vec::new();
        self.table.each(keys, window.id.0, at, |_, spot| {
            removed.extend(spot.entry().filter(|old| old.kind != Kind::Buried && old.date >= terms.oldest));
            spot.clear();
            spot.put(Entry { kind: Kind::Buried, date: at }, terms.lane);
        });
        if let Some(claim) = claim {
            self.hold_graves(claim, window, keys, at);
        }
        self.journal.append(&Change::Buried { window: window.id, claim: claim.copied(), at }, keys);
        self.archive.append(terms.span, &Fact::Buried { window: window.id, date: at }, keys);
        let mut state = window.state.lock();
        removed.into_iter().for_each(|old| state.census.remove(old.date));
    }

    /// Dates written identities afresh. The caller holds the window's order.
    pub(super) fn extend(&self, window: &Window, identities: &[Fingerprint], at: Time) {
        if identities.is_empty() {
            return;
        }
        let entry = Entry { kind: Kind::Replicated, date: at };
        self.journal.append(&Change::Seen { window: window.id, at }, identities);
        let applied = self.merge(window, identities, |_| entry, at);
        let fact = Fact::Written { window: window.id, date: at, replicated: true };
        self.archive.append(self.terms(window, at).span, &fact, &applied.0);
    }

    /// Takes in records from the log, each with its date. An identity never overrides a tombstone's
    /// mark, and a tombstone removes what is dated no later than itself. Returns false if the
    /// window is closed.
    pub fn learn(&self, id: WindowId, records: &[(OldIdentified, Time)], now: Time) -> bool {
        let Some(window) = self.window_by_id(id) else { return false };
        let (mut identities, mut dates, mut keys, mut key_dates) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for &(identified, date) in records {
            match identified {
                OldIdentified::Identity(identity) if date <= now => {
                    identities.push(identity);
                    dates.push(date);
                }
                OldIdentified::Tombstone(key) => {
                    keys.push(key);
                    key_dates.push(date);
                }
                OldIdentified::Identity(_) | OldIdentified::Nothing => {}
            }
        }
        let (mut overruled, oldest) = (Vec::new(), self.terms(&window, now).oldest);
        self.table.each(&keys, id.0, now, |position, spot| {
            let outlives = |entry: Entry| {
                entry.kind != Kind::Buried && entry.date >= oldest && entry.date > key_dates[position]
            };
            if !spot.entry().is_some_and(outlives) {
                overruled.push(keys[position]);
            }
        });
        if !overruled.is_empty() {
            self.bury_in(&window, &overruled, None, now);
        }
        let _in_order = window.order.read();
        let entry = |position: usize| Entry { kind: Kind::Replicated, date: dates[position] };
        let (applied, dates) = self.merge(&window, &identities, entry, now);
        let terms = self.terms(&window, now);
        let newest = dates.iter().copied().max().unwrap_or(now);
        let ages = dates.iter().map(|date| newest.0 - date.0).collect();
        self.archive.append(terms.span, &Fact::Learnt { window: id, newest, ages }, &applied);
        !terms.closed
    }

    /// Takes in an archive entry. They come newest first, so the first word on a key stands.
    pub fn restore(&self, fact: &Fact, keys: &[Fingerprint], now: Time) {
        let (Fact::Written { window, .. } | Fact::Buried { window, .. } | Fact::Learnt { window, .. }) = fact;
        let Some(window) = self.window_by_id(*window) else { return };
        match *fact {
            Fact::Written { date, replicated, .. } => {
                let kind = if replicated { Kind::Replicated } else { Kind::Unreplicated };
                self.merge(&window, keys, |_| Entry { kind, date }, now);
            }
            Fact::Learnt { newest, ref ages, .. } => {
                let date = |position| ages.get(position).map_or(0, |&age| newest.0.saturating_sub(age));
                self.merge(
                    &window,
                    keys,
                    |position| Entry { kind: Kind::Replicated, date: Time(date(position)) },
                    now,
                );
            }
            Fact::Buried { date, .. } => {
                let terms = self.terms(&window, now);
                // The mark must outlast what it hides, whose date may be another clock's.
                let mark =
                    Entry { kind: Kind::Buried, date: if date >= terms.oldest { now } else { return } };
                let mut unmarked = false;
                self.table.each(keys, window.id.0, now, |_, spot| {
                    unmarked |= spot.entry().is_none() && !spot.put(mark, terms.lane);
                });
                if unmarked {
                    self.amend_window(&window, |saved| {
                        saved.valid_from = saved.valid_from.max(Time(date.0 + 1))
                    });
                }
            }
        }
    }

    /// Adds entries that no mark or better entry stands against. Returns those, and their dates.
    fn merge(
        &self,
        window: &Window,
        identities: &[Fingerprint],
        entry: impl Fn(usize) -> Entry,
        now: Time,
    ) -> (Vec<Fingerprint>, Vec<Time>) {
        let terms = self.terms(window, now);
        let (mut applied, mut dates) =
            (Vec::with_capacity(identities.len()), Vec::with_capacity(identities.len()));
        let mut replaced = Vec::new();
        self.table.each(identities, window.id.0, now, |position, spot| {
            let new = entry(position);
            let old = spot.entry().filter(|old| old.date >= terms.oldest);
            let worth =
                |entry: Entry| (entry.kind == Kind::Buried, entry.kind == Kind::Replicated, entry.date);
            let better = old.is_none_or(|old| worth(old) < worth(new));
            if better && (terms.oldest..=now).contains(&new.date) && spot.put(new, terms.lane) {
                replaced.extend(old.map(|old| old.date));
                applied.push(identities[position]);
                dates.push(new.date);
            }
        });
        let mut state = window.state.lock();
        for same in dates.chunk_by(|a, b| a == b) {
            state.census.add(same[0], same.len() as u64, now);
        }
        // Only now, as some of them have just been added.
        replaced.into_iter().for_each(|date| state.census.remove(date));
        (applied, dates)
    }
}
