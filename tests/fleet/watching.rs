use xtask::eventually;

use crate::*;

/// Waits, without asking for a checkpoint, until one has `path` with this content.
#[track_caller]
fn await_saved(world: &World, path: &str, content: &str) {
    let show = || {
        world.sh(
            &world.repo,
            &format!(
                "git show {}:{path} 2>/dev/null || true",
                text(&world.session("a")["checkpoint"]["commit"])
            ),
        )
    };
    eventually(&format!("{path} is saved"), || show() == content);
}

fn automatic(world: &World) -> usize {
    world.fleet("log a --json").json()["checkpoints"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["trigger"] == "auto")
        .count()
}

#[test]
fn follows_new_moved_unignored_and_force_added_directories() {
    let (world, worktree) = idle();
    for (prepare, path) in [
        ("mkdir -p deep/er", "deep/er/f"),
        ("mv deep moved", "moved/er/f"),
        ("mkdir -p build/in; touch build/in/f; git add -f build/in/f", "build/in/f"),
        ("mkdir -p x.log/in; fleet checkpoint; : > .gitignore", "x.log/in/f"),
        (
            "echo out/ > $(git rev-parse --git-path info/exclude); mkdir out; fleet checkpoint; : > $(git rev-parse --git-path info/exclude)",
            "out/f",
        ),
    ] {
        world.sh(
            &worktree,
            &format!("{prepare}; fleet checkpoint; fleet checkpoint; echo edited > {path}"),
        );
        await_saved(&world, path, "edited");
    }
}

#[test]
fn saves_staging_commits_and_a_branch_moved_from_outside() {
    let (world, worktree) = idle();
    world.write(worktree.join("f"), "x");
    save(&world);
    let newest = || world.fleet("log a --json").json()["checkpoints"][0].clone();
    let tree = world.sh(&worktree, "git add f; git write-tree");
    eventually("staging is saved", || newest()["staged_tree"] == tree);
    let head = world.sh(&worktree, "git commit -qm f; git rev-parse HEAD");
    eventually("the commit is saved", || newest()["head"] == head);
    let head = world.sh(&world.repo, "git update-ref refs/heads/fleet/a main; git rev-parse main");
    eventually("the moved branch is saved", || newest()["head"] == head);
}

#[test]
fn an_agent_that_never_pauses_is_saved_and_never_meets_a_lock() {
    for options in ["", "--ref-format=reftable"] {
        let mut world = world();
        if !options.is_empty() && !world.has_reftable() {
            continue;
        }
        world.repo = world.home.join("busy");
        world.init_repository(&world.repo, options);
        world.start("a -- sh -c 'while echo x >> f && git add f && git commit -qm x; do :; done 2> ~/errors'");
        eventually("automatic checkpoints come", || automatic(&world) >= 3);
        (0..30).for_each(|_| _ = save(&world));
        assert_eq!(
            (world.session("a")["state"].clone(), world.sh(&world.home, "cat errors")),
            ("running".into(), String::new())
        );
    }
}

#[test]
fn a_worktree_that_is_being_deleted_is_not_saved_as_work() {
    let world = world();
    world.sh(
        &world.repo,
        "mkdir d; seq 4000 | sed 's,^,d/,' | xargs touch; git add -A; git commit -qm many",
    );
    let worktree = world.start(&format!("a {IDLE}"));
    world.write(worktree.join("work.txt"), "work");
    save(&world);
    let before = state(&world, &worktree);
    let mut slow_rm = world
        .command(&worktree, "sh")
        .args(["-c", "for f in d/*; do rm $f; sleep 0.01; done"])
        .spawn()
        .unwrap();
    eventually("half of it is seen", || world.session("a")["changes"]["files"] != 1);
    world.crash();
    slow_rm.wait().unwrap();
    std::fs::remove_dir_all(&worktree).unwrap();
    revive(&world, "");
    assert!(state(&world, &worktree) == before);
}

#[cfg(target_os = "linux")]
#[test]
fn ignored_directories_get_no_watch_and_past_the_allowance_a_timer_takes_over() {
    let mut world = world();
    world.set("FLEET_FAULT_WATCH_ALLOWANCE", "80");
    let worktree = world.start(&format!("a {IDLE}"));
    let watches = || {
        world.sh(
            &world.home,
            &format!(
                "cat /proc/{}/fdinfo/* | grep -c ^inotify || true",
                world.session("a")["runner_pid"]
            ),
        )
    };
    save(&world);
    let before = watches();
    world.sh(&worktree, "seq 100 | sed 's,^,build/,' | xargs mkdir -p; fleet checkpoint");
    assert!(watches() == before && before != "0" && world.session("a")["window_seconds"] == 5);
    world.sh(&worktree, "seq 40 | xargs mkdir; fleet checkpoint; echo late > 40/f");
    await_saved(&world, "40/f", "late");
    world.fleet("status").says(0, &["scanned on a timer"]);
    eventually("the watches are given back", || watches() == "0");
}

#[test]
fn old_automatic_checkpoints_thin_out_and_named_ones_stay() {
    let (world, worktree) = idle();
    world.fleet("stop a").ok();
    for round in 0..6 {
        world.write(worktree.join("f"), round.to_string());
        world.fleet(if round == 2 { "checkpoint a -m named" } else { "diff a" }).ok();
    }
    let dropped = text(&world.fleet("log a --json").json()["checkpoints"][1]["commit"]).to_owned();
    world.sh(
        &world.records("a"),
        r#"sed 's/"time":"2[0-9]*/"time":"2001/g' journal.jsonl > old; mv old journal.jsonl"#,
    );
    world.fleet("gc").says(1, &["drop old automatic checkpoints (4)", "--yes"]);
    revive(&world, "a");
    for round in 0..64 {
        world.write(worktree.join("f"), format!("new {round}"));
        save(&world);
    }
    eventually("the runner thins them", || !world.fleet("log a --json").stdout.contains(&dropped));
    world.fleet("stop a").ok();
    world.sh(&world.repo, &format!("git gc -q --prune=now; ! git cat-file -e {dropped}"));
    world.fleet("rewind a named").ok();
    assert_eq!(world.sh(&worktree, "cat f"), "2");
}
