"""Requests made up from the OpenAPI document get no 5xx, and no reply outside it."""

import shutil
import subprocess
import sys
from pathlib import Path

from conftest import FIXTURES, serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_replies_fit_the_document(tmp_path: Path) -> None:
    folder = shutil.copytree(FIXTURES / "families" / "qwen3", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}a", "utf-8")
    with serving(str(folder), "--max-model-len", "24", "--served-model-name", "") as url:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--checks", CHECKS]
        options = ["--phases", "examples,fuzzing", "--max-examples", "25", "--generation-deterministic"]
        options += ["--suppress-health-check", "all", "--request-timeout", "120"]
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Tested: 33" in done.stdout, done.stdout
