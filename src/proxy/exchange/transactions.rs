//! The beginning and the end of a producer's transactions. An EndTxn request always reaches the
//! broker, and its answer is the broker's own: Flink only logs a failed commit and carries on
//! without the records.

use std::time::Duration;

use bytes::Bytes;

use super::admission::Admission;
use super::context::{Context, ExchangeError};
use super::login::Login;
use super::upstream::{Awaited, Upstream};
pub use super::upstream::{End, Issue};
use crate::dedup::{EndOutcome, EndRequest, Sealed, Store, Time, producer, transaction_name};
use crate::wire::error_code::{
    CONCURRENT_TRANSACTIONS, COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE,
    INVALID_PRODUCER_ID_MAPPING, NONE, NOT_COORDINATOR, REQUEST_TIMED_OUT,
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
};
use crate::wire::request::{EndTxn, InitProducerId, RequestHeader};
use crate::wire::{WireError, own_requests};

/// The coordinator takes no new partition until the previous transaction's markers are written.
const ENLIST_FOR: Duration = Duration::from_secs(15);
const ENLIST_EVERY: Duration = Duration::from_millis(10);

impl Issue {
    pub fn parse(frame: &[u8], version: i16, now: Time) -> Result<Self, WireError> {
        let init = InitProducerId::parse(frame, version)?;
        let timeout = u64::try_from(init.timeout_ms).ok().map(Duration::from_millis);
        Ok(Self {
            transactional: init.transactional_id.map(|id| (transaction_name(id), timeout)),
            asked_at: now,
        })
    }

    pub async fn answered(
        &self,
        context: &Context<impl Store>,
        frame: &[u8],
        version: i16,
    ) -> Result<(), ExchangeError> {
        let answer = InitProducerId::parse_response(frame, version).map_err(ExchangeError::BrokerFrame)?;
        if let Some(issued) = answer.issued {
            // If this is not saved, the producer is one that the proxy does not know.
            producer::issued(context.store(), issued, self.transactional, self.asked_at, context.now)
                .await
                .ok();
            context.shared.claims_settled();
        }
        Ok(())
    }
}

impl End {
    pub fn parse(header: RequestHeader, frame: Bytes, now: Time) -> Result<Self, WireError> {
        let EndTxn { transactional_id, producer_id, epoch, commit, .. } =
            EndTxn::parse(&frame, header.api.version)?;
        let request = EndRequest { name: transaction_name(transactional_id), producer_id, epoch, commit };
        Ok(Self { header, frame, request, received_at: now, sealed: None, enlist_at: now })
    }

    /// Seals the transaction, and sees that it is not empty. Returns whether the request can be relayed.
    pub async fn prepare(
        &mut self,
        context: &mut Context<impl Store>,
        login: &Login,
        admission: &mut Admission,
        upstream: &mut Upstream,
    ) -> Result<bool, ExchangeError> {
        let request =
            EndTxn::parse(&self.frame, self.header.api.version).map_err(ExchangeError::ClientFrame)?;
        self.sealed = Some(match self.sealed.take() {
            Some(sealed) => sealed,
            // One at a time, so that requests that the broker will turn down cannot pile up seals.
            None if upstream.awaits_end() => return Ok(false),
            None if context.history().is_blank() => Ok(Sealed::default()),
            None if login.is_shown() => producer::seal(context.store(), self.request, context.now).await,
            None => {
                return admission.ask(Vec::new(), request.client_id, upstream, context.now).map(|_| false);
            }
        });
        let Some(Ok(Sealed { enlist: Some(partition), .. })) = &self.sealed else { return Ok(true) };
        if context.now < self.enlist_at {
            context.wake_at = Some(self.enlist_at);
        } else if !matches!(upstream.awaited().next_back(), Some(Awaited::AddedPartition)) {
            let add = own_requests::add_partition(&request, &partition.topic, partition.partition);
            upstream.ask(add.map_err(ExchangeError::ClientFrame)?, Awaited::AddedPartition);
        }
        Ok(false)
    }

    pub fn partition_added(&mut self, frame: Bytes, now: Time) -> Result<(), ExchangeError> {
        let error = own_requests::read_added_partition(frame).map_err(ExchangeError::BrokerFrame)?;
        // A coordinator that is loading now may be ready for the EndTxn, and find it empty.
        let passing = matches!(
            error,
            CONCURRENT_TRANSACTIONS | COORDINATOR_LOAD_IN_PROGRESS | COORDINATOR_NOT_AVAILABLE
        );
        if passing && now < self.received_at + ENLIST_FOR {
            self.enlist_at = now + ENLIST_EVERY;
        } else if let Some(Ok(sealed)) = &mut self.sealed {
            sealed.enlist = None;
        }
        Ok(())
    }

    pub async fn answered(
        &self,
        context: &Context<impl Store>,
        response: &[u8],
    ) -> Result<(), ExchangeError> {
        let (store, now, version) = (context.store(), context.now, self.header.api.version);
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
        let keeps_epoch = version < EndTxn::BUMPS_EPOCH_FROM;
        let ending = match &self.sealed {
            Some(Ok(sealed)) => sealed.ending,
            // Told of an abort that the store has missed, the producer would go on in the same epoch
            // and have records dropped for twins that are gone. So it must ask again.
            _ if !self.request.commit && keeps_epoch && outcome == EndOutcome::Succeeded => {
                producer::seal(store, self.request, now).await.map_err(ExchangeError::Unsaved)?.ending
            }
            _ => None,
        };
        // If these are not saved, the claims stay sealed until they expire.
        if let Some(ending) = ending {
            producer::ended(store, self.request.producer_id, ending, outcome, now).await.ok();
        }
        if let Some(issued) = answer.issued {
            producer::issued(store, issued, Some((self.request.name, None)), self.received_at, now)
                .await
                .ok();
        }
        context.shared.claims_settled();
        Ok(())
    }
}
