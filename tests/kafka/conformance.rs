//! The simulation's model cluster answers as real Kafka does.

macro_rules! note {
    ($($words:tt)*) => {
        println!("model: {}", format_args!($($words)*))
    };
}

#[expect(dead_code, unused_imports, reason = "the rest serves the simulation")]
#[path = "../sim/kafka/mod.rs"]
mod model;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest};
use kafka_protocol::protocol::Request;
use kdedup::dedup::Time;

use self::Step::*;
use self::model::code::*;
use self::model::frames::{Record, Value, decode_response, encode_batch, encode_request};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::raw::{Codec, Connection, Coordinator, Numbering, now_ms, produce_request, text};
use crate::support::{retry, unique};

/// Each names an epoch, which starts at 0.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// A first sequence, and a number of records.
    Write(i16, i32, usize),
    /// A batch whose second record the compacted topic turns down.
    WriteKeyless(i16, i32),
    Add(i16),
    Commit(i16),
    Abort(i16),
    /// A new instance of the application.
    Restart,
    NextEpoch(i16),
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Idempotent,
    TransactionsV1,
    TransactionsV2,
}

enum Broker {
    Model(Box<model::Cluster>),
    Real { leader: Connection, coordinator: Connection },
}

struct Player {
    broker: Broker,
    topic: Topic,
    protocol: Protocol,
    name: String,
    producer_id: i64,
}

/// An error code, then an offset or an epoch, and the records that were turned down.
type Outcome = (i16, i64, Vec<i32>);

impl Player {
    fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        match &mut self.broker {
            Broker::Real { leader, .. } if R::KEY == 0 => leader.call(version, request),
            Broker::Real { coordinator, .. } => coordinator.call(version, request),
            Broker::Model(cluster) => {
                let response = cluster.handle((0, 0), &encode_request(version, 0, request), Time(0), || None);
                let model::Response::Frame(frame) = response else { panic!("the model does not answer") };
                decode_response(&frame, version)
            }
        }
    }

    fn play(&mut self, script: &[Step]) -> Vec<Outcome> {
        let passing = [
            CONCURRENT_TRANSACTIONS,
            COORDINATOR_LOAD_IN_PROGRESS,
            COORDINATOR_NOT_AVAILABLE,
            NOT_COORDINATOR,
            NOT_ENOUGH_REPLICAS,
        ];
        let mut settled = |step| {
            retry("an answer that stands", || match self.take(step) {
                outcome if passing.contains(&outcome.0) => Err(outcome),
                outcome => Ok(outcome),
            })
        };
        [Restart].iter().chain(script).map(|&step| settled(step)).collect()
    }

    fn take(&mut self, step: Step) -> Outcome {
        let (name, id) = (text(&self.name), self.producer_id.into());
        let (error, epoch) = match step {
            Write(epoch, sequence, count) => return self.write(epoch, sequence, &vec![Some(1); count]),
            WriteKeyless(epoch, sequence) => return self.write(epoch, sequence, &[Some(1), None]),
            Add(epoch) => {
                let topic = AddPartitionsToTxnTopic::default().with_name(text(&self.topic.name));
                let request = AddPartitionsToTxnRequest::default()
                    .with_v3_and_below_transactional_id(name)
                    .with_v3_and_below_producer_id(id)
                    .with_v3_and_below_producer_epoch(epoch)
                    .with_v3_and_below_topics(vec![topic.with_partitions(vec![0])]);
                let topics = self.call(3, &request).results_by_topic_v3_and_below;
                (topics[0].results_by_partition[0].partition_error_code, -1)
            }
            Commit(epoch) | Abort(epoch) => {
                let request = EndTxnRequest::default().with_transactional_id(name).with_producer_id(id);
                let request = request.with_producer_epoch(epoch).with_committed(matches!(step, Commit(_)));
                let response =
                    self.call(if self.protocol == Protocol::TransactionsV2 { 5 } else { 3 }, &request);
                (response.error_code, response.producer_epoch)
            }
            Restart | NextEpoch(_) => {
                let mut request = InitProducerIdRequest::default()
                    .with_transactional_id((self.protocol != Protocol::Idempotent).then_some(name))
                    .with_transaction_timeout_ms(600_000);
                if let NextEpoch(epoch) = step {
                    request = request.with_producer_id(id).with_producer_epoch(epoch);
                }
                let response = self.call(4, &request);
                self.producer_id = self.producer_id.max(response.producer_id.0);
                (response.error_code, response.producer_epoch)
            }
        };
        (error, if error == NONE { epoch.into() } else { -1 }, Vec::new())
    }

    fn write(&mut self, epoch: i16, sequence: i32, keys: &[Option<u8>]) -> Outcome {
        let value = || Some(Value { id: fastrand::u16(..), time: 0 });
        let record = |&key| Record { send: 0, key, value: value(), header: None, tagged: false };
        let records: Vec<_> = keys.iter().map(record).collect();
        let numbering = Numbering { producer_id: self.producer_id, epoch, sequence };
        let transactional = self.protocol != Protocol::Idempotent;
        let batch = encode_batch(&records, Codec::None, numbering, transactional, now_ms());
        let request = produce_request(-1, &[(&self.topic, 0, batch.into())])
            .with_transactional_id(transactional.then(|| text(&self.name)));
        let version = if self.protocol == Protocol::TransactionsV2 { 12 } else { 11 };
        let answer = self.call(version, &request).responses.remove(0).partition_responses.remove(0);
        (
            answer.error_code,
            answer.base_offset,
            answer.record_errors.iter().map(|error| error.batch_index).collect(),
        )
    }
}

/// Returns Kafka's error code for each step.
fn assert_conforms(protocol: Protocol, script: &[Step]) -> Vec<i16> {
    let (cluster, name) = (Cluster::shared(), unique("conformance"));
    let topic = cluster.create_topic(&name, 1, &[("cleanup.policy", "compact")]);
    let leader = Connection::to_leader(&cluster.bootstrap(), &topic, 0);
    let coordinator = Connection::to_coordinator(&cluster.bootstrap(), Coordinator::Transaction, &name);
    let mut model = Box::new(model::Cluster::new(Time(0)));
    model.topics[0].compacted = true;
    let modelled = Topic { name: model::TOPICS[0].into(), id: model.topic_id(0), partitions: 1 };
    let [real, modelled] = [(Broker::Real { leader, coordinator }, topic), (Broker::Model(model), modelled)]
        .map(|(broker, topic)| {
            Player { broker, topic, protocol, name: name.clone(), producer_id: -1 }.play(script)
        });
    let steps = [Restart].iter().chain(script).enumerate().zip(real.iter().zip(&modelled));
    let differences: Vec<_> = steps.filter(|(_, (real, modelled))| real != modelled).collect();
    assert!(differences.is_empty(), "steps, with Kafka's answer and the model's: {differences:?}");
    real[1..].iter().map(|outcome| outcome.0).collect()
}

#[test]
fn sequences() {
    let blind_start_and_wrap = [Write(0, i32::MAX - 2, 2), Write(0, i32::MAX, 3), Write(0, i32::MAX, 3)];
    let gaps_and_invalid_batches = [Write(0, 3, 1), Write(0, 2, 0), WriteKeyless(0, 2)];
    let last_five =
        (2..8).map(|sequence| Write(0, sequence, 1)).chain([Write(0, 3, 1), Write(0, 2, 1), Write(0, 7, 2)]);
    let epochs = [Write(1, 8, 1), Write(3, 0, 1), Write(0, 8, 1), Write(0, 7, 1), Write(3, 0, 1)];
    let script =
        [&blind_start_and_wrap[..], &gaps_and_invalid_batches, &last_five.collect::<Vec<_>>(), &epochs];
    assert_conforms(Protocol::Idempotent, &script.concat());
}

#[test]
fn random_sequences() {
    let mut rng = fastrand::Rng::with_seed(1);
    let write =
        |step: i16| Write((step / 40 - i16::from(rng.u8(..8) == 0)).max(0), rng.i32(0..12), rng.usize(1..3));
    assert_conforms(Protocol::Idempotent, &(0..240).map(write).collect::<Vec<_>>());
}

#[test]
fn transactions_v1() {
    let script = [
        &[Commit(0), Abort(0), Write(0, 0, 1)][..],
        &[Add(0), Write(0, 0, 2), Write(0, 0, 2), Commit(0), Commit(0), Abort(0)],
        // An abort keeps the epoch, the sequences and the last five batches.
        &[
            Add(0),
            Write(0, 2, 1),
            Abort(0),
            Abort(0),
            Commit(0),
            Add(0),
            Write(0, 2, 1),
            Write(0, 3, 1),
            Commit(0),
        ],
        &[NextEpoch(0), NextEpoch(0), Add(0), Add(1), Write(1, 4, 1), Write(1, 0, 1)],
        &[Restart, Write(1, 1, 1), Commit(1), NextEpoch(1), Add(3), Write(3, 0, 1), Commit(3)],
    ];
    assert_conforms(Protocol::TransactionsV1, &script.concat());
}

/// A transaction's first batch on a partition must have the lowest sequence that it has offered there,
/// and Kafka compares them as plain numbers.
#[test]
fn a_batch_from_beyond_the_wrap_locks_out_the_one_that_it_has_overtaken() {
    let last_error = |next: i32| {
        let (before, ahead) = (Write(0, next - 1, 1), Write(0, model::sequence_after(next, 1), 1));
        let script = [Add(0), before, Commit(0), Add(0), ahead, Write(0, next, 1)];
        assert_conforms(Protocol::TransactionsV1, &script).pop()
    };
    assert_eq!(last_error(i32::MAX - 1), Some(NONE));
    assert_eq!(last_error(i32::MAX), Some(OUT_OF_ORDER_SEQUENCE_NUMBER));
}

#[test]
fn transactions_v2() {
    let script = [
        &[Commit(0), Write(0, 0, 2), Write(0, 0, 2), Write(0, 3, 1), Commit(0), Commit(0), Abort(0)][..],
        &[Write(0, 2, 1), Write(1, 2, 1), Write(1, 0, 1), Abort(1), Abort(1)],
        // An empty transaction commits only once it has a partition.
        &[Commit(2), Add(2), Commit(2), Abort(3), Add(3)],
        &[Write(4, 0, 1), Restart, Write(4, 1, 1), Commit(4), Write(6, 0, 1), Commit(6)],
    ];
    assert_conforms(Protocol::TransactionsV2, &script.concat());
}
