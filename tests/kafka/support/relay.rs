//! A TCP relay for plaintext Kafka traffic that loses, holds or cuts what a test names.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, ProduceResponse, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, HeaderVersion, decode_request_header_from_buffer};
use parking_lot::Mutex;

use super::raw::read_frame;
use super::wait_until;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Cuts the connection in place of passing the request on.
    LoseRequest,
    /// Cuts the connection in place of passing the response back.
    LoseResponse,
    /// Keeps the request, and all behind it, until the trap is released.
    HoldRequest,
    /// Keeps the response, and all behind it, until the trap is released.
    HoldResponse,
    /// Keeps the response, and all behind it, for this long.
    DelayResponse(Duration),
}

#[derive(Default)]
pub struct Relay(Arc<State>);

#[derive(Default)]
struct State {
    addresses: Mutex<Vec<SocketAddr>>,
    links: Mutex<Vec<Arc<Link>>>,
    traps: Mutex<Vec<Arc<Trap>>>,
    /// How often each watched process has connected.
    callers: Mutex<HashMap<u32, usize>>,
    /// `None` unless a test has asked for them.
    write_errors: Mutex<Option<Vec<WriteError>>>,
    closed: AtomicBool,
}

/// An error that a broker gave for one partition of a Produce request.
pub struct WriteError {
    pub at: Instant,
    pub client_id: String,
    pub code: i16,
}

pub struct Trap {
    api: ApiKey,
    marker: Vec<u8>,
    fault: Fault,
    sprung: AtomicBool,
    released: AtomicBool,
}

struct Link {
    near: TcpStream,
    far: TcpStream,
    /// By correlation id.
    awaited: Mutex<HashMap<Vec<u8>, Arc<Trap>>>,
    /// Unanswered Produce requests, by correlation id.
    writes: Mutex<HashMap<i32, RequestHeader>>,
    open_directions: AtomicUsize,
    answered: AtomicBool,
    is_cut: AtomicBool,
}

impl Relay {
    pub fn route(&self, listen: &str, target: &str) {
        let listener = TcpListener::bind(listen).unwrap();
        self.0.addresses.lock().push(listener.local_addr().unwrap());
        let (state, target) = (self.0.clone(), target.to_owned());
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !state.closed.load(SeqCst)) {
                state.link(near, &target).ok();
            }
        });
    }

    /// Applies `fault` once, to the next request of this API that contains `marker`. On the shared
    /// cluster the marker, such as a client id, keeps the fault away from other tests.
    pub fn trap(&self, api: ApiKey, marker: &(impl AsRef<[u8]> + ?Sized), fault: Fault) -> Arc<Trap> {
        let trap = Arc::new(Trap {
            api,
            marker: marker.as_ref().into(),
            fault,
            sprung: false.into(),
            released: false.into(),
        });
        self.0.traps.lock().push(trap.clone());
        trap
    }

    /// Cuts every connection, and returns how many there were.
    pub fn cut(&self) -> usize {
        self.0.links.lock().drain(..).map(|link| link.cut()).count()
    }

    /// Starts counting the connections that a process makes to the relay.
    pub fn watch(&self, pid: u32) {
        self.0.callers.lock().insert(pid, 0);
    }

    pub fn note_write_errors(&self) {
        self.0.write_errors.lock().get_or_insert_default();
    }

    pub fn take_write_errors(&self) -> Vec<WriteError> {
        self.0.write_errors.lock().take().unwrap_or_default()
    }

    pub fn connections_from(&self, pid: u32) -> usize {
        self.0.callers.lock()[&pid]
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.closed.store(true, SeqCst);
        for address in self.0.addresses.lock().iter() {
            TcpStream::connect(address).ok();
        }
        self.cut();
    }
}

impl Trap {
    /// Waits until the request or response has been lost, or is being held.
    #[track_caller]
    pub fn wait(&self) {
        wait_until("the trap to spring", || self.sprung.load(SeqCst));
    }

    pub fn has_sprung(&self) -> bool {
        self.sprung.load(SeqCst)
    }

    pub fn release(&self) {
        self.released.store(true, SeqCst);
    }

    fn matches(&self, request: &[u8]) -> bool {
        request.get(4..6) == Some(&(self.api as i16).to_be_bytes())
            && (self.marker.is_empty() || request.windows(self.marker.len()).any(|part| part == self.marker))
    }

    fn spring(&self, link: &Link) {
        match self.fault {
            Fault::LoseRequest | Fault::LoseResponse => link.cut(),
            Fault::DelayResponse(delay) => thread::sleep(delay),
            Fault::HoldRequest | Fault::HoldResponse => {
                self.sprung.store(true, SeqCst);
                wait_until("the trap to be released", || self.released.load(SeqCst));
            }
        }
        self.sprung.store(true, SeqCst);
    }
}

impl State {
    fn link(self: &Arc<Self>, near: TcpStream, target: &str) -> io::Result<()> {
        self.note_caller(near.peer_addr()?, near.local_addr()?);
        let far = TcpStream::connect(target).inspect_err(|_| reset(&near))?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let link = Arc::new(Link {
            near,
            far,
            awaited: Mutex::default(),
            writes: Mutex::default(),
            open_directions: 2.into(),
            answered: false.into(),
            is_cut: false.into(),
        });
        self.links.lock().push(link.clone());
        let (state, requests) = (self.clone(), link.clone());
        thread::spawn(move || {
            state.pump(&requests, &requests.near, &requests.far, |request| {
                state.note_write(&requests, request);
                state.trap_for(&requests, request)
            });
        });
        let state = self.clone();
        thread::spawn(move || {
            state.pump(&link, &link.far, &link.near, |response| {
                state.note_answer(&link, response);
                link.awaited.lock().remove(response.get(4..8)?)
            });
        });
        Ok(())
    }

    fn note_caller(&self, from: SocketAddr, to: SocketAddr) {
        let is_alive = |pid: &u32| Path::new(&format!("/proc/{pid}")).exists();
        let watched: Vec<_> = self.callers.lock().keys().copied().filter(is_alive).collect();
        if !watched.is_empty()
            && let Some(socket) = socket_between(from.port(), to.port())
            && let Some(pid) = watched.into_iter().find(|&pid| holds(pid, &socket))
        {
            *self.callers.lock().entry(pid).or_default() += 1;
        }
    }

    fn note_write(&self, link: &Link, request: &[u8]) {
        let is_write = request.get(4..6) == Some(&(ApiKey::Produce as i16).to_be_bytes());
        if is_write && self.write_errors.lock().is_some() {
            let header = decode_request_header_from_buffer(&mut &request[4..]).unwrap();
            link.writes.lock().insert(header.correlation_id, header);
        }
    }

    fn note_answer(&self, link: &Link, response: &[u8]) -> Option<()> {
        let request = link.writes.lock().remove(&i32::from_be_bytes(*response.get(4..)?.first_chunk()?))?;
        let (mut body, version) = (Bytes::copy_from_slice(&response[4..]), request.request_api_version);
        ResponseHeader::decode(&mut body, ProduceResponse::header_version(version)).unwrap();
        let topics = ProduceResponse::decode(&mut body, version).unwrap().responses;
        let codes =
            topics.iter().flat_map(|topic| &topic.partition_responses).map(|answer| answer.error_code);
        let (at, client_id) = (Instant::now(), request.client_id?.to_string());
        let errors =
            codes.filter(|&code| code != 0).map(|code| WriteError { at, client_id: client_id.clone(), code });
        self.write_errors.lock().as_mut()?.extend(errors);
        Some(())
    }

    /// The trap that springs on this request. One that springs on its response is noted for later.
    fn trap_for(&self, link: &Link, request: &[u8]) -> Option<Arc<Trap>> {
        let trap = self.traps.lock().extract_if(.., |trap| trap.matches(request)).next()?;
        if matches!(trap.fault, Fault::LoseRequest | Fault::HoldRequest) {
            return Some(trap);
        }
        link.awaited.lock().insert(request.get(8..12)?.to_vec(), trap);
        None
    }

    fn pump(
        &self,
        link: &Arc<Link>,
        from: &TcpStream,
        mut to: &TcpStream,
        trap_for: impl Fn(&[u8]) -> Option<Arc<Trap>>,
    ) {
        let mut from = BufReader::with_capacity(64 << 10, from);
        while !link.is_cut.load(SeqCst) {
            let passed = read_frame(&mut from).and_then(|frame| {
                trap_for(&frame).inspect(|trap| trap.spring(link));
                if link.is_cut.load(SeqCst) {
                    return Ok(());
                }
                link.answered.fetch_or(std::ptr::eq(to, &link.near), SeqCst);
                to.write_all(&frame)
            });
            match passed {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !link.is_cut.load(SeqCst) => {
                    to.shutdown(Shutdown::Write).ok();
                    break;
                }
                Err(_) => link.cut(),
            }
        }
        if link.open_directions.fetch_sub(1, SeqCst) == 1 {
            // Their responses will never come, as when the broker is killed, so they await other requests.
            let unsprung = std::mem::take(&mut *link.awaited.lock());
            self.traps.lock().extend(unsprung.into_values());
            self.links.lock().retain(|other| !Arc::ptr_eq(other, link));
        }
    }
}

impl Link {
    fn cut(&self) {
        self.is_cut.store(true, SeqCst);
        self.far.shutdown(Shutdown::Both).ok();
        if self.answered.load(SeqCst) {
            self.near.shutdown(Shutdown::Both).ok();
        } else {
            reset(&self.near);
        }
    }
}

/// Takes effect when the socket is dropped. Some clients give up on an orderly close before any answer.
fn reset(socket: &TcpStream) {
    socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO)).ok();
    socket.shutdown(Shutdown::Read).ok();
}

/// What a descriptor of the TCP socket from one port to the other links to.
fn socket_between(from_port: u16, to_port: u16) -> Option<PathBuf> {
    const ESTABLISHED: &str = "01";
    let (from, to) = (format!(":{from_port:04X} "), format!(":{to_port:04X} {ESTABLISHED} "));
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    let mut rows = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    let row = rows.find(|row| row.contains(&from) && row.contains(&to))?;
    Some(format!("socket:[{}]", row.split_whitespace().nth(9)?).into())
}

fn holds(pid: u32, socket: &Path) -> bool {
    let mut descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|descriptor| descriptor.path().read_link().is_ok_and(|target| target == socket))
}
