//! Changes to a window that no claim brings about: sightings, the log and the archive.

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;

use super::Memory;
use super::disk::OnDisk;
use super::marks::Floors;
use super::slot::Kind;
use super::spot::Entry;
use super::windows::Open;
use crate::dedup::{Known, Time};
use crate::rules::Fingerprint;
use crate::store::format::directory::{Change, Fact};

impl Memory {
    /// Saves a change that has been made. The caller holds the window's order.
    pub(super) fn record(&self, open: &Open, fact: &Fact, fingerprints: &[Fingerprint]) {
        if !fingerprints.is_empty() {
            self.journal.append(&Change::Fact(Cow::Borrowed(fact)), fingerprints);
            let span = open.state.lock().window.rule.window;
            self.archive.append(span, fact, fingerprints);
        }
    }

    /// Gives `entry` to each identity whose present one `admits` it.
    pub(super) fn enter_where(
        &self,
        open: &Open,
        identities: (&[Fingerprint], &OnDisk<Entry>),
        entry: Entry,
        admits: impl Fn(Option<Entry>) -> bool,
    ) {
        let _in_order = open.order.read();
        let merged = self.merge(open, identities, |_, old| admits(old).then_some(entry), entry.date);
        let fact = Fact::Written { window: open.id, date: entry.date, replicated: entry.is_replicated() };
        self.record(open, &fact, &merged.identities);
    }

    /// It looks on disk first, since in a merge of slices a later unproven entry replaces an earlier proven one.
    pub(super) async fn enter_unproven(&self, open: &Open, identities: &[Fingerprint], now: Time) {
        let entry = Entry::written(false, now);
        let enter = |on_disk: &OnDisk<_>| self.enter_where(open, (identities, on_disk), entry, |_| true);
        self.with_identities((open, identities), now, enter).await;
    }

    /// Only replicated entries are dated afresh. A twin may also have been a claim, which can yet fail.
    pub(super) async fn date_afresh(&self, open: &Open, identities: &[Fingerprint], now: Time) {
        let entry = Entry::written(true, now);
        let is_replicated = |old: Option<Entry>| old.is_some_and(|old| old.is_replicated());
        let enter = |on_disk: &OnDisk<_>| self.enter_where(open, (identities, on_disk), entry, is_replicated);
        self.with_identities((open, identities), now, enter).await;
    }

    /// What is learnt from the log goes to the archive alone. If that is lost, the log is read again.
    pub(super) fn learn_in(
        &self,
        open: &Open,
        identities: (&[Fingerprint], &OnDisk<Entry>),
        dates: &[Time],
        replicated: bool,
        now: Time,
    ) -> Vec<Known> {
        let _in_order = open.order.read();
        let merged = self.merge(
            open,
            identities,
            |position, _| Some(Entry::written(replicated, dates[position])),
            now,
        );
        self.count_evicted(open, if replicated { merged.left_out } else { 0 });
        let (window, newest) = (open.id, merged.dates.iter().copied().max().unwrap_or(now));
        let fact = match replicated {
            true => Fact::Learnt {
                window,
                newest,
                ages: merged.dates.iter().map(|date| newest.0 - date.0).collect(),
            },
            false => Fact::Written { window, date: newest, replicated },
        };
        self.archive.append(self.terms(open, now).span, &fact, &merged.identities);
        let known = merged.known.into_iter().map(|(known, claims)| {
            let claims =
                claims.into_iter().map(|short| self.claim_by_short(short).map_or(now, |claim| claim.made_at));
            Known { claimed_at: claims.max(), ..known }
        });
        known.collect()
    }

    /// Takes in an entry of the archive, or of the journal. Only a removal in format 1 depends on
    /// their order: the archive comes newest first, so it hides what comes after it.
    pub fn restore(&self, fact: &Fact, fingerprints: &[Fingerprint], now: Time) {
        let Some(open) = self.window_by_id(fact.about().0) else { return };
        let terms = self.terms(&open, now);
        match *fact {
            Fact::Written { date, replicated, .. } => {
                self.merge(
                    &open,
                    (fingerprints, &OnDisk::NOTHING),
                    |_, _| Some(Entry::written(replicated, date)),
                    now,
                );
            }
            Fact::Learnt { newest, ref ages, .. } => {
                let date = |position| ages.get(position).map_or(0, |&age| newest.0.saturating_sub(age));
                self.merge(
                    &open,
                    (fingerprints, &OnDisk::NOTHING),
                    |position, _| Some(Entry::written(true, Time(date(position)))),
                    now,
                );
            }
            Fact::Marked { ref marks, .. } => {
                for (&at, &mark) in
                    fingerprints.iter().zip(marks).filter(|(_, mark)| mark.date() >= terms.oldest)
                {
                    let floors = open.floors.get_or_init(|| Floors::new(self.spread_seed));
                    floors.expect_floors();
                    floors.merge(at, mark.into());
                    self.marks_held.fetch_add(1, Relaxed);
                }
            }
            Fact::Erased { date, .. } if date >= terms.oldest => {
                // It must outlast what it hides, whose date may be another clock's.
                let (erased, mut had_room) = (Entry { kind: Kind::Erased, date: now }, true);
                self.table.each(fingerprints, open.id.0, now, |_, spot| {
                    had_room &= spot.entry().is_some_and(|newer| newer.kind != Kind::Unreplicated)
                        || spot.put(erased, terms.expiry_class);
                });
                if !had_room {
                    self.amend_window(&open, |window| window.floor = window.floor.max(Time(date.0 + 1)));
                }
            }
            Fact::Erased { .. } => {}
        }
    }

    /// Replays a tombstone of format 1, which removed its identity and every claim on it.
    pub(super) fn erase(&self, open: &Open, identities: &[Fingerprint], date: Time) {
        let (terms, mut removed) = (self.terms(open, date), Vec::new());
        self.table.each(identities, open.id.0, date, |_, spot| {
            removed.extend(spot.entry().filter(|old| old.kind != Kind::Erased && old.date >= terms.oldest));
            spot.clear();
            spot.put(Entry { kind: Kind::Erased, date }, terms.expiry_class);
        });
        self.archive.append(terms.span, &Fact::Erased { window: open.id, date }, identities);
        removed.into_iter().for_each(|old| open.state.lock().census.remove(old.date));
    }

    /// Adds the entries that no better one stands against. `entry` is given a position and the entry so far.
    fn merge(
        &self,
        open: &Open,
        (identities, on_disk): (&[Fingerprint], &OnDisk<Entry>),
        entry: impl Fn(usize, Option<Entry>) -> Option<Entry>,
        now: Time,
    ) -> Merged {
        let (terms, mut merged, mut replaced) = (self.terms(open, now), Merged::default(), Vec::new());
        merged.identities.reserve(identities.len());
        merged.dates.reserve(identities.len());
        let window_start = open.state.lock().window.oldest(now);
        self.table.each(identities, open.id.0, now, |position, spot| {
            let old = on_disk.best(position, spot.entry(), terms.oldest);
            let Some(new) = entry(position, old) else { return };
            let claims: Vec<_> = spot.claims().collect();
            let may_be_written = old.is_some() || on_disk.is_unreadable(position);
            if may_be_written || !claims.is_empty() {
                let (written, replicated) = (may_be_written, old.is_some_and(|old| old.is_replicated()));
                merged.known.push((
                    Known { position: position as u32, written, replicated, claimed_at: None },
                    claims,
                ));
            }
            let worth =
                |entry: Entry| (entry.kind == Kind::Erased, entry.kind == Kind::Replicated, entry.date);
            let better = old.is_none_or(|old| worth(old) < worth(new));
            if !better || !(window_start..=now).contains(&new.date) {
                return;
            }
            if new.date < terms.oldest || !spot.put(new, terms.expiry_class) {
                merged.left_out += 1;
            } else {
                replaced.extend(old.map(|old| old.date));
                merged.identities.push(identities[position]);
                merged.dates.push(new.date);
            }
        });
        let mut state = open.state.lock();
        for same in merged.dates.chunk_by(|a, b| a == b) {
            state.census.add(same[0], same.len() as u64, now);
        }
        // Only now, as some of them have just been added.
        replaced.into_iter().for_each(|date| state.census.remove(date));
        merged
    }
}

#[derive(Default)]
struct Merged {
    /// Those that were added, and their dates.
    identities: Vec<Fingerprint>,
    dates: Vec<Time>,
    /// How many the memory limit had no room for.
    left_out: u64,
    /// Those that had an entry or claims, each with the claims' short ids.
    known: Vec<(Known, Vec<u32>)>,
}
