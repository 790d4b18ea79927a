//! Tests `verirow compare`.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

const LONG: &str = "abcabc, bacab é cabbac abcabc, bacab cabbac abcabc, bacab cabbac";
const MARKUP: &str = "<script>\"&";

struct Run {
    folder: TempDir,
}

impl Run {
    fn command(
        file: &str,
        content: &[u8],
        reference: &TempDir,
        candidate: impl AsRef<OsStr>,
        flags: &str,
    ) -> (Self, Command) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(file), content).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_verirow"));
        command.current_dir(folder.path()).args(["compare", file, "--reference"]).arg(reference.path());
        command.arg("--candidate").arg(candidate).args(flags.split_whitespace()).stdout(std::process::Stdio::piped());
        (Self { folder }, command)
    }

    fn new(file: &str, content: &str, reference: &TempDir, candidate: impl AsRef<OsStr>, flags: &str) -> Self {
        let (run, mut command) = Self::command(file, content.as_bytes(), reference, candidate, flags);
        let output = output_of(&mut command);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        run
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join("comparison").join(name)).unwrap()
    }

    fn summary(&self) -> Value {
        serde_json::from_str(&self.read("summary.json")).unwrap()
    }

    fn column(&self, name: &str) -> Vec<f64> {
        let value = |line| serde_json::from_str::<Value>(line).unwrap()[name].as_f64().unwrap();
        self.read("tokens.jsonl").lines().map(value).collect()
    }
}

fn two_models() -> [TinyModel; 2] {
    let mut tuned = TinyModel::random();
    tuned.tensors.get_mut("model.layers.0.mlp.up_proj.weight").unwrap()[..20].iter_mut().for_each(|row| row.reverse());
    [TinyModel::random(), tuned]
}

/// Returns the rows of logprobs that predict each token of [`LONG`] but the first.
fn predictions(model: &TinyModel) -> Vec<Vec<f64>> {
    model.logits(&byte_ids(LONG)[..LONG.len() - 1]).iter().map(|row| log_softmax(&row[..VOCABULARY])).collect()
}

#[test]
fn kl_and_the_summary_match_an_f64_reference() {
    let models = two_models();
    let [reference, candidate] = models.each_ref().map(TinyModel::save);
    let run = Run::new("texts.txt", LONG, &reference, candidate.path(), "");
    let tokens = byte_ids(LONG);
    let [p, q] = models.each_ref().map(predictions);
    let kl_of = |p: &[Vec<f64>], q: &[Vec<f64>]| -> Vec<f64> {
        p.iter().zip(q).map(|(p, q)| p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum()).collect()
    };
    let distance = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    let (mut kl, served) = (kl_of(&p, &q), run.column("kl"));
    assert!(served.len() == kl.len() && distance(&served, &kl) < 1e-4);
    assert!(distance(&served, &kl_of(&q, &p)) > 0.01, "the direction shows");
    let own =
        |rows: &[Vec<f64>]| rows.iter().zip(&tokens[1..]).map(|(row, &token)| row[token as usize]).collect::<Vec<_>>();
    let differences: Vec<f64> = own(&q).iter().zip(own(&p)).map(|(q, p)| q - p).collect();
    assert!(distance(&run.column("logprob_difference"), &differences) < 1e-4);
    let ranked = |row: &Vec<f64>| {
        let mut ids: Vec<usize> = (0..VOCABULARY).collect();
        ids.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        (ids[0], row[ids[0]] - row[ids[1]])
    };
    assert!(distance(&run.column("margin"), &p.iter().map(|row| ranked(row).1).collect::<Vec<_>>()) < 1e-4);

    let summary = run.summary();
    let count = kl.len() as f64;
    let flips = p.iter().zip(&q).filter(|(p, q)| ranked(p).0 != ranked(q).0).count() as u64;
    assert!(
        flips > 0
            && list(&summary["flips_by_margin"]).iter().map(|band| band["flips"].as_u64().unwrap()).sum::<u64>()
                == flips
    );
    kl.sort_by(f64::total_cmp);
    let wanted = [
        ("/kl/mean", kl.iter().sum::<f64>() / count, 1e-4),
        ("/kl/p90", kl[(0.9 * count).ceil() as usize - 1], 0.01),
        ("/top1_agreement", 1.0 - flips as f64 / count, 1e-9),
        ("/candidate_perplexity", (-own(&q).iter().sum::<f64>() / count).exp(), 1e-4),
    ];
    for (pointer, value, tolerance) in wanted {
        assert!((summary.pointer(pointer).unwrap().as_f64().unwrap() / value - 1.0).abs() < tolerance, "{pointer}");
    }
}

#[test]
fn a_model_against_itself_is_exactly_zero_and_text_stays_text() {
    let folder = TinyModel::random().save();
    let clean =
        format!("{{\"text\": {LONG:?}}}\n{{\"messages\": [{{\"role\": \"user\", \"content\": {MARKUP:?}}}]}}\n");
    let run = Run::new("texts.jsonl", &clean, &folder, folder.path(), "--window 20");
    assert!(run.column("kl").iter().chain(&run.column("logprob_difference")).all(|&value| value == 0.0));
    let positions = (1..LONG.len()).chain(1..MARKUP.len() + 7).map(|position| position as f64);
    assert!(positions.eq(run.column("position")));
    let page = run.read("report.html");
    assert!(
        page.contains(">&lt;</span>") && page.contains(">é</span>") && !page.contains("><<") && !page.contains("\"\"")
    );

    let saved = format!("\u{feff}\r\n{}  \r\n", clean.replace('\n', "\r\n\r\n"));
    let again = Run::new("texts.txt", &saved, &folder, folder.path(), "--window 20");
    assert_eq!((again.summary(), again.column("token_id")), (run.summary(), run.column("token_id")));
    assert_eq!(again.column("line").last(), Some(&4.0));
}

#[test]
fn a_server_as_the_candidate_gives_a_lower_bound_and_says_so() {
    let models = two_models();
    let [reference, candidate] = models.each_ref().map(TinyModel::save);
    let exact = Run::new("texts.txt", LONG, &reference, candidate.path(), "");
    let server = Server::start(candidate.path(), "");
    let url = format!("http://user:hunter2@{}/v1", server.address);
    let bound = |top_k| Run::new("texts.txt", LONG, &reference, &url, top_k);
    let tight = bound("");
    let loose = bound("--top-k 1");
    assert_eq!(
        (&exact.summary()["kl_kind"], &tight.summary()["kl_kind"]),
        (&"exact".into(), &"top_k_lower_bound".into())
    );
    assert!(tight.read("report.html").contains("lower bound"));
    assert!(!tight.read("report.html").contains("hunter2") && !tight.read("summary.json").contains("hunter2"));
    for name in ["candidate_logprob", "candidate_top1"] {
        assert_eq!(tight.column(name), exact.column(name));
    }
    let [loose, tight, exact] = [loose, tight, exact].map(|run| run.column("kl"));
    assert!((0..exact.len()).all(|index| loose[index] <= tight[index] + 1e-6 && tight[index] <= exact[index] + 1e-6));
    let tokens = byte_ids(LONG);
    let [p, q] = models.each_ref().map(predictions);
    for (index, (p, q)) in p.iter().zip(&q).enumerate() {
        let listed =
            |&id: &usize| id == tokens[index + 1] as usize || q.iter().filter(|&&other| other > q[id]).count() < 20;
        let (named, rest): (Vec<usize>, _) = (0..VOCABULARY).partition(listed);
        let [p_rest, q_rest] = [p, q].map(|row| rest.iter().map(|&id| row[id].exp()).sum::<f64>());
        let wanted =
            named.iter().map(|&id| p[id].exp() * (p[id] - q[id])).sum::<f64>() + p_rest * (p_rest / q_rest).ln();
        assert!((tight[index] - wanted).abs() < 1e-4, "{} for {wanted}", tight[index]);
    }
}

#[test]
fn bad_lines_and_other_tokenizers_are_refused() {
    let folder = TinyModel::random().save();
    let refused =
        |file, content: &[u8], candidate: &OsStr| refusal(Run::command(file, content, &folder, candidate, "").1);
    let same = folder.path().as_os_str();
    assert!(
        refused("a.jsonl", b"{\"text\": \"ab\"}\n\n{\"text\": ab}\n", same)
            .contains("a.jsonl: line 3: it is not one JSON value")
    );
    assert!(refused("a.jsonl", b"{\"body\": \"ab\"}\n", same).contains("line 1: it needs a string `text`"));
    assert!(refused("a.txt", b"ab\ncaf\xe9\n", same).contains("line 2: it is not UTF-8"));
    assert!(refused("a.jsonl", b"{\"prompt\": \"ab\", \"completion\": \"c\"}\n", same).contains("`completion`"));
    assert!(refused("a.txt", b"\r\n", same).contains("it has no text"));

    let other = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/families/llama3");
    let server = Server::start(other, "");
    for candidate in [other.to_owned(), format!("http://{}", server.address)] {
        assert!(refused("a.txt", b"abc", candidate.as_ref()).contains("different tokenizers"));
    }
}
