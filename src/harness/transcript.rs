//! Reading the end of a conversation. Damaged lines, anywhere in the file, are passed over.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::pattern::{Expression, Pattern, text_at};
use super::store::Store;

const ENOUGH_RECORDS: usize = 40;
const MOST_BYTES: u64 = 16 << 20;
const FAILURES_THAT_MAKE_A_LOOP: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Prompt,
    Reply,
    /// A reply that ends its turn.
    Answer,
    ToolCall,
    ToolResult,
    TurnEnd,
    /// Part of the conversation, but of no turn.
    Note,
}

/// The first rule that yields a record decides what a line is.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    is: Kind,
    when: Pattern,
    each: Option<String>,
    #[serde(default)]
    item: Pattern,
    id: Option<String>,
    name: Option<String>,
    #[serde(default)]
    text: Vec<String>,
    matching: Option<Expression>,
    extract: Option<Expression>,
    failed: Option<Expression>,
    cut: Option<Expression>,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub kind: Kind,
    id: String,
    pub name: String,
    pub text: String,
    failed: bool,
    /// A result that the harness made up because it was being shut down.
    cut: bool,
}

/// The last records of a conversation, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Tail {
    pub records: Vec<Record>,
    /// Whether the file has whole lines, or lines that were not read, even if no rule knew them.
    pub has_other_lines: bool,
}

impl Rule {
    fn read(&self, line: &Value) -> Vec<Record> {
        let items = match &self.each {
            _ if !self.when.matches(line) => &[],
            Some(list) => {
                line.pointer(list).and_then(Value::as_array).map_or(&[][..], Vec::as_slice)
            }
            None => std::slice::from_ref(line),
        };
        items
            .iter()
            .filter(|item| self.item.matches(item))
            .filter_map(|item| self.record(item))
            .collect()
    }

    fn record(&self, item: &Value) -> Option<Record> {
        let text = self
            .text
            .iter()
            .find_map(|pointer| item.pointer(pointer))
            .map(plain_text)
            .unwrap_or_default();
        if self.matching.as_ref().is_some_and(|wanted| !wanted.0.is_match(&text)) {
            return None;
        }
        let quoted = self
            .extract
            .as_ref()
            .and_then(|part| serde_json::from_str(part.0.captures(&text)?.get(1)?.as_str()).ok());
        let field = |pointer: &Option<String>| {
            pointer
                .as_ref()
                .and_then(|pointer| text_at(item, pointer))
                .unwrap_or_default()
                .to_owned()
        };
        let shows = |sign: &Option<Expression>| {
            sign.as_ref().is_some_and(|sign| sign.0.is_match(&item.to_string()))
        };
        let (id, name) = (field(&self.id), field(&self.name));
        Some(Record {
            kind: self.is,
            id,
            name,
            text: quoted.unwrap_or(text),
            failed: shows(&self.failed),
            cut: shows(&self.cut),
        })
    }
}

fn plain_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(blocks) => {
            blocks.iter().filter_map(|block| text_at(block, "/text")).collect::<Vec<_>>().join("\n")
        }
        other => other.to_string(),
    }
}

impl Store {
    /// Reads backward, so that the cost does not grow with the conversation.
    pub fn read_tail(&self, path: &Path) -> io::Result<Tail> {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let mut tail = Tail::default();
        let (mut start, mut unfinished) = (length, Vec::new());
        while start > 0 && tail.records.len() < ENOUGH_RECORDS && length - start < MOST_BYTES {
            let mut bytes = vec![0; start.min((256 << 10).max(unfinished.len() as u64)) as usize];
            start -= bytes.len() as u64;
            file.read_exact_at(&mut bytes, start)?;
            bytes.append(&mut unfinished);
            let first_whole =
                if start == 0 { 0 } else { memchr::memchr(b'\n', &bytes).unwrap_or(bytes.len()) };
            let lines = bytes[first_whole..].rsplit(|byte| matches!(byte, b'\n' | 0));
            for line in lines
                .filter(|line| line.starts_with(b"{"))
                .filter_map(|line| serde_json::from_slice(line).ok())
            {
                let records = self
                    .records
                    .iter()
                    .map(|rule| rule.read(&line))
                    .find(|records| !records.is_empty());
                tail.has_other_lines |= records.is_none();
                tail.records.extend(records.into_iter().flatten().rev());
            }
            unfinished = bytes[..first_whole].to_vec();
        }
        tail.has_other_lines |= start > 0;
        tail.records.reverse();
        Ok(tail)
    }
}

impl Tail {
    fn newest_first(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().rev().filter(|record| record.kind != Kind::Note)
    }

    fn result_of(&self, call: &Record) -> Option<&Record> {
        self.newest_first()
            .find(|record| record.kind == Kind::ToolResult && record.id == call.id && !record.cut)
    }

    pub fn turn_was_cut(&self) -> bool {
        self.newest_first()
            .next()
            .is_some_and(|last| !matches!(last.kind, Kind::Answer | Kind::TurnEnd))
    }

    /// The calls of the cut turn whose outcome nobody saw, newest first.
    pub fn calls_in_flight(&self) -> impl Iterator<Item = &Record> {
        let turn = self.newest_first().take_while(|record| {
            !matches!(record.kind, Kind::Answer | Kind::TurnEnd | Kind::Prompt)
        });
        turn.filter(|record| record.kind == Kind::ToolCall && self.result_of(record).is_none())
    }

    /// The call that has failed again and again since the last prompt, with its last result.
    pub fn failing_loop(&self) -> Option<(&Record, &Record)> {
        let since_prompt = self.newest_first().take_while(|record| record.kind != Kind::Prompt);
        let calls: Vec<&Record> =
            since_prompt.filter(|record| record.kind == Kind::ToolCall).collect();
        let newest = *calls.first()?;
        let repeats = calls
            .into_iter()
            .take_while(|call| (&call.name, &call.text) == (&newest.name, &newest.text));
        let failures: Vec<&Record> = repeats
            .filter_map(|call| self.result_of(call))
            .take_while(|result| result.failed)
            .collect();
        (failures.len() >= FAILURES_THAT_MAKE_A_LOOP).then(|| (newest, failures[0]))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::embedded;
    use super::*;

    fn tail(harness: &str, lines: &[String]) -> Tail {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lines.join("\n")).unwrap();
        embedded(harness).store.read_tail(file.path()).unwrap()
    }

    fn user(content: Value) -> String {
        json!({"type": "user", "message": {"content": content}}).to_string()
    }

    fn call(id: usize, command: &str) -> String {
        let block = json!({"type": "tool_use", "id": id.to_string(), "name": "Bash", "input": {"command": command}});
        json!({"type": "assistant", "message": {"content": [block]}}).to_string()
    }

    fn result(id: usize, failed: bool, text: &str) -> String {
        user(
            json!([{"type": "tool_result", "tool_use_id": id.to_string(), "is_error": failed, "content": text}]),
        )
    }

    #[test]
    fn finds_the_call_in_flight_past_damage_and_bookkeeping() {
        let filler = json!({"type": "api-request", "text": "x".repeat(900_000)}).to_string();
        let lines =
            [user(json!("go")), "\0\0\0".into(), call(1, "make"), filler, r#"{"type":"us"#.into()];
        let tail = tail("claude", &lines);
        assert!(tail.turn_was_cut());
        assert_eq!(tail.calls_in_flight().map(|call| &call.text).collect::<Vec<_>>(), ["make"]);
    }

    #[test]
    fn a_result_made_up_at_shutdown_leaves_the_call_in_flight() {
        let lines = [
            call(1, "make"),
            result(1, true, "Exit code 137\nThis command was cut off: it was killed"),
        ];
        assert_eq!(tail("claude", &lines).calls_in_flight().count(), 1);
    }

    #[test]
    fn a_slash_command_is_content_but_no_turn() {
        let tail = tail("claude", &[user(json!("<command-name>/clear</command-name>"))]);
        assert_eq!((tail.records.len(), tail.turn_was_cut()), (1, false));
    }

    #[test]
    fn only_five_equal_failures_at_the_end_are_a_loop() {
        let failures = |count| {
            (0..count).flat_map(|id| [call(id, "make"), result(id, true, "no")]).collect::<Vec<_>>()
        };
        let is_loop = |before: usize, after: &[String]| {
            tail("claude", &[&failures(before), after].concat()).failing_loop().is_some()
        };
        assert!(is_loop(5, &[]));
        assert!(is_loop(5, &[call(9, "make")]));
        assert!(!is_loop(4, &[call(9, "make")]));
        assert!(!is_loop(5, &[call(9, "make"), result(9, false, "ok")]));
        assert!(!is_loop(5, &[call(9, "ls")]));
        assert!(!is_loop(5, &[user(json!("try again"))]));
    }

    #[test]
    fn takes_the_command_out_of_the_script_around_it() {
        let input = r#"text(await tools.exec_command({"cmd": "echo \"a\"", "yield_time_ms": 1}))"#;
        let line = json!({"type": "response_item", "payload": {"type": "custom_tool_call", "call_id": "c", "input": input}});
        assert_eq!(
            tail("codex", &[line.to_string()]).calls_in_flight().next().unwrap().text,
            r#"echo "a""#
        );
    }
}
