//! Tests of parsing tool calls from text that arrives in chunks.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::families::DIALECTS;
use super::*;
use crate::grammar::{Json, JsonSpacing, Recognizer};

/// Each format is chosen by the texts that its template would have.
const TAGGED: &str = "<tool_call>";
const BARE: &str = "ipython tool_calls";
const LISTED: &str = "[TOOL_CALLS]";
const NAMED: &str = "[TOOL_CALLS] [ARGS]";
const QWEN: &str = "<tool_call> <function= <parameter=";
const GEMMA: &str = "<|tool_call> <tool_call|>";
const OLMO: &str = "<function_calls> environment tool_calls";
const HARMONY: &str = "<|channel|> <|message|> <|call|>";
const GRANITE: &str = "<|tool_call|> <|start_of_role|>";
const MINICPM: &str = "<function name= <param name=";

/// Each text has a call of `f` with the string VALUE for `a`, in one of the formats.
const SAMPLES: [(&str, &str); DIALECTS.len()] = [
    (TAGGED, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"VALUE\", \"n\": 1.5}}\n</tool_call>"),
    (BARE, r#"{"name": "f", "parameters": {"a": "VALUE", "n": 1.5}}"#),
    (LISTED, r#"[TOOL_CALLS][{"name": "f", "arguments": {"a": "VALUE", "n": 1.5}, "id": "abcdefghi"}]"#),
    (NAMED, r#"[TOOL_CALLS]f[ARGS]{"a": "VALUE", "n": 1.5}"#),
    ("[TOOL_CALLS] [CALL_ID] [ARGS]", r#"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": "VALUE", "n": 1.5}"#),
    (
        QWEN,
        "<tool_call>\n<function=f>\n<parameter=a>\nVALUE\n</parameter>\n<parameter=n>\n1.5\n</parameter>\n</function>\n</tool_call>",
    ),
    (GEMMA, "<|tool_call>call:f{a:<|\"|>VALUE<|\"|>,n:1.5}<tool_call|>"),
    (OLMO, r#"<function_calls>f(a="VALUE", n=1.5)</function_calls>"#),
    (HARMONY, r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "VALUE", "n": 1.5}<|call|>"#),
    (GRANITE, r#"<|tool_call|>[{"name": "f", "arguments": {"a": "VALUE", "n": 1.5}}]"#),
    (MINICPM, r#"<function name="f"><param name="a"><![CDATA[VALUE]]></param><param name="n">1.5</param></function>"#),
    ("<TOOLCALL>", r#"<TOOLCALL>[{"name": "f", "arguments": {"a": "VALUE", "n": 1.5}}]</TOOLCALL>"#),
    ("<tool_calls>", r#"<tool_calls>[{"name": "f", "arguments": {"a": "VALUE", "n": 1.5}}]</tool_calls>"#),
    ("<function= </function>", r#"<function=f>{"a": "VALUE", "n": 1.5}</function>"#),
    (">>>all recipient", "f\n{\"a\": \"VALUE\", \"n\": 1.5}"),
    (
        "<｜tool▁calls▁begin｜> ```json",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"a\": \"VALUE\", \"n\": 1.5}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"a\": \"VALUE\", \"n\": 1.5}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
];

fn reader_for(signs: &str, names: &[&str], parameters: &Value) -> CallReader {
    let tool = |name: &&str| Tool { name: (*name).to_owned(), parameters: parameters.clone(), is_enforced: false };
    CallReader::new(
        &ToolStyle::find(signs, true, None, |_| None).unwrap(),
        &Vec::from_iter(names.iter().map(tool)),
        true,
    )
}

fn reader(signs: &str) -> CallReader {
    reader_for(signs, &["f", "g"], &json!({"properties": {"a": {"type": "string"}, "n": {"type": "number"}}}))
}

/// Returns the content and the calls that a client gets if the text arrives up to each of `cuts` in turn.
fn read_cut(reader: &CallReader, text: &str, cuts: &[usize], end: TextEnd) -> (String, Vec<(String, String)>) {
    let mut content = String::new();
    let mut calls = Vec::new();
    let mut streamed: Vec<ToolCall> = Vec::new();
    let mut read = 0;
    let mut place = Place::Start;
    for (cut, end) in cuts.iter().map(|&cut| (text.floor_char_boundary(cut), TextEnd::Open)).chain([(text.len(), end)])
    {
        loop {
            let reading = reader.read(&text[read..cut], place, end);
            let (Reading::Waiting(found) | Reading::Done(Stretch { calls: found, .. })) = &reading;
            // A stream can't take back what it has sent.
            let goes_on = |(sent, now): (&ToolCall, &ToolCall)| {
                sent.name == now.name && now.arguments.starts_with(&sent.arguments)
            };
            assert!(
                found.len() >= streamed.len() && streamed.iter().zip(found).all(goes_on),
                "{text:?} at {cut}: {streamed:?}, {found:?}"
            );
            streamed.clone_from(found);
            let Reading::Done(stretch) = reading else { break };
            if stretch.place == Place::AfterContent {
                content += &text[read..][..stretch.bytes];
            }
            calls.extend(streamed.drain(..).map(|call| (call.name, call.arguments)));
            read += stretch.bytes;
            place = stretch.place;
        }
    }
    assert_eq!(read, text.len());
    (content, calls)
}

/// Reads the text whole and byte by byte, and returns the content and the calls, which must be the same both ways.
#[track_caller]
fn read_with(reader: &CallReader, text: &str) -> (String, String) {
    let whole = read_cut(reader, text, &[], TextEnd::Whole);
    assert_eq!(read_cut(reader, text, &Vec::from_iter(0..=text.len()), TextEnd::Whole), whole, "{text}");
    (whole.0, whole.1.iter().map(|(name, arguments)| format!("{name}{arguments} ")).collect())
}

#[track_caller]
fn assert_reads(signs: &str, text: &str, content: &str, calls: &str) {
    assert_eq!(read_with(&reader(signs), text), (content.to_owned(), calls.to_owned()), "{text}");
}

#[test]
fn each_format_gives_json_also_for_an_unknown_tool() {
    for (signs, sample) in SAMPLES {
        let wanted = r#"f{"a": "VALUE", "n": 1.5} "#;
        assert_reads(signs, sample, "", wanted);
        assert_eq!(read_with(&reader_for(signs, &["other"], &Value::Null), sample).1, wanted, "{sample}");
        let cut = &sample[..sample.find("VALUE").unwrap()];
        assert_reads(signs, cut, cut, "");
    }
}

#[test]
fn a_stream_and_a_whole_reply_agree_on_any_text() {
    const SCRAPS: [&str; 22] = [
        " ", "\n", "é", "\"", "'", "\\", "\\u00", "{", "}", "[", "]", ",", ":", "<", ">", "</", "1", "null", "So ",
        "```", "all\n", ">>>",
    ];
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut outcomes = [0; 3];
    for (signs, sample) in SAMPLES {
        let reader = reader(signs);
        for _ in 0..400 {
            let long = "word ".repeat(rng.random_range(0..12));
            let mut text = sample.replace("VALUE", &long).repeat(rng.random_range(1..3));
            for _ in 0..rng.random_range(0..4) {
                let mut place = |text: &str| text.floor_char_boundary(rng.random_range(0..=text.len()));
                let start = place(&text);
                let from = place(sample);
                let piece = &sample[from..sample.floor_char_boundary(from + 14)];
                let end = text.floor_char_boundary(start + [0, 0, 1, 12, 999].choose(&mut rng).unwrap());
                text.replace_range(start..end, [SCRAPS.choose(&mut rng).unwrap(), "", piece].choose(&mut rng).unwrap());
            }
            let end = *[TextEnd::Whole, TextEnd::Cut].choose(&mut rng).unwrap();
            let whole = read_cut(&reader, &text, &[], end);
            for share in [1.0, 0.1] {
                let cuts = Vec::from_iter((0..=text.len()).filter(|_| rng.random_bool(share)));
                assert_eq!(read_cut(&reader, &text, &cuts, end), whole, "{text:?} at {cuts:?}");
            }
            // Every word is in the content or in a call, exactly once.
            let arguments: String = whole.1.iter().map(|(_, arguments)| arguments.as_str()).collect();
            assert_eq!(
                format!("{} {arguments}", whole.0).matches("word").count(),
                text.matches("word").count(),
                "{text:?}: {whole:?}"
            );
            let is_whole = |(_, arguments): &(String, String)| serde_json::from_str::<Value>(arguments).is_ok();
            outcomes[whole.1.first().map_or(0, |call| 1 + usize::from(is_whole(call)))] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 300), "{outcomes:?}");
}

#[test]
fn calls_may_have_text_around_them_and_be_several() {
    let text = "é <b>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"</tool_call>\", \"n\": 1.50}}\n</tool_call>\n\
                <tool_call>{\"arguments\": \"{\\\"b\\\":1}\", \"name\": \"g\"}</tool_call>\n";
    assert_reads(TAGGED, text, "é <b>", r#"f{"a": "</tool_call>", "n": 1.50} g{"b":1} "#);
    assert_reads(TAGGED, "<tool_call>{\"name\": \"f\"}</tool_call> Done. ", " Done. ", "f{} ");
    assert_reads(TAGGED, "<tool_call>{\"name\": \"f\"}\n", "", "f{} ");
    assert_reads(
        BARE,
        r#"<|python_tag|>{"name": "f", "parameters": {"a": 1}}; {"name": "g"}"#,
        "",
        r#"f{"a": 1} g{} "#,
    );
    assert_reads(LISTED, r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g"}]"#, "", "f{} g{} ");
    assert_reads(
        NAMED,
        r#"So[TOOL_CALLS]f[ARGS]{"a": [1]}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#,
        "So",
        r#"f{"a": [1]} g{} "#,
    );
    assert_reads(">>>all recipient", "all\nTry >>> f {}.>>>f\n{}>>>g\n{}", "Try >>> f {}.", "f{} g{} ");
    let text = r#"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"n": 1}<|call|>"#;
    assert_reads(HARMONY, text, "", r#"f{"n": 1} "#);
}

#[test]
fn each_familys_notation_gives_json() {
    let both = r#"f{"a": "1\"\nt", "b": true, "l": [1, "x"], "n": 1.5, "o": {"k": "v"}, "z": null} g{} "#;
    let cases = [
        (
            QWEN,
            "<tool_call>\n<function=f>\n<parameter=a>\n1\"\nt\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n\
                 <parameter=l>\n[1, \"x\"]\n</parameter>\n<parameter=n>\n1.5\n</parameter>\n<parameter=o>\n{\"k\": \"v\"}\n\
                 </parameter>\n<parameter=z>\nNone\n</parameter>\n</function>\n</tool_call>\n\
                 <tool_call>\n<function=g>\n</function>\n</tool_call>",
            both,
        ),
        (QWEN, "<tool_call><function=f><parameter=a>\n 12\n\n</parameter></function>", r#"f{"a": " 12\n"} "#),
        (QWEN, "<function=f>\n<parameter=a>x</parameter>\n</function>\n</tool_call>", r#"f{"a": "x"} "#),
        (
            GEMMA,
            "<|tool_call>call:f{a:<|\"|>1\"\nt<|\"|>,b:true,l:[1,<|\"|>x<|\"|>],n:1.5,o:{k:<|\"|>v<|\"|>},z:None}\
                 <tool_call|><|tool_call>call:g{}<tool_call|>",
            both,
        ),
        (GEMMA, r#"<|tool_call>call:f{o:{"k": ["v"]}}<tool_call|>"#, r#"f{"o": {"k": ["v"]}} "#),
        (
            GEMMA,
            "<|tool_call>call:f{o:{first name:1,src/a.rs:[],x:y:2}}<tool_call|>",
            r#"f{"o": {"first name": 1, "src/a.rs": [], "x:y": 2}} "#,
        ),
        (
            OLMO,
            "<function_calls>f(a=\"1\\\"\\nt\", b=true, l=[1, \"x\"], n=1.5, o={\"k\": \"v\"}, z=null)\ng()</function_calls>",
            both,
        ),
        (OLMO, r"<function_calls>f(a='\x1b[\U0001f600\xg')</function_calls>", r#"f{"a": "\u001b[😀\\xg"} "#),
        (
            OLMO,
            r"<function_calls>f(a='it\'s', l=[True, None])</function_calls>",
            r#"f{"a": "it's", "l": [true, null]} "#,
        ),
        (
            MINICPM,
            r#"<function name="f"><param name="a">12</param><param name="l">['x', None]</param></function>"#,
            r#"f{"a": "12", "l": ["x", null]} "#,
        ),
    ];
    for (signs, text, calls) in cases {
        assert_reads(signs, &format!("So\n{text}"), "So", calls);
    }
}

#[test]
fn an_unquoted_value_comes_back_as_the_model_wrote_it() {
    let text = json!({"type": "string"});
    let either = json!({"anyOf": [text, {"type": "array"}]});
    let tagged = "a </parameter> b\n</parameter> c\n<parameter=unknown>\n</function> d</parameter>";
    let cases = [
        (json!({"$ref": "#/$defs/year"}), "2024", json!("2024")),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({"enum": ["1", 2]}), "2", json!(2)),
        (
            json!({"enum": Value::from_iter((1100..=1200).map(|number| json!(number.to_string())).chain([json!(0)]))}),
            "1200",
            json!("1200"),
        ),
        (either.clone(), r#"["a.txt", "b.txt"]"#, json!(["a.txt", "b.txt"])),
        (either.clone(), "[draft] 12", json!("[draft] 12")),
        (either, "12", json!("12")),
        (json!({"type": ["string", "integer"]}), "1.5", json!("1.5")),
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"type": "string", "minLength": 1}), r#""C:\new""#, json!(r#""C:\new""#)),
        (json!({"type": "integer"}), "many", json!("many")),
        (text.clone(), tagged, json!(tagged)),
        (text.clone(), "", json!("")),
    ];
    for (schema, written, wanted) in cases {
        let parameters =
            json!({"properties": {"a": schema, "b": text}, "$defs": {"year": {"enum": ["2024"], "type": "string"}}});
        let reader = reader_for(QWEN, &["f"], &parameters);
        for closing in ["</parameter>\n", ""].into_iter().filter(|closing| !(closing.is_empty() && written == tagged)) {
            let call = format!(
                "<tool_call>\n<function=f>\n<parameter=a>\n{written}\n{closing}<parameter=b>\n7\n{closing}</function>\n</tool_call>"
            );
            let (content, calls) = read_with(&reader, &call);
            assert_eq!(
                (content, serde_json::from_str(&calls[1..]).ok()),
                (String::new(), Some(json!({"a": wanted, "b": "7"}))),
                "{call}"
            );
        }
    }
    let large = "123456789012345678901234567890";
    assert_reads(
        QWEN,
        &format!("<function=f><parameter=n>{large}</parameter></function>"),
        "",
        &format!("f{{\"n\": {large}}} "),
    );
}

#[test]
fn only_the_models_own_format_is_a_call_whatever_the_words_before_it() {
    let call = r#"{"name": "f", "arguments": {"n": 1}}"#;
    for introduction in ["I will look.", "For example:", "Zum Beispiel:"] {
        let fenced = format!("{introduction}\n```\n<tool_call>{call}</tool_call>\n```");
        assert_reads(TAGGED, &fenced, &format!("{introduction}\n```\n```"), r#"f{"n": 1} "#);
        let plain = format!("{introduction}\n```json\n{call}\n```\n");
        assert_reads(TAGGED, &plain, &plain, "");
    }
    let texts = [
        (TAGGED, call),
        (TAGGED, r#"[TOOL_CALLS][{"name": "f"}]"#),
        (TAGGED, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": }}\n</tool_call>\n"),
        (TAGGED, "<tool_call>{\"name\": \"f\", \"arguments\": [1]}</tool_call>"),
        (TAGGED, " a <tool_call>{\"name\": \"f\", \"argum"),
        (TAGGED, " \n"),
        (BARE, r#"{"name": "f", "age": 3}"#),
        (BARE, r#"{"name": "Alice"}"#),
        (OLMO, "<function_calls>f(\"Paris\")\ng(x=2)</function_calls>"),
        (BARE, r#"Call {"name": "f"}"#),
        (LISTED, r#"[TOOL_CALLS][{"name": "f"}, 3]"#),
    ];
    for (signs, text) in texts {
        assert_reads(signs, text, text, "");
    }
}

#[test]
fn a_broken_call_after_a_long_one_is_content() {
    let arguments = format!("{{\"a\": \"{}\"}}", "x".repeat(40));
    let broken = r#", {"arguments": {"a": "y"}, "tool": "f"}]"#;
    assert_reads(
        LISTED,
        &format!("[TOOL_CALLS][{{\"name\": \"f\", \"arguments\": {arguments}}}{broken}"),
        broken,
        &format!("f{arguments} "),
    );
}

#[test]
fn small_mistakes_between_the_markers_are_repaired() {
    let call = r#"{"name": "f", "arguments": {"n": 1}}"#;
    assert_reads(TAGGED, &format!("<tool_call>[{call}]</tool_call>"), "", r#"f{"n": 1} "#);
    assert_reads(TAGGED, &format!("<tool_call>{call}}}</tool_call>"), "", r#"f{"n": 1} "#);
    assert_reads(TAGGED, r#"<tool_call>{"name": "f", "arguments": {"n": [1 </tool_call>"#, "", r#"f{"n": [1]} "#);
    let text = "<tool_call>{'name': 'f', arguments: {a: 'it\\'s \"x\"\n\\d\\ud83d\\ude00', 'n': [True, None,]\n\"o\": {},},}</tool_call>";
    assert_reads(TAGGED, text, "", r#"f{"a": "it's \"x\"\n\\d\ud83d\ude00", "n": [true, null], "o": {}} "#);
}

#[test]
fn a_long_calls_arguments_are_sent_before_its_end() {
    for (signs, sample) in SAMPLES {
        let text = sample.replace("VALUE", &"é </ ".repeat(20));
        let start = &text[..text.rfind('é').unwrap()];
        let Reading::Waiting(calls) = reader(signs).read(start, Place::Start, TextEnd::Open) else { panic!("{text}") };
        assert_eq!(calls[0].arguments, format!("{{\"a\": \"{}", "é </ ".repeat(19)), "{text}");
    }
}

#[test]
fn a_grammar_takes_what_the_reader_reads_as_the_schema_allows() {
    let either = json!({"anyOf": [{"type": ["string", "null"]}, {"type": "integer", "minimum": 5}, {"type": "array", "maxItems": 2}]});
    let strict = json!({"properties": {"a": either, "b": {"type": "string", "minLength": 3}}});
    let tools = [("f", strict, true), ("g", json!({"additionalProperties": true}), false)]
        .map(|(name, parameters, is_enforced)| Tool { name: name.to_owned(), parameters, is_enforced });
    let style = |signs| ToolStyle::find(signs, true, None, |_| None).unwrap();
    let grammar = |signs, answer| Recognizer::of_source(style(signs).grammar(&tools, true, answer).unwrap());
    let qwen = grammar(QWEN, Answer::Text);
    let cases = [
        ("f", "a", "null", Some(json!(null))),
        ("f", "a", "None", Some(json!(null))),
        ("f", "a", "12", Some(json!(12))),
        ("f", "a", "12 apples", Some(json!("12 apples"))),
        ("f", "a", "3", None),
        ("f", "a", r#"["a.txt", 1]"#, Some(json!(["a.txt", 1]))),
        ("f", "a", "[1, 2, 3]", None),
        ("f", "a", "[WIP] mend [x]", Some(json!("[WIP] mend [x]"))),
        ("f", "b", r#""C:\new""#, Some(json!(r#""C:\new""#))),
        ("f", "b", "x </parameter>\n  </function>", None),
        ("f", "b", "x </parameter> y\n  </function>", Some(json!("x </parameter> y\n  </function>"))),
        ("f", "b", "xy", None),
        ("g", "any name", "[1] x", Some(json!("[1] x"))),
    ];
    for (name, key, written, wanted) in cases {
        let call = format!(
            "So <tool_call>\n<function={name}>\n<parameter={key}>\n{written}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(qwen.takes(&call), wanted.is_some(), "{call}");
        if let Some(wanted) = wanted {
            let (_, calls) = read_with(&CallReader::new(&style(QWEN), &tools, true), &call);
            assert_eq!(serde_json::from_str::<Value>(&calls[1..]).unwrap(), json!({key: wanted}));
        }
    }
    let calls = [
        (
            GEMMA,
            "<|tool_call>call:f{a:12,b:<|\"|>a\"b<|\"|>}<tool_call|><|tool_call>call:g{x y:[1],z:<|\"|><|\"|>}<tool_call|>",
        ),
        (OLMO, "<function_calls>f(a=null, b=\"abc\")\ng(x=[1], z=\"\")</function_calls>"),
        (
            MINICPM,
            "<function name=\"f\"><param name=\"a\">12</param><param name=\"b\"><![CDATA[a<b]]></param></function>",
        ),
    ];
    for (signs, call) in calls {
        assert!(grammar(signs, Answer::None).takes(call), "{call}");
    }

    // In Llama's format, an answer can begin just as a call does.
    let person = Json::new(json!({"properties": {"name": {"type": "string"}}}), JsonSpacing::Bounded);
    for answer in [Answer::Text, Answer::Json(person)] {
        let llama = grammar(BARE, answer);
        let texts = [
            r#"{"name": "Ann"}"#,
            r#"{"name": "f", "parameters": {"a": 12}}"#,
            r#"{"name": "f", "parameters": {"a": 3}}"#,
        ];
        assert_eq!(texts.map(|text| llama.takes(text)), [true, true, false]);
    }
}
