//! The admin port: metrics, probes and the status page, over HTTP/1.
//!
//! The admin port only reads, and nothing that it can reach holds a secret. A connection carries one request,
//! and is bounded in size and time.

pub mod client;
mod endpoints;
mod terminal;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{poll_fn, ready};
use std::io;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use crate::metrics::{AdminRefusal, Metrics};
use crate::net::{Incoming, Listener, Stream};

pub(crate) const MAX_CONNECTIONS: usize = 64;
/// Browsers send the cookies of every other service on the same host.
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// For the request and the response together.
const DEADLINE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Call it inside a runtime. The port is served for as long as the future is polled.
pub fn serve(listener: Listener, metrics: Metrics) -> io::Result<impl Future<Output = ()> + Send> {
    Ok(accept(listener.into_incoming()?, metrics))
}

async fn accept(mut incoming: Incoming, metrics: Metrics) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let accepted = poll_fn(|cx| incoming.poll_accept(cx)).await;
        let Ok(stream) = accepted.and_then(|accepted| accepted.into_stream()) else {
            // Descriptors have run out, and the listener stays readable until some are free.
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        // The oldest makes room: refusing the newest would let idle connections fail a liveness probe.
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            metrics.admin_refused(AdminRefusal::Connections);
        }
        open.push_back(tokio::spawn(converse(stream, metrics.clone())));
        // A burst is answered as it is accepted, and so does not pile up to the limit.
        yield_now().await;
    }
}

async fn converse(stream: Stream, metrics: Metrics) {
    let respond = |request| ready(Ok::<_, Infallible>(endpoints::respond(&request, &metrics)));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service_fn(respond));
    let refusal = match timeout(DEADLINE, connection).await {
        Err(_) => AdminRefusal::Timeout,
        Ok(Err(error)) if error.is_parse_too_large() => AdminRefusal::HeaderSize,
        Ok(Err(error)) if error.is_parse() => AdminRefusal::Malformed,
        Ok(_) => return,
    };
    metrics.admin_refused(refusal);
}
