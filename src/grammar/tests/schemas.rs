//! Tests the keywords of JSON Schema on chosen texts.

use chrono::NaiveDate;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::recognizer::Recognizer;
use crate::grammar::JsonSpacing;

fn compiled(schema: &Value) -> Recognizer {
    Recognizer::of_schema(schema, JsonSpacing::Bounded).unwrap_or_else(|cause| panic!("{schema}: {cause}"))
}

fn of_schema(schema: Value) -> impl Fn(&str) -> bool {
    let grammar = compiled(&schema);
    move |text| grammar.takes(text)
}

#[track_caller]
fn assert_takes(schema: Value, fitting: &[&str], others: &[&str]) {
    let takes = of_schema(schema);
    assert_eq!(fitting.iter().find(|text| !takes(text)), None, "is forbidden");
    assert_eq!(others.iter().find(|text| takes(text)), None, "is allowed");
}

fn set_of(items: Value) -> Value {
    json!({"type": "array", "items": items, "uniqueItems": true})
}

#[test]
fn a_set_has_any_order_and_no_repetition_in_any_spelling() {
    assert_takes(set_of(json!({"enum": ["A", "B", "C"]})), &[r#"["C", "A", "B"]"#, r#"["B"]"#], &[r#"["C","A", "C"]"#]);
    let dates = set_of(json!({"type": "string", "format": "date"}));
    assert_takes(dates, &[r#"["2024-01-31","2024-01-30"]"#], &[r#"["2024-01-31","2024-01-31"]"#]);
    let fitting = [r#"[{"a":1,"b":[2]},{"a":1,"b":[2,2]},{"a":1}]"#, "[1,1.5,10,true,\"1\"]"];
    let repeating = [
        r#"[{"a":1,"b":2},{"b": 2,"a":1}]"#,
        r#"["é/","\u00e9\/"]"#,
        r#"["😀","\ud83d\ude00"]"#,
        "[1,1.0]",
        "[10,1e1]",
        "[0,-0]",
        "[0.1,0.10000000000000000001]",
        "[[],[ ]]",
    ];
    assert_takes(set_of(json!({})), &fitting, &repeating);
    assert_takes(set_of(set_of(json!({}))), &["[[1,2],[2,1]]"], &["[[1,2],[1,2]]", "[[1,2],[3,3]]"]);
}

#[test]
fn only_the_array_with_unique_items_is_kept_distinct() {
    let list = json!({"type": "array"});
    let schema =
        json!({"properties": {"tags": set_of(json!({})), "old_tags": list, "inner": {"properties": {"tags": list}}}});
    assert_takes(schema, &[r#"{"tags":["[1,1]"],"old_tags":[1,1],"inner":{"tags":[1,1]}}"#], &[r#"{"tags":[1,1]}"#]);

    let variant =
        |kind: &str, tags: &Value| json!({"properties": {"kind": {"const": kind}, "tags": tags}, "required": ["kind"]});
    let union = json!({"anyOf": [variant("set", &set_of(json!({}))), variant("list", &list)]});
    assert_takes(union, &[r#"{"kind":"list","tags":[1,1]}"#], &[r#"{"kind":"set","tags":[1,1]}"#]);
}

#[test]
fn a_set_or_an_object_never_begins_a_member_that_it_cannot_finish() {
    let flags = json!({"type": "object", "properties": {"a": {"type": "boolean"}}});
    let schemas = [
        (set_of(json!({"enum": ["a", "ab", "b"]})), 16),
        (set_of(json!({"type": "integer", "minimum": 9, "maximum": 11})), 16),
        (set_of(json!({"type": "string", "pattern": "^é?a?$", "minLength": 1})), 16),
        (set_of(flags), 16),
        (set_of(json!({"enum": ["Программирование\n", "Математика\n\n\n\n", "😀😀😀😀"]})), 16),
        (
            json!({"type": "object", "properties": {"a": {"const": 1}}, "patternProperties": {"^a$": {}}, "additionalProperties": false}),
            2,
        ),
        (
            json!({"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"const": 1}, "minProperties": 2}),
            2,
        ),
    ];
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for (schema, values) in schemas {
        for spacing in [JsonSpacing::Bounded, JsonSpacing::Fixed] {
            let grammar = Recognizer::of_schema(&schema, spacing).unwrap();
            let mut found = std::collections::BTreeSet::new();
            for _ in 0..400 {
                let reply =
                    grammar.sample(&mut rng, "[]{}\",abtf019", 400).unwrap_or_else(|cause| panic!("{schema}: {cause}"));
                found.insert(serde_json::from_str::<Value>(&reply.unwrap()).unwrap().to_string());
            }
            // Three values make 16 sets, if their order counts.
            assert!((values * 3 / 4..=values).contains(&found.len()), "{schema}: {found:?}");
        }
    }
}

#[test]
fn a_long_ranking_stays_within_the_limit_on_work() {
    let labels =
        Vec::from_iter((0..120_u64).map(|index| format!("{:016x}", index.wrapping_mul(0x9e37_79b9_7f4a_7c15))));
    let grammar = compiled(&json!({"items": {"enum": labels}, "uniqueItems": true, "minItems": labels.len()}));
    assert!(grammar.takes(&Value::from_iter(labels.iter().rev().cloned()).to_string()));
}

#[test]
fn equal_objects_are_found_whatever_their_keys_do() {
    let pair = json!({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "boolean"}, "minProperties": 2, "type": "object"});
    let grammar = compiled(&json!({"type": "array", "items": pair, "uniqueItems": true, "minItems": 4}));
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..20 {
        let reply: Vec<Value> =
            serde_json::from_str(&grammar.sample(&mut rng, "[]{}\",abtf:", 999).unwrap().unwrap()).unwrap();
        assert!(reply.len() == 4 && (1..4).all(|index| !reply[..index].contains(&reply[index])), "{reply:?}");
    }
    assert_takes(set_of(json!({})), &[r#"[{"a":1},{"a":2}]"#], &[r#"[{"a":1},{"a":2,"a":1}]"#]);
}

#[test]
fn every_tag_can_be_chosen_under_many_conditions_wherever_it_stands() {
    let tags = Vec::from_iter((0..12).map(|index| format!("t{index}")));
    let rule = |tag: &String| json!({"if": {"properties": {"tag": {"const": tag}}}, "then": {"required": [tag]}});
    for tag_place in [0, tags.len()] {
        let mut properties = Map::from_iter(tags.iter().map(|tag| (tag.clone(), json!({"type": "integer"}))));
        properties.shift_insert(tag_place, "tag".to_owned(), json!({"enum": tags}));
        let rules = Vec::from_iter(tags.iter().map(rule));
        let grammar =
            compiled(&json!({"type": "object", "properties": properties, "required": ["tag"], "allOf": rules}));
        for (tag, other) in tags.iter().zip(tags.iter().cycle().skip(1)) {
            assert!(
                grammar.can_write(&json!({"tag": tag, tag: 1}))
                    && grammar.can_write(&json!({"tag": tag, tag: 1, other: 1}))
            );
            assert!(!grammar.can_write(&json!({"tag": tag, other: 1})));
        }
    }
}

#[test]
fn each_of_many_patterns_governs_its_own_keys() {
    let patterns = Map::from_iter((0..64).map(|index| (format!("^p{index}_[a-z]+$"), json!({"const": index}))));
    let schema = json!({"patternProperties": patterns, "additionalProperties": {"type": "null"}});
    assert_takes(
        schema,
        &[r#"{"p63_a":63,"p6_b":6,"p6_":null}"#],
        &[r#"{"p63_a":6}"#, r#"{"p6_a":null}"#, r#"{"p6_":6}"#],
    );
}

#[test]
fn a_character_may_be_escaped() {
    let spellings = [r#""café""#, r#""caf\u00e9""#, r#""caf\u00E9""#];
    for schema in [
        json!({"type": "string"}),
        json!({"maxLength": 4}),
        json!({"enum": ["café"]}),
        json!({"pattern": "^[a-zà-ÿ]+$"}),
    ] {
        assert_takes(schema, &spellings, &[r#""caf\ud800""#, r#""caf\é""#]);
    }
    assert_takes(json!({"maxLength": 2}), &[r#""\ud83d\ude00\/""#, r#""\u003c\n""#], &[r#""\ud83d\ude00ab""#]);
    assert_takes(json!({"not": {"const": "café"}}), &[r#""caf\u00e8""#], &[r#""caf\u00e9""#, r#""\u0063afé""#]);
    let dictionary = json!({"properties": {"é": {"type": "null"}}, "additionalProperties": true});
    assert_takes(dictionary, &[r#"{"\u00e9":null,"\u00e8":1}"#], &[r#"{"\u00e9":1}"#]);
}

#[test]
fn a_number_cannot_run_on() {
    let long = "1".repeat(41);
    assert_takes(json!({"type": "integer"}), &[&i128::MIN.to_string()], &[&long]);
    let fitting = ["0.00012345678901234567", "-1.2345678901234567e-308", "6.022E+23"];
    assert_takes(json!({"type": "number"}), &fitting, &[&long, &format!("0.{long}"), "1e1111", "1e999"]);
}

#[test]
fn a_bound_holds_for_every_form_of_a_number() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut number = || {
        let digits = f64::from(rng.random_range(-120..=120));
        format!("{digits}e{}", rng.random_range(-3..=1)).parse::<f64>().unwrap()
    };
    for (keyword, holds) in [
        ("minimum", f64::ge as fn(&f64, &f64) -> bool),
        ("maximum", f64::le),
        ("exclusiveMinimum", f64::gt),
        ("exclusiveMaximum", f64::lt),
    ] {
        for limit in Vec::from_iter((0..12).map(|_| number()).chain([0.0, 1.0])) {
            let takes = of_schema(json!({keyword: limit}));
            for value in
                (0..12).map(|_| number()).chain([limit, 0.0, limit + 1e-9, limit - 1e-9]).map(|value| value + 0.0)
            {
                for text in [format!("{value:.12}"), format!("{value:?}"), format!("{value:e}")]
                    .into_iter()
                    .filter(|text| !text.starts_with("0e"))
                {
                    assert_eq!(takes(&text), holds(&text.parse().unwrap(), &limit), "{text} under {keyword} {limit}");
                }
            }
        }
    }
    // This is below 1, but every parser reads it as 1.
    assert_takes(json!({"exclusiveMaximum": 1}), &["0.9999999999999999"], &["0.99999999999999999999"]);
}

#[test]
fn a_bound_that_an_f64_cannot_hold_is_exact() {
    let low = (1_i128 << 53) + 1;
    let high = (1_i128 << 60) - 1;
    let takes = of_schema(json!({"type": "integer", "minimum": low as i64, "maximum": high as i64}));
    assert_eq!([low - 1, low, high, high + 1].map(|number| takes(&number.to_string())), [false, true, true, false]);
    let takes = of_schema(json!({"type": "integer", "exclusiveMaximum": -high as i64}));
    assert_eq!([-high, -high - 1].map(|number| takes(&number.to_string())), [false, true]);

    let takes = of_schema(json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}));
    let edges = [i128::from(i64::MIN) - 1, i64::MIN.into(), u64::MAX.into(), i128::from(u64::MAX) + 1];
    assert_eq!(edges.map(|number| takes(&number.to_string())), [false, true, true, false]);
    assert_takes(json!({"type": "number", "minimum": 0, "maximum": 1e308}), &["12.5"], &["-1"]);
    assert_takes(json!({"const": low as i64}), &[&low.to_string()], &[&(low - 1).to_string()]);
}

#[test]
fn an_address_is_what_the_standard_library_parses() {
    let takes = of_schema(json!({"format": "ipv6"}));
    for (before, after, tail) in
        (0..9).flat_map(|before| (0..9).flat_map(move |after| ["1", "1.2.3.4"].map(|tail| (before, after, tail))))
    {
        for gap in [":", "::"] {
            let text =
                format!("{}{gap}{}", vec!["f"; before].join(":"), [vec!["0"; after], vec![tail]].concat().join(":"));
            assert_eq!(takes(&format!("\"{text}\"")), text.parse::<std::net::Ipv6Addr>().is_ok(), "{text}");
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_keyword_and_path() {
    let nested = |inner: Value| json!({"properties": {"a": inner}});
    let conditions = (0..24).map(|index| json!({"dependentRequired": {format!("a{index}"): [format!("b{index}")]}}));
    let names = Map::from_iter(
        ["a", "b"].iter().flat_map(|letter| (0..24).map(move |index| (format!("{letter}{index}"), json!({})))),
    );
    let cases = [
        (json!({"unevaluatedProperties": false}), "`unevaluatedProperties`"),
        (json!({"pattern": "(?<=a)b"}), "`pattern`"),
        (json!({"pattern": "^((?!ab)a|b)*c"}), "`pattern`"),
        (json!({"pattern": format!("{}(a$){{0}}{}", "(".repeat(8), "){16}".repeat(8))}), "`pattern`"),
        (json!({"pattern": r"\pL".repeat(20_000)}), "`pattern`"),
        (json!({"required": ["a".repeat(5000)]}), "`required`"),
        (json!({"const": 1e30}), "`const`"),
        (json!({"multipleOf": 0.123456789}), "`multipleOf`"),
        (json!({"not": {"multipleOf": 0.25}}), "`multipleOf`"),
        (json!({"anyOf": [set_of(json!({})), {"type": "array", "maxItems": 2}]}), "`uniqueItems`"),
        (json!({"type": "array", "not": set_of(json!({}))}), "`uniqueItems`"),
        (json!({"properties": names, "allOf": Vec::from_iter(conditions)}), "`allOf`"),
    ];
    for (schema, keyword) in cases {
        let cause = Recognizer::of_schema(&nested(schema), JsonSpacing::Bounded).err().unwrap_or_default();
        assert!(cause.starts_with("at #/properties/a") && cause.contains(keyword), "{keyword}: {cause}");
    }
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

/// With plain intersections, llguidance would take days over each of these.
#[test]
fn many_constraints_on_one_scalar_compile_or_are_refused() {
    let rates = [50, 75, 110, 134, 150, 200, 300, 600, 1200, 1800, 2400, 4800, 9600, 19200, 38400, 57600, 115_200];
    for kind in ["integer", "number"] {
        assert_takes(json!({"type": kind, "not": {"enum": rates}}), &["51", "1201", "-50"], &["50", "115200"]);
    }
    let look_aheads: String = ('a'..='z').chain('A'..='Z').map(|letter| format!("(?=.*{letter})")).collect();
    let schema = json!({"type": "string", "pattern": format!("^{look_aheads}.*$")});
    match Recognizer::of_schema(&schema, JsonSpacing::Bounded) {
        Ok(grammar) => assert!(!grammar.takes(r#""abc""#)),
        Err(cause) => assert!(cause.contains("`pattern`"), "{cause}"),
    }
}
