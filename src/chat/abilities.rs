//! Finds out what a chat template can render, by trying it on small chats when the model is loaded.

use serde_json::{Value, json};

use super::completeness::Marks;
use super::fitting::{Abilities, CallForm, Fitter};
use super::template::ChatTemplate;
use super::template_input::TemplateInput;
use super::tool_calls::{SampleCall, ToolStyle};
use crate::text::Tokenizer;

const NAME: &str = "sample_function";
const ID: &str = "abcdefghi";

fn arguments() -> Value {
    json!({"sample_key": "sample value"})
}

fn tool() -> Value {
    let parameters = json!({
        "type": "object",
        "properties": {"sample_key": {"type": "string", "description": "A key."}},
        "required": ["sample_key"],
    });
    json!({"type": "function", "function": {"name": NAME, "description": "A function.", "parameters": parameters}})
}

/// Returns a message of a sample chat. `kind` is a role, or else a variant of a call or its result.
fn message(kind: &str) -> Value {
    let call =
        |id, arguments| json!({"id": id, "type": "function", "function": {"name": NAME, "arguments": arguments}});
    let calling =
        |content: Value, calls: &[Value]| json!({"role": "assistant", "content": content, "tool_calls": calls});
    let result = |id| json!({"role": "tool", "content": "A result.", "tool_call_id": id});
    match kind {
        "call" => calling("".into(), &[call(ID, arguments())]),
        "null call" => calling(Value::Null, &[call(ID, arguments())]),
        "remark" => calling("A remark.".into(), &[call(ID, arguments())]),
        "reasoned remark" => {
            let mut message = message("remark");
            for key in super::REASONING_KEYS {
                message[key] = "A thought.".into();
            }
            message
        }
        "cut call" => calling("".into(), &[call(ID, "{\"cut".into())]),
        "two calls" => calling("".into(), &[call(ID, arguments()), call("bcdefghij", arguments())]),
        "long id call" => calling("".into(), &[call("call_with_a_long_id", arguments())]),
        "result" => result(ID),
        "second result" => result("bcdefghij"),
        "long id result" => result("call_with_a_long_id"),
        role => json!({"role": role, "content": "A text."}),
    }
}

struct Prober<'a> {
    template: &'a ChatTemplate,
    /// What is known so far. A sample is fitted with this, so that it fails only for the reason that it tests.
    abilities: Abilities,
    tools: Vec<Value>,
}

impl Prober<'_> {
    fn chat(kinds: &[&str]) -> TemplateInput {
        let messages = kinds.iter().copied().map(message).collect();
        TemplateInput { messages, add_generation_prompt: true, ..TemplateInput::default() }
    }

    fn render(&self, chat: TemplateInput, tools: Vec<Value>) -> Option<String> {
        self.template.render(Fitter { abilities: &self.abilities, style: None }.fitted(chat, tools)).ok()
    }

    fn prompt(&self, kinds: &[&str]) -> Option<String> {
        self.render(Self::chat(kinds), self.tools.clone())
    }

    fn renders_whole(&self, kinds: &[&str]) -> bool {
        let mut chat = Self::chat(kinds);
        let mut tools = self.tools.clone();
        let marks = Marks::put_into(&mut chat, &mut tools);
        self.render(chat, tools).is_some_and(|prompt| marks.check(&prompt).is_ok())
    }

    fn fails_on_calls(&self) -> bool {
        let as_sent = Fitter { abilities: &self.abilities, style: None };
        let renders = |kinds| self.template.render(as_sent.as_sent(Self::chat(kinds), self.tools.clone())).is_ok();
        !renders(&["user", "call", "user"]) && self.template.tool_source().contains("tool_calls")
    }

    fn probe_tools(&mut self) {
        self.tools = vec![json!({"type": "function", "function": {"name": NAME}})];
        self.abilities.takes_bare_tools = self.renders_whole(&["user"]);
        self.tools = vec![tool()];
        self.abilities.lists_tools = self.renders_whole(&["user"]);
        if !self.abilities.lists_tools {
            self.tools.clear();
        }
    }

    fn probe_roles(&mut self) {
        self.abilities.takes_system = self.renders_whole(&["system", "user"]);
        // Mistral NeMo puts the system text into the last message, and only if that is the user's.
        if self.abilities.calls.is_some() && self.renders_whole(&["user", "call", "result"]) {
            self.abilities.takes_system &= self.renders_whole(&["system", "user", "call", "result"]);
        }
        let later_systems: [&[&str]; 3] =
            [&["system", "system", "user"], &["system", "user", "system"], &["user", "assistant", "system", "user"]];
        self.abilities.takes_further_systems = later_systems.iter().all(|kinds| self.renders_whole(kinds));
        self.abilities.takes_repeated_roles = self.renders_whole(&["user", "user", "assistant", "assistant", "user"]);
    }

    /// Returns a prompt with a call in it, if the template writes calls.
    fn probe_calls(&mut self) -> Option<String> {
        let with_null = self.prompt(&["user", "null call", "result"]);
        let forms = [(false, false), (true, false), (false, true), (true, true)];
        let sample = forms.into_iter().find_map(|(needs_text_arguments, needs_null_content)| {
            self.abilities.calls = Some(CallForm { needs_text_arguments, needs_null_content });
            self.prompt(&["user", "call", "result"]).filter(|prompt| prompt.contains("sample value"))
        });
        let Some(sample) = sample else {
            self.abilities.calls = None;
            self.abilities.takes_results =
                self.abilities.lists_tools && self.renders_whole(&["user", "assistant", "result"]);
            self.abilities.takes_user_after_result = self.renders_whole(&["user", "assistant", "result", "user"]);
            self.abilities.takes_null_content = false;
            return None;
        };
        // Many templates print a null content as "None".
        let prints_null = |prompt: &str| {
            ["None", "null"].iter().any(|word| prompt.matches(word).count() > sample.matches(word).count())
        };
        self.abilities.takes_null_content =
            with_null.is_some_and(|prompt| prompt.contains("sample value") && !prints_null(&prompt));
        self.abilities.takes_results = self.renders_whole(&["user", "call", "result"]);
        self.abilities.takes_any_id = self.renders_whole(&["user", "long id call", "long id result"]);
        self.abilities.takes_any_arguments = self.renders_whole(&["user", "cut call", "result"]);
        self.abilities.takes_parallel_calls = self.renders_whole(&["user", "two calls", "result", "second result"]);
        self.abilities.takes_user_after_result = self.renders_whole(&["user", "call", "result", "user"]);
        self.abilities.takes_text_before_call =
            self.renders_whole(&["user", "assistant", "call", "result", "assistant", "user"]);
        self.abilities.takes_remark = self.renders_whole(&["user", "remark", "result"]);
        self.abilities.takes_answered_remark = self.renders_whole(&["user", "remark", "result", "assistant", "user"]);
        self.abilities.takes_reasoned_remark = self.renders_whole(&["user", "reasoned remark", "result"]);
        Some(sample)
    }
}

/// Returns what the template can render, and its format of calls if we can read that.
pub fn probe(template: &ChatTemplate, tokenizer: &Tokenizer) -> (Abilities, Option<ToolStyle>) {
    let mut prober = Prober { template, abilities: Abilities::ALL, tools: Vec::new() };
    prober.probe_tools();
    let prompt = prober.probe_calls();
    prober.probe_roles();
    let call = &message("call")["tool_calls"][0];
    let answer = prober.prompt(&["user", "assistant", "user"]).unwrap_or_default();
    let sample = prompt.as_deref().map(|prompt| {
        let common_bytes = prompt.bytes().zip(answer.bytes()).take_while(|(one, other)| one == other).count();
        SampleCall { prompt, answer_start: prompt.floor_char_boundary(common_bytes), call }
    });
    // Without a sample we go by the markers alone, which is safe only if the template has no calls of its own.
    if sample.is_none() && prober.abilities.lists_tools && prober.fails_on_calls() {
        return (prober.abilities, None);
    }
    let abilities = prober.abilities;
    let style =
        ToolStyle::find(template.tool_source(), abilities.lists_tools, sample, |text| tokenizer.marker_id(text));
    (abilities, style)
}
