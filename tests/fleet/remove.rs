use crate::*;

#[test]
fn is_undone_with_commits_files_and_conversation() {
    let (world, worktree) = working();
    world.sh(&worktree, "echo .env >> .gitignore; git commit -qam unpushed; echo secret > .env; mkdir build; touch build/x; git config status.showUntrackedFiles no");
    let before = state(&world, &worktree);
    world.fleet("rm a").says(0, &["fleet recover a", "not saved: build/"]);
    assert!(
        !worktree.exists()
            && world.sessions().is_empty()
            && world.processes().iter().all(|(_, line)| !line.contains("standin"))
    );
    assert_eq!(world.sh(&world.repo, "git reflog expire --expire=now --all; git gc -q --prune=now; rm -r ~/.standin; git branch; git worktree list | wc -l | tr -d ' '"), "* main\n1");
    assert_eq!(recover(&world, "")["decision"], "leave");
    assert_eq!(revive(&world, "a")["decision"], "resume");
    assert_eq!(
        (state(&world, &worktree), world.sh(&worktree, "cat .env").as_str()),
        (before, "secret")
    );
}

#[test]
fn keeps_the_branchs_commits_when_head_is_elsewhere() {
    let (world, worktree) = idle();
    let tip = world.sh(&worktree, "git commit -q --allow-empty -m only-here; git rev-parse HEAD; git checkout -q --detach main");
    world.fleet("rm a").ok();
    world.sh(&world.repo, "git gc -q --prune=now");
    revive(&world, "a");
    assert_eq!(world.sh(&world.repo, "git log -1 --format=%H fleet/a"), tip);
}

#[test]
fn what_would_be_lost_for_good_needs_force() {
    for (script, words) in [
        ("truncate -s 200M big", "big: larger than"),
        ("git init -q inner", "inner: a nested repository"),
        (
            "git init -q inner; git -C inner commit -q --allow-empty -m x; git add inner 2>/dev/null; git commit -qm link",
            "inner: commits or edits",
        ),
        (
            "git init -q build/x; git -C build/x commit -q --allow-empty -m x",
            "build/x: commits or edits",
        ),
        ("git init -q src; git -C src commit -q --allow-empty -m x", "src: commits or edits"),
        (
            "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub; mkdir sub; git commit -qm sub; echo x > sub/f",
            "sub: files in a submodule",
        ),
        (
            "git submodule -q add ~/project sub; git -C sub commit -q --allow-empty -m x; git commit -qam sub; git submodule -q deinit -f sub",
            "sub: commits or edits",
        ),
        (
            "git update-index --assume-unchanged README.md; echo hidden > README.md",
            "README.md: edits to a file marked",
        ),
    ] {
        let (world, worktree) = idle();
        world.sh(&worktree, script);
        world.fleet("rm a").says(1, &[words, "--force"]);
        assert_eq!(world.session("a")["state"], "running");
        world.fleet("rm a --force").says(0, &[words]);
        assert!(!worktree.exists());
    }
}

#[test]
fn leaves_a_directory_that_is_not_its_own_or_is_the_only_copy() {
    for script in ["rm .git; git init -q", "find . -mindepth 1 -delete", "rm -rf ~/project"] {
        let (world, worktree) = idle();
        world.crash();
        world.sh(&worktree, &format!("{script}; echo mine > mine"));
        world.fleet("rm a --force").says(0, &["is still there"]);
        assert!(worktree.join("mine").exists());
    }
}

#[test]
fn the_name_is_free_again_and_the_old_session_can_be_purged() {
    let (world, first) = idle();
    let old = text(&world.session("a")["id"]).to_owned();
    world.sh(&first, "echo purge-me > f");
    world.fleet("gc --purge a --yes").says(1, &["fleet rm a"]);
    world.fleet("rm --all").says(1, &["--yes"]);
    world.fleet("rm a").ok();
    assert_ne!(world.start(&format!("a {IDLE}")), first);
    world.fleet(&format!("recover {old}")).says(1, &["a newer session has its name"]);
    world.fleet("gc --purge a --yes").says(0, &[&old]);
    world.fleet("rm a").ok();
    world.fleet("gc --yes").says(0, &["Nothing has expired"]);
    world.sh(&world.home, r#"cd .local/state/fleet/sessions/a.*; sed 's/^at = "2.../at = "2001/' manifest.toml > old; mv old manifest.toml"#);
    world.fleet("gc --dry-run").says(0, &["removed on 2001", "purge for good"]);
    world.fleet("gc --yes").ok();
    assert_no_trace(&world);
    world.sh(&world.repo, "git gc -q --prune=now");
    assert!(!is_in_any_object(&world, "purge-me"));
}

#[test]
fn refuses_from_inside_the_session_and_when_the_worktree_was_moved() {
    let (world, worktree) = working();
    world.tell("a", "RUN:fleet rm");
    assert!(world.screen("a").contains("from another terminal"));
    world.sh(
        &world.repo,
        &format!("fleet stop a; git worktree move -ff {} ~/moved", worktree.display()),
    );
    world.fleet("rm a").says(1, &["was moved to"]);
}
