//! Files that people write.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Context, Error, Result, error};
use crate::host::files;

const LARGEST_SETTINGS_FILE: usize = 1 << 20;

/// Reads at most `limit` bytes of UTF-8, without its byte-order mark and with plain line ends.
pub fn read_limited(source: impl Read, limit: usize) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(error!("it is longer than the limit of {limit} bytes"));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| error!("it is not UTF-8 text").hint("Save the file as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    let read = || {
        files::if_present(std::fs::File::open(path))?
            .map(|file| read_limited(file, LARGEST_SETTINGS_FILE))
            .transpose()
    };
    read().context(|| format!("cannot read {}", path.display()))
}

/// The error names the line but does not quote it, since it may hold a secret.
pub fn parse_toml<T: DeserializeOwned>(text: &str, origin: &Path) -> Result<T> {
    toml::from_str(text).map_err(|error: toml::de::Error| {
        let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
        Error::new(format_args!("{}, line {line}: {}", origin.display(), error.message()))
            .hint("Correct that line, then run the command again")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn line_ends_and_the_byte_order_mark_do_not_matter() {
        assert_eq!(super::read_limited("\u{feff}a\r\nb\rc\n".as_bytes(), 99).unwrap(), "a\nb\nc\n");
    }
}
