//! A stand-in for a coding agent: it keeps a transcript, calls hooks and resumes, with no model.
//!
//! It reads prompts from its terminal, and runs each `RUN:command` in them. It knows `/clear`,
//! `/resume ID`, `/ask` and `/exit`. Every launch is logged to `~/launches.jsonl`.

mod churn;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use serde_json::{Value, json};

struct Agent {
    id: String,
    hook: Option<String>,
    chats: PathBuf,
}

fn append(path: &Path, record: &Value) -> io::Result<()> {
    File::options()
        .append(true)
        .create(true)
        .open(path)?
        .write_all(format!("{record}\n").as_bytes())
}

fn main() -> io::Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let option = |name: &str| arguments.iter().skip_while(|word| *word != name).nth(1).cloned();
    if let Some(log) = option("--churn") {
        return churn::run(
            Path::new(&log),
            option("--seed").and_then(|seed| seed.parse().ok()).unwrap_or(0),
        );
    }
    let home = PathBuf::from(std::env::var_os("HOME").expect("HOME is set"));
    let store = std::env::var_os("STANDIN_HOME").map_or(home.join(".standin"), PathBuf::from);
    let id = option("--resume").or(option("--id")).unwrap_or_else(new_id);
    let mut agent = Agent {
        id,
        hook: option("--hook").filter(|_| option("--hooks").as_deref() != Some("off")),
        chats: store.join("chats"),
    };
    fs::create_dir_all(&agent.chats)?;

    let directory = File::open(".")?;
    let hide = |name: &str, value: String| {
        if name.ends_with("_KEY") { value.len().to_string() } else { value }
    };
    let environment: serde_json::Map<_, _> =
        std::env::vars().map(|(name, value)| (name.clone(), hide(&name, value).into())).collect();
    let launch = json!({
        "cwd": std::env::current_dir()?, "id": agent.id, "resumed": option("--resume").is_some(), "prompt": option("--"),
        "model": option("--model"), "key_length": option("--api-key").map(|key| key.len()), "env": environment,
        "was_alone": directory.try_lock().is_ok(),
    });
    append(&home.join("launches.jsonl"), &launch)?;
    if home.join("standin-is-broken").exists() {
        eprintln!("standin: cannot log in");
        return Ok(ExitCode::from(7));
    }
    if option("--resume").is_some()
        && !File::open(agent.transcript()).is_ok_and(starts_with_a_record)
    {
        eprintln!("standin: no such conversation");
        return Ok(ExitCode::FAILURE);
    }
    agent.call_hook("start")?;
    println!("standin is ready");
    for line in option("--").map(Ok).into_iter().chain(io::stdin().lines()) {
        match line?.as_str() {
            "/exit" => return agent.call_hook("quit").map(|()| ExitCode::SUCCESS),
            "/ask" => agent.call_hook("question")?,
            "/clear" => agent.switch_to(new_id())?,
            line if line.starts_with("/resume ") => {
                agent.switch_to(line["/resume ".len()..].to_owned())?
            }
            prompt => agent.take_turn(prompt)?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn starts_with_a_record(mut transcript: File) -> bool {
    let mut first = [0];
    io::Read::read_exact(&mut transcript, &mut first).is_ok() && first == *b"{"
}

fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

impl Agent {
    fn transcript(&self) -> PathBuf {
        self.chats.join(format!("{}.jsonl", self.id))
    }

    fn switch_to(&mut self, id: String) -> io::Result<()> {
        self.id = id;
        self.call_hook("start")
    }

    fn call_hook(&self, event: &str) -> io::Result<()> {
        let Some(hook) = &self.hook else { return Ok(()) };
        let mut child = Command::new("/bin/sh").args(["-c", hook]).stdin(Stdio::piped()).spawn()?;
        let payload = json!({"event": event, "id": self.id, "transcript": self.transcript()});
        child.stdin.take().expect("it is piped").write_all(payload.to_string().as_bytes())?;
        child.wait().map(drop)
    }

    fn take_turn(&self, prompt: &str) -> io::Result<()> {
        self.call_hook("prompt")?;
        append(
            &self.transcript(),
            &json!({"type": "prompt", "text": prompt, "id": self.id, "cwd": std::env::current_dir()?}),
        )?;
        // A note or handoff from fleet quotes earlier commands, which are not to be run again.
        for command in
            prompt.split("RUN:").skip(1).map(str::trim).filter(|_| !prompt.starts_with("[fleet]"))
        {
            let call = new_id();
            append(&self.transcript(), &json!({"type": "call", "call": call, "text": command}))?;
            let status =
                Command::new("/bin/sh").args(["-c", command]).stdin(Stdio::null()).status()?;
            append(
                &self.transcript(),
                &json!({"type": "result", "call": call, "ok": status.success(), "text": status.to_string()}),
            )?;
        }
        append(&self.transcript(), &json!({"type": "answer", "text": "done"}))?;
        self.call_hook("stop")?;
        println!("done");
        Ok(())
    }
}
