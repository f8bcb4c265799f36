//! fleet killed at every step of a command. The next command finishes or undoes it.

use xtask::Ran;

use crate::*;

/// Runs `line` in a fresh world for each step that it can be killed at, and then `check`.
fn at_every_step<T>(
    least_steps: usize,
    prepare: impl Fn() -> (World, T),
    line: &str,
    check: impl Fn(&World, &T),
) {
    for step in 1.. {
        let (world, prepared) = prepare();
        let ran = Ran::of(
            world.fleet_command(&world.repo, line).env("FLEET_FAULT_KILL_AT", step.to_string()),
        );
        println!("`{line}` at step {step}: {ran:?}");
        check(&world, &prepared);
        assert_sound(&world, &world.repo);
        if ran.code.is_some() {
            assert!(ran.code == Some(0) && step > least_steps, "{ran:?} after {step} steps");
            return;
        }
    }
}

/// A stopped session with a commit, a staged file and an untracked one, and its state.
fn dirty() -> (World, (PathBuf, String)) {
    let (world, worktree) = working();
    world.fleet("checkpoint a -m early").ok();
    world.crash();
    world.sh(&worktree, "git mv src/lib.rs lib.rs; git commit -qm move; echo 1 > f; git add f; echo 2 > f; echo secret > .env; rm work.txt");
    let state = state(&world, &worktree);
    (world, (worktree, state))
}

#[test]
fn new() {
    at_every_step(
        8,
        || (world(), ()),
        "new a --harness standin",
        |world, ()| {
            world.fleet("recover --yes").ok();
            if world.sessions().is_empty() {
                assert_no_trace(world);
                world.start("a --harness standin");
            }
            world.await_field("a", "activity", "idle");
            assert_eq!(world.launches().len(), 1);
            assert_eq!(
                world.sh(
                    Path::new(text(&world.session("a")["worktree"])),
                    "git status --short; cat README.md"
                ),
                "hello"
            );
        },
    );
}

#[test]
fn checkpoint() {
    at_every_step(4, dirty, "checkpoint a -m late", |world, (worktree, before)| {
        assert_eq!(&state(world, worktree), before);
        assert_survives_deletion(world, worktree);
    });
}

#[test]
fn rewind() {
    at_every_step(10, dirty, "rewind a early", |world, (worktree, before)| {
        world.fleet("status").ok();
        if &state(world, worktree) != before {
            assert_eq!(
                world.sh(worktree, "git status --short; git log --format=%s"),
                "?? work.txt\nstart"
            );
            let log = world.fleet("log a --json").json();
            let undo = log["checkpoints"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["trigger"] == "rewind")
                .unwrap();
            world.fleet(&format!("rewind a {}", text(&undo["commit"]))).ok();
            assert_eq!(&state(world, worktree), before);
        }
    });
}

#[test]
fn rm() {
    at_every_step(10, dirty, "rm a", |world, (worktree, before)| {
        if world.sessions().is_empty() {
            assert_eq!(world.sh(&world.repo, "git branch --list 'fleet/*'; find ~/.local/share/fleet -mindepth 3; ls .git/worktrees"), "");
        }
        if recover(world, "a")["outcome"] != "launched" {
            revive(world, "a");
        }
        assert_eq!(&state(world, worktree), before);
    });
}

#[test]
fn recover_of_a_deleted_worktree() {
    let deleted = || {
        let (world, prepared) = dirty();
        save(&world);
        std::fs::remove_dir_all(&prepared.0).unwrap();
        (world, prepared)
    };
    at_every_step(10, deleted, "recover --yes", |world, (worktree, before)| {
        world.fleet("recover --yes").ok();
        world.await_field("a", "activity", "idle");
        assert_eq!(&state(world, worktree), before);
        assert!(
            world.launches().len() == 2 && world.launches()[1]["resumed"] == true,
            "{:#?}",
            world.launches()
        );
    });
}
