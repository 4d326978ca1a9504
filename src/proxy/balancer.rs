//! The PROXY protocol, versions 1 and 2, by which a balancer names the client behind a connection.

use std::io;
use std::net::SocketAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Version 2 has its length at the end of these, and no line of version 1 is shorter by more than a byte.
const START_BYTES: usize = 15;
const LINE_BYTES_MAX: usize = 107;

/// Reads the header and nothing after it. `None` if it names no client, as for the balancer's own checks.
pub async fn read_client(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let mut header = vec![0; START_BYTES];
    socket.read_exact(&mut header).await?;
    if header.starts_with(v2::PROTOCOL_PREFIX) {
        header.push(socket.read_u8().await?);
        let length = u16::from_be_bytes([header[START_BYTES - 1], header[START_BYTES]]);
        socket.take(length.into()).read_to_end(&mut header).await?;
        let header = v2::Header::try_from(&header[..]).map_err(|_| io::ErrorKind::InvalidData)?;
        return Ok(match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(pair) => Some((pair.source_address, pair.source_port).into()),
            v2::Addresses::IPv6(pair) => Some((pair.source_address, pair.source_port).into()),
            _ => None,
        });
    }
    while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < LINE_BYTES_MAX {
        header.push(socket.read_u8().await?);
    }
    // The parser slices text by bytes.
    let line =
        str::from_utf8(&header).ok().filter(|line| line.is_ascii()).ok_or(io::ErrorKind::InvalidData)?;
    Ok(match v1::Header::try_from(line).map_err(|_| io::ErrorKind::InvalidData)?.addresses {
        v1::Addresses::Tcp4(pair) => Some((pair.source_address, pair.source_port).into()),
        v1::Addresses::Tcp6(pair) => Some((pair.source_address, pair.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const VERSION_2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\x0a\0\0\x01\x0a\0\0\x02\0\x07\0\x08";

    fn read(mut bytes: &[u8]) -> Option<(Option<String>, &[u8])> {
        let client = read_client(&mut bytes).now_or_never().unwrap().ok()?;
        Some((client.map(|client| client.to_string()), bytes))
    }

    #[test]
    fn a_header_is_read_to_its_end_and_no_further() {
        for (header, client) in [
            (&b"PROXY TCP4 10.0.0.1 10.0.0.2 7 8\r\n"[..], Some("10.0.0.1:7")),
            (b"PROXY TCP6 ::1 ::2 7 8\r\n", Some("[::1]:7")),
            (b"PROXY UNKNOWN\r\n", None),
            (VERSION_2, Some("10.0.0.1:7")),
            (b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0", None),
        ] {
            assert_eq!(read(&[header, b"rest"].concat()), Some((client.map(str::to_owned), &b"rest"[..])));
        }
        assert_eq!(read(b"\0\0\0\x20 a frame of Kafka's"), None);
    }

    #[test]
    fn no_damage_to_a_header_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for header in [VERSION_2, b"PROXY TCP4 10.0.0.1 10.0.0.2 7 8\r\n"].repeat(20_000) {
            let mut damaged = [header, &[b' '; 100]].concat();
            for _ in 0..random.usize(1..4) {
                let any = random.u8(..);
                damaged[random.usize(..header.len())] = *random.choice(&[any, b'\r', b'\n', b' ']).unwrap();
            }
            assert!(read(&damaged).is_none_or(|(_, rest)| rest.len() <= damaged.len() - START_BYTES));
        }
    }
}
