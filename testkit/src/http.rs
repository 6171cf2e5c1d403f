//! Just enough HTTP to read the admin endpoints.

use std::io::{self, Read, Write};

use crate::Endpoint;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).expect("the body is not JSON")
    }
}

/// GETs `path` from `host:port`.
pub fn http_get(address: &str, path: &str) -> io::Result<Response> {
    let mut stream = Endpoint::tcp(address).open()?;
    // HTTP/1.0 rules out chunks, and the close marks the body's end.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let parse = || {
        let (head, body) = text.split_once("\r\n\r\n")?;
        let status = head.split(' ').nth(1)?.parse().ok()?;
        Some(Response {
            status,
            head: head.into(),
            body: body.into(),
        })
    };
    parse().ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
}
