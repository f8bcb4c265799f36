use xtask::{Ran, eventually};

use crate::*;

fn last_launch(world: &World) -> Value {
    world.launches().pop().unwrap()
}

#[track_caller]
fn assert_held(world: &World, arguments: &str, words: &[&str]) {
    let launches = world.launches().len();
    world
        .fleet_in(Path::new("/"), &format!("recover --yes {arguments}"))
        .says(1, words)
        .says(1, &["hold", "hint:"]);
    assert_eq!(world.launches().len(), launches);
}

/// Leaves `a` in the middle of a tool call.
fn cut_during(world: &World, worktree: &Path, command: &str) {
    world.type_line("a", &format!("RUN:touch began; sleep 600; {command}"));
    eventually("the command begins", || worktree.join("began").exists());
    world.crash();
}

#[test]
fn replays_flags_and_routing_but_not_the_prompt() {
    let mut world = world();
    world.set("STANDIN_HOME", world.home.join("store"));
    world.start("a --env MODE=fast -- nice standin --model big 'the task'");
    eventually("the turn ends", || world.screen("a").contains("done"));
    world.reboot();
    world.set("STANDIN_HOME", world.home.join("other"));
    world.set("STANDIN_URL", "http://elsewhere");
    world.fleet("recover").says(1, &["resume", "the machine restarted", "--yes"]);
    assert_eq!(
        (recover(&world, "--dry-run")["outcome"].clone(), world.launches().len()),
        ("planned".into(), 1)
    );
    // As at boot, where PATH has neither git nor tmux.
    Ran::of(world.fleet_command(Path::new("/"), "recover --yes").env("PATH", "/nowhere"))
        .says(0, &["resumed"]);
    let [first, second] = &world.launches()[..] else { panic!("{:?}", world.launches()) };
    assert!(
        second["resumed"] == true
            && second["prompt"].is_null()
            && second["env"]["STANDIN_URL"].is_null(),
        "{second:#}"
    );
    for field in ["/id", "/cwd", "/model", "/env/MODE", "/env/STANDIN_HOME", "/env/PATH"] {
        assert_eq!(second.pointer(field).unwrap(), first.pointer(field).unwrap(), "{field}");
    }
    assert_eq!(recover(&world, "")["decision"], "keep");
}

#[test]
fn two_at_once_never_start_a_second_agent() {
    let (world, _) = working();
    world.start("b --harness standin --prompt task");
    for round in 1..=20 {
        world.crash();
        let reports = std::thread::scope(|scope| {
            [(); 2]
                .map(|()| scope.spawn(|| world.fleet("recover --yes").ok().stdout))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(reports.concat().matches("keep").count(), 2, "{reports:?}");
        assert_eq!(world.launches().len(), 2 + 2 * round);
    }
    assert!(world.launches().iter().all(|launch| launch["was_alone"] == true));
}

#[test]
fn a_cut_turn_gets_one_note_and_a_destructive_one_waits_for_the_user() {
    let (world, worktree) = working();
    cut_during(&world, &worktree, "make all");
    revive(&world, "");
    assert!(
        text(&last_launch(&world)["prompt"]).contains("    touch began; sleep 600; make all\n")
    );
    world.await_field("a", "activity", "idle");
    std::fs::remove_file(worktree.join("began")).unwrap();
    cut_during(&world, &worktree, "git push --force");
    revive(&world, "");
    assert_eq!(
        [&last_launch(&world)["prompt"], &world.session("a")["activity"]],
        [&Value::Null, &"waiting".into()]
    );
    world.tell("a", "go on");
    assert_eq!(world.session("a")["activity"], "idle");
}

#[test]
fn a_lost_transcript_comes_back_from_the_copy() {
    for damage in ["rm", "truncate -s 0", "truncate -s 20"] {
        let (world, _) = working();
        let chat = format!("chats/{}.jsonl", text(&world.session("a")["resume_id"]));
        let (transcript, copy) = (
            world.home.join(".standin").join(&chat),
            world.records("a").join(chat.replace("chats", "conversations")),
        );
        world.tell("a", "more");
        let whole = std::fs::read(&transcript).unwrap();
        eventually("the copy is whole", || std::fs::read(&copy).is_ok_and(|bytes| bytes == whole));
        world.crash();
        world.sh(&world.home, &format!("{damage} .standin/{chat}"));
        assert_eq!(revive(&world, "")["decision"], "resume");
        assert_eq!(std::fs::read(&transcript).unwrap(), whole);
    }
}

#[test]
fn with_no_conversation_left_the_handoff_says_where_the_work_stands() {
    let (world, worktree) = working();
    world.sh(
        &worktree,
        "echo half way > STATUS.md; git rm -q README.md; git commit -qm 'Drop the readme'",
    );
    world.crash();
    world.sh(&world.home, "rm -rf .standin .local/state/fleet/sessions/*/conversations");
    assert_held(&world, "a --as resume", &["no conversation to resume"]);
    assert_eq!(revive(&world, "--prompt 'be brief'")["decision"], "restart");
    let launch = last_launch(&world);
    for words in [
        "the task",
        "fleet/a",
        "Drop the readme",
        "work.txt (new)",
        "README.md (deleted)",
        "half way",
        "be brief",
    ] {
        assert!(
            text(&launch["prompt"]).contains(words),
            "{words} is not in {}",
            text(&launch["prompt"])
        );
    }
    assert_eq!(
        (&launch["resumed"], &world.session("a")["earlier_resume_ids"][0]),
        (&false.into(), &world.launches()[0]["id"])
    );
}

#[test]
fn a_loop_is_replaced_with_a_handoff_that_drops_the_old_plan() {
    let (world, _) = working();
    world.tell("a", &format!("the old plan {}", "RUN:false ".repeat(5)));
    world.crash();
    assert_eq!(revive(&world, "")["decision"], "replace");
    let prompt = last_launch(&world)["prompt"].to_string();
    assert!(
        prompt.contains("the task")
            && prompt.contains("failed again and again")
            && !prompt.contains("the old plan"),
        "{prompt}"
    );
}

#[test]
fn failing_launches_stop_the_sweep_and_then_hold_the_session() {
    let world = world();
    ["a", "b", "c", "d", "e"]
        .iter()
        .for_each(|name| _ = world.start(&format!("{name} --harness standin")));
    world.crash();
    world.write(world.home.join("standin-is-broken"), "");
    world.fleet("recover --yes").says(1, &["cannot log in", "not tried"]);
    assert_eq!(world.launches().len(), 5 + 3);
    world.fleet("stop b c d e").ok();
    eventually("it is held", || recover(&world, "")["decision"] == "hold");
    assert_held(&world, "", &["2 launches in a row failed", "cannot log in"]);
    std::fs::remove_file(world.home.join("standin-is-broken")).unwrap();
    revive(&world, "a");
}

#[test]
fn secrets_are_never_stored_and_a_missing_or_changed_one_holds() {
    const KEYS: [&str; 3] = ["dummy-key-1234567890", "pw-1234567890", "flag-key-1234567890"];
    let mut world = world();
    world.set("STANDIN_API_KEY", KEYS[0]);
    world.set("DATABASE_KEY", format!("postgres://me:{}@db/x", KEYS[1]));
    world.start(&format!(
        "a --env DATABASE_KEY --prompt 'use {} RUN:echo $STANDIN_API_KEY' -- standin",
        KEYS[0]
    ));
    world.start(&format!("b -- standin --api-key {}", KEYS[2]));
    eventually("the key is on screen", || world.screen("a").contains(KEYS[0]));
    let mut shown = world.tmux(&["show-environment", "-g"]).stdout
        + &format!("{:?}", world.processes()).replace(KEYS[2], "");
    world.unset("STANDIN_API_KEY");
    shown += &world.fleet("status a b --json").stdout;
    world.fleet("stop --all").ok();
    shown += &world.sh(
        &world.home,
        "find .local -type f | xargs cat; fleet status a b; fleet map --json; fleet log a",
    );
    assert!(
        KEYS.iter().all(|key| !shown.contains(key) && !is_in_any_object(&world, key)),
        "{shown}"
    );

    assert_held(&world, "a b", &["Export STANDIN_API_KEY", "FLEET_SECRET_API_KEY"]);
    world.set("STANDIN_API_KEY", KEYS[0]);
    world.set("FLEET_SECRET_API_KEY", KEYS[2]);
    revive(&world, "b");
    assert_eq!(last_launch(&world)["key_length"], KEYS[2].len());
    world.crash();
    // One value in 65,536 has the same digest, so two others are tried.
    let is_held = |world: &mut World, value| {
        world.set("STANDIN_API_KEY", value);
        text(&recover(world, "--dry-run --state crashed")["reason"]).contains("another value")
    };
    assert!(is_held(&mut world, "another") || is_held(&mut world, "a third"));
    revive(&world, "b");
}

#[test]
fn a_profile_fetches_the_secret_again() {
    let world = world();
    world.configure("[profiles.work]\ncommand = ['standin', '--model', 'big']\nsecret_command.STANDIN_API_KEY = 'echo 123456789'");
    world.start("a --profile work");
    world.crash();
    revive(&world, "");
    assert_eq!(
        [&last_launch(&world)["env"]["STANDIN_API_KEY"], &last_launch(&world)["model"]],
        ["9", "big"]
    );
}

#[test]
fn silent_hooks_give_the_exact_id_or_a_hold() {
    let world = world();
    world.start("a -- standin --hooks off");
    eventually("it is ready", || world.screen("a").contains("ready"));
    world.type_line("a", "/resume second");
    world.tell("a", "hello");
    world.crash();
    revive(&world, "");
    assert_eq!(last_launch(&world)["id"], "second");
    world.tell("a", "hello again");
    world.type_line("a", "/resume third");
    world.tell("a", "hello");
    world.crash();
    assert_held(&world, "a", &["second, third", "--conversation"]);
    revive(&world, "a --conversation third");
    assert_eq!(last_launch(&world)["id"], "third");
}

#[test]
fn holds_where_a_launch_could_be_wrong() {
    let (world, worktree) = working();
    world.crash();
    let mut rival = world
        .command(&worktree, "standin")
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    eventually("the rival is up", || world.launches().len() == 2);
    assert_held(&world, "a", &["another agent"]);
    rival.wait().unwrap();
    assert!(world.sh(&worktree, "standin -- 'RUN:fleet recover a'").contains("another agent"));
    world.sh(&world.root, "mv bin/standin standin");
    assert_held(&world, "a", &["standin is not installed"]);
    world.sh(
        &worktree,
        &format!(
            "mv {0}/standin {0}/bin; find . -mindepth 1 -delete; echo mine > foreign.txt",
            world.root.display()
        ),
    );
    assert_held(&world, "a", &["no longer its worktree"]);
    world.sh(&worktree, "git init -q");
    assert_held(&world, "a", &["no longer its worktree"]);
}

#[test]
fn one_conversation_has_one_owner() {
    let (world, _) = working();
    let id = text(&world.session("a")["resume_id"]).to_owned();
    world.start("b --harness standin");
    world.type_line("b", &format!("/resume {id}"));
    world.await_field("b", "resume_id", &id);
    world.crash();
    world.fleet("recover --yes").says(1, &["the session b has its conversation", "b  resumed"]);
    world.fleet("stop a b").ok();
    world.fleet("recover a b").says(1, &["a  resumed", "the session a has its conversation"]);
}

#[test]
fn a_lost_tmux_socket_is_restored_and_a_namesake_is_not_taken_for_the_agent() {
    let (world, _) = working();
    let before = world.session("a");
    std::fs::remove_dir_all(Path::new(text(&before["tmux"]["socket"])).parent().unwrap()).unwrap();
    assert_eq!(recover(&world, "")["decision"], "keep");
    assert!(world.screen("a").contains("done") && world.session("a")["pid"] == before["pid"]);
    world.crash();
    world.tmux(&["new-session", "-d", "-s", text(&before["tmux"]["session"]), "sleep", "601"]).ok();
    revive(&world, "");
    assert!(world.processes().iter().any(|(_, line)| line == "sleep 601"));
}

#[test]
fn a_transcript_that_was_deleted_under_the_agent_gets_its_past_back() {
    let (world, _) = working();
    let copy = world
        .records("a")
        .join(format!("conversations/{}.jsonl", text(&world.session("a")["resume_id"])));
    eventually("it is copied", || {
        std::fs::read_to_string(&copy).is_ok_and(|copy| copy.contains("answer"))
    });
    world.sh(&world.home, "rm .standin/chats/*");
    world.tell("a", "later");
    world.crash();
    revive(&world, "");
    assert_eq!(
        world.sh(&world.home, "grep -o -e 'the task' -e later .standin/chats/*"),
        "the task\nlater"
    );
}

#[test]
fn an_agent_that_fails_after_waiting_for_its_login_is_not_called_launched() {
    let world = world();
    world.write_script(
        world.root.join("bin/login"),
        r#"test ! -e ~/standin-is-broken || sleep 0.3; exec "$@""#,
    );
    world.start("a -- login standin");
    world.await_field("a", "activity", "idle");
    world.tell("a", "hello");
    world.crash();
    world.write(world.home.join("standin-is-broken"), "");
    assert_eq!(recover(&world, "")["outcome"], "failed");
}
