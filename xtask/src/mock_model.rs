//! A model on loopback that speaks Anthropic's Messages and OpenAI's Responses.
//!
//! It runs the command after `RUN:` in the user's newest words, and otherwise gives a fixed reply.
//! Request bodies are logged, one to a line. Headers, and so keys, are not.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

pub const ADDRESS: &str = "127.0.0.1:8099";
pub const REPLY: &str = "MOCK-REPLY";

pub fn serve(log: &Path) -> Result<()> {
    let server = tiny_http::Server::http(ADDRESS).map_err(|error| anyhow!(error))?;
    let mut log = std::fs::File::options().append(true).create(true).open(log)?;
    println!("listening");
    for mut request in server.incoming_requests() {
        let body: Value = serde_json::from_reader(std::io::BufReader::new(request.as_reader()))
            .unwrap_or_default();
        let events = match request.url().split('?').next() {
            Some("/v1/messages") if body["stream"] == true => messages(&body),
            Some("/v1/responses") => responses(&body),
            _ => {
                let _ = request.respond(tiny_http::Response::empty(404));
                continue;
            }
        };
        log.write_all(format!("{body}\n").as_bytes())?;
        let stream: String = events
            .iter()
            .map(|event| {
                format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
            })
            .collect();
        let header: tiny_http::Header =
            "Content-Type: text/event-stream".parse().expect("the header is valid");
        let _ = request.respond(tiny_http::Response::from_string(stream).with_header(header));
    }
    Ok(())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The command that the conversation ends by asking for. Notes from fleet only quote commands.
fn command_asked(conversation: &Value) -> Option<&str> {
    let is_result = |item: &Value| {
        item["type"].as_str().is_some_and(|kind| kind == "tool_result" || kind.ends_with("_output"))
    };
    let last = list(conversation).iter().rfind(|item| item["role"] == "user" || is_result(item))?;
    let is_typed = |block: &&Value| {
        !block["text"]
            .as_str()
            .is_some_and(|text| text.trim_start().starts_with("<system-reminder>"))
    };
    let text = last["content"]
        .as_str()
        .or_else(|| list(&last["content"]).iter().rfind(is_typed)?["text"].as_str())?;
    Some(text.split_once("RUN:")?.1.lines().next()?.trim()).filter(|_| !text.starts_with("[fleet]"))
}

fn unique(prefix: &str) -> String {
    format!("{prefix}_{:024x}", fastrand::u64(..))
}

fn messages(body: &Value) -> Vec<Value> {
    // A request for a title quotes the prompt, and offers no tools.
    let has_shell = list(&body["tools"]).iter().any(|tool| tool["name"] == "Bash");
    let (block, delta, stop_reason) = match command_asked(&body["messages"]).filter(|_| has_shell) {
        Some(command) => (
            json!({"type": "tool_use", "id": unique("toolu"), "name": "Bash", "input": {}}),
            json!({"type": "input_json_delta", "partial_json": json!({"command": command}).to_string()}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": REPLY}),
            "end_turn",
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({"id": unique("msg"), "type": "message", "role": "assistant", "model": body["model"], "content": [], "usage": usage});
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn responses(body: &Value) -> Vec<Value> {
    // A request for a title asks for JSON.
    let item = match command_asked(&body["input"]).filter(|_| body["text"]["format"].is_null()) {
        Some(command) => {
            let script = format!(
                "text(await tools.exec_command({}))",
                json!({"cmd": command, "yield_time_ms": 30_000})
            );
            json!({"type": "custom_tool_call", "id": unique("ctc"), "call_id": unique("call"), "namespace": "functions", "name": "exec", "input": script})
        }
        None => {
            json!({"type": "message", "id": unique("msg"), "role": "assistant", "content": [{"type": "output_text", "text": REPLY}]})
        }
    };
    let response = json!({"id": unique("resp"), "usage": {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}});
    vec![
        json!({"type": "response.created", "response": response}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": response}),
    ]
}
