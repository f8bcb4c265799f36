//! Session names and ids.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, error};

const LONGEST: usize = 40;

/// Safe as part of a ref, a path and a command line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// The first words of `text`, if it has any that can be spelled in a name.
    pub fn from_words(text: &str) -> Option<Self> {
        let start: String = text.trim_start().chars().take(200).collect();
        let plain = deunicode::deunicode(&start).to_ascii_lowercase().replace('\'', "");
        let mut slug = String::new();
        for word in plain
            .split(|character: char| !character.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .take(5)
        {
            if slug.is_empty() {
                slug.extend(word.chars().take(32));
            } else if slug.len() + word.len() < 32 {
                slug = format!("{slug}-{word}");
            } else {
                break;
            }
        }
        slug.parse().ok()
    }

    pub fn numbered(&self, number: usize) -> Self {
        if number == 1 { self.clone() } else { Self(format!("{self}-{number}")) }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let is_valid = name.len() <= LONGEST
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && !(name.contains("..") || name.ends_with('.') || name.ends_with(".lock"));
        if is_valid {
            return Ok(Self(name.to_owned()));
        }
        let shown: String = name.chars().take(2 * LONGEST).collect();
        Err(error!("{shown:?} cannot be a session name: it takes up to {LONGEST} ASCII letters and digits, with `-`, `_` or `.` between, and cannot end in `.lock`")
            .hint("Try a name like `fleet new fix-login`, and give the task with `--prompt`")
            .usage())
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `NAME.xxxxxxxx`. It names the session's records, its ref and its git directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId {
    pub name: Name,
    pub suffix: String,
}

impl SessionId {
    pub fn new(name: Name) -> Self {
        Self { name, suffix: uuid::Uuid::new_v4().to_string()[..8].to_owned() }
    }

    pub fn parse(id: &str) -> Option<Self> {
        let (name, suffix) = id.rsplit_once('.')?;
        let is_suffix = suffix.len() == 8 && suffix.bytes().all(|byte| byte.is_ascii_hexdigit());
        Some(Self { name: name.parse().ok().filter(|_| is_suffix)?, suffix: suffix.to_owned() })
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.name, self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slugs_keep_whole_words() {
        let slug = |text| Name::from_words(text).map(|name| name.0);
        assert_eq!(
            slug("Fix the user's login bug, then test it").unwrap(),
            "fix-the-users-login-bug"
        );
        assert_eq!(slug("Größe ändern").unwrap(), "grosse-andern");
        assert_eq!(slug("internationalisation documentation").unwrap(), "internationalisation");
        assert_eq!(slug("?!"), None);
    }

    #[test]
    fn refuses_names_that_git_or_a_path_would_misread() {
        for name in ["", "-x", "a b", "a/b", "a..b", "x.lock", "x.", "$x", "é", &"x".repeat(41)] {
            assert!(name.parse::<Name>().is_err(), "{name}");
        }
        assert!("v1.2_x-Y".parse::<Name>().is_ok());
    }
}
