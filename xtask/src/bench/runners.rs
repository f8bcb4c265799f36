//! What runners cost, at rest and under busy agents.

use std::time::Duration;

use xtask::{Programs, World};

use super::inputs::Tree;
use super::measure::heading;
use super::{edit, refresh_index, settle, some_files};

const BUSY_AGENTS: usize = 20;
const BUSY_SECONDS: u64 = 60;

fn runners(world: &World) -> Vec<u64> {
    world.sessions().iter().filter_map(|session| session["runner_pid"].as_u64()).collect()
}

/// The sum of the numbers after `field` in the files.
fn proc_total(world: &World, files: &str, field: &str) -> u64 {
    let lines = world.sh(&world.home, &format!("grep -h {field} {files}"));
    lines.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
}

/// Of the runner and the git processes that it has waited for.
fn cpu_seconds(pid: u64) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("the runner lives");
    stat.split_whitespace().skip(13).take(4).flat_map(str::parse::<f64>).sum::<f64>() / 100.0
}

pub fn idle(programs: &Programs) {
    heading(&["Runner", "Measured", "Target"]);
    for (tree, most_mb) in [(Tree::Django, 10), (Tree::Linux, 25)] {
        let world = tree.world(programs);
        let worktree = world.start("a --harness standin --prompt task");
        edit(&worktree, &some_files(&world, &worktree, 5));
        world.fleet("checkpoint a").ok();
        settle(&world);
        std::thread::sleep(Duration::from_secs(5));
        let pid = runners(&world)[0];
        let switches =
            || proc_total(&world, &format!("/proc/{pid}/task/*/status"), "ctxt_switches");
        let before = switches();
        std::thread::sleep(Duration::from_secs(15));
        let (wakeups, mb) = (
            switches() - before,
            proc_total(&world, &format!("/proc/{pid}/smaps_rollup"), "^Pss:") as f64 / 1024.0,
        );
        println!(
            "| idle, {} | {mb:.1} MB PSS, {wakeups} wake-ups in 15 s | under {most_mb} MB, no periodic scan |",
            tree.label()
        );
    }
}

pub fn busy(programs: &Programs) {
    heading(&["Runners", "Measured", "Target"]);
    let world = Tree::Linux.world(programs);
    let worktrees: Vec<_> = (0..BUSY_AGENTS)
        .map(|number| world.start(&format!("a{number} --harness standin --prompt task")))
        .collect();
    worktrees.iter().for_each(|worktree| refresh_index(&world, worktree));
    world.fleet("checkpoint --all").ok();
    settle(&world);
    let (files, pids) = (some_files(&world, &worktrees[0], 40), runners(&world));
    let cpu = || pids.iter().copied().map(cpu_seconds).sum::<f64>();
    let (before, start) = (cpu(), std::time::Instant::now());
    // Every second each agent edits two of 40 files, and one agent commits.
    for second in 0..BUSY_SECONDS as usize {
        for worktree in &worktrees {
            edit(worktree, &[0, 1].map(|_| files[fastrand::usize(..files.len())].clone()));
        }
        world.sh(&worktrees[second % BUSY_AGENTS], "git -c gc.auto=0 commit -qam work");
        std::thread::sleep(Duration::from_secs(second as u64 + 1).saturating_sub(start.elapsed()));
    }
    println!(
        "| {BUSY_AGENTS} busy agents, Linux | {:.2} cores, git included | under 0.5 |",
        (cpu() - before) / start.elapsed().as_secs_f64()
    );
}
