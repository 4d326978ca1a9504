//! Matches each of the broker's responses to what it answers.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::requests::{Awaited, Note};
use super::{Exchange, ExchangeError, Reply, Turn};
use crate::dedup::{Store, Time, producer};
use crate::wire::WireError;
use crate::wire::own_requests::{self, CORRELATION_ID, INIT_PRODUCER_ID_VERSION, METADATA_BY_ID};
use crate::wire::produce_response::ProduceResponse;
use crate::wire::request::{self, Api, InitProducerId};

impl<S: Store> Exchange<S> {
    pub(super) async fn take_response(&mut self, frame: Bytes, now: Time) -> Result<(), ExchangeError> {
        // After a streamed response, local answers may be due that came behind it.
        self.reply_in_turn(now).await;
        let expected = match (self.awaited.front(), self.turns.front()) {
            (Some(Awaited::Relayed { correlation_id, .. }), _) => Some(*correlation_id),
            (Some(Awaited::Partitions { .. }), Some(Turn::Write(write))) => Some(write.header.correlation_id),
            (awaited, _) => awaited.map(|_| CORRELATION_ID),
        };
        let matches = expected.is_some() && request::response_correlation_id(&frame).ok() == expected;
        let Some(awaited) = self.awaited.pop_front_if(|_| matches) else {
            if self.logged_in || !self.raw_sasl.answered() {
                return Err(ExchangeError::BrokerFrame(WireError::Invalid("it answers no request")));
            }
            self.to_client.push_back(Reply { api: None, frame });
            return Ok(());
        };
        self.logged_in |= match &awaited {
            Awaited::Relayed { api, .. } => api.needs_login() && !self.began_login,
            Awaited::Topics { .. } => false,
            _ => true,
        };
        match awaited {
            Awaited::Relayed { api, note, .. } => {
                self.take_note(note, api, &frame, now).await?;
                self.turns.pop_front();
                self.to_client.push_back(Reply { api: Some(api), frame });
                if api.needs_login() {
                    self.prove_login();
                }
            }
            Awaited::Partitions { parts, acks } => self.take_answers(&parts, acks, frame, now).await?,
            Awaited::Topics { topics, version, asked_at, after_request } => {
                let (cluster_id, facts) =
                    own_requests::read_topics(frame, version).map_err(ExchangeError::BrokerFrame)?;
                // In the middle of a login a broker answers too, with no cluster's id, before it closes.
                self.logged_in |= cluster_id.is_some();
                if let Some(cluster_id) = cluster_id {
                    // A store that is away fails the decisions that follow too.
                    self.shared.store.bind_cluster(&cluster_id).await.ok();
                }
                self.admission.learn(&topics, facts, (asked_at, after_request), now);
            }
            Awaited::FreshId => {
                let answer = InitProducerId::parse_response(&frame, INIT_PRODUCER_ID_VERSION);
                let issued = answer.map_err(ExchangeError::BrokerFrame)?.issued;
                if let Some(Turn::Write(write)) = self.turns.back_mut() {
                    write.fresh.answered(issued, now);
                }
            }
            Awaited::AddedPartition => {
                let error = own_requests::read_added_partition(frame).map_err(ExchangeError::BrokerFrame)?;
                self.partition_added(error, now);
            }
        }
        Ok(())
    }

    async fn take_note(
        &mut self,
        note: Note,
        api: Api,
        frame: &[u8],
        now: Time,
    ) -> Result<(), ExchangeError> {
        match note {
            Note::None => {}
            Note::Versions => {
                if let Some(offered) = own_requests::metadata_version_offered(frame, api.version) {
                    self.shared.metadata_version.store(offered.min(METADATA_BY_ID), Relaxed);
                }
            }
            Note::RawSasl { plain } => {
                if request::response_body(frame, false).and_then(|mut body| body.i16()) == Ok(0) {
                    self.raw_sasl.begin(plain);
                }
            }
            Note::Produce(batches) if batches.is_empty() => {}
            Note::Produce(batches) => {
                let response =
                    ProduceResponse::parse(frame, api.version).map_err(ExchangeError::BrokerFrame)?;
                self.setbacks.answered_unread(&batches, &response);
            }
            Note::Issue { transactional, asked_at } => {
                let answer =
                    InitProducerId::parse_response(frame, api.version).map_err(ExchangeError::BrokerFrame)?;
                if let Some(issued) = answer.issued {
                    (self.store_changed, self.claims_changed) = (true, true);
                    // If this is not saved, the producer is one that the proxy does not know.
                    producer::issued(&self.shared.store, issued, transactional, asked_at, now).await.ok();
                }
            }
            Note::End(end) => self.ended(&end, frame, now).await?,
        }
        Ok(())
    }
}
