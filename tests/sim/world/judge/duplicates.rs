//! What can be judged only once every claim has settled and been counted.

use std::time::Duration;

use kdedup::dedup::{Time, Unsure};
use kdedup::report::Report;
use kdedup::rules::Action;

use super::{Judge, Promise, Sent};
use crate::kafka::{Cluster, Entry, Fate, Place, TOPICS};
use crate::world::client::habits::Delivery;

/// The window's dates are rounded down to this.
const TICK: Duration = Duration::from_millis(10);

impl Judge {
    /// Returns how many duplicates have passed.
    pub fn conclude(&mut self, cluster: &Cluster, report: &Report) -> u64 {
        for send in 0..self.sends.len() {
            if self.sends[send].delivery.acks() == 0 && !self.disturbed {
                self.check_kept(send, cluster);
            }
        }
        let visible: Vec<_> = cluster.entries.iter().filter(|entry| entry.fate == Fate::Visible).collect();
        let aborted = |entry: &&&Entry| self.sends[entry.record.send].aborted && !self.is_torn(entry);
        if let Some(entry) = visible.iter().find(aborted) {
            self.broken(Promise::NoWeakerThanKafka, format!("{:?} is visible after its abort", entry.record));
        }
        (0..TOPICS.len()).map(|topic| self.check_duplicates(topic, &visible, cluster, report)).sum()
    }

    fn is_torn(&self, entry: &Entry) -> bool {
        let send = &self.sends[entry.record.send];
        self.sends.iter().any(|other| other.run == send.run && other.reckless)
    }

    fn check_duplicates(
        &mut self,
        topic: usize,
        visible: &[&Entry],
        cluster: &Cluster,
        report: &Report,
    ) -> u64 {
        let entries: Vec<_> = visible.iter().filter(|entry| entry.place.topic == topic).collect();
        // The entries that repeat an original. One that passes unsure is counted once, although it may
        // both be a duplicate and have one.
        let repeating = |repeats: &dyn Fn(&Entry, &Entry) -> bool| {
            let (mut originals, mut copies) = (Vec::<&Entry>::new(), Vec::new());
            for &&entry in &entries {
                match originals
                    .iter()
                    .any(|earlier| earlier.incarnation == entry.incarnation && repeats(earlier, entry))
                {
                    true => copies.push(entry.record),
                    false => originals.push(entry),
                }
            }
            copies
        };
        let duplicates = repeating(&|earlier, later| self.should_have_stopped(earlier, later));
        let retries = repeating(&|earlier, later| {
            let send = &self.sends[later.record.send];
            earlier.record.send == later.record.send
                && send.delivery.is_numbered()
                && !send.renumbered
                && !send.reckless
                && !cluster.unchecked.contains(&later.place)
        });
        let counts = report.topic(TOPICS[topic]);
        let unsure: u64 = Unsure::ALL.iter().map(|&reason| counts.unsure_count(reason)).sum();
        if duplicates.len() as u64 > unsure {
            note!(
                "unsure: {:?}",
                Unsure::ALL.iter().map(|&why| (why, counts.unsure_count(why))).collect::<Vec<_>>()
            );
            self.broken(
                Promise::OncePerWindow,
                format!("{duplicates:?} are duplicates, and {unsure} are counted"),
            );
        }
        let history = &self.topics[topic];
        let excused = self.may_start_over(Place { topic, partition: 0 });
        let counted = history.rules.iter().any(|rule| rule.1.is_none())
            || retries.len() as u64 <= counts.unsure_count(Unsure::UnknownProducer);
        let allowed = excused && counted;
        if !retries.is_empty() && !allowed {
            self.broken(Promise::NoWeakerThanKafka, format!("retries of {retries:?} are written twice"));
        }
        duplicates.len() as u64
    }

    /// Whether one rule and one window have seen both from their sending to their writing.
    fn should_have_stopped(&self, earlier: &Entry, later: &Entry) -> bool {
        let (a, b) = (&self.sends[earlier.record.send], &self.sends[later.record.send]);
        if !self.are_twins(a, b) || earlier.record.tagged || later.record.tagged {
            return false;
        }
        let (topic, from, to) =
            (&self.topics[a.place.topic], a.first_sent.min(b.first_sent), later.appended_at);
        let &(since, action, window) = topic.rules.iter().rfind(|rule| rule.0 <= to).unwrap();
        let between = |at: &Time| (from..=to).contains(at);
        let buried = self.sends.iter().any(|other| {
            (other.place.topic, other.record.key, other.record.value) == (a.place.topic, a.record.key, None)
                && other.first_sent <= to
                && other.delivered_at.is_none_or(|at| at >= from || other.attempts > 1)
        });
        // A commit goes ahead without the store, and a later abort then lets its identities go.
        let commit_missed = |send: &Sent| {
            send.delivery == Delivery::Transactional
                && self.store_failed.iter().any(|&at| at >= send.first_sent)
        };
        matches!(action, Some(Action::Drop | Action::Tag))
            && since < from
            && to + TICK < from + window
            && !topic.forgotten.iter().any(between)
            && !topic.lapses.iter().any(|lapse| lapse.start <= to && from <= lapse.end + TICK)
            && !buried
            && !commit_missed(a)
            && !commit_missed(b)
            && ![earlier, later]
                .iter()
                .any(|entry| self.sends[entry.record.send].delivered_at.is_none() && self.is_torn(entry))
    }
}
