"""Shows that huggingface_hub takes the mock for the Hub, so that tests against the mock mean something."""

from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from hub_harness import FILES, ID, WEIGHTS, Machine, machine, retrained
from hub_mock import DEADLINE_SECONDS, Repo, cut, download_of, etag, git_hash


@pytest.fixture
def box(tmp_path: Path) -> Iterator[Machine]:
    with machine(tmp_path) as made:
        yield made


def contents(folder: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_python_downloads_branches_commits_and_renamed_repositories(box: Machine) -> None:
    proposed = box.repo.push(retrained(1), "refs/pr/1")
    box.hub.renamed["acme/old"] = ID
    main, pull_request, pinned, renamed = box.python(
        f"hf.snapshot_download('{ID}')",
        f"hf.snapshot_download('{ID}', revision='refs/pr/1')",
        f"hf.hf_hub_download('{ID}', '{WEIGHTS}', revision='{proposed}')",
        "hf.snapshot_download('acme/old')",
    )
    assert contents(main) == contents(renamed) == FILES
    assert contents(pull_request) == FILES | retrained(1)
    assert Path(pinned) == Path(pull_request) / WEIGHTS
    assert (box.ref(), box.ref("refs/pr/1")) == (box.commit, proposed)
    assert all(box.blob(file).read_bytes() == content for file, content in FILES.items())


def test_python_names_the_errors(box: Machine) -> None:
    for name, gated in [("acme/private", False), ("acme/gated", True)]:
        box.hub.repos[name] = Repo(box.repo.commits, box.repo.refs, token="secret", gated=gated)
    wanted = {
        "hf.snapshot_download('acme/absent')": "RepositoryNotFoundError",
        "hf.snapshot_download('acme/private')": "RepositoryNotFoundError",
        "hf.hf_hub_download('acme/gated', 'config.json')": "GatedRepoError",
        f"hf.snapshot_download('{ID}', revision='absent')": "RevisionNotFoundError",
        f"hf.hf_hub_download('{ID}', 'absent.json')": "RemoteEntryNotFoundError",
        "len(hf.model_info('acme/gated').siblings)": len(FILES),
        "hf.model_info('acme/private', token='secret').sha": box.commit,
    }
    assert dict(zip(wanted, box.python(*wanted), strict=True)) == wanted
    assert (box.storage / ".no_exist" / box.commit / "absent.json").exists()


def test_python_resumes_a_cut_download_from_a_mirror(box: Machine) -> None:
    # Python writes only whole chunks of 10 MiB, so a smaller file would start again from nothing.
    content = bytes(range(251)) * 100_000
    box.repo.push({"large.bin": content})
    box.hub.mirror_status = 404
    box.hub.inject(cut, download_of("large.bin"), times=1)
    large, small = box.python(*(f"hf.hf_hub_download('{ID}', '{file}')" for file in ["large.bin", "config.json"]))
    assert Path(large).read_bytes() == content and Path(small).read_bytes() == FILES["config.json"]
    assert ["Range" in request.headers for request in box.hub.downloads("large.bin")] == [False, True]


def test_small_files_have_the_hash_that_git_gives() -> None:
    assert git_hash(b"") == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
    assert git_hash(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"


def test_conditions_and_ranges(box: Machine) -> None:
    content = FILES["config.json"]
    with closing(HTTPConnection(box.hub.url.removeprefix("http://"), timeout=DEADLINE_SECONDS)) as link:
        for headers, status, body in [
            ({"If-None-Match": f'"{etag("config.json", content)}"'}, 304, b""),
            ({"If-None-Match": '"other"'}, 200, content),
            ({"Range": "bytes=10-"}, 206, content[10:]),
            ({"Range": "bytes=0-0"}, 206, content[:1]),
            ({"Range": f"bytes={len(content)}-"}, 416, b""),
        ]:
            link.request("GET", f"/api/resolve-cache/models/{ID}/{box.commit}/config.json", headers=headers)
            reply = link.getresponse()
            assert (reply.status, reply.read()) == (status, body), headers
