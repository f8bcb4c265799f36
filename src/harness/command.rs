//! Telling the lasting part of a harness's command line from the part that belongs to one launch.

use serde::Deserialize;

use super::Harness;
use crate::error::{Result, error};

/// A flag that is not listed here takes the next word as its value, unless that word is a flag.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Syntax {
    switches: Vec<String>,
    lists: Vec<String>,
    with_first_prompt: Vec<String>,
    refused: Vec<String>,
    subcommands: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct CommandLine {
    /// The wrapper, the program and the flags that every launch repeats.
    pub lasting: Vec<String>,
    pub with_first_prompt: Vec<String>,
    pub prompt: Option<String>,
}

fn lists(list: &[String], word: &str) -> bool {
    list.iter().any(|listed| listed == word)
}

fn flag_name(word: &str) -> Option<&str> {
    word.split('=').next().filter(|name| name.starts_with('-') && name.len() > 1)
}

impl Harness {
    pub(super) fn is_subcommand(&self, word: &str) -> bool {
        lists(&self.command.subcommands, word)
    }

    pub fn program_position(&self, command: &[String]) -> Option<usize> {
        command.iter().position(|word| self.is_program(word))
    }

    pub(super) fn flags<'a>(&self, command: &'a [String]) -> Vec<&'a str> {
        command[self.program_position(command).unwrap_or(0)..]
            .iter()
            .filter_map(|word| flag_name(word))
            .collect()
    }

    pub fn parse_command(&self, command: &[String]) -> Result<CommandLine> {
        // Behind a wrapper that hides the program, no word can be told to be a prompt.
        let Some(program) = self.program_position(command) else {
            return Ok(CommandLine { lasting: command.to_vec(), ..CommandLine::default() });
        };
        let syntax = &self.command;
        let mut parsed =
            CommandLine { lasting: command[..=program].to_vec(), ..CommandLine::default() };
        let mut bare = Vec::new();
        let mut words = command[program + 1..].iter().cloned().peekable();
        while let Some(word) = words.next() {
            let flag = flag_name(&word);
            if flag.map_or(bare.is_empty() && self.is_subcommand(&word), |flag| {
                lists(&syntax.refused, flag)
            }) {
                let word = flag.unwrap_or(&word);
                return Err(error!("`{word}` would keep fleet from resuming {} in its own worktree and conversation", self.name)
                    .hint(format_args!("Leave it out, or add `--harness {}` for a session that restarts but never resumes", super::PLAIN))
                    .usage());
            }
            match flag {
                Some("--") => bare.extend(words.by_ref()),
                Some(flag) => {
                    let has_no_value = flag != word || lists(&syntax.switches, flag);
                    let most = if has_no_value {
                        0
                    } else if lists(&syntax.lists, flag) {
                        usize::MAX
                    } else {
                        1
                    };
                    let kept = if lists(&syntax.with_first_prompt, flag) {
                        &mut parsed.with_first_prompt
                    } else {
                        &mut parsed.lasting
                    };
                    kept.push(word);
                    let is_value = |next: &String| {
                        flag_name(next).is_none_or(|name| name.contains(char::is_whitespace))
                    };
                    kept.extend(std::iter::from_fn(|| words.next_if(is_value)).take(most));
                }
                None => bare.push(word),
            }
        }
        if bare.len() > 1 {
            return Err(error!(
                "the command gives {} {} separate words where it takes one prompt",
                self.name,
                bare.len()
            )
            .hint("Quote the prompt, or pass it with `--prompt`")
            .usage());
        }
        Ok(CommandLine { prompt: bare.pop(), ..parsed })
    }
}

#[cfg(test)]
mod tests {
    use super::super::embedded;

    #[test]
    fn separates_the_prompt_from_what_lasts() {
        for (harness, line, lasting, prompt) in [
            ("claude", "rtk claude --model opus", "rtk claude --model opus", None),
            ("claude", "claude --verbose 'fix it'", "claude --verbose", Some("fix it")),
            ("claude", "claude fix --model=opus", "claude --model=opus", Some("fix")),
            ("claude", "claude --add-dir a b -- -dash", "claude --add-dir a b", Some("-dash")),
            (
                "claude",
                "claude --system-prompt '- be brief' go",
                "claude --system-prompt '- be brief'",
                Some("go"),
            ),
            (
                "claude",
                "nice -n 5 npx @anthropic-ai/claude-code@2 go",
                "nice -n 5 npx @anthropic-ai/claude-code@2",
                Some("go"),
            ),
            ("codex", "codex -c a=b -i shot.png -m x look", "codex -c a=b -m x", Some("look")),
        ] {
            let parsed = embedded(harness).parse_command(&shlex::split(line).unwrap()).unwrap();
            assert_eq!(
                (parsed.lasting, parsed.prompt.as_deref()),
                (shlex::split(lasting).unwrap(), prompt),
                "{line}"
            );
        }
    }

    #[test]
    fn refuses_what_would_take_the_conversation_elsewhere() {
        for (harness, line) in [
            ("claude", "claude -c"),
            ("claude", "claude --resume=x"),
            ("codex", "codex resume x"),
            ("codex", "codex -C /"),
        ] {
            assert!(
                embedded(harness).parse_command(&shlex::split(line).unwrap()).is_err(),
                "{line}"
            );
        }
    }
}
