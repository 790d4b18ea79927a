"""Which commit the server takes from the Hub, who sees its token, and the cache that it shares with Python."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest
import safetensors
from conftest import FIXTURES
from hub_harness import FILES, ID, OFFLINE, WEIGHTS, Machine, local_logprobs, machine, retrained
from hub_mock import Repo, error_page

NOT_CACHED = "not in the Hugging Face cache, and HF_HUB_OFFLINE is set"
GGUF = {"tiny.gguf": (FIXTURES.parent / "release/gguf/qwen3.gguf").read_bytes()}


@pytest.fixture
def box(tmp_path: Path) -> Iterator[Machine]:
    with machine(tmp_path) as made:
        yield made


def shards() -> dict[str, bytes]:
    """The tiny model's weights as two files and their index."""
    tensors = sorted(safetensors.deserialize(FILES[WEIGHTS]))
    files, places = {}, {}
    for number in (0, 1):
        file, header, data = f"model-{number}.safetensors", {}, b""
        for name, tensor in tensors[number::2]:
            start, data = len(data), data + tensor["data"]
            header[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": [start, len(data)]}
            places[name] = file
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        files[file] = len(text).to_bytes(8, "little") + text + data
    return files | {"model.safetensors.index.json": json.dumps({"metadata": {}, "weight_map": places}).encode()}


def test_a_model_is_downloaded_once_and_its_commit_is_logged(box: Machine) -> None:
    box.commit = box.repo.push({"README.md": b"A model.", "training_args.bin": b"unused"})
    assert box.serve() == local_logprobs()
    assert box.commit in box.log
    assert sorted(request.file for request in box.hub.downloads()) == sorted(FILES)
    assert box.ref() == box.commit
    for file, content in FILES.items():
        assert (box.storage / "snapshots" / box.commit / file).resolve() == box.blob(file).resolve()
        assert box.blob(file).read_bytes() == content
    box.hub.reset()
    assert box.serve() == local_logprobs()
    assert box.commit in box.log
    assert box.hub.log and not box.hub.downloads()


def test_offline_mode_asks_nothing(box: Machine) -> None:
    assert NOT_CACHED in box.refusal(**OFFLINE)
    assert not box.hub.log
    box.serve()
    box.repo.push(retrained(1))
    box.hub.reset()
    assert box.serve(**OFFLINE) == local_logprobs()
    assert not box.hub.log
    assert box.commit in box.log


@pytest.mark.parametrize("mirror_status", [None, 404, 405])
def test_a_push_of_weights_alone_is_served_at_the_next_start(box: Machine, mirror_status: int | None) -> None:
    box.hub.mirror_status = mirror_status
    assert box.serve() == local_logprobs()
    pushed = box.repo.push(retrained(1))
    box.hub.reset()
    assert box.serve() == local_logprobs(retrained(1)) != local_logprobs()
    assert pushed in box.log and box.ref() == pushed
    assert [request.file for request in box.hub.downloads()] == [WEIGHTS]


@pytest.mark.parametrize("mirror_status", [None, 404])
def test_shards_replace_a_single_file(box: Machine, mirror_status: int | None) -> None:
    box.hub.mirror_status = mirror_status
    box.repo.push(retrained(1))
    box.serve()
    pushed = box.repo.push(shards() | {WEIGHTS: None})
    assert box.serve() == box.serve(**OFFLINE) == local_logprobs()
    assert (box.storage / "snapshots" / pushed / "model-1.safetensors").exists()


@pytest.mark.parametrize("mirror_status", [None, 404])
def test_a_push_during_a_start_is_not_mixed_in(box: Machine, mirror_status: int | None) -> None:
    box.hub.mirror_status = mirror_status
    pushes = []
    box.hub.inject(lambda answer: pushes.append(box.repo.push(retrained(1))) or answer, lambda r: r.is_download, 1)
    assert box.serve() == local_logprobs()
    assert pushes and box.ref() == box.commit


def test_a_renamed_repository_is_followed(box: Machine) -> None:
    box.repo.token = "secret"
    box.hub.renamed["acme/old"] = ID
    assert box.serve("acme/old", HF_TOKEN="secret") == local_logprobs()


@pytest.mark.parametrize("revision", ["next", "v1.0", "refs/pr/1", "a commit"])
def test_a_revision_is_chosen_in_either_form(box: Machine, revision: str) -> None:
    commit, wanted = box.repo.push(retrained(1), revision), local_logprobs(retrained(1))
    revision = commit if revision == "a commit" else revision
    assert box.serve(ID, "--revision", revision) == wanted
    assert commit in box.log
    assert box.serve(f"{ID}@{revision}") == wanted
    assert box.serve(f"{ID}@{revision}", "--revision", revision, **OFFLINE) == wanted
    assert revision == commit or box.ref(revision) == commit
    assert NOT_CACHED in box.refusal(**OFFLINE)


def test_a_cached_commit_needs_no_hub(box: Machine) -> None:
    box.serve(f"{ID}@{box.commit}")
    box.hub.reset()
    box.hub.inject(error_page(503, {"Retry-After": "0"}))
    assert box.serve(f"{ID}@{box.commit}") == local_logprobs()
    assert not [request.target for request in box.hub.log if request.file]


def test_wrong_revisions_are_refused_by_name(box: Machine) -> None:
    box.repo.push(retrained(1), "next")
    assert "--revision" in box.refusal(f"{ID}@next", "--revision", "main")
    assert "--revision" in box.refusal(str(box.write_folder(FILES)), "--revision", "main")
    assert not box.hub.log
    # The cached main branch must not stand in for another.
    box.serve()
    for box.hub.mirror_status in (None, 404):
        for revision in ("absent", "0" * 40):
            assert revision in box.refusal(ID, "--revision", revision)


def test_a_local_folder_may_have_an_at_sign(box: Machine) -> None:
    folder = box.write_folder(FILES).rename(box.home / "tiny@next")
    assert box.serve(str(folder)) == local_logprobs()
    assert not box.hub.log


def test_a_draft_model_has_its_own_revision(box: Machine) -> None:
    box.repo.push(retrained(1), "next")
    drafts = box.hub.repos["acme/draft"] = Repo()
    main, small = drafts.push(FILES), drafts.push(retrained(2), "small")
    for draft, commit in [("acme/draft@small", small), ("acme/draft", main)]:
        assert box.serve(ID, "--revision", "next", "--draft-model", draft) == local_logprobs(retrained(1))
        assert commit in box.log
        assert (box.cache / "models--acme--draft/snapshots" / commit / WEIGHTS).exists()


def test_a_drafter_that_has_only_a_pickle_is_downloaded_and_then_works_offline(box: Machine) -> None:
    drafts = box.hub.repos["acme/draft"] = Repo()
    commit = drafts.push({path.name: path.read_bytes() for path in (FIXTURES / "drafters/eagle3-flat").iterdir()})
    assert box.serve(ID, "--draft-model", "acme/draft") == local_logprobs()
    assert (box.cache / "models--acme--draft/snapshots" / commit / "pytorch_model.bin").exists()
    assert box.serve(ID, "--draft-model", "acme/draft", **OFFLINE) == local_logprobs()


def test_one_gguf_file_is_taken_from_a_repository(box: Machine) -> None:
    box.repo.push({"tiny.gguf": b"GGUF\x01\0\0\0"})
    assert f"{ID}/tiny.gguf: GGUF version 1 is not supported" in box.refusal(f"{ID}/tiny.gguf")
    assert "not found on the Hub" in box.refusal(f"{ID}/absent.gguf")
    commit, wanted = box.repo.push(GGUF, "next"), local_logprobs(GGUF, "tiny.gguf")
    assert box.serve(f"{ID}/tiny.gguf@next") == wanted
    assert commit in box.log
    assert box.serve(f"{ID}/tiny.gguf", "--revision", "next", **OFFLINE) == wanted
    assert {request.file for request in box.hub.downloads()} == {"tiny.gguf"}


def test_a_gguf_file_is_taken_from_a_subfolder(box: Machine) -> None:
    box.repo.push({"F32/tiny.gguf": GGUF["tiny.gguf"]})
    name = f"{ID}/F32/tiny.gguf"
    assert box.serve(name) == box.serve(name, **OFFLINE) == local_logprobs(GGUF, "tiny.gguf")


@pytest.mark.parametrize("gated", [False, True], ids=["private", "gated"])
def test_a_closed_repository_asks_for_a_token(box: Machine, gated: bool) -> None:
    box.repo.token, box.repo.gated = "secret", gated
    assert "set HF_TOKEN" in box.refusal()
    message = box.refusal(HF_TOKEN="hf_mistaken")
    assert "set HF_TOKEN" in message and "hf_mistaken" not in message
    assert "set HF_TOKEN" in box.refusal("acme/absent")
    assert box.serve(HF_TOKEN="secret") == box.serve(HF_TOKEN="", **OFFLINE) == local_logprobs()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_endpoint_alone(box: Machine, source: str) -> None:
    token = box.repo.token = "hf_secret"
    box.hf_home.mkdir()
    (box.hf_home / "token").write_text(f"{token}\n" if source == "file" else "hf_stale")
    env = {"HF_TOKEN": token} if source == "variable" else {}
    assert box.serve(VERIROW_LOG="trace", **env) == local_logprobs()
    assert token not in box.log
    at_cdn = [request for request in box.hub.log if request.route == "cdn"]
    assert at_cdn and not any(token in f"{request.target} {request.headers}" for request in at_cdn)


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ([], ".cache/huggingface/hub"),
        (["XDG_CACHE_HOME"], "XDG_CACHE_HOME/huggingface/hub"),
        (["XDG_CACHE_HOME", "HF_HOME"], "HF_HOME/hub"),
        (["HF_HOME", "HF_HUB_CACHE"], "HF_HUB_CACHE"),
    ],
)
def test_the_cache_is_where_python_keeps_it(box: Machine, variables: list[str], cache: str) -> None:
    box.env = {"HOME": str(box.home)} | {name: str(box.home / name) for name in variables}
    box.serve()
    assert list(box.home.rglob(WEIGHTS)) == [box.home / cache / box.storage.name / "snapshots" / box.commit / WEIGHTS]


def test_python_uses_what_the_server_downloaded(box: Machine) -> None:
    box.serve()
    box.hub.reset()
    snapshot = str((box.storage / "snapshots" / box.commit).resolve())
    assert box.python(
        f"hf.snapshot_download('{ID}', local_files_only=True)",
        "hf.scan_cache_dir().warnings",
        "[(repo.repo_id, repo.nb_files, list(repo.refs)) for repo in hf.scan_cache_dir().repos]",
        f"hf.snapshot_download('{ID}')",
    ) == [snapshot, [], [[ID, len(FILES), ["main"]]], snapshot]
    assert not box.hub.downloads()


def test_the_server_uses_what_python_downloaded(box: Machine) -> None:
    box.python(f"hf.snapshot_download('{ID}')")
    box.hub.reset()
    assert box.serve(**OFFLINE) == box.serve() == local_logprobs()
    assert not box.hub.downloads()


def test_a_snapshot_that_python_took_in_part_is_completed(box: Machine) -> None:
    box.python(f"hf.snapshot_download('{ID}', allow_patterns=['config.json', 'tokenizer.json', '{WEIGHTS}'])")
    box.hub.reset()
    # Without the settings files, the model would serve with other defaults and end ids.
    refusal = box.refusal(**OFFLINE)
    assert "_config.json" in refusal and NOT_CACHED in refusal
    assert box.serve(f"{ID}@{box.commit}") == local_logprobs()
    fetched = {request.file for request in box.hub.downloads()}
    assert fetched == FILES.keys() - {"config.json", "tokenizer.json", WEIGHTS}
