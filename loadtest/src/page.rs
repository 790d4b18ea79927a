//! One self-contained HTML page for all the scenarios of a run.

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use crate::plots::plots;
use crate::report::Report;
use crate::round::{Round, Side};

#[derive(Default)]
pub struct Page(Vec<Value>);

impl Page {
    pub fn add(&mut self, report: &Report, sides: &[Side], rounds: &[Vec<Round>]) {
        let drawn = sides.iter().zip(rounds).filter_map(|(side, rounds)| {
            Some(json!({"title": format!("{} at {}, last round", side.name, side.client.url), "plots": plots(side, rounds.last()?)}))
        });
        let (title, cells, findings) = (report.title(), report.cells(), report.findings());
        self.0.push(json!({"title": title, "passed": report.passed, "cells": cells, "findings": findings, "sides": drawn.collect::<Value>()}));
    }

    pub fn render(&self) -> String {
        // The name's extension turns HTML escaping on.
        let page = Environment::new().render_named_str(
            "report.html",
            include_str!("report.html"),
            Serde(&json!({"reports": self.0})),
        );
        page.expect("the template fits its data")
    }
}
