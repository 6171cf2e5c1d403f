//! A raw RESP client. It sends exactly what it is given, and never retries or reconnects.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::time::Duration;

use socket2::Socket;

use crate::Value;
use crate::endpoint::Stream;

/// Made by [`crate::Endpoint::connect`]. An error reply is a [`Value`], not a failure.
pub struct Client {
    stream: BufReader<Stream>,
}

/// One command as an array of bulk strings.
pub fn encode(command: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u8> {
    let arguments: Vec<_> = command.into_iter().collect();
    let mut bytes = format!("*{}\r\n", arguments.len()).into_bytes();
    for argument in &arguments {
        let argument = argument.as_ref();
        bytes.reserve(argument.len() + 32);
        bytes.extend_from_slice(format!("${}\r\n", argument.len()).as_bytes());
        bytes.extend_from_slice(argument);
        bytes.extend_from_slice(b"\r\n");
    }
    bytes
}

impl Client {
    pub(crate) fn new(stream: Stream) -> Self {
        Self {
            stream: BufReader::new(stream),
        }
    }

    /// Sends a command and reads one reply: `call(["SET", "k", "v"])`.
    #[track_caller]
    pub fn call(&mut self, command: impl IntoIterator<Item: AsRef<[u8]>>) -> Value {
        self.send(command);
        self.read()
    }

    /// [`Self::call`] with the command's words in one string: `run("SET k v")`.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Value {
        self.call(line.split_whitespace())
    }

    /// Sends the commands in one write, and reads one reply for each.
    #[track_caller]
    pub fn pipeline(&mut self, lines: &[impl AsRef<str>]) -> Vec<Value> {
        self.send_all(lines);
        self.read_many(lines.len())
    }

    #[track_caller]
    pub fn send(&mut self, command: impl IntoIterator<Item: AsRef<[u8]>>) {
        self.send_raw(&encode(command));
    }

    /// Sends the commands in one write: `send_all(&["MULTI", "INCR n", "EXEC"])`.
    #[track_caller]
    pub fn send_all(&mut self, lines: &[impl AsRef<str>]) {
        let commands: Vec<_> = lines
            .iter()
            .map(|line| encode(line.as_ref().split_whitespace()))
            .collect();
        self.send_raw(&commands.concat());
    }

    #[track_caller]
    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.try_send_raw(bytes).expect("cannot send");
    }

    /// The next reply or push.
    #[track_caller]
    pub fn read(&mut self) -> Value {
        self.try_read().expect("no reply")
    }

    #[track_caller]
    pub fn read_many(&mut self, count: usize) -> Vec<Value> {
        (0..count)
            .map(|_| self.try_read())
            .collect::<Result<_, _>>()
            .expect("too few replies")
    }

    /// The exact bytes of the next reply or push.
    #[track_caller]
    pub fn read_raw(&mut self) -> Vec<u8> {
        self.try_read_frame().expect("no reply").1
    }

    /// Everything up to the moment when the peer closes or resets the connection.
    #[track_caller]
    pub fn read_to_end(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Err(error) = self.stream.read_to_end(&mut bytes) {
            assert!(!timed_out(&error), "still open after {} bytes", bytes.len());
        }
        bytes
    }

    /// Asserts that the peer closes the connection without sending anything more.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        assert_eq!(
            self.read_to_end().escape_ascii().to_string(),
            "",
            "bytes before the close"
        );
    }

    /// Whether the connection stays open for `period` with nothing to read. Consumes nothing.
    pub fn is_silent_for(&mut self, period: Duration) -> bool {
        let usual = self.socket().read_timeout().expect("cannot read a timeout");
        self.socket()
            .set_read_timeout(Some(period))
            .expect("cannot set a timeout");
        let silent = self.stream.fill_buf().is_err_and(|error| timed_out(&error));
        self.socket()
            .set_read_timeout(usual)
            .expect("cannot set a timeout");
        silent
    }

    /// Whether a reply has begun to arrive, or the peer has closed. Never waits.
    pub fn has_input(&mut self) -> bool {
        self.socket()
            .set_nonblocking(true)
            .expect("cannot set a mode");
        let silent = self.stream.fill_buf().is_err_and(|error| timed_out(&error));
        self.socket()
            .set_nonblocking(false)
            .expect("cannot set a mode");
        !silent
    }

    /// Half-closes: the peer reads the end of the stream, and can still reply.
    #[track_caller]
    pub fn close_write(&mut self) {
        self.stream
            .get_mut()
            .close_write()
            .expect("cannot half-close");
    }

    /// Closes with a reset, as when the client's host has lost the connection.
    pub fn abort(self) {
        self.socket()
            .set_linger(Some(Duration::ZERO))
            .expect("cannot set linger");
    }

    pub fn socket(&self) -> &Socket {
        self.stream.get_ref().socket()
    }

    /// One field of `INFO everything`.
    #[track_caller]
    pub fn info(&mut self, key: &str) -> Option<String> {
        let info = self.run("INFO everything").text();
        info.lines()
            .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.to_owned()))
    }

    pub fn try_call(&mut self, command: impl IntoIterator<Item: AsRef<[u8]>>) -> io::Result<Value> {
        self.try_send_raw(&encode(command))?;
        self.try_read()
    }

    pub fn try_send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes)?;
        self.stream.get_mut().flush()
    }

    pub fn try_read(&mut self) -> io::Result<Value> {
        Ok(self.try_read_frame()?.0)
    }

    /// The next reply or push, parsed and as its exact bytes.
    pub fn try_read_frame(&mut self) -> io::Result<(Value, Vec<u8>)> {
        let mut raw = Vec::new();
        match Value::read(&mut self.stream, &mut raw) {
            Ok(value) => Ok((value, raw)),
            Err(error) if timed_out(&error) => Err(ErrorKind::TimedOut.into()),
            Err(error) => Err(error),
        }
    }
}

/// Raw bytes, for streams that are not RESP, such as the answer to SYNC.
impl Read for Client {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

fn timed_out(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}
