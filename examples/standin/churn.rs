//! Endless edits, staging and commits, each logged once it is done, for power cuts to interrupt.

use std::io;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};

use serde_json::json;
use xtask::churn::{FILES, content, file_name};

pub fn run(log: &Path, seed: u64) -> io::Result<ExitCode> {
    let mut random = fastrand::Rng::with_seed(seed);
    let git = |arguments: &[&str]| Command::new("git").args(arguments).output();
    let now =
        || SystemTime::UNIX_EPOCH.elapsed().expect("the clock is past 1970").as_micros() as u64;
    loop {
        // A few files change all the time, and the rest so seldom that their last edit gets old.
        let file = if random.bool() { random.usize(..3) } else { random.usize(..FILES) };
        let (name, version) = (file_name(file), now());
        std::fs::create_dir_all(Path::new(&name).parent().expect("it is in a directory"))?;
        if random.bool() {
            std::fs::write(&name, content(file, version))?;
        } else {
            std::fs::write("draft.tmp", content(file, version))?;
            std::fs::rename("draft.tmp", &name)?;
        }
        super::append(log, &json!({"file": file, "version": version, "done": now()}))?;
        match random.u32(..200) {
            0..30 => drop(git(&["add", &name])?),
            30..45 if git(&["commit", "-qam", &name])?.status.success() => {
                let commit =
                    String::from_utf8_lossy(&git(&["rev-parse", "HEAD"])?.stdout).trim().to_owned();
                super::append(log, &json!({"commit": commit, "done": now()}))?;
            }
            45..47 => drop(git(&["config", "churn.version", &version.to_string()])?),
            47..49 => drop(git(&["pack-refs", "--all"])?),
            49 => drop(git(&["gc", "--quiet"])?),
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(random.u64(..120)));
    }
}
