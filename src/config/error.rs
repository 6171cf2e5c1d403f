//! Why settings were refused. No message quotes a line of a file, which could hold a password.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// `detail` starts with the key, where there is one.
    #[error("{}, line {line}: {detail}", path.display())]
    Parse {
        path: PathBuf,
        line: usize,
        detail: String,
    },
    /// Settings that are well formed, and cannot be used or contradict each other.
    #[error("{0}")]
    Invalid(String),
    #[error("{place}: {cause}")]
    Within { place: String, cause: Box<Self> },
}

impl ConfigError {
    pub(super) fn within(self, place: impl Into<String>) -> Self {
        Self::Within {
            place: place.into(),
            cause: Box::new(self),
        }
    }
}

pub(super) fn invalid<T>(message: impl Into<String>) -> Result<T, ConfigError> {
    Err(ConfigError::Invalid(message.into()))
}
