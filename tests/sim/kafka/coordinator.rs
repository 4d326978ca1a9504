//! The transaction coordinator, under versions 1 and 2 of the protocol.

use std::time::Duration;

use kdedup::dedup::Time;

use super::code::{CONCURRENT_TRANSACTIONS, INVALID_PRODUCER_ID_MAPPING, INVALID_TXN_STATE, PRODUCER_FENCED};
use super::{Cluster, Place};

/// A producer id and an epoch.
pub type Producer = (i64, i16);

pub struct Transactional {
    name: String,
    pub producer: Producer,
    /// The epoch whose request for a new one may be repeated.
    previous_epoch: Option<i16>,
    timeout: Duration,
    state: State,
}

enum State {
    Empty,
    Ongoing { places: Vec<Place>, since: Time },
    Complete { commit: bool },
}

impl Cluster {
    pub(super) fn init_producer(
        &mut self,
        name: Option<&str>,
        current: Option<Producer>,
        timeout: Duration,
    ) -> Result<Producer, i16> {
        let Some(at) = self.transactionals.iter().position(|known| Some(&*known.name) == name) else {
            self.producers_issued += 1;
            let producer = (self.producers_issued, 0);
            self.transactionals.extend(name.map(|name| Transactional {
                name: name.to_owned(),
                producer,
                previous_epoch: None,
                timeout,
                state: State::Empty,
            }));
            return Ok(producer);
        };
        let known = &mut self.transactionals[at];
        match current {
            Some((id, epoch)) if id == known.producer.0 && Some(epoch) == known.previous_epoch => {
                return Ok(known.producer);
            }
            Some(current) if current != known.producer => return Err(PRODUCER_FENCED),
            _ => {}
        }
        if matches!(known.state, State::Ongoing { .. }) {
            self.complete(at, false, true);
            return Err(CONCURRENT_TRANSACTIONS);
        }
        known.previous_epoch = current.map(|(_, epoch)| epoch);
        known.producer.1 += 1;
        known.state = State::Empty;
        Ok(known.producer)
    }

    pub(super) fn add_partition(&mut self, name: &str, producer: Producer, place: Place) -> Result<(), i16> {
        let at = self.current(name, producer)?;
        match &mut self.transactionals[at].state {
            State::Ongoing { places, .. } if places.contains(&place) => {}
            State::Ongoing { places, .. } => places.push(place),
            state => *state = State::Ongoing { places: vec![place], since: self.now },
        }
        Ok(())
    }

    pub(super) fn verify_partition(&self, name: &str, producer: Producer, place: Place) -> Result<(), i16> {
        match &self.transactionals[self.current(name, producer)?].state {
            State::Ongoing { places, .. } if places.contains(&place) => Ok(()),
            _ => Err(INVALID_TXN_STATE),
        }
    }

    pub(super) fn end_transaction(
        &mut self,
        name: &str,
        producer: Producer,
        commit: bool,
        bumps_epoch: bool,
    ) -> Result<Producer, i16> {
        let repeated = self.current(name, (producer.0, producer.1 + 1)).ok().filter(|_| bumps_epoch);
        let at = repeated.map_or_else(|| self.current(name, producer), Ok)?;
        match self.transactionals[at].state {
            State::Complete { commit: before } if repeated.is_some() || !bumps_epoch => {
                if before != commit {
                    return Err(INVALID_TXN_STATE);
                }
            }
            _ if repeated.is_some() => return Err(PRODUCER_FENCED),
            State::Ongoing { .. } => self.complete(at, commit, bumps_epoch),
            _ if bumps_epoch && !commit => self.complete(at, false, true),
            _ => return Err(INVALID_TXN_STATE),
        }
        Ok(self.transactionals[at].producer)
    }

    pub(super) fn time_transactions_out(&mut self) {
        for at in 0..self.transactionals.len() {
            let known = &self.transactionals[at];
            if matches!(known.state, State::Ongoing { since, .. } if since + known.timeout < self.now) {
                self.complete(at, false, true);
            }
        }
    }

    fn current(&self, name: &str, producer: Producer) -> Result<usize, i16> {
        let at =
            self.transactionals.iter().position(|known| known.name == name && known.producer.0 == producer.0);
        let at = at.ok_or(INVALID_PRODUCER_ID_MAPPING)?;
        if self.transactionals[at].producer == producer { Ok(at) } else { Err(PRODUCER_FENCED) }
    }

    fn complete(&mut self, at: usize, commit: bool, bumps_epoch: bool) {
        let known = &mut self.transactionals[at];
        known.producer.1 += i16::from(bumps_epoch);
        known.previous_epoch = None;
        let producer = known.producer;
        if let State::Ongoing { places, .. } = std::mem::replace(&mut known.state, State::Complete { commit })
        {
            places.into_iter().for_each(|place| self.write_marker(place, producer, commit));
        }
    }
}
