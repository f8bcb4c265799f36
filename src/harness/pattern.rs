//! How templates pick things out of JSON and text.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value;

/// JSON pointers, each with the value that it must have or a list of those that it may have.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Pattern(BTreeMap<String, Value>);

impl Pattern {
    pub fn matches(&self, value: &Value) -> bool {
        self.0.iter().all(|(pointer, wanted)| {
            value.pointer(pointer).is_some_and(|found| {
                found == wanted || wanted.as_array().is_some_and(|any| any.contains(found))
            })
        })
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Expression(pub Regex);

impl TryFrom<String> for Expression {
    type Error = regex_lite::Error;

    fn try_from(source: String) -> Result<Self, Self::Error> {
        Regex::new(&source).map(Self)
    }
}

pub fn text_at<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str()
}

/// An id becomes an argument and a file name, so only harmless ones are believed.
pub fn id_at(value: &Value, pointer: &str) -> Option<String> {
    let is_harmless = |id: &&str| {
        id.len() <= 128
            && id.starts_with(|first: char| first.is_ascii_alphanumeric())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    text_at(value, pointer).filter(is_harmless).map(str::to_owned)
}
