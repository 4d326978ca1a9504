//! Once per window: each duplicate in the log has a count of its own, for a reason that fits it.

use kdedup::dedup::{Time, Unsure};
use kdedup::rules::Action;

use super::counters::Increment;
use super::history::TICK;
use super::model::Terms;
use super::tables::consumed;
use super::{DOUBT_LASTS, Excuse, Judge, NOTICED_WITHIN, Promise, STRAYS_EXPECTED_FOR, Sent};
use crate::kafka::partition::BATCHES_REMEMBERED;
use crate::kafka::{Cluster, Entry};
use crate::world::START;
use crate::world::client::habits::Delivery;

impl Judge {
    /// Returns how many duplicates have passed.
    pub(super) fn check_duplicates(&mut self, cluster: &Cluster) -> u64 {
        // A record that passes unsure is counted once, although it may both be a duplicate and have
        // one. So only originals are held against later records.
        let (mut originals, mut duplicates) = (Vec::new(), Vec::new());
        for (_, later) in consumed(cluster) {
            let repeated =
                |earlier: &&Entry| Some((self.send_of(earlier), self.should_have_stopped(earlier, later)?));
            let Some((original, terms)) = originals.iter().rev().find_map(repeated) else {
                originals.push(later);
                continue;
            };
            let increments = self.counters.increments.iter().enumerate();
            let fit = increments.filter(|(_, count)| self.fits(count, original, later, terms));
            let fit: Vec<_> = fit.map(|(at, _)| at).collect();
            let counts = || fit.iter().map(|&at| &self.counters.increments[at]);
            note!(
                "{:?} may pass as {:?}",
                later.record,
                Vec::from_iter(counts().map(|it| (it.reason, it.at.since(START))))
            );
            let excuse = self.excuse_duplicate(original).or(self.excuse_duplicate(self.send_of(later)));
            duplicates.push(((original.event.record, later.record, excuse), fit));
        }
        // Counts go to the first that they fit, so one that needs none must not take another's.
        duplicates.sort_by_key(|((_, _, excuse), _)| excuse.is_some());
        let (duplicates, fitting): (Vec<_>, Vec<_>) = duplicates.into_iter().unzip();
        for (original, copy, excuse) in self.counters.unmatched(&fitting).into_iter().map(|at| duplicates[at])
        {
            self.broken_unless(
                excuse,
                Promise::OncePerWindow,
                format!("{copy:?} repeats {original:?} uncounted"),
            );
        }
        duplicates.len() as u64
    }

    /// The terms of the window, if the two are twins and it has seen both from their sending to their writing.
    pub(super) fn twins_in_one_window(&self, earlier: &Entry, later: &Entry) -> Option<&Terms> {
        let (a, b) = (self.send_of(earlier), self.send_of(later));
        let from = a.first_sent.min(b.first_sent).time;
        // Without the log's ends, the first round after a `forget` cannot tell what was forgotten.
        let mut blind = self.topics[later.place.topic].forgotten_blind.iter();
        if a.bypass.is_some() && blind.any(|&at| !a.follows_a_round_since(at)) {
            return None;
        }
        let until = b.read_at().unwrap_or(later.appended_at);
        let terms = self.topics[later.place.topic].window_over(from, until)?;
        (terms.are_twins(&a.event, &b.event)
            && until + TICK < a.dated_from() + terms.window
            && earlier.incarnation == later.incarnation)
            .then_some(terms)
    }

    fn should_have_stopped(&self, earlier: &Entry, later: &Entry) -> Option<&Terms> {
        let copy = self.send_of(later);
        if copy.bypass.is_some() || !self.send_of(earlier).is_learnt_at(copy.first_sent.time) {
            return None;
        }
        let terms = self.twins_in_one_window(earlier, later)?;
        let follows_a_change =
            terms.only_last_counts() && self.key_changed(self.send_of(earlier), later, terms);
        (!follows_a_change).then_some(terms)
    }

    /// Whether another record of the key may have come between the two. The proxy must reckon with
    /// one that was sent, whatever became of it, and with any in a batch that it cannot read.
    fn key_changed(&self, original: &Sent, later: &Entry, terms: &Terms) -> bool {
        let copy = self.send_of(later);
        let from = original.first_sent.min(copy.first_sent).time;
        self.sends.iter().any(|other| {
            // Read in an open transaction, it is the key's last record and yet no twin.
            let may_abort = other.bypass.is_some() && other.delivery == Delivery::Transactional;
            let changes_it = terms.same_key(&other.event, &copy.event)
                && (may_abort || !terms.are_twins(&other.event, &copy.event));
            (changes_it || (other.may_be_unreadable && other.event.place == later.place))
                && other.first_sent.time <= later.appended_at
                && other.settled_by() >= from
        })
    }

    /// Whether the count can be this duplicate's: it came while the record or a twin was under way,
    /// and what its reason names did happen to that one.
    fn fits(&self, count: &Increment, original: &Sent, later: &Entry, terms: &Terms) -> bool {
        let (copy, at) = (self.send_of(later), count.at);
        let from = original.first_sent.min(copy.first_sent).time;
        let under_way = |send: &Sent| (send.first_sent.time..=send.settled_by()).contains(&at);
        let twins = || {
            self.sends.iter().filter(|twin| {
                terms.are_twins(&twin.event, &copy.event) && twin.first_sent.time <= later.appended_at
            })
        };
        let struck = |cause: &dyn Fn(&Sent) -> bool| twins().any(|twin| under_way(twin) && cause(twin));
        let store_failed =
            |from, to| self.store_failed.iter().any(|at| (from..=to + NOTICED_WITHIN).contains(at));
        let store_refused = |send: &Sent| {
            self.store_refused.iter().any(|at| (send.first_sent.time..=send.settled_by()).contains(at))
        };
        let lost_ledger =
            |twin: &Sent, batches| twin.delivery.is_numbered() && self.ledger_lost_within(batches, twin, at);
        // A twin under another key has no place among this key's records, so any floor stands against it.
        let may_meet_a_floor = |copy: &Sent, original: &Sent| {
            let has_its_key = |other: &Sent| {
                other.event.record.send != copy.event.record.send
                    && terms.same_key(&other.event, &copy.event)
                    && other.first_sent.time <= at
            };
            !terms.same_key(&original.event, &copy.event)
                && (self.sends.iter().any(has_its_key) || self.recoveries.iter().any(|&(_, lossy)| lossy))
        };
        if count.topic != later.place.topic || at < from {
            return false;
        }
        match count.reason {
            // No simulated value has a schema, and all replicas get new rules at once.
            Unsure::Braked
            | Unsure::RegistryAway
            | Unsure::UnknownSchema
            | Unsure::UnusableSchema
            | Unsure::SchemaMismatch => false,
            Unsure::Evicted => self.may_evict && at <= later.appended_at + NOTICED_WITHIN,
            Unsure::BelowFloor => {
                let is_other_twin = |a: &Sent, b: &Sent| {
                    a.event.record.send != b.event.record.send && terms.are_twins(&a.event, &b.event)
                };
                // Under `any`, only a record that is not shown new can set its key back.
                let sets_back = |other: &Sent| {
                    !(other.shares_lane(copy)
                        && other.event.record.send >= copy.event.record.send
                        && copy.attempts == 1)
                        && terms.same_key(&other.event, &copy.event)
                        && other.first_sent.time <= at
                        && other.settled_by() >= from
                        && (terms.identity_of(&other.event).is_none()
                            || self.sends.iter().any(|twin| {
                                is_other_twin(twin, other)
                                    && (twin.event.record.send < other.event.record.send
                                        || twin.run != other.run)
                                    && twin.first_sent.time <= other.settled_by()
                            }))
                };
                let changed = || !terms.only_last_counts() && self.sends.iter().any(sets_back);
                let is_behind =
                    || self.behind.iter().any(|&behind| behind <= at && at <= behind + NOTICED_WITHIN);
                // Of two copies that race, the one that is counted may land first.
                let raced = || under_way(original) && may_meet_a_floor(original, copy);
                under_way(copy)
                    && (changed()
                        || raced()
                        || is_behind()
                        || may_meet_a_floor(copy, original)
                        || self.key_in_doubt(copy, terms, from, at))
            }
            Unsure::InDoubt => {
                let unanswered = |twin: &Sent| !twin.went_smoothly() && (self.disturbed || twin.attempts > 1);
                struck(&|twin| unanswered(twin) || lost_ledger(twin, 1))
                    || twins().any(|twin| store_failed(twin.first_sent.time, twin.settled_by()))
                    || (under_way(copy)
                        && (may_meet_a_floor(copy, original) || self.key_in_doubt(copy, terms, from, at)))
            }
            Unsure::OpenTransaction => struck(&|twin| {
                let transaction = |send: &Sent| (send.run, send.delivered_at.or(send.aborted_at));
                let is_open = |open: &Sent| match open.delivery {
                    Delivery::Transactional if open.settled_by() >= twin.first_sent.time => {
                        transaction(open) != transaction(twin)
                            || !open.went_smoothly()
                            || lost_ledger(open, 1)
                    }
                    Delivery::Transactional => {
                        store_failed(open.first_sent.time, open.settled_by())
                            || self.is_claimed_again(open, at)
                            || open.end_missed
                            // A replica may die between noting a commit and ending its claims.
                            || self.kills.iter().any(|at| (open.last_sent..=open.settled_by()).contains(at))
                            || (!open.has_ended() && lost_ledger(open, 1))
                    }
                    _ => false,
                };
                twins().filter(|open| open.first_sent.time <= at).any(is_open)
            }),
            Unsure::TwinInFlight => {
                self.disturbed && struck(&|twin| twin.delivery.acks() != -1 || lost_ledger(twin, 1))
            }
            Unsure::UnderReplicated => self.disturbed && struck(&|twin| twin.delivery.acks() != -1),
            Unsure::Unverified => struck(&|twin| {
                (self.disturbed && twin.delivery.acks() == 0)
                    || self.denials.iter().any(|denial| denial.0 == twin.client)
            }),
            Unsure::Unreadable => struck(&|twin| twin.may_be_unreadable),
            Unsure::UnknownProducer => struck(&|twin| {
                // Where nothing is dropped the proxy only follows the sequences. It then stays unsure
                // of a producer that it has once lost, and loses its place when a batch fails or goes unrecorded.
                let rules = &self.topics[count.topic];
                let followed =
                    rules.in_force(twin.first_sent.time, at).any(|rule| rule.1 != Some(Action::Drop));
                let since = self.untroubled_at(twin, BATCHES_REMEMBERED + 1);
                let failed = |other: &Sent| {
                    other.shares_lane(twin)
                        && (!other.went_smoothly() || store_refused(other))
                        && other.settled_by() >= since
                };
                twin.reused
                    || lost_ledger(twin, if followed { usize::MAX } else { BATCHES_REMEMBERED + 1 })
                    || (followed && twin.delivery.is_numbered() && self.sends.iter().any(failed))
            }),
            // After a save whose answer was lost, the proxy's own second try is a retry too.
            Unsure::Retried => {
                struck(&|twin| twin.attempts > 1 || twin.reused || store_failed(twin.first_sent.time, at))
            }
            Unsure::Warming => struck(&|_| self.reads_log || self.kills.iter().any(|&killed| killed <= at)),
            Unsure::StoreAway => struck(&|twin| {
                let span = twin.first_sent.time - NOTICED_WITHIN..=at;
                store_failed(twin.first_sent.time, at)
                    || store_refused(twin)
                    || self.disk_failed_during(twin)
                    || self.replica_silent.iter().any(|at| span.contains(at))
            }),
        }
    }

    /// Whether the proxy cannot tell where some record of the key is, or whether it is in the log at
    /// all, so that it may follow a twin that was sent at `from`.
    fn key_in_doubt(&self, copy: &Sent, terms: &Terms, from: Time, now: Time) -> bool {
        let topic = &self.topics[copy.event.place.topic];
        let may_warm = self.reads_log || !self.kills.is_empty();
        let troubled = |send: &Sent| {
            let (sent, settled) = (send.first_sent.time, send.settled_by());
            send.aborted_at.is_some()
                || send.attempts > 1
                || send.may_be_unreadable
                || self.may_be_read_as_a_copy(send)
                || self.disk_failed_during(send)
                // The log reader may have come upon it before its acknowledgement.
                || (may_warm && self.counters.moved(send.event.place.topic, Unsure::Warming, sent..=settled))
                || (self.disturbed && (!send.went_smoothly() || send.delivery.acks() != -1))
                || (send.delivery.is_numbered() && self.ledger_lost_within(BATCHES_REMEMBERED + 1, send, now))
                || self.store_failed.iter().any(|at| (sent..=settled + NOTICED_WITHIN).contains(at))
                || self.replica_silent.iter().any(|at| (sent - NOTICED_WITHIN..=settled).contains(at))
                || topic.in_force(sent, settled).any(|rule| rule.1 != Some(Action::Drop))
        };
        let raced = |send: &Sent| {
            self.sends.iter().any(|twin| {
                terms.are_twins(&twin.event, &send.event)
                    && twin.first_sent.time <= send.settled_by()
                    && send.first_sent.time <= twin.settled_by()
                    && (troubled(twin) || (twin.delivery == Delivery::Transactional && twin.run != send.run))
            })
        };
        // Its window was replaced while it was under way, so all keys are in doubt.
        let outlived_its_window = |other: &Sent| {
            let under_way = other.first_sent.time..=self.claimed_until(other);
            other.event.place.topic == copy.event.place.topic
                && *under_way.end() + TICK >= from
                && topic.replacements().any(|at| at <= now && under_way.contains(&at))
        };
        let of_its_key = |other: &&Sent| terms.same_key(&other.event, &copy.event);
        self.sends.iter().any(outlived_its_window)
            || self.sends.iter().filter(of_its_key).any(|other| self.is_claimed_again(other, now))
            || self.sends.iter().any(|other| {
                let unread = other.may_be_unreadable && other.event.place == copy.event.place;
                // One that has bypassed the proxy raises its floor only when it is read.
                let raised_at = self.claimed_until(other).max(other.read_at().unwrap_or_default());
                (unread || terms.same_key(&other.event, &copy.event))
                    && other.first_sent.time <= now
                    && raised_at + STRAYS_EXPECTED_FOR >= from
                    && (troubled(other) || raced(other))
            })
    }

    fn disk_failed_during(&self, send: &Sent) -> bool {
        self.disk_failed
            .iter()
            .any(|at| (send.first_sent.time..=send.settled_by() + NOTICED_WITHIN).contains(at))
    }

    /// A claim that the store has failed to end lasts until its lease runs out.
    fn claimed_until(&self, send: &Sent) -> Time {
        let span = send.first_sent.time..=send.settled_by() + NOTICED_WITHIN;
        let is_stuck = send.went_smoothly() && self.store_failed.iter().any(|at| span.contains(at));
        if is_stuck { send.settled_by() + DOUBT_LASTS } else { send.settled_by() }
    }

    /// Whether a restart has lately brought the record's claim back, in doubt: it was open, or its end was lost.
    fn is_claimed_again(&self, send: &Sent, now: Time) -> bool {
        let span = send.first_sent.time.max(now - DOUBT_LASTS)..=now;
        self.recoveries.iter().any(|(at, lossy)| span.contains(at) && (*lossy || !send.went_smoothly()))
    }

    pub(super) fn excuse_duplicate(&self, twin: &Sent) -> Option<Excuse> {
        Excuse::StrayEndTxn
            .when(twin.torn)
            .or(Excuse::CommitMissed.when(self.commit_was_missed(twin)))
            .or(Excuse::TopicUnnoticed.when(self.came_before_its_window(twin)))
    }
}
