//! Files whose bytes show which version they are, and whether it is whole.

pub const FILES: usize = 60;

pub fn file_name(file: usize) -> String {
    format!("churn/{}/{file}.txt", file % 7)
}

pub fn content(file: usize, version: u64) -> String {
    format!("{version} of {file}\n").repeat(1 + (version % 900) as usize)
}

/// `None` if the bytes are no whole version of that file.
pub fn version(file: usize, bytes: &[u8]) -> Option<u64> {
    let text = std::str::from_utf8(bytes).ok()?;
    text.split(' ').next()?.parse().ok().filter(|version| content(file, *version) == text)
}
