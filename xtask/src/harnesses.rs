//! The real Claude Code and Codex, sealed in a machine with only the mock model to talk to.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::json;
use xtask::{World, eventually, target_directory};

use crate::{mock_model, tools};

const PACKAGES: [&str; 2] = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4"];
pub const DUMMY_KEY: &str = "dummy-key-3f9c1e7a5b2d4086";
pub const CLAUDE: &str = "claude --permission-mode manual --allowedTools Bash";
pub const CODEX: &str = "codex -s danger-full-access -a never";
/// What sends the agents to the mock model and to their stores.
pub const ROUTING: [&str; 5] = [
    "ANTHROPIC_BASE_URL",
    "CLAUDE_CONFIG_DIR",
    "CODEX_HOME",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_AUTOUPDATER",
];

fn directory() -> PathBuf {
    target_directory().join("harnesses")
}

pub fn install() -> Result<()> {
    tools::require(&["git", "tmux", "node", "npm", "ip"])?;
    let stamp = directory().join("installed");
    if std::fs::read_to_string(&stamp).ok() != Some(PACKAGES.join(" ")) {
        eprintln!("Installing {} under {}.", PACKAGES.join(" and "), directory().display());
        tools::run(
            Command::new("npm")
                .args(["install", "--no-fund", "--no-audit", "--prefix"])
                .arg(directory())
                .args(PACKAGES),
        )?;
        std::fs::write(stamp, PACKAGES.join(" "))?;
    }
    Ok(())
}

/// Gets both past their first-run dialogs, with stores in places that only their variables name.
pub fn set_up(world: &mut World) {
    for program in ["claude", "codex"] {
        world.install(program, &directory().join("node_modules/.bin").join(program));
    }
    world.install("xtask", &std::env::current_exe().expect("a program knows its path"));
    let (url, repo) = (format!("http://{}", mock_model::ADDRESS), world.repo.display().to_string());
    let (claude, codex) = (world.home.join("claude-store"), world.home.join("codex-store"));
    world.write(claude.join(".claude.json"), json!({"hasCompletedOnboarding": true, "projects": {&repo: {"hasTrustDialogAccepted": true}}}).to_string());
    let config = format!(
        "model_provider = 'mock'\ncheck_for_update_on_startup = false\nanalytics.enabled = false\n\
         [model_providers.mock]\nname = 'mock'\nbase_url = '{url}/v1'\nenv_key = 'MOCK_PROVIDER'\n[projects.'{repo}']\ntrust_level = 'trusted'\n"
    );
    world.write(codex.join("config.toml"), config);
    for (name, value) in
        ROUTING.into_iter().zip([url.into(), claude, codex, "1".into(), "1".into()])
    {
        world.set(name, value);
    }
    world.set("SHELL", world.root.join("bin/bash"));
    ["ANTHROPIC_AUTH_TOKEN", "MOCK_PROVIDER"]
        .into_iter()
        .for_each(|name| world.set(name, DUMMY_KEY));
}

fn log(world: &World) -> PathBuf {
    world.root.join("requests.jsonl")
}

/// Starts a new machine, with the mock model in it and no request logged yet.
pub fn boot(world: &mut World) {
    world.boot();
    let _ = std::fs::remove_file(log(world));
    let mut command = world.command(&world.root, "sh");
    command.args(["-c", r#"xtask mock-model "$0" &"#]).arg(log(world)).stdout(Stdio::piped());
    let mut shell = command.spawn().expect("the shell starts");
    let greeting = BufReader::new(shell.stdout.take().expect("it is piped")).lines().next();
    assert!(shell.wait().is_ok() && greeting.is_some(), "the mock model did not start");
}

/// The first request since the boot that has all of `words`.
#[track_caller]
pub fn await_request(world: &World, words: &[&str]) -> String {
    let mut found = None;
    eventually(&format!("the model is sent {words:?}"), || {
        let log = std::fs::read_to_string(log(world)).unwrap_or_default();
        found = log
            .lines()
            .find(|request| words.iter().all(|word| request.contains(word)))
            .map(str::to_owned);
        found.is_some()
    });
    found.expect("the wait ended")
}

pub fn shows_input_box(screen: &str) -> bool {
    screen.contains("for shortcuts")
        || screen.contains("mode on")
        || screen.contains("› ") && screen.contains(" · ")
}

/// Types as a person does. An Enter that comes along with the text would count as part of a paste.
pub fn say(world: &World, name: &str, text: &str) {
    let pane = world.pane(name);
    let screen = || world.tmux(&["capture-pane", "-p", "-J", "-t", &pane]).stdout;
    let is_typed = |screen: &str| {
        screen
            .lines()
            .rfind(|line| line.starts_with(['❯', '›']))
            .is_some_and(|line| line.contains(&text[..text.len().min(30)]))
    };
    eventually(&format!("{name} shows its input box"), || shows_input_box(&screen()));
    world.tmux(&["set-buffer", "--", text, ";", "paste-buffer", "-p", "-t", &pane]).ok();
    eventually(&format!("{name} shows what was typed"), || is_typed(&screen()));
    world.tmux(&["send-keys", "-t", &pane, "Enter"]).ok();
}
