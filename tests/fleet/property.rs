//! Random histories, with git as the judge of every checkpoint.

use fastrand::Rng;

use crate::*;

/// Names that collide as files and directories, or that mean something to git or a shell.
const NAMES: [&str; 9] = ["a", "a.b", "a-b", "b", "c d", "*", ":x", "é", "k.log"];

fn path(random: &mut Rng) -> String {
    let parts: Vec<&str> = (0..random.usize(1..4))
        .map(|_| {
            if random.bool() {
                NAMES[random.usize(..2)]
            } else {
                NAMES[random.usize(..NAMES.len())]
            }
        })
        .collect();
    format!("'./{}'", parts.join("/"))
}

/// A step that cannot be done, such as a write below a file, simply fails.
fn step(random: &mut Rng) -> String {
    let (one, other, number) = (path(random), path(random), random.u8(..4));
    let make_room = format!("mkdir -p \"$(dirname {one})\"");
    match random.u8(..22) {
        0..6 => format!("{make_room} && echo {number} >> {one}"),
        6 => format!("rm -rf {one}; {make_room} && echo {number} > {one}"),
        7 => format!("rm -rf {one}"),
        8 | 9 => format!("{make_room} && mv {other} {one}"),
        10 => format!("test -f {one} && chmod {}x {one}", if random.bool() { '+' } else { '-' }),
        11 => format!("rm -rf {one}; {make_room} && ln -s nowhere{number} {one}"),
        12 => format!(
            "{make_room} && echo '{}' >> \"$(dirname {one})/.gitignore\"",
            ["a/", "b", "!k.log", "a.*", "!a/"][random.usize(..5)]
        ),
        13 => format!("rm \"$(dirname {one})/.gitignore\""),
        14 => format!("git add {} -- {one}", ["", "-f", "-N"][random.usize(..3)]),
        15 => "git add -A".to_owned(),
        16 => format!("git rm -rq --cached -- {one}"),
        17 | 18 => "git commit -qm step".to_owned(),
        19 => format!("git reset -q {} HEAD~", ["--soft", "--mixed", "--hard"][random.usize(..3)]),
        20 => ["git stash -q", "git checkout -q --detach", "git checkout -q fleet/a"]
            [random.usize(..3)]
        .to_owned(),
        _ => format!(
            "{make_room} && for n in $(seq 30); do echo $n > \"$(dirname {one})/n$n\"; done"
        ),
    }
}

#[test]
fn a_narrowed_checkpoint_equals_a_full_one_and_can_be_restored() {
    let seeds = std::env::var("FLEET_TEST_SEEDS").map_or(4, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let (mut random, (world, worktree)) = (Rng::with_seed(seed), idle());
        let mut history = Vec::new();
        for round in 1..=45 {
            let script: String = (0..random.usize(1..5))
                .map(|_| format!("({}) 2>/dev/null || true\n", step(&mut random)))
                .collect();
            world.sh(&worktree, &script);
            if round % 15 == 0 {
                // `git add -N` comes back only for a file that is there, and with that file's mode.
                world.sh(&worktree, "git -c core.quotePath=false ls-files --stage | grep e69de29 | cut -f2 | git update-index --force-remove --stdin");
            }
            let (before, saved) = (state(&world, &worktree), save(&world));
            let judge = "cp \"$(git rev-parse --git-path index)\" ~/index; export GIT_INDEX_FILE=~/index; git rev-parse HEAD; git write-tree; git add -A; git write-tree";
            let ours = format!(
                "{}\n{}\n{}",
                text(&saved["head"]),
                text(&saved["staged_tree"]),
                world.sh(&worktree, &format!("git rev-parse {}^{{tree}}", text(&saved["commit"])))
            );
            assert_eq!(
                ours,
                world.sh(&worktree, judge),
                "seed {seed}, round {round}:\n{script}\n{before}"
            );
            assert_eq!(state(&world, &worktree), before, "seed {seed}, round {round}");
            history.push((text(&saved["commit"]).to_owned(), before));
            if round % 15 == 0 {
                // With no runner, the question to git covers everything.
                world.crash();
                assert_eq!(save(&world)["commit"], saved["commit"], "seed {seed}, round {round}");
                assert_survives_deletion(&world, &worktree);
            }
        }
        let (target, _) = &history[random.usize(..history.len())];
        let undo = world.fleet(&format!("rewind a {target} --json")).ok().json()["undo"].clone();
        world.fleet(&format!("rewind a {}", text(&undo))).ok();
        assert_eq!(state(&world, &worktree), history.last().unwrap().1, "seed {seed}");
    }
}
