//! fleet's own copy of a conversation. No harness flushes its transcript, and some expire it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Session;
use crate::error::{Context, Result};
use crate::host::files;

/// How many bytes before the end of the shorter file show that two files begin alike.
const SEAM: u64 = 4096;
const FIRST_LINE: u64 = 256;

fn agree_before(end: u64, one: &File, other: &File) -> io::Result<bool> {
    let end = end.min(one.metadata()?.len()).min(other.metadata()?.len());
    let read = |file: &File| {
        let mut seam = vec![0; end.min(SEAM) as usize];
        file.read_exact_at(&mut seam, end - end.min(SEAM)).map(|()| seam)
    };
    Ok(read(one)? == read(other)?)
}

fn begin_alike(one: &File, other: &File) -> io::Result<bool> {
    agree_before(u64::MAX, one, other)
}

fn append(to: &Path, from: &Path) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).mode(0o600).open(to)?;
    io::copy(&mut File::open(from)?, &mut file).and_then(|_| files::flush_open(&file))
}

/// Whether a transcript is gone, zeroed, or only the start of what the copy holds.
fn has_lost_text(transcript: &Path, copy: &File) -> io::Result<bool> {
    let length = copy.metadata()?.len();
    let Some(transcript) = files::if_present(File::open(transcript))? else {
        return Ok(length > 0);
    };
    let mut first = [0];
    transcript.read_at(&mut first, 0)?;
    Ok(length > 0 && first == [0]
        || transcript.metadata()?.len() < length && begin_alike(&transcript, copy)?)
}

/// Whether a transcript was deleted or emptied under its agent, which then wrote on.
fn is_begun_again(transcript: &Path, copy: &File) -> io::Result<bool> {
    let Some(transcript) = files::if_present(File::open(transcript))? else { return Ok(false) };
    Ok(transcript.metadata()?.len() < copy.metadata()?.len()
        && !agree_before(FIRST_LINE, &transcript, copy)?)
}

impl Session {
    pub fn conversation_copy(&self, id: &str) -> PathBuf {
        self.directory.join("conversations").join(format!("{id}.jsonl"))
    }

    fn lost_beginning(&self, id: &str) -> PathBuf {
        self.conversation_copy(id).with_extension("beginning")
    }

    /// Has what the harness wrote on disk, and adds it to the copy. The cost follows the addition.
    pub fn copy_conversation(&self, id: &str, transcript: &Path) -> Result<()> {
        let path = self.conversation_copy(id);
        let copy = || -> Result<()> {
            let Some(mut source) = files::if_present(File::open(transcript))? else {
                return Ok(());
            };
            let length = source.metadata()?.len();
            files::create_private_directory(&self.directory.join("conversations"))?;
            let mut copy =
                File::options().read(true).append(true).create(true).mode(0o600).open(&path)?;
            let copied = copy.metadata()?.len();
            if has_lost_text(transcript, &copy)? {
                return Ok(());
            }
            if !begin_alike(&source, &copy)? {
                // Otherwise the harness rewrote it, and its new version counts.
                if is_begun_again(transcript, &copy)? {
                    append(&self.lost_beginning(id), &path)?;
                }
                fs::remove_file(&path)?;
                return self.copy_conversation(id, transcript);
            }
            if length > copied {
                files::flush_open(&source)?;
                source.seek(SeekFrom::Start(copied))?;
                io::copy(&mut source.take(length - copied), &mut copy)?;
                files::flush_open(&copy)?;
            }
            if copied == 0 {
                files::flush(
                    files::with_parents(&self.directory, &path)
                        .chain(transcript.ancestors().skip(1).take(4).map(Path::to_owned)),
                )?;
            }
            Ok(())
        };
        copy().context(|| "cannot copy the conversation")
    }

    pub fn copy_is_better(&self, id: &str, transcript: &Path) -> io::Result<bool> {
        let Some(copy) = files::if_present(File::open(self.conversation_copy(id)))? else {
            return Ok(false);
        };
        Ok(self.lost_beginning(id).exists()
            || has_lost_text(transcript, &copy)?
            || is_begun_again(transcript, &copy)?)
    }

    pub fn restore_conversation(&self, id: &str, transcript: &Path) -> Result<()> {
        let (copy, beginning) = (self.conversation_copy(id), self.lost_beginning(id));
        self.copy_conversation(id, transcript)?;
        if transcript.metadata().is_ok_and(|damaged| damaged.len() > 0) {
            self.set_aside(transcript)?;
        }
        if beginning.exists() {
            append(&beginning, &copy).and_then(|()| fs::rename(&beginning, &copy))?;
        }
        files::create_private_directory(transcript.parent().unwrap_or(transcript))?;
        files::replace_with(transcript, |file| {
            io::copy(&mut File::open(copy)?, file).and_then(|_| files::flush_open(file))
        })
    }
}
