//! The end of a transaction. The request always reaches the broker, and its answer is the
//! broker's own: Flink only logs a failed commit and carries on without the records.

use std::time::Duration;

use bytes::Bytes;

use super::requests::{Awaited, Note};
use super::{Exchange, ExchangeError};
use crate::dedup::producer::{self, EndOutcome, EndRequest, Sealed};
use crate::dedup::{Store, StoreError, Time};
use crate::wire::error_code::{
    CONCURRENT_TRANSACTIONS, COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE,
    INVALID_PRODUCER_ID_MAPPING, NONE, NOT_COORDINATOR, REQUEST_TIMED_OUT,
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
};
use crate::wire::request::{EndTxn, RequestHeader};
use crate::wire::{WireError, own_requests};

/// The coordinator takes no new partition until the previous transaction's markers are written.
const ENLIST_FOR: Duration = Duration::from_secs(15);
const ENLIST_EVERY: Duration = Duration::from_millis(10);

pub struct End {
    header: RequestHeader,
    frame: Bytes,
    request: EndRequest,
    received_at: Time,
    sealed: Option<Result<Sealed, StoreError>>,
    enlist_at: Time,
}

pub fn transaction_name(transactional_id: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(transactional_id)
}

impl End {
    pub fn parse(header: RequestHeader, frame: Bytes, now: Time) -> Result<Self, WireError> {
        let EndTxn { transactional_id, producer_id, epoch, commit, .. } =
            EndTxn::parse(&frame, header.api.version)?;
        let request = EndRequest { name: transaction_name(transactional_id), producer_id, epoch, commit };
        Ok(Self { header, frame, request, received_at: now, sealed: None, enlist_at: now })
    }
}

impl<S: Store> Exchange<S> {
    /// Seals the transaction, sees that it is not empty, and forwards the request.
    pub(super) async fn prepare_end(&mut self, now: Time) -> Result<bool, ExchangeError> {
        let Some(end) = self.ending.as_mut() else { return Ok(false) };
        let frame = end.frame.clone();
        let request = EndTxn::parse(&frame, end.header.api.version).map_err(ExchangeError::ClientFrame)?;
        if end.sealed.is_none() {
            // One at a time, so that requests that the broker will turn down cannot pile up seals.
            if self.awaited.iter().any(Awaited::is_end) {
                return Ok(false);
            }
            let store = &self.shared.store;
            if store.history().is_blank() {
                end.sealed = Some(Ok(Sealed::default()));
            } else if self.logged_in {
                self.store_changed = true;
                end.sealed = Some(producer::seal(store, end.request, now).await);
            } else {
                self.ask_topics(Vec::new(), request.client_id, now)?;
                return Ok(false);
            }
        }
        if matches!(self.awaited.back(), Some(Awaited::AddedPartition)) {
            return Ok(false);
        }
        if let Some(Ok(Sealed { enlist: Some(partition), .. })) = &end.sealed {
            if now < end.enlist_at {
                self.retry_at = Some(end.enlist_at);
                return Ok(false);
            }
            let add = own_requests::add_partition(&request, &partition.topic, partition.partition);
            self.send(add.map_err(ExchangeError::ClientFrame)?, Awaited::AddedPartition);
            return Ok(false);
        }
        if let Some(end) = self.ending.take() {
            self.relay(end.header, frame, Note::End(end));
        }
        Ok(true)
    }

    pub(super) fn partition_added(&mut self, error: i16, now: Time) {
        let Some(end) = &mut self.ending else { return };
        // A coordinator that is loading now may be ready for the EndTxn, and find it empty.
        let passing = matches!(
            error,
            CONCURRENT_TRANSACTIONS | COORDINATOR_LOAD_IN_PROGRESS | COORDINATOR_NOT_AVAILABLE
        );
        if passing && now < end.received_at + ENLIST_FOR {
            end.enlist_at = now + ENLIST_EVERY;
        } else if let Some(Ok(sealed)) = &mut end.sealed {
            sealed.enlist = None;
        }
    }

    pub(super) async fn ended(&mut self, end: &End, response: &[u8], now: Time) -> Result<(), ExchangeError> {
        let (store, version) = (&self.shared.store, end.header.api.version);
        let answer = EndTxn::parse_response(response, version).map_err(ExchangeError::BrokerFrame)?;
        let outcome = match answer.error {
            NONE => EndOutcome::Succeeded,
            TRANSACTIONAL_ID_AUTHORIZATION_FAILED | INVALID_PRODUCER_ID_MAPPING => EndOutcome::Ignored,
            CONCURRENT_TRANSACTIONS
            | COORDINATOR_LOAD_IN_PROGRESS
            | COORDINATOR_NOT_AVAILABLE
            | NOT_COORDINATOR
            | REQUEST_TIMED_OUT => EndOutcome::Retriable,
            _ => EndOutcome::Failed,
        };
        (self.store_changed, self.claims_changed) = (true, true);
        let keeps_epoch = version < EndTxn::BUMPS_EPOCH_FROM;
        let ending = match &end.sealed {
            Some(Ok(sealed)) => sealed.ending,
            // Told of an abort that the store has missed, the producer would go on in the same epoch
            // and have records dropped for twins that are gone. So it must ask again.
            _ if !end.request.commit && keeps_epoch && outcome == EndOutcome::Succeeded => {
                producer::seal(store, end.request, now).await.map_err(ExchangeError::Unsaved)?.ending
            }
            _ => None,
        };
        // If these are not saved, the claims stay sealed until they expire.
        if let Some(ending) = ending {
            producer::ended(store, end.request.producer_id, ending, outcome, now).await.ok();
        }
        if let Some(issued) = answer.issued {
            producer::issued(store, issued, Some((end.request.name, None)), end.received_at, now).await.ok();
        }
        Ok(())
    }
}
