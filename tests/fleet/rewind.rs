use xtask::eventually;

use crate::*;

#[test]
fn goes_back_and_can_be_undone() {
    let (world, worktree) = idle();
    world
        .sh(&worktree, "echo 1 > f; git add f; echo 2 > f; echo old > .env; mkdir d; echo x > d/x");
    let (early, id) = (state(&world, &worktree), text(&save(&world)["commit"])[..7].to_owned());
    world.sh(&worktree, "git commit -qam more; rm -r d; echo file > d; echo new > .env; ln -s f link; chmod +x README.md");
    let late = state(&world, &worktree);
    let undo = world.fleet(&format!("rewind a {id} --json")).ok().json()["undo"].clone();
    assert_eq!(state(&world, &worktree), early);
    world
        .fleet_in(&worktree, &format!("rewind {}", text(&undo)))
        .says(0, &["HEAD moved", "To undo it"]);
    assert_eq!(state(&world, &worktree), late);
}

#[test]
fn with_paths_changes_only_those_files() {
    let (world, worktree) = idle();
    world.fleet("checkpoint a -m clean").ok();
    world.sh(
        &worktree,
        "echo x > README.md; echo x > src/lib.rs; echo x > src/new.rs; git commit -qam x",
    );
    world
        .fleet_in(&worktree.join("src"), "rewind a clean -- ../src/")
        .says(0, &["2 files changed"]);
    assert_eq!(
        world.sh(&worktree, "git status --short; git log -1 --format=%s"),
        " M src/lib.rs\nx"
    );
    world.fleet("rewind a clean -- nope").says(1, &["no checkpoint holds nope"]);
    world.fleet("rewind a clean -- ../x").says(2, &["outside the worktree"]);
    world.fleet("rewind a 10m").says(1, &["as old as 10m"]);
}

#[test]
fn never_touches_a_file_that_no_checkpoint_holds() {
    let world = world();
    world.configure("max_file_mb = 1");
    let worktree = world.start(&format!("a {IDLE}"));
    world.sh(
        &worktree,
        "for f in data grown dir; do echo old > $f; done; fleet checkpoint -m early",
    );
    world.sh(&worktree, "printf 'data\nnotes\ndir/\n' >> .gitignore; echo mine > data; echo mine > notes; truncate -s 2M grown big; rm dir; mkdir dir; echo mine > dir/x");
    world
        .fleet("rewind a early")
        .says(0, &["data was left alone", "dir was left alone", "grown was left alone"]);
    assert_eq!(
        world.sh(&worktree, "cat data notes dir/x; cat grown big | wc -c | tr -d ' '; git diff"),
        "mine\nmine\nmine\n4194304"
    );
}

#[test]
fn refuses_while_the_agent_is_working() {
    let (world, worktree) = working();
    world.type_line("a", "RUN:touch began; sleep 600");
    eventually("it begins", || worktree.join("began").exists());
    world.fleet("rewind a 0s").says(1, &["is working", "fleet stop a"]);
}

#[test]
fn refuses_to_overwrite_an_edit_that_git_does_not_see() {
    let (world, worktree) = idle();
    world.sh(&worktree, "fleet checkpoint -m old; echo 2 > README.md; git commit -qam 2; git update-index --assume-unchanged README.md; echo hidden > README.md");
    world.fleet("rewind a old").says(1, &["README.md has edits", "--no-assume-unchanged"]);
    assert_eq!(world.sh(&worktree, "cat README.md"), "hidden");
}
