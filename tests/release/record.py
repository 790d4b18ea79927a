"""Records a release from its own binaries, into a folder that is named for its commit.

    target/clients-venv/bin/python -B tests/release/record.py COMMIT VERIROW VERIROW_LOADTEST

A new release first needs its hand-written files in COMMIT/stored: copy those of the last release, and add the new keys.
To pin more of an old release, add a case and record it again from that release's binaries.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import audit_records
import outputs
import recordings
from binaries import Build


def record(release: str, build: Build) -> None:
    stored = recordings.FOLDER / release / "stored"
    # What a release wrote stays as it was, since users' copies do.
    if not (stored / outputs.REPORT).exists():
        outputs.write(build, stored)
        with tempfile.TemporaryDirectory() as scratch:
            audit_records.write(build, stored, Path(scratch))
    for part, observe in recordings.PARTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(stored, Path(scratch, "stored"))
            recordings.save(release, part, observe(build, Path(scratch)))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    record(sys.argv[1], Build(Path(sys.argv[2]).absolute(), Path(sys.argv[3]).absolute()))
