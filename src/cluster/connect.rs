//! Opening a connection to one broker.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::stream::{Stream, tune};
use super::tls::explain;
use super::{Address, ClusterError};

const DIAL_TIME_MAX: Duration = Duration::from_secs(10);

/// How long a candidate may stay silent before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

pub async fn open(address: &Address, tls: Option<Arc<ClientConfig>>) -> Result<Stream, ClusterError> {
    let unreachable = |cause: String| ClusterError::Unreachable { address: address.clone(), cause };
    let socket = match timeout(DIAL_TIME_MAX, open_socket(address)).await {
        Ok(opened) => opened.map_err(|error| unreachable(error.to_string()))?,
        Err(_) => return Err(unreachable(format!("no answer in {DIAL_TIME_MAX:?}"))),
    };
    let Some(config) = tls else { return Ok(Stream::Plain(socket)) };

    let failed = |cause: String| ClusterError::Tls { address: address.clone(), cause };
    let name = ServerName::try_from(address.host.clone()).map_err(|error| failed(error.to_string()))?;
    match timeout(DIAL_TIME_MAX, Box::pin(TlsConnector::from(config).connect(name, socket))).await {
        Ok(Ok(stream)) => Ok(Stream::Tls(Box::new(stream.into()))),
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Err(failed(explain(&error))),
        Ok(Err(error)) => Err(failed(format!("it hung up ({error}); that port may not use TLS"))),
        Err(_) => Err(failed(format!("no handshake in {DIAL_TIME_MAX:?}"))),
    }
}

async fn open_socket(address: &Address) -> io::Result<TcpStream> {
    let resolved = lookup_host((address.host.as_str(), address.port)).await?.collect();
    let socket = first_success(resolved, TcpStream::connect)
        .await
        .map_err(|errors| errors.into_iter().next().unwrap_or(io::Error::other("the name has no address")))?;
    tune(&socket)?;
    Ok(socket)
}

/// Tries the candidates in order, without letting a silent one hold up the rest.
pub async fn first_success<C, T, E, F: Future<Output = Result<T, E>>>(
    candidates: Vec<C>,
    attempt: impl Fn(C) -> F,
) -> Result<T, Vec<E>> {
    let mut waiting = candidates.into_iter();
    let mut running = futures_util::stream::FuturesUnordered::new();
    let mut errors = Vec::new();
    loop {
        running.extend(waiting.next().map(&attempt));
        tokio::select! {
            outcome = running.next() => match outcome {
                Some(Ok(value)) => return Ok(value),
                Some(Err(error)) => errors.push(error),
                None => return Err(errors),
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_candidate_does_not_hold_up_the_rest() {
        let attempt = |name| async move {
            match name {
                "silent" => std::future::pending().await,
                "good" => Ok(name),
                _ => Err(name),
            }
        };
        assert_eq!(first_success(vec!["silent", "bad", "good"], attempt).await, Ok("good"));
        assert_eq!(first_success(vec!["bad", "worse"], attempt).await, Err(vec!["bad", "worse"]));
    }
}
