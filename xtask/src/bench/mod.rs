//! fleet beside its peers, each pair interleaved in one run. The output is Markdown.

mod growth;
mod inputs;
mod measure;
mod peers;
mod runners;

use std::path::Path;

use anyhow::Result;
use xtask::{Programs, World, eventually, machine};

use crate::harnesses;
use crate::tools::{self, Profile};

type Section = (&'static str, fn(&Programs));

const COMPARISONS: [Section; 7] = [
    ("new", peers::new),
    ("checkout", peers::checkout),
    ("checkpoint", peers::checkpoint),
    ("status", peers::status),
    ("recover", peers::recover),
    ("claude", peers::claude),
    ("others", peers::others),
];
const TABLES: [Section; 3] =
    [("idle", runners::idle), ("busy", runners::busy), ("growth", growth::run)];

#[derive(clap::Args)]
pub struct Args {
    /// Only these of: new checkout checkpoint status recover claude others idle busy growth
    sections: Vec<String>,
    #[arg(long, hide = true)]
    sealed: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let is_known =
        |name: &String| COMPARISONS.iter().chain(&TABLES).any(|(known, _)| known == name);
    anyhow::ensure!(
        args.sections.iter().all(is_known),
        "see `cargo xtask bench --help` for the sections"
    );
    if !args.sealed {
        inputs::prepare()?;
        harnesses::install()?;
        tools::build(Profile::Release)?;
        let mut sealed = machine::unshare();
        return tools::run(
            sealed
                .args(["sh", "-c", r#""$@"; exit"#, "sh"])
                .arg(std::env::current_exe()?)
                .args(["bench", "--sealed"])
                .args(&args.sections),
        );
    }
    let programs = tools::programs(Profile::Release);
    let is_wanted = |(name, _): &&Section| {
        args.sections.is_empty() || args.sections.iter().any(|wanted| wanted == name)
    };
    if COMPARISONS.iter().any(|section| is_wanted(&section)) {
        measure::heading(&["Work", "fleet", "Against", "Its time", "Ratio", "Target"]);
    }
    COMPARISONS.iter().chain(&TABLES).filter(is_wanted).for_each(|(_, section)| section(&programs));
    Ok(())
}

/// The user's own server, which workmux needs to be running.
fn start_tmux(world: &World) {
    world.tmux(&["new-session", "-d", "-s", "user", "sleep", "100000"]).ok();
}

/// Lets the writes of one measurement end before the next begins.
fn settle(world: &World) {
    eventually("background work ends", || {
        world.processes().iter().all(|(_, line)| !line.contains("__spare"))
    });
    // SAFETY: the call has no preconditions.
    unsafe { libc::sync() };
}

/// `count` tracked files, spread evenly over the tree.
fn some_files(world: &World, worktree: &Path, count: usize) -> Vec<String> {
    let listing = world.sh(worktree, "git ls-files --stage | grep ^100644 | cut -f2 | grep -v -e '\"' -e .gitignore -e .gitattributes");
    let all: Vec<&str> = listing.lines().collect();
    (0..count).map(|place| all[(2 * place + 1) * all.len() / (2 * count)].to_owned()).collect()
}

fn edit(worktree: &Path, files: &[String]) {
    for file in files {
        let appended = std::fs::File::options().append(true).open(worktree.join(file));
        appended
            .and_then(|mut file| {
                std::io::Write::write_all(
                    &mut file,
                    format!("edit {}\n", fastrand::u64(..)).as_bytes(),
                )
            })
            .expect("the file is there");
    }
}

/// As an agent's first `git status` does. Until then git rereads every file of a fresh checkout.
fn refresh_index(world: &World, worktree: &Path) {
    world.sh(worktree, "sleep 1.1; git update-index -q --refresh || true");
}
