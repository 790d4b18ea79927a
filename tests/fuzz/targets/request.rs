//! Request bodies, through validation, the chat template and the tokenizer.
#![no_main]
#![allow(dead_code)]

#[path = "../../server/support/tiny_model.rs"]
mod tiny_model;
#[path = "../../server/support/tiny_tokenizer.rs"]
mod tiny_tokenizer;

use std::sync::LazyLock;

type Parser = Box<dyn Fn(&[u8]) + Send + Sync>;

static PARSE: LazyLock<Parser> =
    LazyLock::new(|| Box::new(verirow::fuzzing::request_parser(tiny_model::TinyModel::random().save().path())));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSE(bytes));
