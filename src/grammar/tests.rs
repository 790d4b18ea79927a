//! Tests which texts a grammar accepts, by comparing it with an independent definition of its language.

use chrono::NaiveDate;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::{Json, JsonSpacing, Source};

fn recognizer(source: &Source) -> impl Fn(&str) -> bool + use<> {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    let parser = factory
        .quiet()
        .create_parser(TopLevelGrammar::from_lark(source.lark(&mut Default::default()).unwrap()))
        .unwrap();
    let fresh = Matcher::new(Ok(parser));
    move |text| {
        let mut matcher = fresh.clone();
        let takes = |byte: u8| {
            matcher.compute_mask_or_eos().unwrap().is_allowed(byte.into()) && matcher.consume_token(byte.into()).is_ok()
        };
        text.bytes().all(takes) && matcher.is_accepting().unwrap()
    }
}

fn of_schema(schema: Value) -> impl Fn(&str) -> bool {
    recognizer(&Source::Json(Json::new(schema, JsonSpacing::Bounded)))
}

/// Returns every text of at most `longest` characters that can be made from `letters`.
fn texts(letters: &str, longest: usize) -> Vec<String> {
    let longer = |texts: &Vec<String>| {
        Some(texts.iter().flat_map(|text| letters.chars().map(move |letter| format!("{text}{letter}"))).collect())
    };
    std::iter::successors(Some(vec![String::new()]), longer).take(longest + 1).flatten().collect()
}

#[test]
fn gbnf_takes_exactly_its_sentences_where_a_rule_could_also_go_on() {
    // Each `0` could either continue `num` or begin the literal after it.
    let rules = "root ::= num \"0é\" end\nnum ::= [01]+\nend ::= \"\"";
    let is_sentence = |text: &str, most_pairs: usize| {
        let Some((number, end)) = text.split_once("0é") else { return false };
        let is_nested = (0..=most_pairs).any(|pairs| end == "(".repeat(pairs) + &")".repeat(pairs));
        is_nested && !number.is_empty() && number.chars().all(|letter| "01".contains(letter))
    };
    for (recursion, most_pairs) in [("", 0), (" | \"(\" end \")\"", 9)] {
        let takes = recognizer(&Source::Grammar(format!("{rules}{recursion}")));
        for text in texts("01é()", 5).into_iter().chain(["10é(())".to_owned(), "10é(()".to_owned()]) {
            assert_eq!(takes(&text), is_sentence(&text, most_pairs), "{text:?} with {recursion:?}");
        }
    }
}

#[test]
fn a_bound_that_an_f64_cannot_hold_is_never_passed() {
    let low = (1_i128 << 53) + 1;
    let high = (1_i128 << 60) - 1;
    let takes = of_schema(json!({"type": "integer", "minimum": low as i64, "maximum": high as i64}));
    assert!(!takes(&(low - 1).to_string()) && !takes(&(high + 1).to_string()));
    assert!(takes(&(low + 100).to_string()) && takes(&(high - 10_000).to_string()));
    let takes = of_schema(json!({"type": "integer", "exclusiveMaximum": -(1_i64 << 60)}));
    assert!(!takes(&(-(1_i64 << 60)).to_string()) && takes(&(-(1_i64 << 61)).to_string()));

    let takes = of_schema(json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}));
    assert!(["0", "-1234567890123456789", "1234567890123456789"].into_iter().all(&takes));
    assert!(!takes(&(i128::from(i64::MIN) - 1).to_string()));
    let takes = of_schema(json!({"type": "number", "minimum": 0, "maximum": 1e308}));
    assert!(takes("12.5") && !takes("-1"));
}

#[test]
fn a_date_is_a_day_of_the_calendar() {
    let [date, moment] = ["date", "date-time"].map(|format| of_schema(json!({"type": "string", "format": format})));
    for year in [0, 4, 1900, 2000, 2023, 2024, 2100] {
        for (month, day) in (1..=12).flat_map(|month| [1, 19, 28, 29, 30, 31].map(|day| (month, day))) {
            let text = format!("{year:04}-{month:02}-{day:02}");
            let is_real = year > 0 && NaiveDate::from_ymd_opt(year, month, day).is_some();
            assert_eq!(
                [date(&format!("\"{text}\"")), moment(&format!("\"{text}T23:59:59Z\""))],
                [is_real; 2],
                "{text}"
            );
        }
    }
    assert!(!moment("\"2024-01-01T10:00:60Z\""));
    let takes = of_schema(json!({"type": "string", "format": "date", "pattern": "-29$"}));
    assert_eq!(["\"2024-02-29\"", "\"2023-02-29\"", "\"2024-02-28\""].map(takes), [true, false, false]);
}

#[test]
fn what_schema_libraries_write_is_enforced() {
    let variant = |tag: &str, fields: Value| {
        let mut properties = json!({"kind": {"const": tag, "default": tag}});
        properties.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap());
        json!({"type": "object", "properties": properties})
    };
    let union = json!({"oneOf": [{"$ref": "#/$defs/Größe[0]"}, {"$ref": "#/$defs/not"}], "discriminator": {"propertyName": "kind"}});
    let tree = json!({"type": "array", "items": union, "$defs": {
        "Größe[0]": variant("leaf", json!({})), "not": variant("not", json!({"of": union})), "unused": {"not": {}},
    }});
    let a = json!({"properties": {"a": {"type": "null"}}});
    let b = json!({"properties": {"b": {"type": "null"}}});
    let cases = [
        (tree, r#"[{"kind":"not","of":{"kind":"leaf"}}]"#, "[{}]"),
        (json!({"type": "string", "format": "path"}), "\"/a\"", "1"),
        (
            json!({"format": "uuid4"}),
            "\"00000000-0000-4000-8000-000000000000\"",
            "\"00000000-0000-1000-8000-000000000000\"",
        ),
        (json!({"type": "array", "uniqueItems": false}), "[1,1]", "{}"),
        (
            json!({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}),
            r#"{"a":null}"#,
            r#"{"a":1}"#,
        ),
        // An object has only the properties that it names, unless it allows others or merges several subschemas.
        (json!({"items": a}), r#"[{"a":null}]"#, r#"[{"a":null,"b":null}]"#),
        (
            json!({"properties": {"a": {"type": "null"}}, "additionalProperties": true}),
            r#"{"a":null,"b":1}"#,
            r#"{"a":1}"#,
        ),
        (json!({"properties": {"a": {"type": "null"}}, "required": ["b"]}), r#"{"a":null,"b":1}"#, r#"{"a":null}"#),
        (json!({"allOf": [a, b]}), r#"{"a":null,"b":null}"#, r#"{"a":null,"b":1}"#),
    ];
    for (schema, fitting, other) in cases {
        assert_eq!([fitting, other].map(of_schema(schema.clone())), [true, false], "{schema}");
    }
}
