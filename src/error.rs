//! The one error type: what happened, and what to type next.

use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Serialisable, because a runner reports its errors to the command that asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub message: String,
    pub hint: Option<String>,
    #[serde(skip)]
    pub is_usage: bool,
}

impl Error {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), hint: None, is_usage: false }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Adds a hint unless the cause brought a more exact one.
    pub fn or_hint(self, hint: impl Display) -> Self {
        if self.hint.is_some() { self } else { self.hint(hint) }
    }

    pub fn usage(self) -> Self {
        Self { is_usage: true, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::new("the disk is full")
                    .hint("Free some space; `fleet gc` shows what fleet holds")
            }
            _ => Self::new(error),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error)
    }
}

pub trait Context<T> {
    /// Puts what was being done in front of the cause.
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Error { message: format!("{}: {}", doing(), error.message), ..error }
        })
    }
}

macro_rules! error {
    ($($format:tt)*) => { $crate::error::Error::new(format_args!($($format)*)) };
}
pub(crate) use error;
