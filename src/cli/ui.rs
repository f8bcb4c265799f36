//! The terminal. Results go to stdout; progress, questions and errors go to stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::error::{Error, Result, error};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const GREEN: Style = AnsiColor::Green.on_default();

pub struct Ui {
    pub wants_json: bool,
    assumes_yes: bool,
    /// What `--json` prints at the end, whatever happens before.
    object: Value,
    errors: Vec<Error>,
    output_error: std::cell::OnceCell<Error>,
    has_failed: bool,
}

/// Text from prompts, file names and panes must not be able to steer the terminal.
pub fn harmless(text: impl Display) -> String {
    let is_steering = |character: char| {
        character.is_control() && character != '\n'
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.to_string().replace('\t', "    ").replace(is_steering, "\u{fffd}")
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl Ui {
    /// `list` is the field that the JSON object has even after an early error.
    pub fn new(wants_json: bool, assumes_yes: bool, list: &str) -> Self {
        Self {
            wants_json,
            assumes_yes,
            object: json!({list: []}),
            errors: Vec::new(),
            output_error: Default::default(),
            has_failed: false,
        }
    }

    pub fn set_json(&mut self, object: Value) {
        self.object = object;
    }

    /// A result in words, which `--json` replaces.
    pub fn result(&self, text: impl Display) {
        self.styled_result(&(harmless(text) + "\n"));
    }

    /// For text whose parts have been made harmless.
    pub fn styled_result(&self, text: &str) {
        if !self.wants_json {
            self.print(anstream::stdout(), text);
        }
    }

    /// A closed pipe is no error, but a full disk is.
    fn print(&self, mut output: impl Write, text: &str) {
        if let Some(error) = output
            .write_all(text.as_bytes())
            .err()
            .filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            self.output_error.get_or_init(|| error!("cannot write the output: {error}"));
        }
    }

    pub fn note(&self, text: impl Display) {
        let _ = writeln!(anstream::stderr(), "{}", harmless(text));
    }

    pub fn warn(&self, text: impl Display) {
        let _ = writeln!(anstream::stderr(), "{YELLOW}warning:{YELLOW:#} {}", harmless(text));
    }

    /// Reports the failure of one item of a batch. The command goes on, and exits 1.
    pub fn fail(&mut self, error: Error) {
        let hint = error
            .hint
            .iter()
            .map(|hint| format!("{BOLD}hint:{BOLD:#} {}\n", harmless(hint)))
            .collect::<String>();
        let _ = write!(anstream::stderr(), "{RED}error:{RED:#} {}\n{hint}", harmless(&error));
        self.errors.push(error);
        self.has_failed = true;
    }

    /// For a failure that the results already show.
    pub fn set_failed(&mut self) {
        self.has_failed = true;
    }

    pub fn is_on_terminal(&self) -> bool {
        io::stdin().is_terminal() && io::stdout().is_terminal()
    }

    pub fn will_ask(&self) -> bool {
        !self.assumes_yes
    }

    pub fn confirm(&self, question: impl Display) -> Result<()> {
        if self.assumes_yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(error!("there is no terminal to ask: {question}")
                .hint("Run the command again with --yes"));
        }
        let _ = write!(anstream::stderr(), "{} [y/N] ", harmless(question));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            Ok(())
        } else {
            Err(error!("cancelled; nothing was changed"))
        }
    }

    /// A spinner, or a bar if the number of steps is known. It shows only on a terminal.
    pub fn progress(&self, message: &'static str, steps: Option<usize>) -> ProgressBar {
        let template = if steps.is_some() {
            "{spinner} {msg} {pos}/{len} ({elapsed})"
        } else {
            "{spinner} {msg} ({elapsed})"
        };
        let bar = ProgressBar::new(steps.unwrap_or(0) as u64).with_message(message);
        bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        bar
    }

    pub fn finish(mut self, outcome: Result<()>) -> ExitCode {
        let is_usage = outcome.as_ref().is_err_and(|error| error.is_usage);
        if let Err(error) = outcome {
            self.fail(error);
        }
        if self.wants_json {
            if !self.errors.is_empty() {
                self.object["errors"] = json!(self.errors);
            }
            self.print(io::stdout(), &format!("{:#}\n", self.object));
        }
        if let Some(error) = self.output_error.take() {
            self.fail(error);
        }
        ExitCode::from(if is_usage { 2 } else { u8::from(self.has_failed) })
    }
}
