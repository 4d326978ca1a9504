//! Hands a window the records of one partition in the order of the log, and raises the floors that
//! the write path would have raised for them.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::dating::Dating;
use super::{Seen, Sifted};
use crate::dedup::floor::{Marking, Place, WRITE_MAY_LINGER, partition_key};
use crate::dedup::{Claim, Known, Probe, StoreError, Time, Window, Windows};
use crate::rules::{Action, Rule};

/// So that no request waits long behind the store's work on them.
const RECORDS_A_CALL: usize = 4096;

#[derive(Clone, Copy)]
pub struct Absorber<'a, S> {
    pub store: &'a S,
    pub window: &'a Window,
    pub partition: i32,
    /// `None` if no identity is to be learnt, and only floors count.
    pub dating: Option<Dating>,
    pub copies: Copies,
    /// No record before the next page is dated later than this.
    pub latest: Time,
    /// How many records so far had their identity held by a claim, and so are most likely the proxy's own.
    pub claimed: u64,
}

/// Which records are second copies if the window knows them already. Of the others it has seen the record itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    None,
    /// Those from this offset on, which a backfill reads.
    From(i64),
    /// All: they bypassed the proxy, which is dropping meanwhile.
    Bypassed,
}

impl Seen {
    /// Consumers skip a tagged duplicate, so it is not its key's last record while the rule tags.
    pub fn is_skipped(&self, rule: &Rule) -> bool {
        self.is_tagged && rule.action == Action::Tag && self.record.identity.is_some()
    }

    /// One that may yet be aborted raises its floor all the same, but is no twin there.
    pub fn marking(&self, partition: i32, date: Option<Time>, raises: bool, now: Time) -> Option<Marking> {
        let date = date.filter(|_| self.committed).unwrap_or_default();
        let place = Place { partition: Some(partition), offset: self.offset, date };
        let mut marking =
            Marking::placed(&self.record, place, raises, now).filter(|_| raises || self.committed)?;
        marking.mark.identity.take_if(|_| !self.committed);
        Some(marking)
    }
}

impl<S: Windows> Absorber<'_, S> {
    /// Returns how many records were too old to be learnt, or of no known age.
    pub async fn take(&mut self, page: &Sifted, now: Time) -> Result<u64, StoreError> {
        let mut older_than_window = 0;
        for records in page.records.chunks(RECORDS_A_CALL) {
            older_than_window += self.take_records(records, now).await?;
        }
        if page.unreadable.is_some() {
            let all_keys = Marking::unplaced(partition_key(self.partition), self.latest);
            self.store.mark(self.window.id, &[all_keys], now).await?;
        }
        Ok(older_than_window)
    }

    async fn take_records(&mut self, records: &[Seen], now: Time) -> Result<u64, StoreError> {
        let (window, partition) = (self.window, self.partition);
        let latest = window.believed_from().map_or(now, |from| from - Duration::from_millis(1));
        let date = |seen: &Seen| {
            let dating = self.dating?;
            // Its timestamp does not show that a record was written after its identity was forgotten.
            let forgotten_at = seen.record.identity.and_then(|identity| window.forgotten_ids.at(identity));
            let forgotten_at = forgotten_at.filter(|&at| dating.not_before <= Some(at));
            Some(dating.date(seen.timestamp)?.min(latest).min(forgotten_at.unwrap_or(latest)))
        };
        let dates: Vec<_> = records.iter().map(date).collect();
        self.latest = dates.iter().flatten().copied().fold(self.latest, Time::max);

        let mut raises: Vec<_> =
            records.iter().map(|seen| seen.record.always_raises_floor(window.rule.matching)).collect();
        let (mut markings, mut older_than_window, mut put_off) = (Vec::new(), 0, Vec::new());
        let is_skipped = |seen: &Seen| seen.is_skipped(&window.rule);
        // Drops go on meanwhile, so no record may justify one before the floors after it have risen.
        let floors_first =
            self.copies == Copies::Bypassed && records.iter().any(|seen| seen.record.key.is_some());
        for committed in [true, false] {
            let (mut indexes, mut dated) = (Vec::new(), Vec::new());
            for (index, seen) in records.iter().enumerate().filter(|(_, seen)| seen.committed == committed) {
                // One without a date is not kept, but may still be a second copy.
                if let Some(identity) = seen.record.identity {
                    older_than_window += u64::from(dates[index] < Some(window.oldest(now)));
                    indexes.push(index);
                    dated.push((identity, dates[index].unwrap_or_default()));
                }
            }
            if dated.is_empty() {
                continue;
            }
            let known = self.store.learn(window.id, &dated, committed && !floors_first, now).await?;
            if floors_first {
                markings.extend(self.void_unproven_places((records, &indexes), &known, now).await?);
            }
            if committed && floors_first {
                put_off = dated;
            }
            self.claimed +=
                known.iter().filter(|known| known.claimed_at.is_some() && !known.written).count() as u64;
            let known = known.into_iter().map(|known| (indexes[known.position as usize], known));
            let mut suspects: Vec<_> = known
                .filter(|&(index, _)| {
                    !raises[index] && self.may_repeat(&records[index]) && !is_skipped(&records[index])
                })
                .collect();
            if self.copies == Copies::Bypassed {
                let own = self.unanswered(records, &suspects, now).await?;
                suspects.retain(|(index, _)| !own.contains(index));
            }
            self.find_copies(records, &suspects, (&mut raises, &mut markings), now).await?;
        }
        // Committed records were learnt first, so the store took one that follows an open copy for the first.
        let mut open = HashSet::default();
        for (seen, raises) in records.iter().zip(&mut raises) {
            let Some(identity) = seen.record.identity else { continue };
            if seen.committed {
                *raises |= open.contains(&identity) && self.may_repeat(seen) && !is_skipped(seen);
            } else {
                open.insert(identity);
            }
        }
        let terms = (window.rule.matching, window.rule.window);
        let unidentified = |(seen, date): (&Seen, &Option<Time>)| {
            Marking::unidentified(&seen.record, terms, date.unwrap_or(self.latest))
        };
        markings.extend(records.iter().zip(&dates).filter_map(unidentified));
        let repeat = |(key, identity)| Marking::repeat(key, identity, Action::Tag, now);
        let repeats = records.iter().filter(|seen| is_skipped(seen) && !seen.record.is_only_its_key());
        markings.extend(repeats.filter_map(|seen| seen.record.key_and_identity()).map(repeat));
        if raises.contains(&true) || !markings.is_empty() || self.store.may_have_floors(window.id) {
            let placed = (0..records.len())
                .filter(|&at| !is_skipped(&records[at]))
                .filter_map(|at| records[at].marking(partition, dates[at], raises[at], now));
            markings.extend(placed);
            self.store.mark(window.id, &markings, now).await?;
        }
        if !put_off.is_empty() {
            self.store.learn(window.id, &put_off, true, now).await?;
        }
        Ok(older_than_window)
    }

    /// A record that was taken for new in a transaction has a place whether or not it commits. That must not
    /// lift a twin that is learnt only now above the key's floor. `known` has positions in `indexes`.
    async fn void_unproven_places(
        &self,
        (records, indexes): (&[Seen], &[usize]),
        known: &[Known],
        now: Time,
    ) -> Result<Vec<Marking>, StoreError> {
        let raises = |seen: &&Seen| seen.record.always_raises_floor(self.window.rule.matching);
        let raised: HashSet<_> = records.iter().filter(raises).filter_map(|seen| seen.record.key).collect();
        if raised.is_empty() && !self.store.may_have_floors(self.window.id) {
            return Ok(Vec::new());
        }
        let known: HashMap<_, _> = known.iter().map(|known| (known.position, known)).collect();
        let unwritten = (0..).zip(indexes).filter_map(|(position, &index)| {
            let (seen, known) = (&records[index], known.get(&position));
            let is_first_twin = !raises(&seen) && !known.is_some_and(|known| known.replicated);
            let pair = seen.record.key_and_identity().filter(|_| is_first_twin)?;
            Some((pair, (seen.offset, known.is_some_and(|known| known.claimed_at.is_some()))))
        });
        let (pairs, found): (Vec<_>, Vec<_>) = unwritten.unzip();
        if pairs.is_empty() {
            return Ok(Vec::new());
        }
        let states = self.store.key_states(self.window.id, &pairs, now).await?;
        let mut markings = Vec::new();
        for (((key, _), (offset, is_claimed)), state) in pairs.into_iter().zip(found).zip(states) {
            let own = Place { partition: Some(self.partition), offset, date: now };
            let gets_floor = state.floor.is_some() || !state.holders.is_empty() || raised.contains(&key);
            // A batch that is in flight has yet to get its place.
            let place = state.place.and_then(|mark| mark.place);
            if gets_floor && place.map_or(is_claimed, |place| !place.is(&own)) {
                markings.push(Marking::unplaced(key, now));
            }
        }
        Ok(markings)
    }

    fn may_repeat(&self, seen: &Seen) -> bool {
        let is_unseen = match self.copies {
            Copies::None => false,
            Copies::From(offset) => seen.offset >= offset,
            Copies::Bypassed => true,
        };
        is_unseen && seen.record.key.is_some() && !seen.record.is_only_its_key()
    }

    /// The indexes of those that are the proxy's own writes, read before their answers. Their producer id and epoch
    /// are those of the one claim that holds their identity. An earlier epoch may have bypassed the proxy.
    async fn unanswered(
        &self,
        records: &[Seen],
        suspects: &[(usize, Known)],
        now: Time,
    ) -> Result<HashSet<usize>, StoreError> {
        let claimed =
            suspects.iter().filter(|(index, known)| !known.written && records[*index].producer.is_some());
        let (indexes, identities): (Vec<_>, Vec<_>) =
            claimed.filter_map(|&(index, _)| Some((index, records[index].record.identity?))).unzip();
        if indexes.is_empty() {
            return Ok(HashSet::default());
        }
        let asker = Claim::to_look(self.window.id, now);
        let twins = self.store.claim(&asker, &identities, Probe::Look, now).await?.twins;
        let own = twins.chunk_by(|a, b| a.0 == b.0).filter_map(|twins| {
            let (index, mut claims) =
                (indexes[twins[0].0 as usize], twins.iter().filter_map(|twin| twin.1.claim()));
            let claim = claims.next().filter(|_| claims.next().is_none())?;
            (claim.owner == records[index].producer && claim.partition == self.partition).then_some(index)
        });
        Ok(own.collect())
    }

    /// Of two copies the later raises the floor. It may be one that has passed the proxy since the backfill
    /// opened: the write path left that to this reader, and noted the record's place for it.
    async fn find_copies(
        &self,
        records: &[Seen],
        suspects: &[(usize, Known)],
        (raises, markings): (&mut [bool], &mut Vec<Marking>),
        now: Time,
    ) -> Result<(), StoreError> {
        let pair = |&(index, _): &(usize, Known)| records[index].record.key_and_identity();
        let pairs: Vec<_> = suspects.iter().filter_map(pair).collect();
        if pairs.is_empty() {
            return Ok(());
        }
        let opened_at = self.window.backfill.map(|backfill| backfill.opened_at);
        // A store that lost a record's entry and kept its place has let an earlier copy be learnt as the first.
        let may_have_lost = self.window.backfill.is_some_and(|backfill| backfill.suspect);
        let states = self.store.key_states(self.window.id, &pairs, now).await?;
        for ((&(index, known), &(key, identity)), state) in suspects.iter().zip(&pairs).zip(states) {
            let seen = &records[index];
            let own = Place { partition: Some(self.partition), offset: seen.offset, date: now };
            match state.place_of(identity) {
                Some(other) if other.is(&own) && !may_have_lost => continue,
                // The other copy may be the later one, at an offset that nobody has kept. Whichever is,
                // the key is left on this identity or a newer one, so it alone keeps its drops.
                _ if self.copies == Copies::Bypassed => {
                    let until = if known.claimed_at.is_some() { now + WRITE_MAY_LINGER } else { now };
                    markings.push(Marking::repeat(key, identity, Action::Observe, until));
                }
                Some(other) => markings.extend(Marking::placed(&seen.record, other, true, now)),
                None if known.claimed_at.is_some() && known.claimed_at >= opened_at => {
                    markings.push(Marking::unplaced(key, now + WRITE_MAY_LINGER));
                }
                // An older claim is most likely this very record's, and its batch was judged by a whole window.
                None if !known.written => continue,
                None => {}
            }
            raises[index] = true;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::dedup::floor::Mark;
    use crate::dedup::{Backfill, Catalog, ClaimState, InTransaction, RuleHistory, WindowId};
    use crate::rules::{Fingerprint, Identified, Rule, Rules};
    use crate::store::memory::{Memory, MemoryLimits};

    const OPENED: Time = Time(1_000_000_000);
    const CLAIMED: Time = Time(OPENED.0 + 100);
    const WIDENED: Time = Time(OPENED.0 + 200);
    const NOW: Time = Time(OPENED.0 + 300);

    /// A window with a backfill, and a log with one record.
    struct Filling {
        store: Memory,
        window: WindowId,
        record: Identified,
        producer: Option<(i64, i16)>,
        dating: Option<Dating>,
    }

    fn ready<T>(call: impl Future<Output = Result<T, StoreError>>) -> T {
        call.now_or_never().unwrap().unwrap()
    }

    impl Filling {
        fn by(identity: &str) -> Self {
            let (topics, identity) = (vec!["t".parse().unwrap()], identity.parse().unwrap());
            let rule = Rule { topics, identity, ..Rule::default() };
            let limits = MemoryLimits { window_bytes: 1 << 20, ledgers: 1, producer_idle: Duration::MAX };
            let store = Memory::new(limits, (1, 2), <_>::default(), <_>::default());
            let mut history = RuleHistory::default();
            history.advance(Rules::new(vec![rule.clone()]));
            store.set_history(history, OPENED);
            let window = ready(store.window("t", [1; 16], &rule, OPENED));
            let [key, identity] = [b"k", b"v"].map(|bytes| Some(Fingerprint::of(bytes, 0)));
            let key = if rule.identity.is_key() { identity.map(Identified::key_of) } else { key };
            Self {
                store,
                window,
                producer: None,
                dating: None,
                record: Identified { identity, key, tombstone: false, fault: None },
            }
        }

        /// Reads the log, and returns the key's floor.
        fn floor(&self, suspect: bool) -> Option<Mark> {
            self.floor_after(Copies::From(0), suspect)
        }

        fn floor_after(&self, copies: Copies, suspect: bool) -> Option<Mark> {
            self.floor_after_page(&[true], copies, suspect)
        }

        /// The page has a copy of the record for each of `committed`.
        fn floor_after_page(&self, committed: &[bool], copies: Copies, suspect: bool) -> Option<Mark> {
            let Self { store, record, .. } = self;
            let backfill = Some(Backfill { suspect, ..store.windows()[0].backfill.unwrap() });
            let window = &Window { backfill, ..store.windows().remove(0) };
            let copy = |(offset, &committed)| Seen {
                offset,
                timestamp: 0,
                producer: self.producer,
                committed,
                is_tagged: false,
                record: *record,
            };
            let records = (0..).zip(committed).map(copy).collect();
            let mut absorber = Absorber {
                store,
                window,
                partition: 0,
                dating: self.dating,
                copies,
                latest: NOW,
                claimed: 0,
            };
            ready(absorber.take(&Sifted { records, ..<_>::default() }, NOW));
            ready(store.key_states(self.window, &[record.key_and_identity().unwrap()], NOW))[0].floor
        }
    }

    #[test]
    fn a_copy_in_flight_loses_its_key_its_drops_though_the_backfill_has_widened_since_its_claim() {
        let filling = Filling::by("value");
        let claim = Claim {
            id: 1,
            window: filling.window,
            partition: 0,
            owner: None,
            transaction: InTransaction::No,
            made_at: CLAIMED,
            state: ClaimState::InFlight,
            expires_at: Time(u64::MAX),
        };
        ready(filling.store.claim(&claim, filling.record.identity.as_slice(), Probe::Strict, CLAIMED));
        filling.store.open_backfills(Backfill::after_positions(false, WIDENED), WIDENED);
        assert_eq!(filling.floor(false).map(|floor| floor.unplaced_until), Some(NOW + WRITE_MAY_LINGER));
    }

    #[test]
    fn a_record_at_its_own_place_is_no_copy_unless_the_store_may_have_lost_its_entry() {
        let filling @ Filling { window, record, .. } = &Filling::by("value");
        let place = Place { partition: Some(0), offset: 0, date: CLAIMED };
        let marking =
            Marking { needs_floor: false, ..Marking::placed(record, place, false, CLAIMED).unwrap() };
        ready(filling.store.mark(*window, &[marking], CLAIMED));
        ready(filling.store.learn(*window, &[(record.identity.unwrap(), CLAIMED)], true, CLAIMED));
        assert_eq!(filling.floor(false), None);
        assert!(filling.floor(true).and_then(|floor| floor.place).is_some_and(|floor| floor.is(&place)));
    }

    #[test]
    fn an_aborted_copys_place_lifts_no_twin_although_a_failed_reading_has_left_an_entry() {
        // Only under `key` is a record that the window knows not taken for a second copy anyway.
        let filling @ Filling { window, record, .. } = &Filling::by("key");
        let at = |offset, raises: bool| {
            let place = Place { partition: Some(0), offset, date: CLAIMED };
            let record = Identified { identity: record.identity.filter(|_| !raises), ..*record };
            Marking::placed(&record, place, raises, CLAIMED).unwrap()
        };
        ready(filling.store.mark(*window, &[at(1, true), at(2, false)], CLAIMED));
        ready(filling.store.learn(*window, &[(record.identity.unwrap(), CLAIMED)], false, CLAIMED));
        assert_eq!(filling.floor_after(Copies::Bypassed, false).unwrap().unplaced_until, NOW);
    }

    #[test]
    fn of_two_copies_in_a_page_the_later_raises_the_floor_though_the_earlier_is_uncommitted() {
        for committed in [[true, true], [true, false], [false, true], [false, false]] {
            let dating = Some(Dating { now: NOW, wall_ms: 0, lookback: Duration::ZERO, not_before: None });
            let floor = Filling { dating, ..Filling::by("value") }.floor_after_page(
                &committed,
                Copies::From(0),
                false,
            );
            assert_eq!(
                floor.and_then(|floor| floor.place).map(|place| place.offset),
                Some(1),
                "{committed:?}"
            );
        }
    }

    #[test]
    fn a_claimed_record_is_the_proxys_own_only_under_the_claims_producer_and_epoch() {
        let is_copy = |producer| {
            let filling = Filling { producer, ..Filling::by("value") };
            let claim = Claim { id: 1, owner: Some((7, 6)), ..Claim::to_look(filling.window, CLAIMED) };
            ready(filling.store.claim(&claim, filling.record.identity.as_slice(), Probe::Strict, CLAIMED));
            filling.floor_after(Copies::Bypassed, false).is_some()
        };
        assert_eq!([Some((7, 6)), Some((7, 5)), Some((8, 6)), None].map(is_copy), [false, true, true, true]);
    }
}
