//! Tests of parsing tool calls from text that arrives in chunks.

use super::call::KnownTool;
use super::families::DIALECTS;
use super::format::CallFormat;
use super::*;

fn reader(format: CallFormat) -> CallReader {
    let parameters = serde_json::json!({"properties": {"a": {"type": "string"}, "n": {"type": "number"}}});
    let tool = |name: &str| {
        KnownTool::new(&Tool { name: name.to_owned(), parameters: parameters.clone(), is_enforced: false })
    };
    CallReader { format, marker_ids: Vec::new(), tools: ["f", "g"].map(tool).into(), streams: false, most_calls: 9 }
}

/// Returns the content and the calls that are read when the text comes `step` characters at a time.
fn read(format: CallFormat, text: &str, step: usize) -> (String, String) {
    let mut content = String::new();
    let mut calls = String::new();
    let mut read = 0;
    let mut place = Place::Start;
    let ends =
        text.char_indices().step_by(step).map(|(end, _)| (end, TextEnd::Open)).chain([(text.len(), TextEnd::Whole)]);
    for (end, kind) in ends {
        while let Reading::Done(reading) = reader(format).read(&text[..end], read, place, kind) {
            if reading.place == Place::AfterContent {
                content += &text[read..][..reading.bytes];
            }
            calls.extend(reading.calls.iter().map(|call| format!("{}{} ", call.name, call.arguments)));
            read += reading.bytes;
            place = reading.place;
        }
    }
    assert_eq!(read, text.len());
    (content, calls)
}

#[test]
fn each_format_reads_alike_however_the_text_is_cut() {
    let named = CallFormat::Named { has_id: false };
    let cases = [
        (
            CallFormat::Tagged,
            "é <b>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"</tool_call>\", \"n\": 1.50}}\n</tool_call>\n\
                 <tool_call>{\"arguments\": \"{\\\"b\\\":1}\", \"name\": \"g\"}</tool_call>\n",
            "é <b>",
            r#"f{"a": "</tool_call>", "n": 1.50} g{"b":1} "#,
        ),
        (CallFormat::Tagged, "<tool_call>{\"name\": \"f\"}</tool_call> Done. ", " Done. ", "f{} "),
        (CallFormat::Tagged, "<tool_call>{\"name\": \"f\"}\n", "", "f{} "),
        (
            CallFormat::Bare,
            r#"<|python_tag|>{"name": "f", "parameters": {"a": 1}}; {"name": "g"}"#,
            "",
            r#"f{"a": 1} g{} "#,
        ),
        (
            CallFormat::Listed,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g"}]"#,
            "",
            "f{} g{} ",
        ),
        (
            named,
            r#"So[TOOL_CALLS]f[ARGS]{"a": [1]}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#,
            "So",
            r#"f{"a": [1]} g{} "#,
        ),
    ];
    for (format, text, content, calls) in cases {
        for step in [1, 2, 7, 999] {
            assert_eq!(read(format, text, step), (content.to_owned(), calls.to_owned()), "{text} by {step}");
        }
    }
}

/// Each text is what the family's published template writes for these calls, except for the last text of each family.
#[test]
fn each_familys_own_format_gives_json() {
    let both = r#"f{"a": "1\"\nt", "b": true, "l": [1, "x"], "n": 1.5, "o": {"k": "v"}, "z": null} g{} "#;
    let cases = [
        (
            "<function=",
            "<tool_call>\n<function=f>\n<parameter=a>\n1\"\nt\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n\
                 <parameter=l>\n[1, \"x\"]\n</parameter>\n<parameter=n>\n1.5\n</parameter>\n<parameter=o>\n{\"k\": \"v\"}\n\
                 </parameter>\n<parameter=z>\nNone\n</parameter>\n</function>\n</tool_call>\n\
                 <tool_call>\n<function=g>\n</function>\n</tool_call>",
            both,
        ),
        ("<function=", "<tool_call><function=f><parameter=a>\n 12\n\n</parameter></function>", r#"f{"a": " 12\n"} "#),
        (
            "<|tool_call>",
            "<|tool_call>call:f{a:<|\"|>1\"\nt<|\"|>,b:true,l:[1,<|\"|>x<|\"|>],n:1.5,o:{k:<|\"|>v<|\"|>},z:None}\
                 <tool_call|><|tool_call>call:g{}<tool_call|>",
            both,
        ),
        ("<|tool_call>", r#"<|tool_call>call:f{o:{"k": ["v"]}}<tool_call|>"#, r#"f{"o": {"k": ["v"]}} "#),
        (
            "<function_calls>",
            "<function_calls>f(a=\"1\\\"\\nt\", b=true, l=[1, \"x\"], n=1.5, o={\"k\": \"v\"}, z=null)\ng()</function_calls>",
            both,
        ),
        (
            "<function_calls>",
            r"<function_calls>f(a='it\'s', l=[True, None])</function_calls>",
            r#"f{"a": "it's", "l": [true, null]} "#,
        ),
        (
            "<|channel|>",
            r#"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"n": 1}<|call|>"#,
            r#"f{"n": 1} "#,
        ),
        ("<|channel|>", r#"<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}"#, "g{} "),
        ("<|tool_call|>", r#"<|tool_call|>[{"name": "f", "arguments": {"n": 1}}, {"name": "g"}]"#, r#"f{"n": 1} g{} "#),
    ];
    for (sign, text, calls) in cases {
        let format = CallFormat::Family(DIALECTS.iter().position(|dialect| dialect.signs[0] == sign).unwrap());
        for step in [1, 2, 7, 999] {
            assert_eq!(
                read(format, &format!("So\n{text}"), step),
                ("So".to_owned(), calls.to_owned()),
                "{text} by {step}"
            );
            let unknown = ["=", ":", ">", ".", "\"", "\n"].iter().fold(text.to_owned(), |text, before| {
                text.replace(&format!("{before}f"), &format!("{before}fh"))
                    .replace(&format!("{before}g"), &format!("{before}gh"))
            });
            let cut = &text[..text.len() / 2 - 12];
            for text in [&unknown, cut] {
                assert_eq!(read(format, text, step), (text.to_owned(), String::new()), "{text} by {step}");
            }
        }
    }
}

#[test]
fn what_is_no_call_stays_content_to_the_last_byte() {
    let cases = [
        (CallFormat::Tagged, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": }}\n</tool_call>\n"),
        (CallFormat::Tagged, "<tool_call>{\"name\": \"unknown\"}</tool_call>"),
        (CallFormat::Tagged, "<tool_call>{\"name\": \"f\", \"arguments\": [1]}</tool_call>"),
        (CallFormat::Tagged, " a <tool_call>{\"name\": \"f\", \"argum"),
        (CallFormat::Tagged, " \n"),
        (CallFormat::Bare, r#"{"name": "f", "age": 3}"#),
        (CallFormat::Bare, r#"Call {"name": "f"}"#),
        (CallFormat::Listed, r#"[TOOL_CALLS][{"name": "f"}, 3]"#),
    ];
    for (format, text) in cases {
        [1, 3, 999].into_iter().for_each(|step| assert_eq!(read(format, text, step), (text.to_owned(), String::new())));
    }
}

#[test]
fn a_call_that_was_plainly_made_is_not_lost() {
    let call = r#"{"name": "f", "arguments": {"n": 1}}"#;
    let cases = [
        (format!("I will look.\n```json\n{call}\n```\n"), "I will look.", r#"f{"n": 1} "#),
        (format!("```xml\n<tool_call>{call}</tool_call>\n```\nWait."), "\nWait.", r#"f{"n": 1} "#),
        (format!("{call}\n{call}"), "", r#"f{"n": 1} f{"n": 1} "#),
        (format!("[TOOL_CALLS][{call}]"), "", r#"f{"n": 1} "#),
        (format!("<tool_call>[{call}]</tool_call>"), "", r#"f{"n": 1} "#),
        ("<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>".to_owned(), "", r#"f{"n": 1} "#),
        (r#"So <function=f>{"n": 1}</function>"#.to_owned(), "So", r#"f{"n": 1} "#),
        (format!("<tool_call>{call}}}</tool_call>"), "", r#"f{"n": 1} "#),
        (r#"<tool_call>{"name": "f", "arguments": {"n": [1 </tool_call>"#.to_owned(), "", r#"f{"n": [1]} "#),
        (
            "<tool_call>{'name': 'f', arguments: {a: 'it\\'s \"x\"\n\\d\\ud83d\\ude00', 'n': [True, None,]\n\"o\": {},},}</tool_call>".to_owned(),
            "",
            r#"f{"a": "it's \"x\"\n\\d\ud83d\ude00", "n": [true, null], "o": {}} "#,
        ),
    ];
    for (text, content, calls) in cases {
        for step in [1, 2, 7, 999] {
            assert_eq!(
                read(CallFormat::Tagged, &text, step),
                (content.to_owned(), calls.to_owned()),
                "{text} by {step}"
            );
        }
    }
    for talk in [
        format!("Write `<tool_call>{call}</tool_call>` to call it."),
        format!("For example:\n```json\n{call}\n```"),
        format!("A call would be:\n```\n<tool_call>{call}</tool_call>\n```"),
        format!("Here:\n```json\n{call}\n```\nThat is its form."),
        format!("{call} is its form."),
        r#"{"name": "f"}"#.to_owned(),
    ] {
        [1, 3, 999]
            .into_iter()
            .for_each(|step| assert_eq!(read(CallFormat::Tagged, &talk, step), (talk.clone(), String::new())));
    }
}

#[test]
fn a_long_calls_arguments_only_ever_grow_and_are_sent_before_its_end() {
    let long = "a </ \"é\"\n<".repeat(20);
    let json = serde_json::json!({"a": long, "n": 1.5});
    for text in [
        format!("<tool_call>{{\"name\": \"f\", \"arguments\": {json}}}</tool_call>"),
        format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{long}\n</parameter>\n<parameter=n>\n1.5\n</parameter>\n</function>\n</tool_call>"
        ),
        format!("<|tool_call>call:f{{a:<|\"|>{long}<|\"|>,n:1.5}}<tool_call|>"),
        format!("<function_calls>f(a={}, n=1.5)</function_calls>", json["a"]),
    ] {
        let reader = CallReader { streams: true, ..reader(CallFormat::Tagged) };
        let mut sent = Vec::new();
        for end in text.char_indices().map(|(end, _)| end) {
            let Reading::Waiting(calls) = reader.read(&text[..end], 0, Place::Start, TextEnd::Open) else {
                panic!("{text}")
            };
            sent.extend(calls.into_iter().map(|call| call.arguments));
        }
        let Reading::Done(Stretch { calls, .. }) = reader.read(&text, 0, Place::Start, TextEnd::Whole) else {
            panic!("{text}")
        };
        assert_eq!(serde_json::from_str::<serde_json::Value>(&calls[0].arguments).unwrap(), json);
        sent.push(calls[0].arguments.clone());
        assert!(
            sent[0].len() < 50
                && sent.windows(2).all(|pair| pair[1].starts_with(&pair[0]) && pair[1].len() < pair[0].len() + 20),
            "{text}"
        );
    }
}
