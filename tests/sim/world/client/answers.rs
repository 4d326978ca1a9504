//! What a client makes of each answer, and of getting none.

use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    AddPartitionsToTxnResponse, ApiKey, EndTxnResponse, InitProducerIdResponse, ProduceResponse,
};
use kdedup::proxy::exchange::Reply;
use kdedup::wire::batch::Numbering;
use kdedup::wire::request::response_correlation_id;

use super::habits::{AfterFailure, Delivery, Library};
use super::{Awaited, BACKOFF_MIN, Batch, Client, Scene};
use crate::kafka::code::*;
use crate::kafka::frames::decode_response;
use crate::kafka::{Producer, TOPICS, sequence_after};
use crate::world::judge::{Amiss, Promise};

/// While faults come, a batch runs out of retries at one failure in so many.
const GIVE_UP_ODDS: usize = 8;

fn is_retriable(error: i16) -> bool {
    error == CONCURRENT_TRANSACTIONS
        || kafka_protocol::ResponseError::try_from_code(error).is_some_and(|error| error.is_retriable())
}

/// Sequences wrap.
fn precedes(sequence: i32, other: i32) -> bool {
    (1..1 << 30).contains(&(other.wrapping_sub(sequence) & i32::MAX))
}

impl Client {
    pub fn receive(&mut self, node: usize, reply: &Reply, scene: &mut Scene) {
        let awaited = self.lines[node].as_mut().and_then(|line| line.pop_front());
        let Some(Awaited { api, correlation_id, lane, .. }) = awaited.filter(|awaited| {
            Ok(awaited.correlation_id) == response_correlation_id(&reply.frame)
                && Some(awaited.api) == reply.api
        }) else {
            return scene.judge.broken(Promise::NoWeakerThanKafka, "a reply comes out of turn".into());
        };
        let (error, producer) = match ApiKey::try_from(api.key).unwrap() {
            ApiKey::Produce => {
                return self.produced(correlation_id, &decode_response(&reply.frame, api.version), scene);
            }
            ApiKey::InitProducerId => {
                let response: InitProducerIdResponse = decode_response(&reply.frame, api.version);
                (response.error_code, (response.producer_id.0, response.producer_epoch))
            }
            ApiKey::EndTxn => {
                let response: EndTxnResponse = decode_response(&reply.frame, api.version);
                (response.error_code, (response.producer_id.0, response.producer_epoch))
            }
            ApiKey::AddPartitionsToTxn => {
                let response: AddPartitionsToTxnResponse = decode_response(&reply.frame, api.version);
                let error =
                    response.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code;
                self.run.lanes[lane].enlisted = error == NONE;
                (error, (-1, -1))
            }
            _ => return,
        };
        self.coordinated(api.key, error, producer, scene);
    }

    fn coordinated(&mut self, key: i16, error: i16, producer: Producer, scene: &mut Scene) {
        note!("client {} hears {error} and {producer:?} to {:?}", self.id, ApiKey::try_from(key).unwrap());
        self.run.asking_coordinator = false;
        let ending = key == ApiKey::EndTxn as i16;
        if is_retriable(error) {
            return self.back_off(scene);
        }
        if error != NONE {
            if let Some(open) = self.run.transaction.as_ref().filter(|open| ending && open.commit) {
                let (producer, torn) = (self.run.producer.unwrap(), self.run.stray_ending);
                scene.judge.commit_failed(error, producer, &open.sends, torn, &scene.cluster);
            }
            return self.restart(scene);
        }
        if let Some(ended) = self.run.transaction.take_if(|_| ending) {
            scene.judge.ended(&ended.sends, ended.commit, self.run.stray_ending, &scene.cluster, scene.now);
            self.succeeded = ended.commit;
            self.run.needs_epoch = ended.failed && self.habits.after_failure == AfterFailure::NewEpoch;
            self.run.lanes.iter_mut().for_each(|lane| lane.enlisted = false);
        }
        if producer.0 >= 0 {
            (self.run.producer, self.run.needs_epoch, self.run.stray_ending) = (Some(producer), false, false);
        }
    }

    pub fn disconnected(&mut self, node: usize, scene: &mut Scene) {
        for Awaited { api, correlation_id, .. } in self.lines[node].take().unwrap_or_default() {
            match ApiKey::try_from(api.key).unwrap() {
                ApiKey::Produce => {
                    for lane in 0..self.run.lanes.len() {
                        let Some(at) = self.land(lane, correlation_id) else { continue };
                        self.retry(lane, at, NETWORK_EXCEPTION, scene);
                    }
                }
                ApiKey::ApiVersions | ApiKey::Metadata => {}
                key => {
                    self.run.asking_coordinator = false;
                    self.run.stray_ending |= key == ApiKey::EndTxn && !self.habits.transactions_v2();
                }
            }
        }
        self.back_off(scene);
    }

    /// The position of the lane's batch in that request, which is no longer in flight.
    fn land(&mut self, lane: usize, correlation_id: i32) -> Option<usize> {
        let batches = &mut self.run.lanes[lane].batches;
        batches.iter_mut().position(|batch| batch.in_flight.take_if(|id| *id == correlation_id).is_some())
    }

    fn produced(&mut self, correlation_id: i32, response: &ProduceResponse, scene: &mut Scene) {
        let answers = || {
            let topics = response.responses.iter();
            topics.flat_map(|topic| topic.partition_responses.iter().map(move |answer| (topic, answer)))
        };
        let all_again = self.habits.library == Library::KafkaJs
            && answers().any(|(_, answer)| is_retriable(answer.error_code));
        for lane in 0..self.run.lanes.len() {
            let Some(at) = self.land(lane, correlation_id) else { continue };
            let (place, topic_id) = (self.run.lanes[lane].place, self.run.lanes[lane].topic_id);
            let Some((_, answer)) = answers().find(|(topic, answer)| {
                (topic.name.as_str() == TOPICS[place.topic] || topic.topic_id == topic_id)
                    && answer.index as usize == place.partition
            }) else {
                return scene
                    .judge
                    .broken(Promise::NoWeakerThanKafka, "a reply leaves a partition out".into());
            };
            let batch = &mut self.run.lanes[lane].batches[at];
            note!(
                "client {} hears {} at {} for {:?} {:?}",
                self.id,
                answer.error_code,
                answer.base_offset,
                batch.records,
                answer.error_message
            );
            match answer.error_code {
                NONE if all_again
                    || (at > 0 && batch.numbering.is_some() && self.habits.library == Library::FranzGo) =>
                {
                    batch.may_be_written = true
                }
                NONE => self.delivered(lane, at, answer.base_offset, scene),
                _ => self.failed(lane, at, answer, scene),
            }
        }
    }

    fn delivered(&mut self, lane: usize, at: usize, base_offset: i64, scene: &mut Scene) {
        let infers = self.habits.library == Library::Librdkafka && self.delivery.is_numbered();
        let first = if infers { 0 } else { at };
        let lane = &mut self.run.lanes[lane];
        lane.established = true;
        lane.scattered |= first > 0;
        let sequence = lane.batches[at].numbering.map(|numbering| numbering.sequence);
        lane.reused_until.take_if(|until| sequence.is_some_and(|sequence| !precedes(sequence, *until)));
        for (position, batch) in (first..).zip(lane.batches.drain(first..=at)) {
            let known = position == at && (base_offset != -1 || self.habits.library != Library::Java);
            if lane.scattered {
                scene.judge.scattered(&batch.records);
            }
            scene.judge.acknowledged(&batch.records, known.then_some(base_offset), &scene.cluster, scene.now);
        }
        self.succeeded = self.delivery != Delivery::Transactional;
        self.backoff = BACKOFF_MIN;
    }

    fn failed(&mut self, at_lane: usize, at: usize, answer: &PartitionProduceResponse, scene: &mut Scene) {
        let (error, lane) = (answer.error_code, &mut self.run.lanes[at_lane]);
        let batch = &mut lane.batches[at];
        scene.judge.failed(&batch.records);
        if answer
            .record_errors
            .iter()
            .any(|invalid| batch.records[invalid.batch_index as usize].key.is_some())
        {
            scene.judge.broken(Promise::NoFalseOffset, "an error names the wrong record".into());
        }
        match error {
            _ if is_retriable(error) => self.retry(at_lane, at, error, scene),
            OUT_OF_ORDER_SEQUENCE_NUMBER if batch.sent_behind => {}
            MESSAGE_TOO_LARGE if self.habits.library == Library::Java && batch.records.len() > 1 => {
                let mut rest = Batch::of(batch.records.split_off(batch.records.len() / 2));
                rest.may_be_written = batch.may_be_written;
                rest.numbering = batch.numbering.map(|first| Numbering {
                    sequence: sequence_after(first.sequence, batch.records.len()),
                    ..first
                });
                if batch.may_be_written {
                    // The parts match no batch that the broker has seen.
                    lane.reused_until = batch.numbering.map(|_| lane.next_sequence);
                }
                lane.batches.insert(at + 1, rest);
            }
            OUT_OF_ORDER_SEQUENCE_NUMBER
            | UNKNOWN_PRODUCER_ID
            | INVALID_PRODUCER_EPOCH
            | INVALID_PRODUCER_ID_MAPPING
            | INVALID_TXN_STATE
            | TRANSACTION_ABORTABLE => {
                if lane.scattered {
                    scene.judge.scattered(&batch.records);
                }
                let reused = lane.reused_until.is_some();
                let amiss = Amiss { skipped: lane.broken, reused, torn: self.run.stray_ending };
                scene.judge.producer_failed(error, batch.records[0], amiss, &scene.cluster, scene.now);
                let takes_new_epoch = match self.delivery {
                    Delivery::Transactional => {
                        self.habits.transactions_v2() || self.habits.after_failure == AfterFailure::NewEpoch
                    }
                    _ => self.habits.library == Library::Java,
                };
                match error {
                    OUT_OF_ORDER_SEQUENCE_NUMBER | UNKNOWN_PRODUCER_ID if takes_new_epoch => {
                        self.give_up(at_lane, at, scene)
                    }
                    _ => self.restart(scene),
                }
            }
            _ => {
                batch.may_be_written |= error == UNKNOWN_SERVER_ERROR;
                // A batch's failure is final only once those before it are out of the way.
                if at == 0 || self.habits.library == Library::Java {
                    self.give_up(at_lane, at, scene);
                }
            }
        }
    }

    fn retry(&mut self, lane: usize, at: usize, error: i16, scene: &mut Scene) {
        let batch = &mut self.run.lanes[lane].batches[at];
        batch.may_be_written |= !means_nothing_written(error);
        let may_give_up = at == 0 && !(batch.may_be_written && self.habits.library == Library::FranzGo);
        if may_give_up && scene.stormy && scene.chance.one_in(GIVE_UP_ODDS) {
            self.give_up(lane, at, scene);
        } else {
            self.back_off(scene);
        }
    }

    fn give_up(&mut self, at_lane: usize, at: usize, scene: &mut Scene) {
        note!("client {} gives up {:?}", self.id, self.run.lanes[at_lane].batches[at].records);
        self.succeeded = false;
        self.back_off(scene);
        let reuses = self.habits.after_failure == AfterFailure::Reuse;
        if let Some(open) = &mut self.run.transaction {
            (open.failed, open.commit) = (true, false);
            return self.run.lanes.iter_mut().for_each(|lane| lane.abandon(reuses));
        }
        let lane = &mut self.run.lanes[at_lane];
        if reuses && self.delivery.is_numbered() {
            return lane.abandon(true);
        }
        let failed = lane.batches.remove(at).unwrap().records.len() as i16;
        lane.broken = true;
        if let (AfterFailure::NewEpoch, Some((_, epoch))) =
            (self.habits.after_failure, &mut self.run.producer)
        {
            *epoch += if self.habits.library == Library::Sarama { failed } else { 1 };
        }
    }
}

impl super::Lane {
    /// Fails every batch.
    fn abandon(&mut self, reuse_sequences: bool) {
        if let Some(first) = self.batches.front().and_then(|batch| batch.numbering) {
            if self.batches.iter().any(|batch| batch.may_be_written || batch.in_flight.is_some())
                && self.reused_until.is_none_or(|until| precedes(until, self.next_sequence))
            {
                self.reused_until = Some(self.next_sequence);
            }
            self.broken |= !reuse_sequences;
            if reuse_sequences {
                self.next_sequence = first.sequence;
            }
        }
        self.batches.clear();
    }
}
