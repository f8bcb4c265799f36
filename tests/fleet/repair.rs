//! Damage of the kinds that a power cut leaves, made by hand. `cargo xtask torture` makes it for real.

use crate::*;

/// `$g` is the worktree's git directory, `$c` the repository's, and `tear` empties an object.
const HELPERS: &str = r#"g=$(git rev-parse --absolute-git-dir); c=$g/../..; tear() { o=$c/objects/$(git rev-parse "$1" | sed 's,..,&/,'); rm -f $o; : > $o; }; "#;

fn saved_and_rebooted() -> (World, PathBuf, String) {
    let (mut world, worktree) = working();
    world.sh(&worktree, "git config x.y kept; git commit -q --allow-empty -m agent; echo 1 > f; git add f; echo 22 > f; echo secret > .env");
    save(&world);
    let records = world.records("a");
    xtask::eventually("the checkout is flushed", || {
        world.sh(&records, "cat journal.jsonl").contains("checkout_flushed\",\"as_of")
    });
    world.reboot();
    let before = state(&world, &worktree);
    (world, worktree, before)
}

#[test]
fn each_kind_of_damage_is_listed_and_then_repaired() {
    for (damage, words) in [
        (
            ": > work.txt; printf '2\\0\\0' > f; : > .env; : > src/lib.rs",
            "torn files from the checkpoint",
        ),
        (": > .git", "link the worktree"),
        (": > $g/HEAD; : > $g/gitdir; : > $g/commondir", "link the worktree"),
        ("rm -r $g", "link the worktree"),
        (": > $g/index", "rebuild the index"),
        ("echo new > n; git add n; rm n; tear :n", "damaged git objects"),
        (
            ": > $c/refs/heads/fleet/a; : > $g/ORIG_HEAD; printf 'abc\\0\\0' >> $g/logs/HEAD",
            "reset the unreadable fleet/a",
        ),
        ("echo n > n; git add n; git commit -qm lost; rm n; tear HEAD:n", "damaged git objects"),
        ("git commit -qm lost; tear HEAD", "damaged git objects"),
        (": > $c/refs/fleet/$(basename $g)", "rewrite its checkpoint ref"),
        ("git pack-refs --all; : > $c/packed-refs", "packed refs"),
        (
            "git pack-refs --all; : > $c/packed-refs; l=$c/logs/refs/heads/fleet/a; head -1 $l > ~/l; mv ~/l $l",
            "packed refs",
        ),
        (": > $c/config", "config from fleet's copy"),
        ("touch $g/index.lock; touch -t 200101010000 $c/packed-refs.lock", "stale lock"),
    ] {
        let (world, worktree, before) = saved_and_rebooted();
        world.sh(&worktree, &format!("{HELPERS}{damage}"));
        println!("{damage}");
        world.fleet_in(&world.home, "recover --dry-run").says(0, &[words]);
        assert!(revive(&world, "")["repairs"].to_string().contains(words));
        assert_eq!(state(&world, &worktree), before);
        assert_sound(&world, &worktree);
        assert_eq!(world.sh(&worktree, "git commit -qm next; git pack-refs --all; git config x.y; git log -1 --format=%s main"), "kept\nstart");
    }
}

#[test]
fn real_edits_are_never_rewound() {
    let (world, worktree, _) = saved_and_rebooted();
    world.sh(
        &worktree,
        "printf wo > work.txt; rm README.md; echo later > new.txt; git commit -qm later",
    );
    let edited = state(&world, &worktree);
    assert_eq!(revive(&world, "")["repairs"], serde_json::json!([]));
    assert_eq!(state(&world, &worktree), edited);
    // Within one boot, an emptied file was emptied on purpose.
    save(&world);
    world.crash();
    world.sh(&worktree, ": > new.txt");
    revive(&world, "");
    assert_eq!(world.sh(&worktree, "cat new.txt"), "");
}

#[test]
fn a_checkpoint_of_torn_files_is_never_restored_from() {
    let (world, worktree, before) = saved_and_rebooted();
    world.sh(&worktree, ": > work.txt");
    assert_eq!(save(&world)["trigger"], "salvage");
    revive(&world, "");
    assert_eq!(state(&world, &worktree), before);
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let (world, worktree) = idle();
    world.sh(&worktree, "echo good > f; fleet checkpoint; echo damaged > f; fleet checkpoint");
    world.crash();
    world.sh(&worktree, &format!("{HELPERS}tear refs/fleet/$(basename $g):f; rm -r \"$PWD\""));
    revive(&world, "");
    assert_eq!(world.sh(&worktree, "cat f"), "good");
    assert_sound(&world, &worktree);
}

#[test]
fn a_lock_that_may_be_in_use_stays() {
    let (world, worktree) = idle();
    world.crash();
    let lock =
        world.sh(&worktree, "l=$(git rev-parse --absolute-git-dir)/index.lock; touch $l; echo $l");
    let mut editor =
        world.command(&worktree, "cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
    revive(&world, "");
    assert!(Path::new(&lock).exists());
    editor.wait().unwrap();
}

#[test]
fn garbled_records_are_rebuilt_and_one_broken_session_blocks_no_other() {
    let (world, _) = working();
    ["b", "c", "d"].iter().for_each(|name| _ = world.start(&format!("{name} {IDLE}")));
    let id = world.session("a")["resume_id"].clone();
    world.crash();
    let damage = "head -c 700 a.*/manifest.toml > cut; mv cut a.*/manifest.toml; printf '{\"se\\0' >> $(ls a.*/journal.jsonl)
                  truncate -s 0 b.*/manifest.toml b.*/journal.jsonl c.*/journal.jsonl; rm d.*/manifest.toml";
    world.sh(&world.home.join(".local/state/fleet/sessions"), damage);
    world
        .fleet("recover --yes")
        .says(1, &["a  resumed", "b  hold", "both unreadable", "c  restarted", "d  restarted"]);
    assert_eq!(
        (&world.session("a")["resume_id"], text(&world.session("b")["state"])),
        (&id, "unknown")
    );
    world.crash();
    world.sh(&world.home, "rm .local/state/fleet/sessions/[ac].*/manifest.toml");
    world.fleet("recover a c").says(0, &["a  resumed", "c  restarted"]);
}

#[test]
fn doctor_offers_the_same_repairs() {
    let (world, worktree, before) = saved_and_rebooted();
    world.fleet("doctor").says(0, &["git version", "tmux", "a: crashed"]);
    world.sh(&worktree, &format!("{HELPERS}: > work.txt; : > $c/refs/fleet/$(basename $g)"));
    world.fleet("doctor").says(1, &["checkpoint ref", "torn files", "--yes"]);
    world.fleet("doctor --yes").says(0, &["Repaired a"]);
    world.fleet("doctor").ok();
    assert_eq!((state(&world, &worktree), world.launches().len()), (before, 1));
}

#[test]
fn a_deleted_worktree_whose_branch_moved_on_keeps_both_kinds_of_work() {
    let (world, worktree) = working();
    world.sh(&worktree, "echo older > README.md; fleet checkpoint");
    world.crash();
    world.sh(&worktree, "echo newer > README.md; git commit -qam newer; rm -r \"$PWD\"");
    assert!(revive(&world, "")["repairs"].to_string().contains("its edits to README.md"));
    assert_eq!(world.sh(&worktree, "git status --short; cat README.md"), "?? work.txt\nnewer");
    assert!(text(&world.launches()[1]["prompt"]).contains("has moved"));
}

#[test]
fn a_deleted_worktree_that_the_agent_wrote_into_again_gets_the_rest_back() {
    let (world, worktree) = working();
    world.crash();
    world.sh(&worktree, "find . -mindepth 1 -delete; echo newer > README.md");
    revive(&world, "");
    assert_eq!(
        world.sh(&worktree, "git status --short; cat README.md"),
        " M README.md\n?? work.txt\nnewer"
    );
}
