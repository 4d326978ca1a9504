//! Serves HTTP within bounds, so that silent callers cannot use up the proxy's descriptors.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

const CONNECTIONS_MAX: usize = 64;
const HEADERS_TIME_MAX: Duration = Duration::from_secs(5);
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, router: Router) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let mut http = http1::Builder::new();
    http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(HEADERS_TIME_MAX);
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        let connection =
            http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            // Whatever goes wrong here is the caller's to notice.
            drop((timeout(CONNECTION_TIME_MAX, connection).await, place));
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silent_callers_are_sent_away_and_make_room() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut callers = Vec::new();
        for _ in 0..CONNECTIONS_MAX + 1 {
            callers.push(TcpStream::connect(address).await.unwrap());
        }
        let started = tokio::time::Instant::now();
        tokio::spawn(serve(listener, Router::new()));
        for mut caller in callers {
            caller.read_to_end(&mut Vec::new()).await.unwrap();
        }
        assert!(started.elapsed() >= 2 * HEADERS_TIME_MAX, "the last one must wait for a place");
    }
}
