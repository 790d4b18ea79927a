"""A build keeps all that was recorded from each release."""

import shutil
from pathlib import Path

import corrections
import model_cases
import observe_models
import outputs
import pytest
import recordings
from binaries import Build
from checkpoints import Variants
from comparison import Observation, differences

BUILD = Build.from_environment()
SHOWN = 60

pytestmark = pytest.mark.parametrize("release", recordings.releases())


def assert_kept(recorded: Observation, observed: Observation) -> None:
    if found := list(differences(recorded, observed)):
        pytest.fail("\n".join([f"{len(found)} differences from the release:", *found[:SHOWN]]), pytrace=False)


@pytest.mark.parametrize("part", recordings.PARTS)
def test_a_part_is_kept(release: str, part: str, tmp_path: Path) -> None:
    shutil.copytree(recordings.FOLDER / release / "stored", tmp_path / "stored")
    corrected = corrections.of(release).names() if part == "models" else set()
    recorded = {name: seen for name, seen in recordings.load(release, part).items() if name not in corrected}
    assert_kept(recorded, recordings.PARTS[part](BUILD, tmp_path))


def test_a_corrected_folder_never_has_other_results_under_its_old_fingerprint(release: str, tmp_path: Path) -> None:
    recorded, corrected, variants = recordings.load(release, "models"), corrections.of(release), Variants(tmp_path)
    served, refused = model_cases.served(variants), model_cases.refused(variants)
    for name in corrected.unused_weights:
        assert BUILD.refusal(*served[name], naming="--allow-unused-weights")["names --allow-unused-weights"]
        assert_kept(recorded[name], observe_models.probe(BUILD, *served[name], "--allow-unused-weights"))
    for name in corrected.other_results:
        fingerprint = observe_models.probe(BUILD, *served[name])["fingerprint"]
        assert fingerprint.startswith("verirow-") and fingerprint != recorded[name]["fingerprint"], name
    for name in corrected.now_served:
        _, *case = refused[name.removeprefix("refused: ")]
        assert observe_models.probe(BUILD, *case)["fingerprint"].startswith("verirow-")


def test_the_same_files_are_written_from_the_stored_ones(release: str, tmp_path: Path) -> None:
    stored = recordings.FOLDER / release / "stored"
    for name in outputs.HAND_WRITTEN:
        shutil.copy(stored / name, tmp_path)
    outputs.write(BUILD, tmp_path)
    assert_kept(outputs.read(stored), outputs.read(tmp_path))
