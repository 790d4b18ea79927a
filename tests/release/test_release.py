"""A build keeps all that was recorded from each release."""

import shutil
from pathlib import Path

import outputs
import pytest
import recordings
from binaries import Build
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
    assert_kept(recordings.load(release, part), recordings.PARTS[part](BUILD, tmp_path))


def test_the_same_files_are_written_from_the_stored_ones(release: str, tmp_path: Path) -> None:
    stored = recordings.FOLDER / release / "stored"
    for name in outputs.HAND_WRITTEN:
        shutil.copy(stored / name, tmp_path)
    outputs.write(BUILD, tmp_path)
    assert_kept(outputs.read(stored), outputs.read(tmp_path))
