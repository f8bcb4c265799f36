//! The real fleet in a scratch home: three agents work, all is killed, and all comes back.

use anyhow::Result;
use xtask::World;

use crate::tools::{self, Profile};

const AGENTS: [(&str, &str); 3] = [
    ("docs", "Write the guide. RUN:echo How to begin > GUIDE.md"),
    ("login", "Fix the login. RUN:echo three >> src/lib.rs && git commit -qam Fix"),
    ("tests", "Add tests. RUN:echo one > t1.rs && git add t1.rs && echo two > t2.rs"),
];

fn show(world: &World, line: &str) -> Result<()> {
    println!("\n$ fleet {line}");
    tools::run(&mut world.fleet_command(&world.repo, line))
}

pub fn run() -> Result<()> {
    tools::require(&["git", "tmux"])?;
    let world = World::new(&tools::build(Profile::Debug)?);
    println!(
        "Everything happens in {}, with a stand-in agent and a private tmux server.",
        world.home.display()
    );
    for (name, task) in AGENTS {
        show(&world, &format!("new {name} --harness standin --prompt '{task}'"))?;
    }
    for (name, _) in AGENTS {
        xtask::eventually("the work is done and saved", || {
            let session = world.session(name);
            session["activity"] == "idle"
                && session["changes"]["files"] != 0
                && session["unsaved_since"].is_null()
                && world.screen(name).contains("done")
        });
    }
    show(&world, "status")?;
    let worktree = std::path::PathBuf::from(
        world.session("tests")["worktree"].as_str().expect("it has a worktree"),
    );
    let state = |world: &World| {
        (
            world.sh(&worktree, "git status --short"),
            AGENTS.map(|(name, _)| world.session(name)["resume_id"].clone()),
        )
    };
    let before = state(&world);

    println!(
        "\nNow tmux, the agents and their runners are all killed, and the worktree of `tests` is deleted."
    );
    world.crash();
    std::fs::remove_dir_all(&worktree)?;
    for line in ["status", "recover --yes", "status"] {
        show(&world, line)?;
    }
    let after = state(&world);
    println!("\n$ git status --short    # in the worktree that was deleted\n{}", after.0);
    anyhow::ensure!(after == before, "the files or conversations differ from before the crash");
    println!("\nEach agent is back in its own conversation, with its staged and untracked files.");
    Ok(())
}
