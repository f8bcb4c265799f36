//! Filling in templates.

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::error::{Result, error};

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Values are inserted as they are, and never read as template text.
pub fn render(source: &str, values: impl Serialize) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.add_filter("json", |text: &str| serde_json::Value::from(text).to_string());
    environment.add_filter("sha256", |text: &str| sha256(text));
    environment.render_str(source, Serde(values)).map_err(|cause| error!("{cause}"))
}
