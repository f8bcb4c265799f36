use xtask::eventually;

use crate::*;

fn pid(world: &World, field: &str) -> u32 {
    world.session("a")[field].as_u64().unwrap() as u32
}

fn is_running(world: &World, words: &str) -> bool {
    world.processes().iter().any(|(_, line)| line == words)
}

#[test]
fn the_id_follows_the_agent_but_not_one_that_it_starts() {
    let (world, _) = working();
    let first = world.session("a")["resume_id"].clone();
    world.tell("a", "RUN:standin --hook 'fleet __hook' --id nested; true");
    assert_eq!(
        (&world.launches()[1]["id"], &world.session("a")["resume_id"]),
        (&"nested".into(), &first)
    );
    world.type_line("a", "/resume other");
    world.await_field("a", "resume_id", "other");
    assert_eq!(world.session("a")["earlier_resume_ids"][0], first);
}

#[test]
fn only_the_users_quit_is_a_stop() {
    let (world, _) = working();
    world.type_line("a", "/exit");
    assert_eq!(eventually_ended(&world)["state"], "stopped");
    assert_eq!(recover(&world, "")["decision"], "leave");
    revive(&world, "a");
    world.tmux(&["send-keys", "-t", &world.pane("a"), "C-d"]).ok();
    assert!(text(&eventually_ended(&world)["cause"]).contains("had not quit"));
}

fn eventually_ended(world: &World) -> Value {
    eventually("it ends", || world.session("a")["state"] != "running");
    world.session("a")
}

#[test]
fn a_hangup_is_a_crash_whatever_the_exit_code_and_the_last_edit_is_saved() {
    for code in [0, 1, 129] {
        let world = world();
        world.start(&format!(
            "a -- sh -c 'trap \"echo last > last.txt; exit {code}\" HUP; sleep 600 & wait'"
        ));
        world.tmux(&["kill-server"]).ok();
        assert_eq!(recover(&world, "--dry-run")["decision"], "restart");
        let session = world.session("a");
        assert!(
            session["state"] == "crashed" && text(&session["cause"]).contains("SIGHUP"),
            "{session:#}"
        );
        assert_eq!(
            world.sh(
                &world.repo,
                &format!("git show {}:last.txt", text(&session["checkpoint"]["commit"]))
            ),
            "last"
        );
    }
}

#[test]
fn an_exit_just_before_the_shutdown_signal_is_a_crash() {
    let world = world();
    world.start("a -- sh -c 'read line'");
    let (agent, runner) = (pid(&world, "pid"), pid(&world, "runner_pid"));
    world.type_line("a", "bye");
    eventually("the agent exits", || world.processes().iter().all(|(pid, _)| *pid != agent));
    world.signal(15, |pid| pid == runner);
    assert_eq!(eventually_ended(&world)["state"], "crashed");
}

#[test]
fn stop_ends_an_agent_that_ignores_signals_and_its_detached_child_but_no_neighbour() {
    let world = world();
    world.start("a -- sh -c 'trap \"\" HUP TERM; (set -m; sleep 601 &); sleep 602'");
    world.start("a-2 -- sleep 603");
    eventually("both run", || is_running(&world, "sleep 601") && is_running(&world, "sleep 602"));
    world.fleet("stop a").says(0, &["Stopped a"]);
    assert_eq!(
        ["sleep 601", "sleep 602", "sleep 603"].map(|words| is_running(&world, words)),
        [false, false, true]
    );
    world.fleet("stop a").says(0, &["already stopped"]);
}

#[test]
fn what_outlives_a_killed_runner_is_ended_before_the_next_launch() {
    let world = world();
    world.start(
        "a -- sh -c 'trap \"\" HUP; test -e began || { touch began; exec sleep 601; }; sleep 600'",
    );
    eventually("it runs", || is_running(&world, "sleep 601"));
    let runner = pid(&world, "runner_pid");
    world.signal(9, |pid| pid == runner);
    eventually_ended(&world);
    assert!(is_running(&world, "sleep 601"));
    assert!(text(&revive(&world, "")["repairs"][0]).contains("left over"));
    assert!(!is_running(&world, "sleep 601"));
}

#[test]
fn ctrl_z_does_not_freeze_the_agent() {
    let (world, _) = working();
    world.tmux(&["send-keys", "-t", &world.pane("a"), "C-z", "Enter"]).ok();
    world.tell("a", "still there?");
    assert_eq!(world.session("a")["state"], "running");
}

#[test]
fn a_hook_with_no_runner_or_with_rubbish_is_silent() {
    let (world, _) = working();
    assert_eq!(
        world.sh(&world.repo, "echo '{}' | FLEET_SESSION_DIR=/nowhere fleet __hook 2>&1"),
        ""
    );
    world.tell("a", r#"RUN:echo rubbish | fleet __hook RUN:echo '{"event": "start", "id": "../../x"}' | fleet __hook"#);
    assert_eq!(world.session("a")["resume_id"], world.launches()[0]["id"]);
}

#[test]
fn attach_revives_and_inside_tmux_switches_the_client() {
    let (world, _) = idle();
    world.start(&format!("b {IDLE}"));
    world.fleet("stop a").ok();
    // A second server provides the terminal.
    world
        .tmux(&["-L", "outer", "new-session", "-d", "env", "-u", "TMUX", "fleet", "attach", "a"])
        .ok();
    let clients = || world.tmux(&["list-clients", "-F", "#{session_name}"]).stdout;
    eventually("a client shows a", || clients().starts_with("project-a-"));
    world
        .tmux(&[
            "new-window",
            "-t",
            text(&world.session("a")["tmux"]["session"]),
            "fleet",
            "attach",
            "b",
        ])
        .ok();
    eventually("the one client shows b", || {
        clients().starts_with("project-b-") && clients().lines().count() == 1
    });
    world.fleet("attach a").says(1, &["no terminal"]);
}
