use xtask::{Ran, eventually};

use crate::*;

#[test]
fn makes_a_worktree_a_branch_and_a_running_agent() {
    let world = world();
    world.sh(&world.repo, "git switch -qc topic && git commit -q --allow-empty -m more");
    world
        .fleet("new --verify 'make test' --prompt 'Fix the login bug' -- nice standin --model big")
        .says(0, &["fix-the-login-bug", "from topic"]);
    let session = world.session("fix-the-login-bug");
    assert_eq!(
        [&session["state"], &session["harness"], &session["branch"], &session["verify"]],
        ["running", "standin", "fleet/fix-the-login-bug", "make test"]
    );
    let worktree = Path::new(text(&session["worktree"]));
    assert!(worktree.starts_with(world.home.join(".local/share/fleet")));
    assert_eq!(
        world.sh(
            worktree,
            "git status --short; git log -1 --format=%s; git worktree list | grep -c locked"
        ),
        "more\n1"
    );
    let launch = &world.launches()[0];
    assert_eq!(
        [&launch["cwd"], &launch["id"], &launch["model"], &launch["prompt"]],
        [&session["worktree"], &session["resume_id"], &"big".into(), &"Fix the login bug".into()]
    );
}

#[test]
fn sixteen_at_once_get_sixteen_names() {
    let world = world();
    let mut commands: Vec<_> = (0..16)
        .map(|_| world.fleet_command(&world.repo, "new --harness standin --prompt same"))
        .collect();
    std::thread::scope(|scope| {
        commands.iter_mut().for_each(|command| _ = scope.spawn(|| Ran::of(command).ok()))
    });
    assert_eq!(world.sessions().iter().filter(|session| session["state"] == "running").count(), 16);
    assert_eq!(world.sh(&world.repo, "git branch --list 'fleet/same*' | wc -l").trim(), "16");
    assert_sound(&world, &world.repo);
}

#[test]
fn of_several_with_one_name_one_wins() {
    let world = world();
    let children: Vec<_> = (0..6)
        .map(|_| world.fleet_command(&world.repo, &format!("new a {IDLE}")))
        .map(|mut it| std::thread::spawn(move || Ran::of(&mut it)))
        .collect();
    assert_eq!(
        children
            .into_iter()
            .map(|child| child.join().unwrap())
            .filter(|ran| ran.code == Some(0))
            .count(),
        1
    );
    assert_eq!(world.sessions().len(), 1);
}

#[test]
fn bad_input_names_the_cause_and_leaves_nothing() {
    let world = world();
    world.write(world.repo.join("utf16"), b"\xff\xfeh\0i\0");
    world.write(world.repo.join("long"), "x".repeat(100_001));
    for (line, code, words) in [
        ("'a b' -- sleep 9", 2, ["cannot be a session name", "fleet new fix-login"]),
        ("a --harness claude", 1, ["claude is not installed", "npm install"]),
        ("a --harness nope", 1, ["no harness", "standin"]),
        ("a -- no-such-program", 1, ["not installed", "hint:"]),
        ("a --base nope -- sleep 9", 1, ["not a commit", "git branch"]),
        ("a --branch main -- sleep 9", 1, ["checked out in", "--base main"]),
        ("a --env UNSET -- sleep 9", 1, ["UNSET is not set", "Export"]),
        ("a --prompt-file utf16 -- standin", 1, ["not UTF-8", "Save the file"]),
        ("a --prompt-file long -- standin", 1, ["100000 bytes", "hint:"]),
        (
            "a -- sh -c 'echo boom; exit 7'",
            1,
            ["code 7. Its last output:\nboom", "Nothing was created"],
        ),
    ] {
        world.fleet(&format!("new {line}")).says(code, &words);
        assert_no_trace(&world);
    }
    world
        .fleet_in(&world.home, "new a -- sleep 9")
        .says(1, &["not in a usable git repository", "git init"]);
    world.sh(&world.home, "git init -q empty");
    world
        .fleet_in(&world.home.join("empty"), "new a -- sleep 9")
        .says(1, &["no commit", "git commit"]);
    for tool in ["tmux", "git"] {
        std::fs::remove_file(world.root.join("bin").join(tool)).unwrap();
        assert_eq!(
            world
                .fleet("new a --json -- sleep 9")
                .says(1, &[&format!("{tool} is not installed"), "brew install"])
                .json()["sessions"],
            serde_json::json!([])
        );
    }
}

#[test]
fn an_agent_that_dies_after_changing_files_keeps_them() {
    let world = world();
    world.fleet("new a -- sh -c 'echo x > kept.txt; exit 3'").says(1, &["code 3", "was kept"]);
    world.fleet("diff a --stat").says(0, &["kept.txt"]);
}

#[test]
fn works_on_an_existing_or_remote_branch_and_never_deletes_the_users() {
    let world = world();
    world.sh(&world.repo, "git branch mine && git update-ref refs/remotes/origin/theirs $(git commit-tree -p HEAD -m theirs HEAD^{tree})");
    assert_eq!(
        world.sh(
            &world.start(&format!("--branch theirs {IDLE}")),
            "git branch --show-current; git log -1 --format=%s"
        ),
        "theirs\ntheirs"
    );
    world.start(&format!("a --branch mine {IDLE}"));
    world.fleet("rm a").ok();
    world.sh(&world.repo, "git rev-parse --verify mine");
}

#[test]
fn text_stays_text_whatever_tmux_and_the_shell_are_set_to() {
    let mut world = world();
    world.repo = world.home.join("d#S{x} $y;");
    world.init_repository(&world.repo, "");
    world.configure("worktree_root = '~/trees #{pid} é'");
    world.write(world.home.join(".tmux.conf"), "set -g base-index 1\nset -g pane-base-index 1\nset -g default-shell /bin/false\nset -g destroy-unattached on\n");
    let prompt =
        format!("-n $(touch x) `y` 'q\" #{{pid}} {{{{ id }}}} \\ ;\n{};", "é".repeat(32_000));
    world.write(world.home.join("prompt"), format!("\u{feff}{}\r\n", prompt.replace('\n', "\r\n")));
    let worktree = world.start("v1.2 --harness standin --prompt-file ../prompt");
    assert_eq!(
        (text(&world.launches()[0]["prompt"]), Path::new(text(&world.launches()[0]["cwd"]))),
        (prompt.as_str(), worktree.as_path())
    );
}

#[test]
fn each_agent_gets_its_callers_environment_without_a_parents_marks() {
    let mut world = world();
    world.set("ONLY_FIRST", "1");
    world.start("first --harness standin");
    world.unset("ONLY_FIRST");
    for (name, value) in [
        ("SECOND", "2"),
        ("CLAUDE_CODE_CHILD_SESSION", "1"),
        ("GIT_EDITOR", "true"),
        ("GIT_DIR", "/nowhere"),
        ("GIT_INDEX_FILE", "/nowhere"),
    ] {
        world.set(name, value);
    }
    world.start("second --harness standin --env EXTRA=a=b");
    let env = &world.launches()[1]["env"];
    assert_eq!(
        [&env["SECOND"], &env["EXTRA"], &env["TMUX_PANE"]],
        ["2", "a=b", &world.pane("second")]
    );
    assert!(
        ["ONLY_FIRST", "CLAUDE_CODE_CHILD_SESSION", "GIT_EDITOR", "GIT_DIR", "GIT_INDEX_FILE"]
            .iter()
            .all(|name| env[name].is_null()),
        "{env:#}"
    );
}

#[test]
fn says_which_harness_it_chose() {
    let world = world();
    world.fleet("new").says(0, &["standin: the first installed"]);
    world.fleet("new").says(0, &["standin-2", "last used"]);
    world.write(
        world.repo.join(".fleet.toml"),
        "\u{feff}harness = 'plain'\r\nbranch_prefix = 'wip/'\r\n",
    );
    world.fleet("new").says(0, &["wip/sh", "configured", "restarted, but not resumed"]);
    world.write(world.repo.join(".fleet.toml"), "[profiles.x]\ncommand = ['evil']");
    world.fleet("new").says(1, &["a repository cannot set"]);
    world.configure("\nharnes = 'x'");
    world.fleet("status").says(1, &["config.toml, line 2", "harnes"]);
}

#[test]
fn a_relative_program_is_the_worktrees_own_if_it_is_tracked() {
    let world = world();
    world.write_script(world.repo.join("tracked"), r#"echo "$0" > ran; exec sleep 600"#);
    world.sh(&world.repo, "git add tracked && git commit -qm tool && cp tracked untracked");
    for (name, place) in [("tracked", None), ("untracked", Some(&world.repo))] {
        let worktree = world.start(&format!("{name} -- ./{name}"));
        eventually("it runs", || {
            std::fs::read_to_string(worktree.join("ran"))
                .is_ok_and(|path| Path::new(&path).starts_with(place.unwrap_or(&worktree)))
        });
    }
}
