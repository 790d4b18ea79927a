"""`verirow compare` on two real models, against transformers."""

import json
import subprocess
from pathlib import Path

from conftest import BINARY, FIXTURES


def test_kl_equals_that_of_transformers(tmp_path: Path) -> None:
    wanted = json.loads((FIXTURES / "kl.json").read_text("utf-8"))
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(json.dumps(line) + "\n" for line in wanted["corpus"]))
    models = ["--reference", wanted["reference"], "--candidate", wanted["candidate"]]
    subprocess.run([BINARY, "compare", corpus, *models, "--output", tmp_path], check=True)
    records = [json.loads(line) for line in (tmp_path / "tokens.jsonl").read_bytes().splitlines()]
    worst = max(abs(record["kl"] - kl) for record, kl in zip(records, wanted["kl"], strict=True))
    print(f"KL differs by at most {worst:.1e}")
    assert worst < 2e-4 and max(wanted["kl"]) > 1
    assert [record["top1_agrees"] for record in records] == wanted["top1_agrees"]
