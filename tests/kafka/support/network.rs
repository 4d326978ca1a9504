//! The network in front of some brokers. It delays, counts and holds plaintext Kafka traffic.
//!
//! Unlike `Cluster::relay` it has addresses of its own, which it puts into Metadata. So it carries one
//! test's traffic and no other, even on the shared cluster.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse, MetadataResponse, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
use parking_lot::{Condvar, Mutex};

use super::disguise::Disguise;
use super::ports::Ports;
use super::raw::read_frame;
use super::wait_until;

/// On their way in one direction of one connection. Beyond this the sender has to wait, as with TCP's window.
const FRAMES_MAX: usize = 1024;

pub struct Network(Arc<State>);

struct State {
    ports: Ports,
    /// The broker behind each of the ports.
    brokers: Vec<String>,
    one_way: Duration,
    disguise: Disguise,
    links: Mutex<Vec<Arc<Link>>>,
    is_holding: Mutex<bool>,
    released: Condvar,
    closed: AtomicBool,
}

struct Link {
    near: TcpStream,
    far: TcpStream,
    /// The API and version of each request whose response is to be rewritten, by correlation id.
    awaited: Mutex<HashMap<[u8; 4], (ApiKey, i16)>>,
    traffic: Mutex<Traffic>,
}

/// What has crossed the network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub produce_requests: usize,
    pub other_requests: usize,
    /// These two are among the others.
    pub fetch_requests: usize,
    pub offset_requests: usize,
    /// In a version that the disguise does not offer. Each cuts its connection, as a broker would.
    pub unsupported_requests: usize,
    /// Those that have been passed on, so not those being held.
    pub responses: usize,
    /// The most requests that one connection had unanswered.
    pub most_in_flight: usize,
}

impl Network {
    /// `bootstrap` must list every broker, as it is advertised.
    pub fn to(bootstrap: &str) -> Self {
        Self::new(bootstrap, Duration::ZERO, Disguise::NONE)
    }

    pub fn delayed(bootstrap: &str, round_trip: Duration) -> Self {
        Self::new(bootstrap, round_trip, Disguise::NONE)
    }

    pub fn disguised(bootstrap: &str, disguise: Disguise) -> Self {
        Self::new(bootstrap, Duration::ZERO, disguise)
    }

    fn new(bootstrap: &str, round_trip: Duration, disguise: Disguise) -> Self {
        let state = Arc::new(State {
            ports: Ports::reserve(),
            brokers: bootstrap.split(',').map(str::to_owned).collect(),
            one_way: round_trip / 2,
            disguise,
            links: Mutex::default(),
            is_holding: false.into(),
            released: Condvar::new(),
            closed: false.into(),
        });
        for (address, broker) in state.addresses().zip(state.brokers.clone()) {
            let (listener, state) = (TcpListener::bind(address).unwrap(), state.clone());
            thread::spawn(move || {
                for near in listener.incoming().flatten().take_while(|_| !state.closed.load(SeqCst)) {
                    state.link(near, &broker).ok();
                }
            });
        }
        Self(state)
    }

    pub fn bootstrap(&self) -> String {
        self.0.addresses().collect::<Vec<_>>().join(",")
    }

    /// Keeps back every response until `release`. Requests still reach the brokers.
    pub fn hold_responses(&self) {
        *self.0.is_holding.lock() = true;
    }

    pub fn release(&self) {
        *self.0.is_holding.lock() = false;
        self.0.released.notify_all();
    }

    /// On all connections, which includes those that a proxy opens for itself.
    pub fn traffic(&self) -> Traffic {
        self.sum(|_| true)
    }

    /// On the connections that have carried a Produce request.
    pub fn producers_traffic(&self) -> Traffic {
        self.sum(|traffic| traffic.produce_requests > 0)
    }

    /// Until this many have set out for the brokers, counted from the start.
    #[track_caller]
    pub fn wait_for_produce_requests(&self, count: usize) {
        wait_until(&format!("{count} Produce requests"), || self.traffic().produce_requests >= count);
    }

    fn sum(&self, counts: impl Fn(&Traffic) -> bool) -> Traffic {
        let links = self.0.links.lock();
        let each = links.iter().map(|link| *link.traffic.lock()).filter(counts);
        each.fold(Traffic::default(), |sum, one| Traffic {
            produce_requests: sum.produce_requests + one.produce_requests,
            other_requests: sum.other_requests + one.other_requests,
            fetch_requests: sum.fetch_requests + one.fetch_requests,
            offset_requests: sum.offset_requests + one.offset_requests,
            unsupported_requests: sum.unsupported_requests + one.unsupported_requests,
            responses: sum.responses + one.responses,
            most_in_flight: sum.most_in_flight.max(one.most_in_flight),
        })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.0.closed.store(true, SeqCst);
        self.release();
        self.0.addresses().for_each(|address| drop(TcpStream::connect(address)));
        self.0.links.lock().drain(..).for_each(|link| link.cut());
    }
}

impl State {
    fn addresses(&self) -> impl Iterator<Item = String> {
        (0..self.brokers.len() as u16).map(|index| self.ports.address(index))
    }

    fn link(self: &Arc<Self>, near: TcpStream, broker: &str) -> io::Result<()> {
        let far = TcpStream::connect(broker)?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let link = Arc::new(Link { near, far, awaited: Mutex::default(), traffic: Mutex::default() });
        self.links.lock().push(link.clone());
        let (state, requests) = (self.clone(), link.clone());
        thread::spawn(move || {
            state.carry(&requests.near, &requests.far, |request| state.pass_request(&requests, request));
        });
        let state = self.clone();
        thread::spawn(move || {
            state.carry(&link.far, &link.near, |response| Some(state.pass_response(&link, response)));
        });
        Ok(())
    }

    /// One thread reads and another writes, so that frames are delayed side by side and not in turn.
    fn carry(&self, from: &TcpStream, mut to: &TcpStream, pass: impl Fn(Vec<u8>) -> Option<Vec<u8>>) {
        let (departures, arrivals) = mpsc::sync_channel::<(Instant, Vec<u8>)>(FRAMES_MAX);
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut is_open = true;
                for (due, frame) in arrivals {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    is_open = is_open && to.write_all(&frame).is_ok();
                }
                to.shutdown(Shutdown::Write).ok();
            });
            let mut from = BufReader::with_capacity(64 << 10, from);
            while let Some(frame) = read_frame(&mut from).ok().and_then(&pass) {
                departures.send((Instant::now() + self.one_way, frame)).unwrap();
            }
            drop(departures);
        });
    }

    fn pass_request(&self, link: &Link, request: Vec<u8>) -> Option<Vec<u8>> {
        let [key, version] = [4, 6].map(|at| i16::from_be_bytes([request[at], request[at + 1]]));
        let mut traffic = link.traffic.lock();
        if version > self.disguise.newest_version(key) {
            traffic.unsupported_requests += 1;
            link.cut();
            return None;
        }
        let api = ApiKey::try_from(key).ok();
        traffic.fetch_requests += usize::from(api == Some(ApiKey::Fetch));
        traffic.offset_requests += usize::from(api == Some(ApiKey::ListOffsets));
        match api {
            Some(ApiKey::Produce) => traffic.produce_requests += 1,
            _ => traffic.other_requests += 1,
        }
        let in_flight = traffic.produce_requests + traffic.other_requests - traffic.responses;
        traffic.most_in_flight = traffic.most_in_flight.max(in_flight);
        if let Some(api @ (ApiKey::Metadata | ApiKey::ApiVersions)) = api {
            link.awaited.lock().insert(request[8..12].try_into().unwrap(), (api, version));
        }
        Some(request)
    }

    fn pass_response(&self, link: &Link, response: Vec<u8>) -> Vec<u8> {
        self.released.wait_while(&mut self.is_holding.lock(), |is_holding| *is_holding);
        link.traffic.lock().responses += 1;
        let awaited = link.awaited.lock().remove(&response[4..8]);
        match awaited {
            Some((ApiKey::Metadata, version)) => {
                rewrite(response, version, |metadata: &mut MetadataResponse| {
                    for broker in &mut metadata.brokers {
                        let address = format!("{}:{}", broker.host, broker.port);
                        let index = self.brokers.iter().position(|known| *known == address);
                        broker.port = self.ports.port(index.expect("a broker is not listed") as u16).into();
                    }
                    self.disguise.change_metadata(metadata);
                })
            }
            // An error has the layout of version 0, and version 5 has that of version 4.
            Some((_, version)) if response[8..10] == [0, 0] => {
                rewrite(response, version.min(4), |offer: &mut ApiVersionsResponse| {
                    for api in &mut offer.api_keys {
                        api.max_version = api.max_version.min(self.disguise.newest_version(api.api_key));
                    }
                })
            }
            _ => response,
        }
    }
}

impl Link {
    fn cut(&self) {
        self.near.shutdown(Shutdown::Both).ok();
        self.far.shutdown(Shutdown::Both).ok();
    }
}

fn rewrite<R: Decodable + Encodable + HeaderVersion>(
    frame: Vec<u8>,
    version: i16,
    change: impl FnOnce(&mut R),
) -> Vec<u8> {
    let mut body = Bytes::from(frame).slice(4..);
    let header = ResponseHeader::decode(&mut body, R::header_version(version)).unwrap();
    let mut response = R::decode(&mut body, version).unwrap();
    change(&mut response);
    let mut frame = vec![0; 4];
    header.encode(&mut frame, R::header_version(version)).unwrap();
    response.encode(&mut frame, version).unwrap();
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_be_bytes());
    frame
}
