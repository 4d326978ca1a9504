//! One producer's changes to one table, sent at least once, as a connector with a checkpoint does.

use fastrand::Rng;

use super::history::{Body, Event};
use super::rules::Match;

const TOMBSTONE_PERCENT: u32 = 10;
/// Under `latest`, a key's values are drawn from this many.
const VALUES: u32 = 3;

pub struct Changelog {
    matching: Match,
    events: Vec<Event>,
    /// How many events each key has had.
    versions: Vec<u32>,
    /// The next event to send. Below `sent`, this is a replay.
    next: usize,
    sent: usize,
    /// Every event below this has been acknowledged.
    checkpoint: usize,
}

impl Changelog {
    pub fn new(matching: Match) -> Self {
        Self { matching, events: vec![], versions: vec![], next: 0, sent: 0, checkpoint: 0 }
    }

    /// Keys count from zero.
    pub fn next(&mut self, rng: &mut Rng) -> Event {
        if self.next == self.sent && rng.u32(0..25) == 0 {
            self.rewind(rng);
        } else if self.next < self.sent && rng.u32(0..100) == 0 {
            // The replay is cut short: it is given up, or another begins.
            self.next = self.sent;
            if rng.bool() {
                self.rewind(rng);
            }
        }
        if self.next == self.events.len() {
            let event = self.change(rng);
            self.events.push(event);
        }
        self.next += 1;
        self.sent = self.sent.max(self.next);
        self.events[self.next - 1]
    }

    /// After a failure or an abort, all that is not known to be written is sent again.
    pub fn end_round(&mut self, acknowledged: bool) {
        if acknowledged {
            self.checkpoint = self.sent;
        } else {
            self.sent = self.checkpoint;
            self.next = self.next.min(self.checkpoint);
        }
    }

    /// The longer replays begin before a fault, before a short window, or before what memory holds.
    fn rewind(&mut self, rng: &mut Rng) {
        let reach = match rng.u32(0..100) {
            0..60 => 10,
            60..90 => 60,
            90..98 => 400,
            _ => usize::MAX,
        };
        self.next = rng.usize(self.sent.saturating_sub(reach)..=self.sent);
    }

    fn change(&mut self, rng: &mut Rng) -> Event {
        let keys = self.versions.len();
        let key = match rng.u32(0..100) {
            0..70 if keys > 0 => rng.usize(keys.saturating_sub(4)..keys),
            70..75 if keys > 0 => rng.usize(0..keys),
            _ => {
                self.versions.push(0);
                keys
            }
        };
        let body = match rng.u32(0..100) {
            TOMBSTONE_PERCENT.. => Body::Value,
            _ if rng.bool() => Body::Tombstone,
            _ => Body::TombstoneWithHeader,
        };
        self.versions[key] += 1;
        let version = match (self.matching, body) {
            (Match::Any, _) => self.versions[key],
            (Match::Latest, Body::Value) => rng.u32(0..VALUES),
            (Match::Latest, _) => VALUES,
        };
        Event { key: key as u32, version, body }
    }
}
