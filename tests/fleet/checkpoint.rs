use crate::*;

fn files_of(world: &World, checkpoint: &Value) -> String {
    world
        .sh(&world.repo, &format!("git ls-tree -r --name-only {}", text(&checkpoint["commit"])))
        .replace('\n', " ")
}

fn skipped(checkpoint: &Value) -> Vec<&str> {
    checkpoint["skipped"].as_array().unwrap().iter().map(|skipped| text(&skipped["path"])).collect()
}

#[test]
fn is_invisible_and_keeps_staged_apart_from_working() {
    let (world, worktree) = idle();
    world.sh(&worktree, "echo 1 > f; git add f; echo 2 > f; echo u > u; echo n > n; git add -N n; git rm -q --cached README.md; mkdir build; touch build/x");
    world.sh(&worktree, "touch $(git rev-parse --git-dir)/index.lock");
    let private = "git stash list; git for-each-ref refs/heads; cd $(git rev-parse --git-dir); ls -i index index.lock HEAD";
    let before = world.sh(&worktree, private);
    assert_eq!(files_of(&world, &save(&world)), ".gitignore README.md f n src/lib.rs u");
    assert_eq!(world.sh(&worktree, private), before);
    assert_survives_deletion(&world, &worktree);
}

#[test]
fn without_a_change_it_names_the_last_one() {
    let (world, worktree) = idle();
    world.write(worktree.join("f"), "x");
    let first = save(&world)["commit"].clone();
    world.fleet("stop a").ok();
    world.fleet("checkpoint a -m 'before the refactor'").says(0, &["no change"]);
    let newest = &world.fleet("log a --json").json()["checkpoints"][0];
    assert_eq!((&newest["commit"], text(&newest["message"])), (&first, "before the refactor"));
}

#[test]
fn all_survive_git_gc_under_one_ref_and_none_is_anothers_parent() {
    let (world, worktree) = idle();
    let commits: Vec<String> = (0..5)
        .map(|round| {
            (
                world.write(worktree.join("f"), round.to_string()),
                text(&save(&world)["commit"]).to_owned(),
            )
                .1
        })
        .collect();
    world.sh(&world.repo, "git reflog expire --expire=now --all; git gc -q --prune=now");
    assert_eq!(
        world.sh(&world.repo, "git for-each-ref --format='%(objecttype)' refs/fleet"),
        "commit"
    );
    for (round, commit) in commits.iter().enumerate() {
        assert_eq!(
            world.sh(&world.repo, &format!("git rev-list --count {commit}; git show {commit}:f")),
            format!("2\n{round}")
        );
    }
    world.write(worktree.join("f"), "after");
    assert_survives_deletion(&world, &worktree);
}

#[test]
fn secret_files_stay_out_of_git_but_come_back() {
    let (world, worktree) = idle();
    world.sh(&worktree, "echo top-secret > .env; chmod 600 .env; echo sample > .env.example");
    let saved = save(&world);
    assert_eq!(
        (skipped(&saved), files_of(&world, &saved).as_str()),
        (vec![".env"], ".env.example .gitignore README.md src/lib.rs")
    );
    assert!(!is_in_any_object(&world, "top-secret"));
    world.sh(&worktree, "echo staged > tls.pem; git add tls.pem; echo edited > tls.pem");
    save(&world);
    assert_eq!(
        world.sh(&world.repo, "git rev-list --objects --glob=refs/fleet | grep -c pem || true"),
        "0"
    );
    assert_survives_deletion(&world, &worktree);
    assert!(world.sh(&worktree, "ls -l .env").starts_with("-rw-------"));
}

#[test]
fn what_is_past_a_limit_is_listed_and_the_rest_is_saved() {
    let world = world();
    world.configure("max_new_files = 50");
    let worktree = world.start(&format!("a {IDLE}"));
    world.sh(&worktree, "truncate -s 10G huge; mkdir -p out/many; (cd out/many; seq 200 | xargs touch); git init -q nested; echo x > out/small");
    for _ in ["narrowed", "full"] {
        let saved = save(&world);
        assert_eq!(
            (skipped(&saved), files_of(&world, &saved).as_str()),
            (vec!["out/many", "huge", "nested"], ".gitignore README.md out/small src/lib.rs")
        );
        world.fleet("stop a").ok();
    }
    world.fleet("status").says(0, &["out/many and 2 more are in no checkpoint"]);
    std::fs::remove_dir_all(&worktree).unwrap();
    world.fleet("recover a").says(0, &["without what it could not hold: out/many, huge, nested"]);
}

#[test]
fn never_reuses_an_emptied_object() {
    let (world, worktree) = idle();
    world.fleet("stop a").ok();
    world.sh(&worktree, r#"echo precious > f; o=$(git rev-parse --git-path objects)/$(git hash-object -w f | sed 's,..,&/,'); rm -f "$o"; : > "$o""#);
    assert_eq!(
        world.sh(&worktree, &format!("git show {}:f", text(&save(&world)["commit"]))),
        "precious"
    );
}

#[test]
fn a_failure_shows_in_status_and_leaves_the_agent_and_the_last_checkpoint() {
    let (world, worktree) = working();
    let good = world.session("a")["checkpoint"].clone();
    world.sh(&worktree, "mv .git ../link; echo more > more.txt");
    world.fleet("checkpoint a").says(1, &["no longer linked", "fleet recover a"]);
    world.tell("a", "still here");
    world.fleet("status").says(0, &["running", "checkpoints fail"]);
    assert_eq!(world.session("a")["checkpoint"], good);
    world.sh(&worktree, "mv ../link .git");
    xtask::eventually("it saves again", || world.session("a")["changes"]["files"] == 2);
}

#[test]
fn diff_shows_all_since_the_merge_base_or_between_checkpoints() {
    let (world, worktree) = idle();
    world.sh(&worktree, "echo committed > c.txt; git add -A; git commit -qm c");
    world.fleet("checkpoint a -m one").ok();
    world.sh(&world.repo, "echo theirs > theirs.txt; git add -A; git commit -qm theirs");
    world.write(worktree.join("src/new.rs"), "untracked\n");
    let all = world.fleet("diff a").says(0, &["+committed", "+untracked"]);
    assert!(!all.stdout.contains("theirs"));
    assert_eq!(
        world.fleet_in(&worktree.join("src"), "diff one --stat -- .").ok().stdout,
        " src/new.rs | 1 +\n 1 file changed, 1 insertion(+)\n"
    );
    assert_eq!(world.fleet("diff a 0s one --json").json()["files"][0]["change"], "deleted");
    world.fleet("diff a nope").says(1, &["no checkpoint", "fleet log a"]);
    world.sh(&world.repo, "git config core.pager 'cat > ~/paged'");
    world.tmux(&["new-session", "-d", "fleet", "diff", "a"]).ok();
    xtask::eventually("the pager gets it", || {
        std::fs::read_to_string(world.home.join("paged"))
            .is_ok_and(|paged| paged.contains("untracked"))
    });
}
