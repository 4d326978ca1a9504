//! Listening sockets. They are bound as brokers become known, and handed to whoever accepts.

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// After a restart every client dials at once. The kernel lowers this to its own maximum.
const BACKLOG: i32 = 8192;

pub struct Binder {
    /// What the listen host resolved to.
    interfaces: Vec<SocketAddr>,
    bound: UnboundedSender<Listener>,
}

pub struct Listener {
    pub socket: TcpListener,
    /// The broker that its clients mean. None on the bootstrap address.
    pub node: Option<i32>,
}

impl Binder {
    pub fn new(interfaces: Vec<SocketAddr>) -> (Self, UnboundedReceiver<Listener>) {
        let (bound, listeners) = unbounded_channel();
        (Self { interfaces, bound }, listeners)
    }

    /// Serves this port on each of the listen host's addresses that this machine has.
    pub fn listen(&self, port: u16, node: Option<i32>) -> io::Result<()> {
        let mut sockets = Vec::new();
        let mut unavailable = io::Error::other("the host has no address");
        for mut address in self.interfaces.iter().copied() {
            address.set_port(port);
            match bind(address) {
                Ok(socket) => sockets.push(socket),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
                // `localhost` names ::1 even where IPv6 is off.
                Err(error) => unavailable = error,
            }
        }
        if sockets.is_empty() {
            return Err(unavailable);
        }
        for socket in sockets {
            // Nobody takes it once the proxy is stopping, and it is closed.
            self.bound.send(Listener { socket, node }).ok();
        }
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
