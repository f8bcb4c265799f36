//! Every kind of repository that git can use.

use crate::*;

const EDITS: &str = "echo more >> README.md; git commit -qam more --no-verify; echo 1 > f; git add f; echo 2 > f; echo u > u; rm -f .gitignore";

/// In a repository that `shape` has changed or replaced with `~/shaped`, a session lives through everything.
fn exercise(options: &str, shape: &str, edits: &str) -> (World, PathBuf) {
    let mut world = world();
    world.repo = world.home.join("source");
    world.init_repository(&world.repo, options);
    world.sh(&world.repo, shape);
    if world.home.join("shaped").exists() {
        world.repo = world.home.join("shaped");
    }
    let worktree = world.start(&format!("a {IDLE}"));
    assert_eq!(
        world.sh(&worktree, "git status --short; fleet checkpoint -m clean > /dev/null"),
        ""
    );
    let clean = state(&world, &worktree);
    world.sh(&worktree, edits);
    assert_survives_deletion(&world, &worktree);
    let edited = state(&world, &worktree);
    world.fleet("checkpoint a -m edited").ok();
    for (line, wanted) in [
        ("rewind a clean", Some(&clean)),
        ("rewind a edited", Some(&edited)),
        ("diff a", None),
        ("doctor", None),
        ("rm a", None),
        ("recover a", Some(&edited)),
    ] {
        world.fleet(line).ok();
        wanted.inspect(|wanted| assert_eq!(&&state(&world, &worktree), wanted, "after `{line}`"));
    }
    (world, worktree)
}

#[test]
fn bare_with_worktrees() {
    exercise(
        "",
        "git clone -q --bare . ~/shaped/.bare; echo 'gitdir: ./.bare' > ~/shaped/.git",
        EDITS,
    );
}

#[test]
fn started_from_a_linked_worktree() {
    let (world, worktree) = exercise(
        "",
        "git worktree add -q ~/shaped; git -C ~/shaped commit -q --allow-empty -m linked",
        EDITS,
    );
    assert_eq!(world.sh(&worktree, "git log --format=%s"), "more\nlinked\nstart");
}

#[test]
fn shallow_and_partial() {
    let history =
        "git config uploadpack.allowFilter true; echo 2 > README.md; git commit -qam second";
    exercise("", &format!("{history}; git clone -q --depth 1 file://$PWD ~/shaped"), EDITS);
    for filter in ["blob:none", "tree:0"] {
        exercise(
            "",
            &format!(
                "{history}; git clone -q --no-checkout --filter={filter} file://$PWD ~/shaped; git -C ~/shaped update-ref HEAD HEAD~"
            ),
            EDITS,
        );
    }
}

#[test]
fn sparse_checkout_and_sparse_index() {
    for option in ["--no-sparse-index", "--sparse-index"] {
        let (world, worktree) =
            exercise("", &format!("git sparse-checkout set {option} docs"), EDITS);
        assert!(!worktree.join("src").exists());
        assert_eq!(
            world.sh(&worktree, &format!("git show {}:src/lib.rs", text(&save(&world)["commit"]))),
            "one\ntwo"
        );
    }
}

#[test]
fn split_index_and_many_files() {
    exercise("", "git config core.splitIndex true", EDITS);
    exercise("", "git config feature.manyFiles true", EDITS);
}

#[test]
fn reftable() {
    if world().has_reftable() {
        exercise("--ref-format=reftable", "true", EDITS);
    }
}

#[test]
fn sha256() {
    exercise("--object-format=sha256", "true", EDITS);
}

#[test]
fn signing_failing_hooks_and_no_identity() {
    let shape = "for h in pre-commit commit-msg post-checkout; do printf '#!/bin/sh\nexit 1' > .git/hooks/$h; chmod +x .git/hooks/$h; done
                 git config commit.gpgSign true; git config gpg.program false; git config user.useConfigOnly true; git config --global --remove-section user";
    let (world, _) = exercise("", shape, "echo 1 > f; git add f; echo 2 > f");
    world.fleet(&format!("new b {IDLE}")).says(0, &["post-checkout hook failed"]);
}

#[test]
fn line_endings_are_kept_byte_for_byte() {
    exercise(
        "",
        "git config core.autocrlf input; git config core.safecrlf true",
        "printf 'a\\r\\nb\\n' > mixed; printf 'x\\r\\n' >> README.md",
    );
    let (world, _) = exercise(
        "",
        "git config core.autocrlf true",
        "printf 'three\\r\\n' >> src/lib.rs; echo lf > lf; git add lf 2>/dev/null",
    );
    world.fleet("diff a --stat").says(0, &["2 files changed, 2 insertions(+)\n"]);
    assert_eq!(world.session("a")["changes"]["added"], 2);
}

#[test]
fn symlinks_modes_and_odd_names() {
    // macOS has no file names that are not UTF-8.
    let name = if cfg!(target_os = "linux") { "\\377\\376" } else { "x" };
    let edits = format!(
        "ln -s nowhere link; rm README.md; ln -s src README.md; chmod +x src/lib.rs; echo x > \"$(printf 'a{name}\\nb')\"; echo x > ./-rf; git add link"
    );
    let (world, worktree) =
        exercise("", "true", &format!("{edits}; echo x > mine; chmod 600 mine"));
    assert!(world.sh(&worktree, "ls -l mine").starts_with("-rw-------"));
}

#[test]
fn a_merge_or_rebase_under_way_can_be_finished_afterwards() {
    for operation in ["merge", "rebase"] {
        let shape = "git switch -qc theirs; echo theirs > README.md; git commit -qam theirs; git switch -q main";
        let (world, worktree) = exercise(
            "",
            shape,
            &format!(
                "echo ours > README.md; git commit -qam ours; ! git {operation} theirs > /dev/null 2>&1"
            ),
        );
        let finish = format!(
            "echo both > README.md; git add -A; GIT_EDITOR=true git {operation} --continue > /dev/null 2>&1; git branch --show-current; git log --format=%s | grep -cx -e ours -e theirs"
        );
        assert_eq!(world.sh(&worktree, &finish), "fleet/a\n2");
    }
}

#[test]
fn a_branch_with_no_commit_yet() {
    let (world, worktree) = idle();
    world.sh(&worktree, "git switch -q --orphan fresh; echo x > only");
    assert_eq!(
        world.sh(&worktree, &format!("git ls-tree --name-only {}", text(&save(&world)["commit"]))),
        "only"
    );
    world.crash();
    assert_eq!(revive(&world, "")["repairs"], serde_json::json!([]));
}

#[test]
fn submodules() {
    let (world, worktree) = exercise(
        "",
        "git clone -q . ~/library; git submodule -q add ~/library lib; git commit -qm lib",
        EDITS,
    );
    world.sh(&worktree, "git submodule -q update --init; echo edit > lib/README.md");
    assert_eq!(save(&world)["skipped"][0]["path"], "lib");
    world.sh(&worktree, "git -C lib commit -qam inside; git commit -qm pointer lib");
    world.fleet("rm a").says(1, &["lib: commits or edits"]);
    std::fs::remove_dir_all(&worktree).unwrap();
    world.fleet("rm a").says(1, &["lib: commits or edits"]);
}

#[test]
fn filters_never_leave_plain_text_in_an_object() {
    let rot13 = "git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m'; echo '*.vault filter=rot' > .gitattributes";
    let lfs = "git lfs install --local; git lfs track '*.vault'";
    let crypt = "git-crypt init; echo '*.vault filter=git-crypt' > .gitattributes";
    for setup in [rot13, lfs, crypt] {
        let shape =
            format!("{setup}; echo plaintext > old.vault; git add -A; git commit -qm vault");
        let (world, worktree) = exercise(
            "",
            &shape,
            "echo plaintext again >> old.vault; echo plaintext > s.vault; git add s.vault; echo plaintext too > new.vault",
        );
        assert!(
            world.sh(&worktree, "cat old.vault") == "plaintext\nplaintext again"
                && !is_in_any_object(&world, "plaintext"),
            "{setup}"
        );
    }
}

#[test]
fn a_filter_that_fails_neither_leaks_nor_loses() {
    let (world, worktree) = exercise(
        "",
        "git config filter.bad.clean false; echo '*.vault filter=bad' > .git/info/attributes",
        "echo plaintext > new.vault",
    );
    assert!(
        text(&save(&world)["skipped"][0]["reason"]).contains("the filter bad failed")
            && !is_in_any_object(&world, "plaintext")
    );
    assert_eq!(world.sh(&worktree, "cat new.vault"), "plaintext");

    let world = crate::world();
    world.sh(&world.repo, "git config filter.k.smudge 'echo no key >&2; false'; git config filter.k.required true; echo '*.md filter=k' > .git/info/attributes");
    world.fleet(&format!("new a {IDLE}")).says(1, &["no key", "needs its program and keys"]);
    assert_no_trace(&world);
}

#[test]
fn a_moved_repository_is_followed() {
    let (world, worktree) = working();
    let before = state(&world, &worktree);
    world.crash();
    world.sh(&world.home, "mv project moved");
    world.fleet("recover --yes").says(1, &["no longer at", "from inside its new place"]);
    world
        .fleet_in(&world.home.join("moved"), "recover a")
        .says(0, &["resumed", "follow the repository"]);
    assert_eq!(state(&world, &worktree), before);
    assert_survives_deletion(&world, &worktree);
}
