//! Requests in the shapes that coding agents and agent SDKs send reach the model as the equivalent chat does.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::audit::{audit, record};
use crate::support::*;
use crate::tools::saying;

const PATCH: &str = "+a line that is long enough to be streamed\n";
/// The arguments of the model's first call, if its reply is cut off after three tokens.
const CUT_ARGUMENTS: &str = r#"{"input": "+a line that is long enough to be streamed\n"#;

/// Saves a model that makes a remark and then four calls. No request here has the last call's tool.
fn calling_model() -> TempDir {
    saying(&[
        b"So.",
        br#"<tool_call>{"name": "patch", "arguments": {"input": ""#,
        br"+a line that is long enough to be streamed\n",
        br#""}}</tool_call>"#,
        br#"<tool_call>{"name": "notes__read", "arguments": {"title": "a"}}</tool_call>"#,
        br#"<tool_call>{"name": "tool_search", "arguments": {"query": "b"}}</tool_call>"#,
        br#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#,
    ])
}

fn greedy(fields: Value) -> Value {
    merged(&json!({"temperature": 0, "seed": 1, "max_tokens": 200, "return_token_ids": true}), fields)
}

fn chat_prompt(server: &Server, messages: Value, functions: &[Value]) -> Vec<u32> {
    let tools: Value = functions.iter().map(|function| json!({"type": "function", "function": function})).collect();
    ids(&server.post(CHAT, &greedy(json!({"messages": messages, "tools": tools})))["prompt_token_ids"])
}

fn chat_call(id: &Value, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn assert_refused(server: &Server, path: &str, body: &Value, status: u16, param: &str) {
    let (found, reply) = server.try_post(path, body);
    assert!(found == status && reply["error"]["param"] == param, "{param}: {found} {reply}");
}

fn codex_request() -> Value {
    let object = json!({"type": "object"});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    let notes = json!([
        {"type": "function", "name": "read", "description": "Reads one.", "strict": false, "parameters": object},
        {"type": "function", "name": "list", "description": "Lists all.", "parameters": object},
    ]);
    greedy(json!({
        "input": [
            {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "Help."}]},
            {"type": "message", "id": "msg_2", "role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        ],
        "tools": [
            {"type": "custom", "name": "patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "notes", "description": "My notes.", "tools": notes},
            {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": object},
            {"type": "web_search", "external_web_access": false},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "b"},
    }))
}

/// Returns the functions that stand for the tools of [`codex_request`].
fn codex_functions() -> Vec<Value> {
    let object = json!({"type": "object"});
    let input = json!({"type": "string", "description": "The tool's whole input, as free text."});
    let one_string =
        json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false});
    let of_patch = "Edits.\n\nThe input must match this lark grammar:\nstart: /.+/";
    let of_read = "About the tools named notes__*: My notes.\n\nReads one.";
    vec![
        json!({"name": "patch", "description": of_patch, "parameters": one_string}),
        json!({"name": "notes__read", "description": of_read, "strict": false, "parameters": object}),
        json!({"name": "notes__list", "description": "Lists all.", "parameters": object}),
        json!({"name": "tool_search", "description": "Finds tools.", "parameters": object}),
    ]
}

/// Returns a response's calls without their ids.
fn calls_of(response: &Value) -> Value {
    let mut calls = list(&response["output"])[1..].to_vec();
    for call in &mut calls {
        call.as_object_mut().unwrap().retain(|key, _| key != "id" && key != "call_id");
    }
    calls.into()
}

#[test]
fn each_kind_of_tool_is_offered_as_a_function_and_its_calls_are_restored() {
    let folder = calling_model();
    let server = Server::start(folder.path(), "");
    let request = codex_request();
    let records = [false, true].map(|stream| record(&server, RESPONSES, merged(&request, json!({"stream": stream}))));
    let whole = &records[0]["reply"];
    let events = list(&records[1]["reply"]);

    let messages = json!([{"role": "system", "content": "Help."}, {"role": "user", "content": "Go."}]);
    assert_eq!(ids(&whole["prompt_token_ids"]), chat_prompt(&server, messages, &codex_functions()));
    assert_eq!(list(&whole["tools"]), &list(&request["tools"])[..3]);
    let calls = json!([
        {"type": "custom_tool_call", "status": "completed", "name": "patch", "input": PATCH},
        {"type": "function_call", "status": "completed", "namespace": "notes", "name": "read", "arguments": r#"{"title": "a"}"#},
        {"type": "tool_search_call", "status": "completed", "execution": "client", "arguments": {"query": "b"}},
        {"type": "function_call", "status": "completed", "name": "other", "arguments": "{}"},
    ]);
    assert_eq!(calls_of(whole), calls);
    assert_eq!(calls_of(&events.last().unwrap()["response"]), calls);

    let of_patch: Vec<&Value> = events.iter().filter(|event| event["output_index"] == 1).collect();
    let [added, delta, done, finished] = of_patch[..] else { panic!("{of_patch:?}") };
    assert!(added["type"] == "response.output_item.added" && added["item"]["input"] == "");
    assert!(delta["type"] == "response.custom_tool_call_input.delta" && delta["delta"] == PATCH);
    assert!(done["type"] == "response.custom_tool_call_input.done" && done["input"] == PATCH);
    assert!(finished["type"] == "response.output_item.done" && finished["item"]["input"] == PATCH);
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 0 && printed.starts_with("Replies that hold: 2 ("), "{printed}");

    // The bias makes the model close the string at once.
    let bias = json!({"34": 50, "9": -100, "10": -100, "13": -100, "32": -100, "92": -100});
    let choice = json!({"tool_choice": {"type": "custom", "name": "patch"}, "logit_bias": bias});
    let forced = server.post(RESPONSES, &merged(&request, choice));
    let [call] = list(&forced["output"]) else { panic!("{forced}") };
    assert!(call["type"] == "custom_tool_call" && call["name"] == "patch" && call["input"] == "", "{call}");

    let function = json!({"type": "function", "name": "notes__read"});
    let refusals = [
        (json!({"tools": [function, request["tools"][1]]}), "tools[1].tools[0]"),
        (json!({"tools": [{"type": "local_shell"}]}), "tools[0].type"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "web_search"}}), "tool_choice.type"),
    ];
    for (fields, param) in refusals {
        assert_refused(&server, RESPONSES, &merged(&request, fields), 400, param);
    }
}

#[test]
fn a_turn_is_the_same_whether_it_is_sent_back_or_referred_to_or_continued() {
    let folder = calling_model();
    let file = folder.path().join("tenants.toml");
    std::fs::write(&file, "[[tenant]]\nname = 'a'\nkeys = ['key-a']\n[[tenant]]\nname = 'b'\nkeys = ['key-b']")
        .unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    server.key = Some("key-a");
    let request = codex_request();
    let first = server.post(RESPONSES, &request);
    let output = list(&first["output"]);
    let call_ids: Vec<&Value> = output[1..].iter().map(|call| &call["call_id"]).collect();
    let found = json!({"type": "function", "name": "find", "description": "Finds.", "defer_loading": true});
    let results = [
        json!({"type": "custom_tool_call_output", "call_id": call_ids[0], "output": "one"}),
        json!({"type": "function_call_output", "call_id": call_ids[1], "output": [{"type": "input_text", "text": "two"}]}),
        json!({"type": "tool_search_output", "call_id": call_ids[2], "execution": "client", "tools": [found]}),
        json!({"type": "function_call_output", "call_id": call_ids[3], "output": "four"}),
    ];

    let calls = [
        chat_call(call_ids[0], "patch", &json!({"input": PATCH}).to_string()),
        chat_call(call_ids[1], "notes__read", r#"{"title": "a"}"#),
        chat_call(call_ids[2], "tool_search", r#"{"query": "b"}"#),
        chat_call(call_ids[3], "other", "{}"),
    ];
    let mut messages = vec![
        json!({"role": "system", "content": "Help."}),
        json!({"role": "user", "content": "Go."}),
        json!({"role": "assistant", "content": "So.", "tool_calls": calls}),
    ];
    for (id, text) in call_ids.iter().zip(["one", "two", "Loaded tools: find", "four"]) {
        messages.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }
    let mut functions = codex_functions();
    functions.push(json!({"name": "find", "description": "Finds."}));
    let wanted = chat_prompt(&server, messages.into(), &functions);

    let references: Vec<Value> =
        output.iter().map(|item| json!({"type": "item_reference", "id": item["id"]})).collect();
    let after = |turn: &[Value]| {
        let input = [list(&request["input"]), turn, results.as_slice()].concat();
        merged(&request, json!({"input": input}))
    };
    let continued = merged(&request, json!({"input": results, "previous_response_id": first["id"]}));
    for body in [after(output), after(&references), continued] {
        assert_eq!(ids(&server.post(RESPONSES, &body)["prompt_token_ids"]), wanted, "{body}");
    }

    // A tool that an item loaded stays in the stored conversation.
    let addition = json!({"type": "additional_tools", "role": "developer", "tools": [found]});
    let loading = server.post(RESPONSES, &greedy(json!({"input": [addition, request["input"][1]], "max_tokens": 1})));
    let later = server.post(RESPONSES, &greedy(json!({"input": "Again.", "previous_response_id": loading["id"]})));
    let messages = json!([
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "So."},
        {"role": "user", "content": "Again."},
    ]);
    assert_eq!(ids(&later["prompt_token_ids"]), chat_prompt(&server, messages, &functions[4..]));

    let unknown = [json!({"type": "item_reference", "id": format!("{}0", output[1]["id"].as_str().unwrap())})];
    assert_refused(&server, RESPONSES, &after(&unknown), 404, "input[2].id");
    server.key = Some("key-b");
    assert_refused(&server, RESPONSES, &after(&references), 404, "input[2].id");
}

fn claude_code_request(checksum: &str, referenced: &str) -> Value {
    let schema = json!({"type": "object"});
    let header = format!("x-anthropic-billing-header: cc_version=1.0; cch={checksum};");
    let reference = json!({"type": "tool_reference", "tool_name": referenced});
    let addition = json!({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}});
    greedy(json!({
        "system": [{"type": "text", "text": header}, {"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "Go."},
            {"role": "system", "content": "It is Monday."},
            {"role": "system", "content": "Only for one turn.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "search", "input": {"query": "b"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [reference]}]},
            {"role": "system", "content": [addition]},
        ],
        "tools": [
            {"name": "search", "description": "Finds tools.", "input_schema": schema},
            {"name": "patch", "description": "Edits.", "input_schema": schema, "defer_loading": true},
            {"name": "hidden", "description": "Is never loaded.", "input_schema": schema, "defer_loading": true},
            {"name": "late", "description": "Is added.", "input_schema": schema, "defer_loading": true},
        ],
        "metadata": {"user_id": "a"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }))
}

#[test]
fn a_message_offers_the_loaded_tools_and_hits_the_cache_whatever_its_billing_header() {
    let folder = calling_model();
    let server = Server::start(folder.path(), "");
    let first = server.post(&format!("{MESSAGES}?beta=true"), &claude_code_request("1a2b3", "patch"));
    let events = server.stream(MESSAGES, &claude_code_request("4c5d6", "patch"));

    let messages = json!([
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Go."},
        {"role": "system", "content": "It is Monday."},
        {"role": "assistant", "content": "", "tool_calls": [chat_call(&json!("c"), "search", r#"{"query": "b"}"#)]},
        {"role": "tool", "tool_call_id": "c", "content": "Loaded tool: patch"},
        {"role": "system", "content": "Loaded tool: late"},
    ]);
    let functions = [("search", "Finds tools."), ("patch", "Edits."), ("late", "Is added.")]
        .map(|(name, description)| json!({"name": name, "description": description, "parameters": {"type": "object"}}));
    let prompt = chat_prompt(&server, messages, &functions);
    assert_eq!(ids(&first["prompt_token_ids"]), prompt);

    let opening = &events[0]["message"]["usage"];
    let closing = &events[events.len() - 2]["usage"];
    assert_eq!(*opening, merged(closing, json!({"output_tokens": 0})));
    let uncached = opening["input_tokens"].as_u64().unwrap() as usize;
    assert!(uncached <= 16 && opening["cache_read_input_tokens"] == prompt.len() - uncached, "{opening}");

    let unknown = claude_code_request("1a2b3", "other");
    assert_refused(&server, MESSAGES, &unknown, 400, "messages[4].content[0].content[0].tool_name");
}

#[test]
fn a_call_that_is_cut_off_keeps_its_text_streamed_or_not() {
    let folder = calling_model();
    let server = Server::start(folder.path(), "");
    let request = merged(&codex_request(), json!({"max_tokens": 3}));
    let calls = json!([{"type": "custom_tool_call", "status": "incomplete", "name": "patch", "input": CUT_ARGUMENTS}]);
    assert_eq!(calls_of(&server.post(RESPONSES, &request)), calls);
    assert_eq!(calls_of(&server.stream(RESPONSES, &request).last().unwrap()["response"]), calls);

    let question = json!({"role": "user", "content": "Go."});
    let tools = json!([{"name": "patch", "description": "Edits."}]);
    let request = greedy(json!({"messages": [question], "tools": tools, "max_tokens": 3}));
    let whole = server.post(MESSAGES, &request);
    let call = &whole["content"][1];
    assert!(whole["stop_reason"] == "max_tokens" && call["input"] == json!({"INVALID_JSON": CUT_ARGUMENTS}), "{whole}");
    let events = server.stream(MESSAGES, &request);
    let streamed: String = events.iter().filter_map(|event| event["delta"]["partial_json"].as_str()).collect();
    assert_eq!(streamed, CUT_ARGUMENTS);

    let result = json!({"type": "tool_result", "tool_use_id": call["id"], "content": "No."});
    let turns =
        json!([question, {"role": "assistant", "content": whole["content"]}, {"role": "user", "content": [result]}]);
    let second = server.post(MESSAGES, &merged(&request, json!({"messages": turns})));
    let messages = json!([
        question,
        {"role": "assistant", "content": "So.", "tool_calls": [chat_call(&call["id"], "patch", CUT_ARGUMENTS)]},
        {"role": "tool", "tool_call_id": call["id"], "content": "No."},
    ]);
    assert_eq!(ids(&second["prompt_token_ids"]), chat_prompt(&server, messages, list(&tools)));
}
