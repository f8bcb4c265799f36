//! The side-by-side rows.

use std::cell::RefCell;
use std::path::Path;

use xtask::{Programs, World, eventually};

use super::inputs::{ALL, Tree};
use super::measure::{Sample, interleave, row, summarize, time, time_until};
use super::{edit, refresh_index, settle, some_files, start_tmux};
use crate::e2e;
use crate::harnesses::{self, CLAUDE};

const SNAPSHOT: &str = r#"cp "$INDEX" ~/index; export GIT_INDEX_FILE=~/index; git add -A; git commit-tree -p HEAD -m snapshot $(git write-tree)"#;

fn fleet(world: &World, line: &str) -> Sample {
    time(&mut world.fleet_command(&world.repo, line))
}

fn shell(world: &World, directory: &Path, script: &str) -> Sample {
    time(world.command(directory, "sh").args(["-ec", script]))
}

fn program(world: &World, line: &str) -> std::process::Command {
    let words = shlex::split(line).expect("the quotes are balanced");
    let mut command = world.command(&world.repo, &words[0]);
    command.args(&words[1..]);
    command
}

/// Times a command until it has ended and `count` more stand-ins run.
fn launching(world: &World, count: usize, line: &str) -> Sample {
    let launches = || {
        std::fs::read(world.home.join("launches.jsonl"))
            .unwrap_or_default()
            .split(|byte| *byte == b'\n')
            .count()
    };
    let wanted = launches() + count;
    settle(world);
    time_until(&mut program(world, line), || launches() >= wanted)
}

pub fn new(programs: &Programs) {
    let world = Tree::Generated.world(programs);
    let [ours, workmux, plain] = interleave(
        21,
        [
            &|round| launching(&world, 1, &format!("fleet new f{round} --harness standin")),
            &|round| launching(&world, 1, &format!("workmux add -b -s w{round}")),
            &|round| {
                launching(
                    &world,
                    1,
                    &format!(
                        "sh -ec 'git worktree add ~/g{round}; tmux new-session -d -c ~/g{round} standin'"
                    ),
                )
            },
        ],
    );
    row("`new` until the agent runs, 200 files", ours, "`workmux add -b -s`", workmux, Some(2.0));
    row("the same", ours, "`git worktree add`, `tmux new-session`", plain, None);
}

pub fn checkout(programs: &Programs) {
    for tree in [Tree::Django, Tree::Go, Tree::Linux] {
        let (world, spares) = (tree.world(programs), tree.world(programs));
        // Only where a checkout is slow does fleet make a spare by itself.
        spares.configure(if tree == Tree::Linux { "" } else { "spare = true" });
        let files = some_files(&spares, &spares.start("first -- sleep 1000"), 5);
        let [first, later, git, parallel] = interleave(
            if tree == Tree::Linux { 5 } else { 7 },
            [
                &|round| launching(&world, 1, &format!("fleet new f{round} --harness standin")),
                &|round| {
                    // The base has moved on by five files since the spare was made.
                    let base = Path::new(
                        spares.session("first")["worktree"].as_str().expect("it has one"),
                    )
                    .to_owned();
                    edit(&base, &files);
                    spares.sh(&base, "git commit -qam later");
                    let sample = launching(
                        &spares,
                        1,
                        &format!("fleet new f{round} --harness standin --base fleet/first"),
                    );
                    settle(&spares);
                    sample
                },
                &|round| launching(&world, 0, &format!("git worktree add ../g{round}")),
                &|round| {
                    launching(
                        &world,
                        0,
                        &format!("git -c checkout.workers=0 worktree add ../p{round}"),
                    )
                },
            ],
        );
        let target = |ratio| (tree == Tree::Linux).then_some(ratio);
        row(
            &format!("`new`, {}, first time", tree.label()),
            first,
            "`git worktree add`",
            git,
            target(1.6),
        );
        row("the same", first, "the same with `checkout.workers=0`", parallel, None);
        row(
            &format!("`new`, {}, from a spare", tree.label()),
            later,
            "`git worktree add`",
            git,
            target(20.0),
        );
    }
}

pub fn checkpoint(programs: &Programs) {
    for tree in ALL {
        let world = tree.world(programs);
        let [running, stopped] =
            ["running", "stopped"].map(|name| world.start(&format!("{name} -- sleep 1000")));
        let plain = world.home.join("plain");
        world.sh(&world.repo, "git worktree add -q ~/plain");
        [&running, &stopped, &plain]
            .into_iter()
            .for_each(|worktree| refresh_index(&world, worktree));
        world.fleet("stop stopped").ok();
        world.fleet("checkpoint running").ok();
        settle(&world);
        let (files, index) =
            (some_files(&world, &plain, 5), world.sh(&plain, "git rev-parse --git-path index"));
        let after_edit = |worktree: &Path, command: &mut std::process::Command| {
            edit(worktree, &files);
            time(command)
        };
        let [with_runner, without, plumbing] = interleave(
            21,
            [
                &|_| after_edit(&running, &mut world.fleet_command(&running, "checkpoint")),
                &|_| after_edit(&stopped, &mut world.fleet_command(&stopped, "checkpoint")),
                &|_| {
                    after_edit(
                        &plain,
                        world.command(&plain, "sh").args(["-ec", SNAPSHOT]).env("INDEX", &index),
                    )
                },
            ],
        );
        let target = [None, Some(2.0), None, Some(4.0)][tree as usize];
        row(
            &format!("`checkpoint`, 5 files, {}", tree.label()),
            with_runner,
            "snapshot by git plumbing",
            plumbing,
            target,
        );
        row(
            "the same with no runner",
            without,
            "snapshot by git plumbing",
            plumbing,
            target.map(|_| 1.0),
        );
    }
}

pub fn status(programs: &Programs) {
    let (ours, theirs) = (Tree::Generated.world(programs), Tree::Generated.world(programs));
    let files = some_files(&ours, &ours.repo, 5);
    for number in 0..50 {
        edit(&ours.start(&format!("f{number} --harness standin")), &files);
        launching(&theirs, 1, &format!("workmux add -b -s w{number}"));
        edit(&theirs.home.join(format!("tree__worktrees/w{number}")), &files);
    }
    eventually("fleet has seen the edits", || {
        ours.sessions().iter().all(|session| session["changes"]["files"] == 5)
    });
    await_workmux_agents(&theirs, 50);
    let [fleet, wt, workmux] = interleave(
        11,
        [&|_| fleet(&ours, "status"), &|_| time(&mut program(&theirs, "wt list")), &|_| {
            time(&mut program(&theirs, "workmux status --git"))
        }],
    );
    row("`status`, 50 dirty sessions", fleet, "`wt list`", wt, Some(10.0));
    row("the same", fleet, "`workmux status --git`", workmux, Some(10.0));
}

fn await_workmux_agents(world: &World, count: usize) {
    eventually("workmux knows its agents", || {
        world.sh(&world.repo, "workmux status").matches("done").count() == count
    });
}

pub fn recover(programs: &Programs) {
    let (ours, theirs) = (Tree::Generated.world(programs), Tree::Generated.world(programs));
    for number in 0..8 {
        ours.start(&format!("f{number} --harness standin --prompt task"));
        launching(&theirs, 1, &format!("workmux add -b -s w{number}"));
    }
    let after_crash = |world: &World, line: &str| {
        world.crash();
        start_tmux(world);
        launching(world, 8, line)
    };
    let bare = "sh -ec 'for n in 0 1 2 3 4 5 6 7; do tmux new-session -d -c ../tree__worktrees/w$n standin; done'";
    let [fleet, workmux] = interleave(
        9,
        [
            &|_| {
                eventually("the agents rest", || {
                    ours.sessions().iter().all(|session| session["activity"] == "idle")
                });
                after_crash(&ours, "fleet recover --yes")
            },
            &|_| {
                await_workmux_agents(&theirs, 8);
                after_crash(&theirs, "workmux resurrect")
            },
        ],
    );
    row("`recover`, 8 stand-in agents", fleet, "`workmux resurrect`", workmux, Some(2.0));
    row(
        "the same",
        fleet,
        "8 times `tmux new-session`",
        summarize((0..5).map(|_| after_crash(&theirs, bare))),
        None,
    );
}

pub fn claude(programs: &Programs) {
    const AGENTS: usize = 18;
    let mut world = World::new(programs);
    harnesses::set_up(&mut world);
    harnesses::boot(&mut world);
    (0..AGENTS).for_each(|number| _ = e2e::start_worker(&world, &format!("agent{number}"), CLAUDE));
    let resume = |session: &serde_json::Value| {
        format!(
            "tmux new-session -d -x 160 -y 48 -c {} {CLAUDE} --resume {}\n",
            session["worktree"], session["resume_id"]
        )
    };
    let bare: String = world.sessions().iter().map(resume).collect();
    let world = RefCell::new(world);
    let after_reboot = |script: &str| {
        harnesses::boot(&mut world.borrow_mut());
        let world = world.borrow();
        let all_are_ready = || {
            let panes = world.tmux(&["list-panes", "-a", "-F", "#{pane_id}"]).stdout;
            let captures: Vec<&str> = panes
                .lines()
                .flat_map(|pane| {
                    ["capture-pane", "-p", "-t", pane, ";", "display", "-p", "@@@", ";"]
                })
                .collect();
            world
                .tmux(&captures)
                .stdout
                .split("@@@")
                .filter(|screen| harnesses::shows_input_box(screen))
                .count()
                == AGENTS
        };
        time_until(world.command(&world.repo, "sh").args(["-ec", script]), all_are_ready)
    };
    let [fleet, tmux] =
        interleave(7, [&|_| after_reboot("fleet recover --yes"), &|_| after_reboot(&bare)]);
    row(
        "`recover`, 18 Claude Code agents until all are ready",
        fleet,
        "the same 18 at once in tmux",
        tmux,
        Some(1.0 / 1.5),
    );
}

pub fn others(programs: &Programs) {
    let world = Tree::Generated.world(programs);
    // Only a child of the agent is heard, so the agent runs the loops. Each call changes the activity.
    let worktree = world.start("a --harness standin");
    world.write(worktree.join("0.log"), r#"{"event": "question"}"#);
    world.write(worktree.join("1.log"), r#"{"event": "prompt"}"#);
    let in_agent = |line: &str| {
        let start = std::time::Instant::now();
        world.tell(
            "a",
            &format!("RUN:for n in $(seq 1000); do {line} < $((n % 2)).log > /dev/null; done"),
        );
        Sample { milliseconds: start.elapsed().as_secs_f64(), ..time(&mut program(&world, line)) }
    };
    let [hook, git] =
        interleave(3, [&|_| in_agent("fleet __hook"), &|_| in_agent("git --version")]);
    row("a hook call", hook, "`git --version`", git, Some(1.0 / 3.0));
    let [version, git] = interleave(
        201,
        [&|_| fleet(&world, "--version"), &|_| time(&mut program(&world, "git --version"))],
    );
    row("`fleet --version`", version, "`git --version`", git, Some(1.0 / 3.0));
    [Tree::Django, Tree::Linux].into_iter().for_each(|tree| review(tree, programs));
}

/// The commands that have no target, beside the nearest thing in plain git. That saves nothing first.
fn review(tree: Tree, programs: &Programs) {
    let world = tree.world(programs);
    let (worktree, plain) =
        (world.start("a --harness standin --prompt task"), world.home.join("plain"));
    world.sh(&world.repo, "git worktree add -q ~/plain");
    [&worktree, &plain].into_iter().for_each(|worktree| refresh_index(&world, worktree));
    world.fleet("checkpoint a -m clean").ok();
    let files = some_files(&world, &plain, 5);
    for (line, then, against, undo) in [
        ("diff a", "", "git diff HEAD", ""),
        ("log a", "", "git log --oneline", ""),
        ("map", "", "git worktree list", ""),
        ("status a", "", "git status", ""),
        ("rewind a clean", "", "git reset --hard", ""),
        ("stop a", "recover a", "git stash create", ""),
        ("gc --dry-run", "", "find . -printf %b", ""),
        ("doctor", "", "git fsck --connectivity-only", ""),
        ("rm a", "recover a", "git worktree remove --force .", "git worktree add -q ~/plain"),
    ] {
        let dirty = |worktree: &Path| {
            edit(worktree, &files);
            settle(&world);
        };
        let [ours, theirs] = interleave(
            if undo.is_empty() { 5 } else { 3 },
            [
                &|_| {
                    dirty(&worktree);
                    let sample = fleet(&world, line);
                    world.fleet(if then.is_empty() { "status" } else { then }).ok();
                    if !undo.is_empty() {
                        refresh_index(&world, &worktree);
                    }
                    world.fleet("checkpoint a").ok();
                    world.await_field("a", "activity", "idle");
                    sample
                },
                &|_| {
                    dirty(&plain);
                    let sample = shell(&world, &plain, against);
                    if !undo.is_empty() {
                        world.sh(&world.repo, undo);
                    }
                    sample
                },
            ],
        );
        row(
            &format!("`{}`, {}", line.replace(" a", " NAME").replace(" clean", ""), tree.label()),
            ours,
            &format!("`{against}`"),
            theirs,
            None,
        );
    }
}
