//! Log output on standard error. One event is one line, whatever text it carries.

use std::io::{self, Write};

use tracing::Level;

use crate::config::LogFormat;

pub fn start(format: LogFormat, level: Level) {
    // Reporting a failed write would panic on the same broken descriptor.
    let builder = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => builder.with_writer(|| OneLine(io::stderr())).init(),
        LogFormat::Json => (builder.json().flatten_event(true))
            .with_writer(io::stderr)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_forge_a_line() {
        let mut log = OneLine(Vec::new());
        let event = "WARN é\r\nINFO forged\u{1b}[2J\u{85}\u{2028}\n";
        log.write_all(event.as_bytes()).unwrap();
        let escaped = r"WARN é\r\nINFO forged\u{1b}[2J\u{85}\u{2028}";
        assert_eq!(String::from_utf8(log.0).unwrap(), format!("{escaped}\n"));
    }
}
