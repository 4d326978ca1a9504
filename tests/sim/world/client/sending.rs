//! Which requests a client sends next.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, ApiVersionsRequest, EndTxnRequest, InitProducerIdRequest, MetadataRequest,
    ProduceRequest, TransactionalId,
};
use kafka_protocol::protocol::Request;
use kdedup::wire::batch::Numbering;
use kdedup::wire::codec::Codec;

use super::habits::{Delivery, Habits, Library, backdates};
use super::{Client, Lane, Scene};
use crate::kafka::frames::{encode_batch, text};
use crate::kafka::{NODES, TOPICS, sequence_after};
use crate::world::judge::Attempt;

const TRANSACTIONAL_IDS: [&str; 3] = ["first", "second", "third"];
const TRANSACTION_TIMEOUT_MS: i32 = 60_000;
const REQUESTS_IN_FLIGHT_MAX: usize = 5;

impl Client {
    /// Returns whether batches must wait for the coordinator.
    pub(super) fn coordinate(&mut self, scene: &mut Scene) -> bool {
        if self.run.asking_coordinator || !self.delivery.is_numbered() {
            return self.run.asking_coordinator;
        }
        let (id, epoch) = self.run.producer.unwrap_or((-1, -1));
        if self.run.producer.is_none() || self.run.needs_epoch {
            let request = InitProducerIdRequest::default()
                .with_transactional_id(self.transactional_id())
                .with_transaction_timeout_ms(TRANSACTION_TIMEOUT_MS)
                .with_producer_id(id.into())
                .with_producer_epoch(epoch);
            return self.ask_coordinator(4, &request, 0, scene);
        }
        let (Some(open), Some(name)) = (&self.run.transaction, self.transactional_id()) else { return false };
        let (lanes, v2) = (&self.run.lanes, self.habits.transactions_v2());
        if let Some(at) = lanes.iter().position(|lane| !v2 && !lane.enlisted && !lane.batches.is_empty()) {
            let topic = AddPartitionsToTxnTopic::default()
                .with_name(text(TOPICS[lanes[at].place.topic]))
                .with_partitions(vec![lanes[at].place.partition as i32]);
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(name)
                .with_v3_and_below_producer_id(id.into())
                .with_v3_and_below_producer_epoch(epoch)
                .with_v3_and_below_topics(vec![topic]);
            return self.ask_coordinator(3, &request, at, scene);
        }
        let flushed = lanes.iter().all(|lane| lane.batches.is_empty()) && self.awaits_nothing();
        if !flushed || (open.batches_left > 0 && !open.failed) {
            return false;
        }
        let request = EndTxnRequest::default()
            .with_transactional_id(name)
            .with_producer_id(id.into())
            .with_producer_epoch(epoch)
            .with_committed(open.commit);
        note!("client {} ends its transaction of epoch {epoch}, commit: {}", self.id, open.commit);
        self.ask_coordinator(if v2 { 5 } else { 3 }, &request, 0, scene)
    }

    fn ask_coordinator(
        &mut self,
        version: i16,
        request: &impl Request,
        lane: usize,
        scene: &mut Scene,
    ) -> bool {
        self.greet(self.id % NODES, scene);
        self.send(self.id % NODES, version, request, lane, scene);
        self.run.asking_coordinator = true;
        true
    }

    fn transactional_id(&self) -> Option<TransactionalId> {
        (self.delivery == Delivery::Transactional).then(|| text(TRANSACTIONAL_IDS[self.id]))
    }

    /// Java names itself on a new connection, and every client asks for metadata now and then.
    fn greet(&mut self, node: usize, scene: &mut Scene) {
        if self.lines[node].is_none() && self.habits.library == Library::Java {
            let request = ApiVersionsRequest::default().with_client_software_name(text("apache-kafka-java"));
            self.send(node, 3, &request, 0, scene);
        }
        if scene.chance.one_in(16) {
            self.send(node, 12, &MetadataRequest::default().with_topics(Some(Vec::new())), 0, scene);
        }
    }

    /// Sends the next batch of each partition that a node leads. Returns whether there was any.
    pub(super) fn produce(&mut self, node: usize, scene: &mut Scene) -> bool {
        let (habits, numbered) = (self.habits, self.delivery.is_numbered());
        if let Some((_, epoch)) = self.run.producer {
            self.run.lanes.iter_mut().for_each(|lane| lane.catch_up_with(epoch, scene));
        }
        let epoch = self.run.producer.map_or(0, |(_, epoch)| epoch);
        let next = |lane: &Lane| lane.next_to_send(habits, numbered, epoch).filter(|_| lane.leader == node);
        let has_room = self.lines[node].as_ref().is_none_or(|line| line.len() < REQUESTS_IN_FLIGHT_MAX);
        if !has_room || self.run.lanes.iter().all(|lane| next(lane).is_none()) {
            return false;
        }
        self.greet(node, scene);
        let mut request = ProduceRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_acks(self.delivery.acks())
            .with_timeout_ms(scene.plan.request_timeout.as_millis() as i32);
        for lane in &mut self.run.lanes {
            let Some(at) = next(lane) else { continue };
            let batch = &mut lane.batches[at];
            if let (None, Some((producer_id, _))) = (batch.numbering, self.run.producer) {
                batch.numbering =
                    Some(Numbering { producer_id, epoch: lane.epoch, sequence: lane.next_sequence });
                lane.next_sequence = sequence_after(lane.next_sequence, batch.records.len());
            }
            (batch.in_flight, batch.sent_behind) = (Some(self.correlation_id + 1), at > 0);
            let numbering = batch.numbering.unwrap_or(Numbering::NONE);
            note!(
                "client {} sends to node {node} {:?} {numbering:?} {:?}",
                self.id,
                lane.place,
                batch.records
            );
            let attempt = Attempt {
                numbering,
                reused: lane.reused_until.is_some(),
                torn: self.run.stray_ending,
                may_be_unreadable: scene.plan.low_decompression_limit && habits.codec != Codec::None,
            };
            scene.judge.sent(&batch.records, attempt, &scene.cluster, scene.now);
            let transactional = request.transactional_id.is_some();
            let timestamp = if backdates(numbering.producer_id) { 0 } else { 1 << 50 };
            let records = encode_batch(&batch.records, habits.codec, numbering, transactional, timestamp);
            let name = TOPICS[lane.place.topic];
            if request
                .topic_data
                .last()
                .is_none_or(|last| last.name.as_str() != name || last.topic_id != lane.topic_id)
            {
                let topic = TopicProduceData::default().with_name(text(name)).with_topic_id(lane.topic_id);
                request.topic_data.push(topic);
            }
            let data = PartitionProduceData::default().with_index(lane.place.partition as i32);
            request.topic_data.last_mut().unwrap().partition_data.push(data.with_records(Some(records)));
            if request.acks == 0 {
                lane.batches.remove(at);
                self.succeeded = true;
            }
        }
        self.send(node, habits.produce_version, &request, 0, scene);
        true
    }
}

impl Lane {
    /// A partition takes a new epoch once its old batches are out of the way. Where one was given
    /// up, those behind it are numbered anew.
    fn catch_up_with(&mut self, epoch: i16, scene: &mut Scene) {
        let numbered = self.batches.front().is_some_and(|batch| batch.numbering.is_some());
        if self.epoch == epoch || self.in_flight() > 0 || (numbered && !self.broken) {
            return;
        }
        for batch in &mut self.batches {
            if batch.numbering.take().is_some() {
                scene.judge.renumbered(&batch.records);
            }
        }
        (self.epoch, self.next_sequence) = (epoch, 0);
        (self.established, self.scattered, self.broken, self.reused_until) = Default::default();
    }

    fn next_to_send(&self, habits: Habits, numbered: bool, epoch: i16) -> Option<usize> {
        let at = self.batches.iter().position(|batch| batch.in_flight.is_none())?;
        let in_flight = self.in_flight();
        let ready = match self.batches[at].numbering {
            _ if in_flight >= habits.in_flight_max => false,
            _ if !numbered => !self.stale,
            None => self.epoch == epoch,
            Some(_) if self.broken && self.epoch != epoch => false,
            Some(_) if habits.library == Library::Java => at == 0,
            // The others let what is behind a failed batch come back first.
            Some(_) => in_flight == at,
        };
        ready.then_some(at)
    }
}
