"""The tiny checkpoint on which the evaluation back ends are compared with transformers."""

import json
import shutil
from pathlib import Path
from typing import Any

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "families" / "llama3"
VISION_FIXTURE = FIXTURE.parents[1] / "vision" / "qwen3_5"
IMAGES = FIXTURE.parents[1] / "images"


def copy_model(folder: Path, **changes: dict[str, Any]) -> Path:
    """Copies the fixture. Each keyword names one of its JSON files, and gives the fields to replace there."""
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    # The fixture spells its EOS token in a form that transformers doesn't read.
    for name, fields in {"tokenizer_config": {"eos_token": "</s>"}, **changes}.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | fields))
    return folder
