use std::fmt;
use std::str::FromStr;

use git2::{ObjectFormat, Oid};
use serde::{Deserialize, Serialize};

use crate::error::{Error, error};

/// A whole SHA-1 or SHA-256 object id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ObjectId(pub(super) Oid);

impl ObjectId {
    pub fn short(self) -> String {
        self.to_string()[..10].to_owned()
    }

    pub fn from_hex(hex: &[u8]) -> Result<Self, Error> {
        String::from_utf8_lossy(hex).trim().parse()
    }

    /// The id that git writes for "no object", in the same hash as this one.
    pub(super) fn zeroed(self) -> String {
        "0".repeat(self.0.as_bytes().len() * 2)
    }

    pub fn is_zero(self) -> bool {
        self.0.is_zero()
    }
}

impl FromStr for ObjectId {
    type Err = Error;

    fn from_str(hex: &str) -> Result<Self, Error> {
        let format = match hex.len() {
            40 => ObjectFormat::Sha1,
            64 => ObjectFormat::Sha256,
            _ => return Err(error!("{hex:?} is not an object id")),
        };
        Ok(Self(Oid::from_str_ext(hex, format)?))
    }
}

impl TryFrom<String> for ObjectId {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self, Error> {
        hex.parse()
    }
}

impl From<ObjectId> for String {
    fn from(id: ObjectId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
