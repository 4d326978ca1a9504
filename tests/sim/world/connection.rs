//! A client's connection to one broker: two legs of network, and the real exchange between them,
//! driven as the proxy's connection task drives it.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use kdedup::dedup::{Store, Time};
use kdedup::proxy::exchange::{Exchange, ExchangeError, Reply};

use super::chance::Chance;
use super::client::Scene;
use super::judge::Promise;

/// How long the proxy goes on for a client that has gone.
const SETTLE_WITHIN: Duration = Duration::from_secs(30);

pub struct Connection<S> {
    pub client: usize,
    pub node: usize,
    pub replica: usize,
    pub to_proxy: Link<Bytes>,
    pub to_broker: Link<Bytes>,
    pub from_broker: Link<Bytes>,
    pub to_client: Link<Reply>,
    /// When the proxy let go of it.
    pub closed_at: Option<Time>,
    task: Task<S>,
    wake_at: Option<Time>,
    client_left_at: Option<Time>,
}

type Work<T> = Pin<Box<dyn Future<Output = T>>>;
type Advanced<S> = (Box<Exchange<S>>, Result<(), ExchangeError>);

enum Task<S> {
    Idle(Box<Exchange<S>>),
    /// Waiting for the store.
    Advancing(Work<Advanced<S>>),
    Closing(Work<u64>),
    Gone,
}

/// One direction of a TCP connection. `None` is its end.
pub struct Link<T> {
    queue: VecDeque<(Time, Option<T>)>,
    stalled_until: Time,
    closed: bool,
}

impl<T> Link<T> {
    fn new() -> Self {
        Self { queue: VecDeque::new(), stalled_until: Time(0), closed: false }
    }

    pub fn send(&mut self, item: Option<T>, scene: &mut Scene) {
        if !self.closed {
            self.closed = item.is_none();
            self.queue.push_back((scene.now + scene.chance.millis(scene.plan.latency_ms), item));
        }
    }

    pub fn due_at(&self) -> Option<Time> {
        self.queue.front().map(|(at, _)| self.stalled_until.max(*at))
    }

    pub fn receive(&mut self, now: Time) -> Option<Option<T>> {
        self.due_at().filter(|&at| at <= now)?;
        self.queue.pop_front().map(|(_, item)| item)
    }

    /// Stalls do not add up, so that no frame is on its way for much longer than one lasts.
    pub fn stall(&mut self, span: Duration, now: Time) {
        if self.queue.front().is_none_or(|(at, _)| self.stalled_until <= *at) {
            self.stalled_until = now + span;
        }
    }

    /// Loses the last frames, or all, or none, and ends.
    pub fn cut(&mut self, chance: &mut Chance, now: Time) {
        if self.is_listened_to() {
            self.queue.retain(|(_, item)| item.is_some());
            self.queue.truncate(self.queue.len() - chance.below(self.queue.len() + 1));
            self.queue.push_back((now, None));
            self.closed = true;
        }
    }

    /// Whether the receiver has yet to see the end.
    pub fn is_listened_to(&self) -> bool {
        !self.closed || !self.queue.is_empty()
    }

    /// The receiver has gone.
    pub fn discard(&mut self) {
        self.queue.clear();
        self.closed = true;
    }
}

impl<S: Store> Connection<S> {
    /// With no exchange, the connection is refused.
    pub fn new(
        client: usize,
        node: usize,
        replica: usize,
        exchange: Option<Exchange<S>>,
        scene: &mut Scene,
    ) -> Self {
        let mut connection = Self {
            client,
            node,
            replica,
            to_proxy: Link::new(),
            to_broker: Link::new(),
            from_broker: Link::new(),
            to_client: Link::new(),
            task: exchange.map_or(Task::Gone, |exchange| Task::Idle(Box::new(exchange))),
            closed_at: None,
            wake_at: None,
            client_left_at: None,
        };
        if matches!(connection.task, Task::Gone) {
            connection.kill(scene);
        }
        connection
    }

    pub fn proxy_due_at(&self) -> Option<Time> {
        match self.task {
            Task::Idle(_) => {
                [self.wake_at, self.to_proxy.due_at(), self.from_broker.due_at()].into_iter().flatten().min()
            }
            Task::Advancing(_) | Task::Closing(_) => self.wake_at,
            Task::Gone => None,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.task, Task::Gone)
            && self.to_broker.due_at().is_none()
            && self.to_client.due_at().is_none()
    }

    pub fn holds_nothing(&self) -> bool {
        let exchange_is_empty = match &self.task {
            Task::Idle(exchange) => exchange.is_idle() && exchange.held_bytes() == 0,
            task => matches!(task, Task::Gone),
        };
        exchange_is_empty && self.to_proxy.due_at().is_none() && self.to_broker.due_at().is_none()
    }

    /// The proxy's process dies. What it has handed to the kernel may still arrive.
    pub fn kill(&mut self, scene: &mut Scene) {
        self.task = Task::Gone;
        self.closed_at.get_or_insert(scene.now);
        self.to_proxy.discard();
        self.from_broker.discard();
        self.to_broker.send(None, scene);
        self.to_client.send(None, scene);
    }

    pub fn run_proxy(&mut self, scene: &mut Scene) {
        let (now, context) = (scene.now, &mut Context::from_waker(Waker::noop()));
        self.wake_at = Some(now + Duration::from_millis(1));
        loop {
            self.task = match std::mem::replace(&mut self.task, Task::Gone) {
                Task::Idle(mut exchange) => match self.read(&mut exchange, scene) {
                    true => Task::Advancing(Box::pin(async move {
                        let advanced = exchange.advance(now).await;
                        (exchange, advanced)
                    })),
                    false => Task::Closing(Box::pin(exchange.broker_closed(now))),
                },
                Task::Advancing(mut work) => {
                    let Poll::Ready((mut exchange, advanced)) = work.as_mut().poll(context) else {
                        return self.task = Task::Advancing(work);
                    };
                    if self.write(&mut exchange, advanced, scene) {
                        return self.task = Task::Idle(exchange);
                    }
                    Task::Closing(Box::pin(exchange.broker_closed(now)))
                }
                Task::Closing(mut work) => {
                    if work.as_mut().poll(context).is_pending() {
                        return self.task = Task::Closing(work);
                    }
                    Task::Gone
                }
                Task::Gone => return self.kill(scene),
            };
        }
    }

    /// Returns whether the broker is still there.
    fn read(&mut self, exchange: &mut Exchange<S>, scene: &mut Scene) -> bool {
        while let Some(frame) = self.to_proxy.receive(scene.now) {
            match frame {
                Some(frame) => exchange.handle_request(frame, scene.now),
                None => {
                    exchange.client_closed();
                    self.client_left_at = Some(scene.now);
                }
            }
        }
        while let Some(frame) = self.from_broker.receive(scene.now) {
            let Some(frame) = frame else { return false };
            if let Some(api) = exchange.streamable().filter(|_| scene.chance.one_in(2)) {
                self.to_client.send(Some(Reply { api: Some(api), frame }), scene);
                exchange.response_streamed();
                break;
            }
            exchange.handle_response(frame);
        }
        true
    }

    /// Returns whether the connection goes on.
    fn write(
        &mut self,
        exchange: &mut Exchange<S>,
        advanced: Result<(), ExchangeError>,
        scene: &mut Scene,
    ) -> bool {
        while let Some(reply) = exchange.poll_to_client() {
            self.to_client.send(Some(reply), scene);
        }
        if let Err(error) = advanced {
            note!("proxy closes on client {}: {error}", self.client);
            if matches!(error, ExchangeError::ClientFrame(_) | ExchangeError::BrokerFrame(_)) {
                scene.judge.broken(Promise::NoWeakerThanKafka, error.to_string());
            }
            return false;
        }
        while let Some(frame) = exchange.poll_to_broker() {
            self.to_broker.send(Some(frame), scene);
        }
        if exchange.wants_client_closed() {
            self.to_client.send(None, scene);
        }
        // Timers fire late, which also keeps a long wait from taking most of a run's steps.
        let timer = exchange.wake_at().map(|at| at + at.since(scene.now) * 8 + scene.chance.millis(3));
        let give_up_at = self.client_left_at.map(|at| at + SETTLE_WITHIN);
        self.wake_at = timer.into_iter().chain(give_up_at).min();
        give_up_at.is_none_or(|at| scene.now < at && exchange.has_unsettled_writes())
    }
}
