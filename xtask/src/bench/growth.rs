//! The same commands at a usual size and at ten times that.

use std::io::Write;
use std::path::Path;

use xtask::{Programs, World, eventually};

use super::inputs::Tree;
use super::measure::{Sample, heading, summarize, time};
use super::{edit, refresh_index, settle, some_files};

type Measured = Vec<(&'static str, Sample)>;

pub fn run(programs: &Programs) {
    heading(&["What grows", "Command", "At a tenth", "At full size", "Growth"]);
    let table =
        |what: &str,
         size: usize,
         grow_and_measure: &mut dyn FnMut(std::ops::Range<usize>) -> Measured| {
            let (small, large) =
                (grow_and_measure(0..size / 10), grow_and_measure(size / 10..size));
            for ((command, small), (_, large)) in small.into_iter().zip(large) {
                println!(
                    "| {what} | {command} | {small} | {large} | {:.1}x |",
                    large.milliseconds / small.milliseconds
                );
            }
        };
    let with_session = |tree: Tree| {
        let world = tree.world(programs);
        let worktree = world.start("a --harness standin --prompt task");
        refresh_index(&world, &worktree);
        (world, worktree)
    };
    let (world, worktree) = with_session(Tree::Generated);
    table("500 sessions", 500, &mut |range| sessions(&world, &worktree, range));
    drop(world);
    let (world, worktree) = with_session(Tree::Generated);
    table("10,000 named checkpoints", 10_000, &mut |range| checkpoints(&world, &worktree, range));
    let (world, worktree) = with_session(Tree::Generated);
    table("a year of journal, 1,000 events a day", 365_000, &mut |range| {
        journal(&world, &worktree, range.len())
    });
    let (world, worktree) = with_session(Tree::Generated);
    table("a 500 MB transcript", 500, &mut |range| transcript(&world, &worktree, range.len()));
    drop(world);
    let (world, worktree) = with_session(Tree::Generated);
    table("a 10 GB file, skipped", 10_000, &mut |range| {
        skipped(&world, &worktree, &format!("truncate -s {}M huge", range.end))
    });
    let flood = |range: std::ops::Range<usize>| {
        format!("mkdir -p out; cd out; seq {} {} | xargs touch", range.start, range.end)
    };
    // A tenth is under the limit, and is saved.
    table("500,000 new files", 500_000, &mut |range| skipped(&world, &worktree, &flood(range)));
    drop(world);
    let (world, worktree) = with_session(Tree::Linux);
    let files = some_files(&world, &worktree, 50_000);
    table("50,000 changed files, Linux", 50_000, &mut |range| {
        changed_files(&world, &worktree, &files[..range.end])
    });
}

fn median(world: &World, line: &str, before_each: impl Fn()) -> Sample {
    settle(world);
    summarize((0..5).map(|_| {
        before_each();
        time(&mut world.fleet_command(&world.repo, line))
    }))
}

/// The two commands that must not grow with history.
fn basics(world: &World, worktree: &Path) -> Measured {
    let files = some_files(world, worktree, 5);
    vec![
        ("`status`", median(world, "status", || {})),
        ("`checkpoint`, 5 files", median(world, "checkpoint a", || edit(worktree, &files))),
    ]
}

fn recovery(world: &World) -> (&'static str, Sample) {
    world.crash();
    ("`recover`", time(&mut world.fleet_command(&world.repo, "recover --yes")))
}

fn sessions(world: &World, worktree: &Path, range: std::ops::Range<usize>) -> Measured {
    range
        .skip(5)
        .for_each(|number| _ = world.start(&format!("s{number} --harness standin --prompt task")));
    let more = vec![
        ("`new`", median(world, "new --harness standin --prompt task", || {})),
        ("`map`", median(world, "map", || {})),
    ];
    [basics(world, worktree), more, vec![recovery(world)]].concat()
}

fn checkpoints(world: &World, worktree: &Path, range: std::ops::Range<usize>) -> Measured {
    let files = some_files(world, worktree, 1);
    for number in range {
        world.write(worktree.join(&files[0]), number.to_string());
        world.fleet(&format!("checkpoint a -m n{number}")).ok();
    }
    let more = vec![
        ("`log`", median(world, "log a", || {})),
        ("`rewind`", median(world, "rewind a n1", || edit(worktree, &files))),
    ];
    [basics(world, worktree), more, vec![recovery(world)]].concat()
}

fn append(path: &Path, lines: impl Iterator<Item = String>) {
    let mut file = std::io::BufWriter::new(
        std::fs::File::options().append(true).open(path).expect("the file is there"),
    );
    lines
        .into_iter()
        .try_for_each(|line| writeln!(file, "{line}"))
        .and_then(|()| file.flush())
        .expect("the disk has room");
}

fn journal(world: &World, worktree: &Path, events: usize) -> Measured {
    world.fleet("stop a").ok();
    let path = world.records("a").join("journal.jsonl");
    let last: serde_json::Value =
        serde_json::from_str(&world.sh(&world.records("a"), "tail -1 journal.jsonl"))
            .expect("it is JSON");
    let seq = last["seq"].as_u64().expect("it has a number");
    append(
        &path,
        (1..=events as u64).map(|later| {
            serde_json::json!({"seq": seq + later, "time": last["time"], "event": "stop_asked"})
                .to_string()
        }),
    );
    world.fleet("recover a").ok();
    [
        basics(world, worktree),
        vec![("`log -n 20`", median(world, "log a -n 20", || {})), recovery(world)],
    ]
    .concat()
}

fn transcript(world: &World, worktree: &Path, megabytes: usize) -> Measured {
    let name = format!("{}.jsonl", world.session("a")["resume_id"].as_str().expect("it has an id"));
    let (original, copy) = (
        world.home.join(".standin/chats").join(&name),
        world.records("a").join("conversations").join(&name),
    );
    append(
        &original,
        (0..megabytes * 100)
            .map(|_| serde_json::json!({"type": "answer", "text": "x".repeat(10_000)}).to_string()),
    );
    eventually("it is copied", || {
        copy.metadata().map(|file| file.len()).ok()
            == original.metadata().map(|file| file.len()).ok()
    });
    [basics(world, worktree), vec![recovery(world)]].concat()
}

fn changed_files(world: &World, worktree: &Path, files: &[String]) -> Measured {
    world.fleet("stop a").ok();
    edit(worktree, files);
    settle(world);
    let all =
        ("`checkpoint` of all of them", time(&mut world.fleet_command(worktree, "checkpoint")));
    world.fleet("recover a").ok();
    world.fleet("checkpoint a").ok();
    [vec![all], basics(world, worktree)].concat()
}

fn skipped(world: &World, worktree: &Path, script: &str) -> Measured {
    world.fleet("stop a").ok();
    world.sh(worktree, script);
    vec![("`checkpoint`, no runner", median(world, "checkpoint a", || {}))]
}
