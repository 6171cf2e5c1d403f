//! Log output on standard error. One event is one line, whatever text it carries.
//!
//! Discovery and the workers log from their own threads, so a reader that stalls loses lines and
//! stalls nobody. The next line that gets through says how many were lost.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Mutex;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::Level;

use crate::config::LogFormat;

/// A pipe that reports room takes this much without blocking.
const PIPE_BUF: usize = 4096;

pub fn start(format: LogFormat, level: Level) {
    // Reporting a failed write would panic on the same broken descriptor.
    let builder = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    let output = Impatient::new(io::stderr(), format);
    match format {
        LogFormat::Text => builder.with_writer(Mutex::new(OneLine(output))).init(),
        LogFormat::Json => (builder.json().flatten_event(true))
            .with_writer(Mutex::new(output))
            .init(),
    }
}

/// Escapes whatever could start another line, or drive a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// The formatter hands over each event whole, in one write.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let line = one_line(text.strip_suffix('\n').unwrap_or(&text)) + "\n";
        self.0.write_all(line.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Takes one line in each write, and drops what the output has no room for.
struct Impatient<W> {
    output: W,
    format: LogFormat,
    lost: u64,
    /// The output ends in the middle of a line.
    cut: bool,
}

impl<W: Write + AsFd> Impatient<W> {
    fn new(output: W, format: LogFormat) -> Self {
        Self {
            output,
            format,
            lost: 0,
            cut: false,
        }
    }

    /// Ends a line that was cut short first, so that this one is not glued to it.
    fn offer(&mut self, line: &[u8]) -> bool {
        (!self.cut || self.put(b"\n")) && line.chunks(PIPE_BUF).all(|chunk| self.put(chunk))
    }

    fn put(&mut self, chunk: &[u8]) -> bool {
        let mut wanted = [PollFd::new(&self.output, PollFlags::OUT)];
        let is_full = poll(&mut wanted, Some(&Timespec::default())) == Ok(0);
        let written = !is_full && self.output.write_all(chunk).is_ok();
        if written {
            self.cut = !chunk.ends_with(b"\n");
        }
        written
    }

    fn own_up(&mut self) -> bool {
        let message = format!(
            "{} log lines were lost: nobody read them in time",
            self.lost
        );
        let notice = match self.format {
            LogFormat::Text => format!("WARN {message}\n"),
            LogFormat::Json => format!("{{\"level\":\"WARN\",\"message\":\"{message}\"}}\n"),
        };
        self.offer(notice.as_bytes())
    }
}

impl<W: Write + AsFd> Write for Impatient<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.lost > 0 && self.own_up() {
            self.lost = 0;
        }
        if !self.offer(line) {
            self.lost += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_stalled_reader_blocks_nobody_and_hears_what_it_missed() {
        let (mut reader, output) = io::pipe().unwrap();
        let mut log = Impatient::new(output, LogFormat::Text);
        let mut taken = 0;
        while log.lost < 3 {
            log.write_all(b"line\n").unwrap();
            taken += usize::from(log.lost == 0);
        }
        reader.read_exact(&mut vec![0; 5 * taken]).unwrap();
        log.write_all(b"next\n").unwrap();
        drop(log);
        let rest = io::read_to_string(reader).unwrap();
        assert_eq!(
            rest,
            "WARN 3 log lines were lost: nobody read them in time\nnext\n"
        );
    }

    #[test]
    fn a_line_that_was_cut_short_spoils_no_other() {
        let (mut reader, output) = io::pipe().unwrap();
        let mut log = Impatient::new(output, LogFormat::Text);
        let longer_than_a_pipe = "x".repeat(2 << 20) + "\n";
        log.write_all(longer_than_a_pipe.as_bytes()).unwrap();
        assert_ne!(reader.read(&mut vec![0; 2 << 20]).unwrap(), 0);
        log.write_all(b"next\n").unwrap();
        drop(log);
        assert_eq!(
            io::read_to_string(reader).unwrap(),
            "\nWARN 1 log lines were lost: nobody read them in time\nnext\n"
        );
    }

    #[test]
    fn outside_text_cannot_forge_a_line() {
        let mut log = OneLine(Vec::new());
        let event = "WARN é\r\nINFO forged\u{1b}[2J\u{85}\u{2028}\n";
        log.write_all(event.as_bytes()).unwrap();
        let escaped = r"WARN é\r\nINFO forged\u{1b}[2J\u{85}\u{2028}";
        assert_eq!(String::from_utf8(log.0).unwrap(), format!("{escaped}\n"));
    }
}
