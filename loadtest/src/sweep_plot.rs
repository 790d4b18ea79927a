//! A drawing of the ratio between two servers against the number of streams.

use std::path::{Path, PathBuf};

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde::Deserialize;
use serde_json::{Value, json};

/// The size of the drawing area, which must match `sweep.svg`.
const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 260.0;

#[derive(Deserialize)]
struct Point {
    streams: f64,
    ratio: f64,
}

fn read(path: &Path) -> Result<Vec<Point>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let point = |(line, number)| {
        let point = serde_json::from_str(line).ok().filter(|point: &Point| point.streams >= 1.0 && point.ratio < 100.0);
        point.ok_or_else(|| format!("line {number} is no report with a ratio, as `run --peer URL --json` prints"))
    };
    let mut points: Vec<_> = lines.map(point).collect::<Result<_, _>>()?;
    points.sort_by(|a, b| a.streams.total_cmp(&b.streams));
    if points.is_empty() { Err("it holds no report".to_owned()) } else { Ok(points) }
}

pub fn svg(files: &[PathBuf]) -> Result<String, String> {
    let named = |path: &PathBuf| read(path).map_err(|cause| format!("{}: {cause}", path.display()));
    let lines: Vec<_> = files.iter().map(named).collect::<Result<_, _>>()?;
    let doublings = lines.iter().flatten().map(|point| point.streams.log2().ceil()).fold(1.0, f64::max);
    let halves = lines.iter().flatten().map(|point| (2.0 * point.ratio).ceil()).fold(3.0, f64::max);
    let x = |streams: f64| (streams.log2() / doublings * WIDTH).round();
    let y = |ratio: f64| ((1.0 - 2.0 * ratio / halves) * HEIGHT).round();
    let line = |(path, points): (&PathBuf, &Vec<Point>)| {
        let points: Value = points.iter().map(|point| json!([x(point.streams), y(point.ratio)])).collect();
        json!([path.file_stem().map(|stem| stem.to_string_lossy()), points])
    };
    let data = json!({
        "lines": files.iter().zip(&lines).map(line).collect::<Value>(),
        "x_ticks": (0..=doublings as i32).map(|power| json!([2_f64.powi(power) as u64, x(2_f64.powi(power))])).collect::<Value>(),
        "y_ticks": (0..=halves as u32).map(|half| f64::from(half) / 2.0).map(|ratio| json!([ratio, y(ratio)])).collect::<Value>(),
    });
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    Ok(environment.render_str(include_str!("sweep.svg"), Serde(&data)).expect("the template fits its data"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_lie_on_their_ticks_and_a_name_stays_text() {
        let path = std::env::temp_dir().join(format!("<b>{}.jsonl", std::process::id()));
        let files = std::slice::from_ref(&path);
        std::fs::write(&path, "\u{feff}{\"streams\":4,\"ratio\":1}\r\n\r\n{\"streams\":1,\"ratio\":2}").unwrap();
        let drawing = svg(files).unwrap();
        assert!(drawing.contains("0.0,0.0 480.0,130.0") && !drawing.contains("<b>"), "{drawing}");
        std::fs::write(&path, "{\"streams\":4,\"ratio\":null}").unwrap();
        assert!(svg(files).unwrap_err().contains("line 1 is no report with a ratio"));
        std::fs::remove_file(path).unwrap();
    }
}
