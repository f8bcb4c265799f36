//! fleet as its users run it, against real git and tmux. Each test has a sealed world of its own.

mod checkpoint;
mod interrupted;
mod layers;
mod new;
mod property;
mod recover;
mod remove;
mod repair;
mod repositories;
mod rewind;
mod runner;
mod spare;
mod status;
mod watching;

use std::path::{Path, PathBuf};

use serde_json::Value;
use xtask::{Programs, World};

/// The arguments of a session whose agent does nothing.
const IDLE: &str = "-- sleep 600";

fn programs() -> Programs {
    let fleet = PathBuf::from(env!("CARGO_BIN_EXE_fleet"));
    let standin = fleet.with_file_name("examples/standin");
    assert!(standin.exists(), "the stand-in agent is not built; run `cargo xtask test`");
    Programs { fleet, standin }
}

fn world() -> World {
    World::new(&programs())
}

/// A world with one session, `a`, that runs no agent.
fn idle() -> (World, PathBuf) {
    let world = world();
    let worktree = world.start(&format!("a {IDLE}"));
    (world, worktree)
}

/// A world with one session, `a`, whose stand-in has finished a turn and written `work.txt`.
fn working() -> (World, PathBuf) {
    let world = world();
    let worktree = world.start("a --harness standin --prompt 'the task RUN:echo work > work.txt'");
    xtask::eventually("the first turn ends", || world.screen("a").contains("done"));
    world.fleet("checkpoint a").ok();
    (world, worktree)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// Takes a checkpoint of `a`.
#[track_caller]
fn save(world: &World) -> Value {
    world.fleet("checkpoint a --json").ok().json()["checkpoints"][0].clone()
}

/// The report on the first session.
fn recover(world: &World, arguments: &str) -> Value {
    world.fleet_in(Path::new("/"), &format!("recover --yes --json {arguments}")).json()["sessions"]
        [0]
    .clone()
}

#[track_caller]
fn revive(world: &World, arguments: &str) -> Value {
    let report = recover(world, arguments);
    assert_eq!(report["outcome"], "launched", "{report:#}");
    report
}

/// All that a user could see of a worktree but its ignored files: HEAD, index, status, modes and bytes.
fn state(world: &World, worktree: &Path) -> String {
    let git = world.sh(worktree, "export GIT_OPTIONAL_LOCKS=0; git status --porcelain=v2 --branch -uall; git ls-files --stage -t");
    let listing = world
        .command(worktree, "git")
        .args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
        .output()
        .unwrap()
        .stdout;
    let describe = |name: &[u8]| {
        use std::os::unix::{ffi::OsStrExt, fs::PermissionsExt};
        let path = worktree.join(std::ffi::OsStr::from_bytes(name));
        let mode = path.symlink_metadata().ok().filter(|file| !file.is_dir())?.permissions().mode();
        let content = std::fs::read_link(&path)
            .map(|target| target.display().to_string())
            .or_else(|_| std::fs::read(&path).map(|bytes| bytes.escape_ascii().to_string()));
        Some(format!("\n{} {:o} {}", name.escape_ascii(), mode & 0o170100, content.unwrap()))
    };
    git + &listing.split(|byte| *byte == 0).filter_map(describe).collect::<String>()
}

/// Saves `a`, loses its worktree in a crash, and checks that recovery brings back the very same.
#[track_caller]
fn assert_survives_deletion(world: &World, worktree: &Path) {
    let before = state(world, worktree);
    save(world);
    assert_eq!(state(world, worktree), before, "the checkpoint changed something");
    world.crash();
    world.sh(worktree, r#"rm -rf "$(git rev-parse --absolute-git-dir)" "$PWD""#);
    revive(world, "a");
    assert_eq!(state(world, worktree), before);
    assert_sound(world, worktree);
}

#[track_caller]
fn assert_sound(world: &World, directory: &Path) {
    assert_eq!(
        world.while_frozen(
            || world.sh(directory, "git fsck --full --no-dangling --no-progress 2>&1")
        ),
        ""
    );
}

/// No session, worktree, branch, ref or registration is left.
#[track_caller]
fn assert_no_trace(world: &World) {
    assert_eq!(world.sessions(), [] as [Value; 0]);
    let leftovers = "git for-each-ref refs/fleet refs/heads/fleet; find .git -name '*a.????????*'; find ~/.local/share/fleet -mindepth 3 2>/dev/null || true";
    assert_eq!(world.sh(&world.repo, leftovers), "");
}

fn is_in_any_object(world: &World, words: &str) -> bool {
    world.sh(&world.repo, "git cat-file --batch-all-objects --batch").contains(words)
}
