//! What the journal says of a checkpoint.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::git::ObjectId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub commit: ObjectId,
    pub time: Timestamp,
    pub trigger: Trigger,
    /// Kept from thinning.
    pub is_pinned: bool,
    pub messages: Vec<String>,
    /// The working files.
    pub tree: ObjectId,
    /// The staged files.
    pub staged: ObjectId,
    pub head: ObjectId,
    pub branch: Option<String>,
    pub merge_base: ObjectId,
    pub resume_id: Option<String>,
    /// The digest, in the private records, of what the trees cannot hold.
    pub extras: Option<String>,
    /// The change since the checkpoint before.
    pub step: Size,
    /// The change since the merge base.
    pub total: Size,
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Trigger {
    Start,
    Auto,
    Turn,
    Exit,
    Manual,
    Rewind,
    Replace,
    Remove,
    /// A state that may be damaged. It is never restored unless the user asks for it.
    Salvage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub files: u64,
    /// Left uncounted when there are very many files.
    pub added: Option<u64>,
    pub removed: Option<u64>,
}

impl Size {
    pub const NONE: Self = Self { files: 0, added: Some(0), removed: Some(0) };
}

/// A path that the commit's tree lacks, or has in an older version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub path: String,
    pub reason: String,
    /// Whether fleet's private records hold it instead.
    pub is_saved: bool,
}

impl Checkpoint {
    pub(super) fn pin(&mut self, message: Option<&String>) {
        self.is_pinned = true;
        self.messages.extend(message.cloned());
    }
}
