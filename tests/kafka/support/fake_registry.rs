//! A schema registry that can be made slow or broken, ask for a login and speak TLS. It also gives GUIDs, which
//! Apicurio does not. `fields::serializers` runs the same serializers against it and against Apicurio.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::{Value, json};

pub struct FakeRegistry {
    pub url: String,
    port: u16,
    state: Arc<Mutex<Option<State>>>,
}

#[derive(Default)]
pub struct State {
    /// Each as it was registered, with its subject. Its id is its position plus one.
    pub schemas: Vec<Value>,
    /// How often each path has been asked for.
    pub asked: BTreeMap<String, usize>,
    /// Requests wait while this is set.
    pub hangs: bool,
    /// A status line and headers to answer everything with.
    pub fails_with: Option<String>,
    pub wants_authorization: Option<String>,
}

impl FakeRegistry {
    pub fn start() -> Self {
        Self::with_tls(None)
    }

    pub fn with_tls(tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, state) =
            (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(Some(State::default()))));
        let url = format!("http{}://127.0.0.1:{port}", if tls.is_some() { "s" } else { "" });
        let shared = state.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| shared.lock().is_some()) {
                let (tls, state) = (tls.clone(), shared.clone());
                std::thread::spawn(move || {
                    match tls.map(|tls| rustls::ServerConnection::new(tls).unwrap()) {
                        Some(session) => serve(rustls::StreamOwned::new(session, socket), &state),
                        None => serve(socket, &state),
                    }
                });
            }
        });
        Self { url, port, state }
    }

    pub fn state(&self) -> MappedMutexGuard<'_, State> {
        MutexGuard::map(self.state.lock(), |state| state.as_mut().unwrap())
    }

    /// Returns the prefix that names it.
    pub fn register(&self, subject: &str, schema: Value) -> Vec<u8> {
        let id = self.state().register(subject, schema)["id"].as_u64().unwrap() as u32;
        [&[0][..], &id.to_be_bytes()].concat()
    }
}

impl Drop for FakeRegistry {
    fn drop(&mut self) {
        *self.state.lock() = None;
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

impl State {
    fn register(&mut self, subject: &str, mut schema: Value) -> Value {
        let of_subject = || self.schemas.iter().filter(|known| known["subject"] == subject);
        if let Some(known) = of_subject().find(|known| known["schema"] == schema["schema"]) {
            return known.clone();
        }
        let id = self.schemas.len() + 1;
        (schema["subject"], schema["version"]) = (json!(subject), json!(of_subject().count() + 1));
        (schema["id"], schema["guid"]) = (json!(id), json!(uuid::Uuid::from_u128(id as u128).to_string()));
        self.schemas.push(schema.clone());
        schema
    }

    fn answer(&mut self, method: &str, path: &str, body: &[u8]) -> Option<Value> {
        let decoded =
            |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let segments: Vec<_> = path.split('?').next()?.split('/').skip(1).map(decoded).collect();
        let find = |is_it: &dyn Fn(&Value) -> bool| self.schemas.iter().find(|known| is_it(known)).cloned();
        match (method, &Vec::from_iter(segments.iter().map(String::as_str))[..]) {
            ("POST", ["subjects", subject, ..]) => {
                Some(self.register(subject, serde_json::from_slice(body).ok()?))
            }
            (_, ["schemas", "ids", id]) => find(&|known| known["id"].as_u64() == id.parse().ok()),
            (_, ["schemas", "guids", guid]) => find(&|known| known["guid"] == *guid),
            (_, ["subjects", subject, "versions", version]) => find(&|known| {
                known["subject"] == *subject && known["version"].as_u64() == version.parse().ok()
            }),
            _ => None,
        }
    }
}

fn serve(socket: impl Read + Write, state: &Mutex<Option<State>>) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    let head: Vec<_> =
        socket.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |wanted: &str| {
        let mut headers = head.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.to_owned())
    };
    let mut body = vec![0; header("content-length").map_or(0, |len| len.parse().unwrap())];
    socket.read_exact(&mut body)?;
    let [method, path, _] = Vec::from_iter(head.iter().take(1).flat_map(|line| line.split(' ')))[..] else {
        return Ok(());
    };
    state.lock().iter_mut().for_each(|state| *state.asked.entry(path.to_owned()).or_default() += 1);
    while state.lock().as_ref().is_some_and(|state| state.hangs) {
        std::thread::sleep(Duration::from_millis(5));
    }
    let Some((status, answer)) = state.lock().as_mut().map(|state| match state.fails_with.clone() {
        Some(status) => (status, None),
        None if state.wants_authorization != header("authorization") => ("401 Unauthorized".to_owned(), None),
        None => match state.answer(method, path, &body) {
            Some(answer) => ("200 OK".to_owned(), Some(answer)),
            None => ("404 Not Found".to_owned(), None),
        },
    }) else {
        return Ok(());
    };
    let answer = answer.unwrap_or(json!({"error_code": 40403, "message": "not found"})).to_string();
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", answer.len());
    socket.get_mut().write_all((head + &answer).as_bytes())?;
    socket.get_mut().flush()
}
