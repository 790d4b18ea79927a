//! One self-contained HTML page for all the scenarios of a run.

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use crate::plots::plots;
use crate::report::Report;
use crate::round::{Round, Side};

pub struct Page {
    reports: Vec<Value>,
    /// The scenarios of the whole run, in order.
    pub planned: Vec<String>,
    /// The reason why the run ended early. It stays `None` if the process is killed.
    pub error: Option<String>,
}

impl Page {
    pub fn new(planned: Vec<String>) -> Self {
        Self { reports: Vec::new(), planned, error: None }
    }

    pub fn not_run(&self) -> &[String] {
        &self.planned[self.reports.len()..]
    }

    pub fn add(&mut self, report: &Report, sides: &[Side], rounds: &[Vec<Round>]) {
        let drawn = sides.iter().zip(rounds).filter_map(|(side, rounds)| {
            Some(json!({"title": format!("{} at {}, last round", side.name, side.client.shown_url()), "plots": plots(side, rounds.last()?)}))
        });
        let title = report.title();
        let cells = report.cells();
        let findings = report.findings();
        self.reports.push(json!({"title": title, "passed": report.passed, "cells": cells, "findings": findings, "sides": drawn.collect::<Value>()}));
    }

    pub fn render(&self) -> String {
        // The name's extension turns HTML escaping on.
        let page = Environment::new().render_named_str(
            "report.html",
            include_str!("report.html"),
            Serde(&json!({"reports": self.reports, "not_run": self.not_run(), "error": self.error})),
        );
        page.expect("the template fits its data")
    }
}
