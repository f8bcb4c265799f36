//! The real harnesses through crashes, reboots and shutdowns. The mock model's log is the proof.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;
use xtask::{World, eventually};

use crate::harnesses::{self, CLAUDE, CODEX, DUMMY_KEY, ROUTING, await_request, say};
use crate::tools::{self, Profile};

const BOTH: [(&str, &str); 2] = [("claude", CLAUDE), ("codex", CODEX)];

type Scenario = (&'static str, fn(&mut World));

const SCENARIOS: [Scenario; 9] = [
    ("four agents come back from a reboot, each in its own conversation", reboot),
    ("an orderly shutdown is recovered, and /exit is left alone", shutdown),
    ("a crash before the first message starts again with the first prompt", before_first_message),
    (
        "a deleted transcript comes back from the copy, or restarts with a handoff",
        deleted_transcript,
    ),
    ("the id follows /new and /resume", switching),
    ("with hooks silenced, the store gives the id", silenced_hooks),
    ("hooks work beside the user's own --settings, and behind a wrapper", own_settings),
    ("a permission prompt shows as waiting, and Ctrl-Z freezes nothing", permission),
    ("a harness that dies at launch leaves nothing", bad_flag),
];

pub fn run(only: &str) -> Result<()> {
    harnesses::install()?;
    let programs = tools::build(Profile::Debug)?;
    let mut passed = 0;
    for (name, scenario) in SCENARIOS.iter().filter(|(name, _)| name.contains(only)) {
        let (started, mut world) = (Instant::now(), World::new(&programs));
        harnesses::set_up(&mut world);
        harnesses::boot(&mut world);
        if let Err(panic) =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| scenario(&mut world)))
        {
            let names = world
                .sessions()
                .into_iter()
                .filter_map(|session| Some(session["name"].as_str()?.to_owned()));
            names.for_each(|name| eprintln!("{}", world.fleet(&format!("status {name}")).stdout));
            std::panic::resume_unwind(panic);
        }
        assert_no_key_leaked(&world);
        println!("ok  {name} ({:.0?})", started.elapsed());
        passed += 1;
    }
    anyhow::ensure!(passed > 0, "no scenario is called {only:?}");
    println!("e2e: {passed} passed, 0 failed");
    Ok(())
}

/// Starts an agent, and waits until it has written `NAME.txt` and ended its turn.
pub fn start_worker(world: &World, name: &str, command: &str) -> PathBuf {
    let worktree = world.start(&format!(
        "{name} --prompt 'topic-of-{name} RUN:echo {name} > {name}.txt' -- {command}"
    ));
    eventually(&format!("{name} writes its file"), || {
        worktree.join(format!("{name}.txt")).exists()
    });
    await_rest(world, name, &format!("topic-of-{name}"));
    worktree
}

fn copy_of(world: &World, name: &str) -> PathBuf {
    world.records(name).join(format!(
        "conversations/{}.jsonl",
        world.session(name)["resume_id"].as_str().unwrap_or_default()
    ))
}

/// Waits until fleet has the files, and the conversation up to a reply that follows `words`.
pub fn await_rest(world: &World, name: &str, words: &str) {
    eventually(&format!("{name} is at rest and saved"), || {
        let copy = std::fs::read_to_string(copy_of(world, name)).unwrap_or_default();
        let session = world.session(name);
        let has_ended = copy.split_once(words).is_some_and(|(_, after)| {
            after.contains("\"end_turn\"") || after.contains("\"task_complete\"")
        });
        has_ended && session["activity"] != "working" && session["unsaved_since"].is_null()
    });
}

/// Runs `recover` away from the repository, and checks each session's decision.
#[track_caller]
pub fn recover(world: &World, expected: &[(&str, &str)]) {
    let report = world.fleet_in(Path::new("/"), "recover --yes --json").ok().json();
    let decision = |name: &str| {
        report["sessions"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["name"] == name)
            .map(|it| it["decision"].clone())
    };
    assert!(
        expected.iter().all(|(name, wanted)| decision(name) == Some(Value::from(*wanted))),
        "wanted {expected:?}, got {report:#}"
    );
}

/// Shows that the agent's next request holds `own`, and no other agent's topic.
#[track_caller]
pub fn assert_remembers(world: &World, name: &str, own: &str) {
    say(world, name, &format!("question-for-{name}"));
    let request = await_request(world, &[&format!("question-for-{name}"), own]);
    assert_eq!(
        request.matches("topic-of-").count(),
        request.matches(own).count(),
        "{name} was sent another conversation"
    );
}

fn reboot(world: &mut World) {
    start_worker(world, "cleared", CLAUDE);
    let first_id = world.session("cleared")["resume_id"].clone();
    say(world, "cleared", "/clear");
    eventually("the id follows /clear", || world.session("cleared")["resume_id"] != first_id);
    say(world, "cleared", "topic-of-second-thoughts");
    await_rest(world, "cleared", "topic-of-second-thoughts");
    let deleted = start_worker(world, "deleted", CODEX);
    world.sh(&deleted, "echo staged > s.txt && git add s.txt && echo later >> s.txt");
    world.fleet("checkpoint deleted").ok();
    for (name, command) in [("tool-a", CLAUDE), ("tool-b", CODEX)] {
        let worktree = start_worker(world, name, command);
        say(world, name, "RUN:touch started; sleep 600");
        eventually("the tool call is in the transcript", || {
            worktree.join("started").exists()
                && std::fs::read_to_string(copy_of(world, name))
                    .is_ok_and(|copy| copy.contains("\"touch started; sleep 600"))
        });
    }
    let ids = |world: &World| {
        ["cleared", "deleted", "tool-a", "tool-b"]
            .map(|name| world.session(name)["resume_id"].clone())
    };
    let before = ids(world);

    harnesses::boot(world);
    std::fs::remove_dir_all(&deleted).expect("it is there");
    ROUTING.into_iter().for_each(|name| world.unset(name));
    recover(
        world,
        &[("cleared", "resume"), ("deleted", "resume"), ("tool-a", "resume"), ("tool-b", "resume")],
    );
    assert_eq!(
        world.sh(&deleted, "git status --short; cat s.txt deleted.txt"),
        "AM s.txt\n?? deleted.txt\nstaged\nlater\ndeleted"
    );
    for name in ["tool-a", "tool-b"] {
        await_request(
            world,
            &[&format!("topic-of-{name}"), "This was running", "    touch started; sleep 600"],
        );
    }
    await_request(world, &["topic-of-deleted", "rebuild the worktree"]);
    assert_remembers(world, "cleared", "topic-of-second-thoughts");
    for name in ["deleted", "tool-a", "tool-b"] {
        await_rest(world, name, "[fleet]");
        assert_remembers(world, name, &format!("topic-of-{name}"));
    }
    assert_eq!(ids(world), before);
}

fn shutdown(world: &mut World) {
    for (harness, command) in BOTH {
        start_worker(world, harness, command);
        start_worker(world, &format!("quit-{harness}"), command);
        say(world, &format!("quit-{harness}"), "/exit");
    }
    BOTH.iter()
        .for_each(|(harness, _)| world.await_field(&format!("quit-{harness}"), "state", "stopped"));
    [libc::SIGTERM, libc::SIGHUP].into_iter().for_each(|signal| world.signal(signal, |_| true));
    BOTH.iter().for_each(|(harness, _)| world.await_field(harness, "state", "crashed"));
    harnesses::boot(world);
    recover(
        world,
        &[
            ("claude", "resume"),
            ("codex", "resume"),
            ("quit-claude", "leave"),
            ("quit-codex", "leave"),
        ],
    );
    BOTH.iter()
        .for_each(|(harness, _)| assert_remembers(world, harness, &format!("topic-of-{harness}")));
}

fn before_first_message(world: &mut World) {
    world.write_script(
        world.root.join("bin/gate"),
        r#"test -e ~/open || exec sleep 600; exec "$@""#,
    );
    for (harness, command) in BOTH {
        world.start(&format!("{harness} --prompt 'first-words-to-{harness}' -- gate {command}"));
        world.start(&format!("mute-{harness} -- {command}"));
        eventually("it shows its input box", || {
            harnesses::shows_input_box(&world.screen(&format!("mute-{harness}")))
        });
    }
    harnesses::boot(world);
    world.write(world.home.join("open"), "");
    recover(
        world,
        &[
            ("claude", "restart"),
            ("codex", "restart"),
            ("mute-claude", "restart"),
            ("mute-codex", "restart"),
        ],
    );
    for (harness, _) in BOTH {
        assert!(!await_request(world, &[&format!("first-words-to-{harness}")]).contains("[fleet]"));
        eventually("it shows its input box", || {
            harnesses::shows_input_box(&world.screen(&format!("mute-{harness}")))
        });
    }
}

fn deleted_transcript(world: &mut World) {
    for (harness, command) in BOTH {
        start_worker(world, harness, command);
        start_worker(world, &format!("bare-{harness}"), command);
    }
    harnesses::boot(world);
    world.sh(&world.home, "rm -r claude-store/projects codex-store/sessions .local/state/fleet/sessions/bare-*/conversations");
    recover(
        world,
        &[
            ("claude", "resume"),
            ("codex", "resume"),
            ("bare-claude", "restart"),
            ("bare-codex", "restart"),
        ],
    );
    for (harness, _) in BOTH {
        await_request(
            world,
            &[
                "You are taking over",
                &format!("topic-of-bare-{harness}"),
                &format!("bare-{harness}.txt (new)"),
            ],
        );
        assert_remembers(world, harness, &format!("topic-of-{harness}"));
    }
}

fn switching(world: &mut World) {
    for (harness, command) in BOTH {
        start_worker(world, harness, command);
        let first = world.session(harness)["resume_id"].as_str().expect("it has an id").to_owned();
        say(world, harness, "/clear");
        say(world, harness, "topic-of-a-detour");
        await_rest(world, harness, "topic-of-a-detour");
        assert_ne!(world.session(harness)["resume_id"], first);
        say(world, harness, &format!("/resume {first}"));
        eventually("the first conversation is on screen", || {
            world
                .tmux(&["capture-pane", "-p", "-t", &world.pane(harness)])
                .stdout
                .contains(&format!("topic-of-{harness}"))
        });
        say(world, harness, "back-again");
        world.await_field(harness, "resume_id", &first);
        await_rest(world, harness, "back-again");
    }
    harnesses::boot(world);
    recover(world, &[("claude", "resume"), ("codex", "resume")]);
    BOTH.iter()
        .for_each(|(harness, _)| assert_remembers(world, harness, &format!("topic-of-{harness}")));
}

fn silenced_hooks(world: &mut World) {
    world.write(world.home.join("claude-store/settings.json"), r#"{"disableAllHooks": true}"#);
    start_worker(world, "claude", CLAUDE);
    say(world, "claude", "/clear");
    say(world, "claude", "topic-of-second-thoughts");
    await_rest(world, "claude", "topic-of-second-thoughts");
    start_worker(world, "codex", &format!("{CODEX} --disable hooks"));
    assert_eq!(world.session("codex")["activity"], "unknown", "a hook was heard");
    harnesses::boot(world);
    recover(world, &[("claude", "resume"), ("codex", "resume")]);
    assert_remembers(world, "claude", "topic-of-second-thoughts");
    assert_remembers(world, "codex", "topic-of-codex");
}

fn own_settings(world: &mut World) {
    world.write_script(world.root.join("bin/wrapper"), r#""$@"; exit"#);
    let worktree = start_worker(
        world,
        "own",
        &format!(r#"wrapper {CLAUDE} --settings '{{"env": {{"FLAVOUR": "mine"}}}}'"#),
    );
    harnesses::boot(world);
    recover(world, &[("own", "resume")]);
    say(world, "own", "RUN:echo $FLAVOUR > flavour.txt");
    eventually("the user's settings apply", || {
        std::fs::read_to_string(worktree.join("flavour.txt")).is_ok_and(|text| text == "mine\n")
    });
    // Only a hook makes a checkpoint of this kind.
    let turns = || {
        world.fleet("log own --json").json()["checkpoints"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["trigger"] == "turn")
            .count()
    };
    eventually("the end of a turn is heard", || turns() > 0);
}

fn permission(world: &mut World) {
    let press = |key| world.tmux(&["send-keys", "-t", &world.pane("asks"), key]).ok();
    world.start("asks --prompt 'RUN:touch asked' -- claude --permission-mode manual");
    world.await_field("asks", "activity", "waiting");
    eventually("the question is on screen", || world.screen("asks").contains("Do you want"));
    // No hook tells of this.
    press("Escape");
    world.await_field("asks", "activity", "idle");
    press("C-z");
    say(world, "asks", "still-there");
    await_request(world, &["still-there"]);
}

fn bad_flag(world: &mut World) {
    for (harness, _) in BOTH {
        world
            .fleet(&format!("new -- {harness} --no-such-flag"))
            .says(1, &["died at launch", "--no-such-flag", "Nothing was created"]);
    }
    assert_eq!(
        (
            world.sessions().len(),
            world.sh(&world.repo, "git for-each-ref --format='%(refname)'").as_str()
        ),
        (0, "refs/heads/main")
    );
}

fn assert_no_key_leaked(world: &World) {
    let search = format!(
        "grep -rl {DUMMY_KEY} .local .config project || true; git -C project cat-file --batch-all-objects --batch | grep -a {DUMMY_KEY} || true"
    );
    assert_eq!(world.sh(&world.home, &search), "", "the key is in a file or a git object");
    let exposed: Vec<_> =
        world.processes().into_iter().filter(|(_, line)| line.contains(DUMMY_KEY)).collect();
    assert!(exposed.is_empty(), "the key is in the arguments of {exposed:?}");
}
