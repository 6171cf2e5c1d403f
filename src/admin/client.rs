//! Asks a running proxy's admin port, for the `status` and `probe` subcommands.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::terminal::Screen;
use crate::address::Address;
use crate::logging::one_line;
use crate::metrics::Snapshot;
use crate::net::{DialError, Dialer, Stream};

const DEADLINE: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 64 << 20;
/// Some other server's error page is not worth a screen.
const MAX_REASON_CHARS: usize = 1000;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no Masterline answers at {0}: {1}")]
    Unreachable(Address, DialError),
    #[error("{0} did not answer within {DEADLINE:?}")]
    Timeout(Address),
    #[error("{0} does not answer as Masterline's admin port does: {1}")]
    Foreign(Address, Cause),
    #[error("{status}: {reason}")]
    Refused { status: StatusCode, reason: String },
}

/// The body of a 200 response.
pub async fn get(admin: &Address, path: &str) -> Result<Bytes, Error> {
    let dialled = Dialer::default().dial(admin).await;
    let stream = dialled.map_err(|cause| Error::Unreachable(admin.clone(), cause))?;
    let (status, body) = timeout(DEADLINE, exchange(stream, admin, path))
        .await
        .map_err(|_| Error::Timeout(admin.clone()))?
        .map_err(|cause| Error::Foreign(admin.clone(), cause))?;
    if status == StatusCode::OK {
        return Ok(body);
    }
    let reason = one_line(String::from_utf8_lossy(&body).trim());
    let reason = reason.chars().take(MAX_REASON_CHARS).collect();
    Err(Error::Refused { status, reason })
}

/// What `masterline status` prints. It ends in a newline.
pub async fn status(admin: &Address, json: bool) -> Result<String, Error> {
    let body = get(admin, "/status").await?;
    let snapshot: Snapshot = serde_json::from_slice(&body)
        .map_err(|cause| Error::Foreign(admin.clone(), cause.into()))?;
    Ok(if json {
        String::from_utf8_lossy(&body).into_owned()
    } else {
        Screen(&snapshot).to_string()
    })
}

async fn exchange(
    stream: Stream,
    host: &Address,
    path: &str,
) -> Result<(StatusCode, Bytes), Cause> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // The connection ends with the response or with the sender, and the sender reports its errors.
    tokio::spawn(connection);
    let request = Request::get(path)
        .header(header::HOST, host.to_string())
        .body(Empty::<Bytes>::new())?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await?;
    Ok((head.status, body.to_bytes()))
}
