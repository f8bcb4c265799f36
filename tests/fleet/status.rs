use xtask::{Ran, eventually};

use crate::*;

#[test]
fn puts_what_needs_the_user_first_and_fits_the_terminal() {
    let (world, _) = working();
    world.start(&format!("b --harness standin --prompt '\x1b]0;x\x07 {}'", "long ".repeat(40)));
    world.start("c -- sh -c 'read line; echo out of luck; exit 4'");
    world.start(&format!("d {IDLE}"));
    world.fleet("stop d").ok();
    world.type_line("b", "/ask");
    world.type_line("c", "go");
    world.await_field("b", "activity", "waiting");
    world.await_field("c", "state", "crashed");
    for width in [60, 80, 120] {
        let table =
            Ran::of(world.fleet_command(&world.home, "status").env("COLUMNS", width.to_string()))
                .ok()
                .stdout;
        assert_eq!(table.lines().map(|line| &line[..1]).collect::<String>(), "Ncbad");
        assert!(
            table.contains("1 file +1 -0")
                && !table.contains('\x1b')
                && table.lines().all(|line| line.chars().count() <= width),
            "{table}"
        );
    }
    world.fleet("status c").says(0, &["exited with code 4", "out of luck"]);
    assert!(
        world.fleet("status a --json").json()["sessions"][0]["usage"]["memory_bytes"].as_u64()
            > Some(100_000)
    );
    world
        .fleet("map")
        .says(0, &["└─ ~/project", "├─ a  running", text(&world.session("a")["resume_id"])]);
    assert_eq!(
        world.fleet("status --json --state crashed,stopped").json()["sessions"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn needs_neither_git_nor_tmux() {
    let (world, _) = working();
    Ran::of(world.fleet_command(&world.home, "status").env("PATH", "/nowhere"))
        .says(0, &["running", "1 file +1 -0"]);
}

#[test]
fn a_name_that_two_repositories_share_is_settled_by_the_repository() {
    let (world, worktree) = idle();
    let other = world.home.join("other");
    world.init_repository(&other, "");
    world.fleet_in(&other, &format!("new a {IDLE}")).ok();
    world.fleet_in(&world.home, "stop a").says(1, &["other/a", "project/a"]);
    world.fleet_in(&world.home, "stop other/a").ok();
    world.fleet_in(&world.home, "status --repo other").says(0, &["stopped"]);
    world.fleet_in(&world.home, "checkpoint").says(2, &["no session was named"]);
    world.fleet_in(&worktree.join("src"), "checkpoint").says(0, &["a: no change"]);
    assert_eq!(world.fleet("status a --json").json()["sessions"][0]["state"], "running");
}

#[test]
fn change_sizes_stay_equal_to_gits() {
    let (world, worktree) = idle();
    for script in [
        "seq 9 > n.txt; echo x >> README.md",
        "git add -A; git commit -qm x; seq 3 12 > n.txt",
        "rm src/lib.rs; echo hello > README.md",
        "rm n.txt",
    ] {
        world.sh(&worktree, script);
        let saved = save(&world);
        let counts = world.sh(
            &worktree,
            &format!("git diff --no-renames --numstat main {}", text(&saved["commit"])),
        );
        let sum = |column| {
            counts
                .lines()
                .map(|line| line.split('\t').nth(column).unwrap().parse::<u64>().unwrap())
                .sum::<u64>()
        };
        assert_eq!(
            saved["changes"],
            serde_json::json!({"files": counts.lines().count(), "added": sum(0), "removed": sum(1)})
        );
    }
    world.sh(&world.repo, "seq 50 > theirs.txt; git add -A; git commit -qm theirs");
    world.sh(&worktree, "git commit -qam y; git rebase -q main");
    eventually("the base's new commits are not counted", || {
        world.session("a")["changes"]["removed"] == 2 && save(&world)["changes"]["files"] == 1
    });
}

#[test]
fn a_session_that_is_still_being_made_is_not_called_crashed() {
    let world = world();
    world.write_script(
        world.repo.join(".git/hooks/post-checkout"),
        "touch ~/began; until test -e ~/go; do sleep 0.01; done",
    );
    std::thread::scope(|scope| {
        scope.spawn(|| world.start(&format!("a {IDLE}")));
        eventually("the hook runs", || world.home.join("began").exists());
        let seen = (world.session("a")["state"].clone(), recover(&world, ""));
        world.write(world.home.join("go"), "");
        assert_eq!(seen, ("unknown".into(), Value::Null));
    });
    assert_eq!(world.session("a")["state"], "running");
}
