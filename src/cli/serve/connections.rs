//! Accepting connections. axum's own loop neither bounds them nor ends one that sends nothing.

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

const MAX_CONNECTIONS: usize = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// It also ends an idle connection, so it is longer than clients keep theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
/// How long the requests that are under way may take after a signal.
const GRACE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);

/// Serves while `goes_on`, which is asked a few times a second.
pub(super) async fn serve(
    listener: TcpListener,
    router: Router,
    mut goes_on: impl FnMut() -> bool,
) {
    let (open, mut http) = (GracefulShutdown::new(), http1::Builder::new());
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES);
    while goes_on() {
        match timeout(TICK, listener.accept()).await {
            Ok(Ok((stream, _))) if open.count() >= MAX_CONNECTIONS => {
                let refusal = b"HTTP/1.1 429 Too Many Requests\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
                stream
                    .into_std()
                    .and_then(|mut stream| std::io::Write::write(&mut stream, refusal))
                    .ok();
            }
            Ok(Ok((stream, _))) => {
                // A token should leave at once, however small it is.
                stream.set_nodelay(true).ok();
                let service = TowerToHyperService::new(router.clone());
                tokio::spawn(open.watch(http.serve_connection(TokioIo::new(stream), service)));
            }
            // The process may have run out of descriptors until some connection ends.
            Ok(Err(_)) => sleep(TICK).await,
            Err(_) => {}
        }
    }
    drop(listener);
    timeout(GRACE, open.shutdown()).await.ok();
}
