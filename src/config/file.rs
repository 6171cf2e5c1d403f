//! Reads files, and says where one is wrong without quoting it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use super::ConfigError;
use super::error::invalid;

/// A bundle of every public root is about a twentieth of this.
const LARGEST_FILE: u64 = 4 << 20;

pub(super) fn read_text(path: &Path) -> Result<String, ConfigError> {
    let read = || {
        let mut bytes = Vec::new();
        let mut file = File::open(path)?.take(LARGEST_FILE + 1);
        if file.read_to_end(&mut bytes)? as u64 > LARGEST_FILE {
            return Err(io::Error::other("it is larger than 4 MiB"));
        }
        String::from_utf8(bytes).map_err(|_| io::Error::other("it is not text saved as UTF-8"))
    };
    read().map_err(|cause| ConfigError::Read {
        path: path.to_owned(),
        cause,
    })
}

pub(super) fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, ConfigError> {
    let text = read_text(path)?;
    let refusal = |error: &toml::de::Error, detail: String| ConfigError::Parse {
        path: path.to_owned(),
        line: 1 + line_index(&text, error),
        detail,
    };
    let root = toml::de::DeTable::parse(&text).map_err(|error| {
        let line = text.lines().nth(line_index(&text, &error));
        let hint = line.and_then(pasted).unwrap_or_default();
        refusal(&error, format!("{}{hint}", error.message()))
    })?;
    // What a failed write leaves. On a reload, the defaults would replace every route.
    if root.get_ref().is_empty() {
        return invalid(format!("{} holds no settings", path.display()));
    }
    serde_path_to_error::deserialize(toml::Deserializer::from(root)).map_err(|error| {
        let detail = match error.path().to_string().as_str() {
            "route" => "write [[route]], with two brackets, above each route".to_owned(),
            key => format!("{key}: {}", reworded(error.inner().message())),
        };
        refusal(error.inner(), detail)
    })
}

fn line_index(text: &str, error: &toml::de::Error) -> usize {
    let start = error.span().map_or(0, |span| span.start);
    text.bytes().take(start).filter(|&b| b == b'\n').count()
}

/// What a web page or a word processor puts in, and the eye does not see.
fn pasted(line: &str) -> Option<&'static str> {
    line.chars().find_map(|c| match c {
        '\u{2018}'..='\u{201f}' => Some("; the line has curly quotes"),
        _ if c.is_whitespace() && !c.is_ascii() => Some("; the line has a no-break space"),
        _ => None,
    })
}

/// Serde speaks of Rust's types, and quotes a value of the wrong one, which may be a password.
fn reworded(message: &str) -> String {
    let message = match message.rfind("expected") {
        Some(start) if message.starts_with("invalid type") => &message[start..],
        _ => message,
    };
    message
        .replace(" field `", " key `")
        .replace("a nonzero usize", "usize")
        .replace("usize", "a whole number above 0, without quotes")
        .replace("a sequence", "a list in brackets")
}
