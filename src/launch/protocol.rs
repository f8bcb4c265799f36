//! What commands and runners say to each other: one line of JSON each way.

use std::ffi::OsString;
use std::io::{BufRead, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::session::Trigger;
use crate::session::secrets::Secrets;

/// People upgrade fleet while agents run, so the two ends can differ.
const VERSION: u32 = 1;

/// Where a launching command waits for its runner.
pub const LAUNCH_SOCKET: &str = "launch";
/// Where a runner waits for hooks and commands.
pub const RUNNER_SOCKET: &str = "runner";

/// All that a runner needs. It goes through a socket so that no secret is in an argument or a file.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub command: Vec<String>,
    pub variables: Vec<(OsString, OsString)>,
    pub umask: u32,
    pub tmux_session: String,
    pub secrets: Secrets,
    /// Whether the agent is known to call a hook once it is up.
    pub awaits_hook: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The hook's input follows the line. Answered with `()`.
    Hook,
    /// Answered with whether the agent runs on; otherwise the runner is about to exit.
    Ping,
    /// Answered with the pane's last lines, less the secrets that only the runner knows.
    Screen,
    /// Answered with `()` at once, and then with the outcome.
    Checkpoint { trigger: Trigger, message: Option<String> },
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    body: T,
}

pub fn encode(body: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Envelope { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}

pub fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    if line.is_empty() {
        return Err(error!("the other end hung up"));
    }
    let Envelope { version, body }: Envelope<serde_json::Value> = serde_json::from_slice(line)?;
    if version != VERSION {
        return Err(error!("the runner is from another version of fleet"));
    }
    Ok(serde_json::from_value(body)?)
}

pub fn send(mut stream: impl Write, body: &impl Serialize) -> Result<()> {
    Ok(stream.write_all(&encode(body)?)?)
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> Result<T> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line)?;
    decode(&line)
}
