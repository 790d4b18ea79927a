"""A build keeps all that was recorded from each release."""

import shutil
from pathlib import Path

import audit_records
import outputs
import pytest
import recordings
from binaries import Build
from comparison import Observation, differences

BUILD = Build.from_environment()
SHOWN = 60

# CHANGELOG.md has the upgrade step for each of these.
FLAGS_WITH_A_NEW_DEFAULT = ["--tenant-memory-mib", "--max-logprob-cells"]
MODELS_WITH_NEW_BITS = [
    "gpt_oss-mxfp4",
    "gpt_oss-mxfp4 with an adapter",
    "phi3",
    "phi3 with an adapter",
    "phi3 --precision fast",
    "phi3 --quantization q8_0",
]


def assert_kept(recorded: Observation, observed: Observation) -> None:
    if found := list(differences(recorded, observed)):
        pytest.fail("\n".join([f"{len(found)} differences from the release:", *found[:SHOWN]]), pytrace=False)


@pytest.mark.parametrize(("release", "part"), recordings.recorded_parts())
def test_a_part_is_kept(release: str, part: str, tmp_path: Path) -> None:
    shutil.copytree(recordings.FOLDER / release / "stored", tmp_path / "stored")
    recorded = recordings.load(release, part)
    observed = recordings.PARTS[part](BUILD, tmp_path)
    if part == "flags":
        for command in ("verirow serve", "verirow audit"):
            for flag in FLAGS_WITH_A_NEW_DEFAULT:
                recorded[command].get(flag, {}).pop("default", None)
    if part == "models":
        for name in MODELS_WITH_NEW_BITS:
            assert observed[name]["fingerprint"] != recorded.pop(name)["fingerprint"], name
    assert_kept(recorded, observed)


@pytest.mark.parametrize("release", recordings.releases())
def test_the_same_files_are_written_from_the_stored_ones(release: str, tmp_path: Path) -> None:
    stored = recordings.FOLDER / release / "stored"
    for name in outputs.HAND_WRITTEN:
        shutil.copy(stored / name, tmp_path)
    outputs.write(BUILD, tmp_path)
    assert_kept(outputs.read(stored), outputs.read(tmp_path))


@pytest.mark.parametrize("records", sorted(recordings.FOLDER.glob(f"*/stored/{audit_records.FILE}")))
def test_the_audit_records_hold(records: Path, tmp_path: Path) -> None:
    audit = audit_records.audit(BUILD, records, tmp_path)
    assert audit.returncode == 0, audit.stdout + audit.stderr
