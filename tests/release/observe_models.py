"""Each way to store and configure a model: its fingerprint and its bits."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import model_cases
from binaries import Build, Exited
from checkpoints import Variants
from comparison import Observation

from server import CHAT, COMPLETIONS

# It is longer than every sliding window in the cases, and than two pages.
PROMPT = "the cat sat on the mat, and a rat ate that hat at 12:45"
AWKWARD_TEXT = " It'S the 12345 cat\n\n  at e\u0301 \U0001f642<|eot|> a"


def probe(build: Build, model: Path, *flags: str) -> Observation:
    try:
        with build.serve(model, *flags) as server:
            options = {"seed": 1, "max_tokens": 4, "return_token_ids": True}
            reply = server.ask(COMPLETIONS, prompt=PROMPT, echo=True, logprobs=1, ignore_eos=True, **options)
            # Processed logprobs show the model's sampling defaults.
            options |= {"logprobs": True, "logprobs_mode": "processed"}
            chat = server.post(CHAT, {"messages": [{"role": "user", "content": "a cat"}], **options})
            ending = server.ask(COMPLETIONS, prompt="a", allowed_token_ids=[3], max_tokens=2)["choices"][0]
            tokenized = server.ask("/tokenize", prompt=AWKWARD_TEXT)
            text = server.ask("/detokenize", tokens=tokenized["tokens"])["prompt"]
    except Exited as exited:
        return {"refusal": str(exited)}
    scores = reply["choices"][0]["logprobs"]
    seen = {
        "fingerprint": reply["system_fingerprint"],
        "tokens": scores["token_ids"][-4:],
        "logprobs": scores["token_logprobs"][-4:],
        "hash of every row": hashlib.sha256(json.dumps(scores["top_logprobs"]).encode()).hexdigest()[:16],
        "end at id 3": ending["finish_reason"],
        "context": tokenized["max_model_len"],
        "tokenized": " ".join(map(str, tokenized["tokens"])),
        "text returns": text.endswith(AWKWARD_TEXT),
    }
    if chat.status == 200:
        entries = chat.json()["choices"][0]["logprobs"]
        seen["chat prompt"] = " ".join(map(str, chat.json()["prompt_token_ids"]))
        seen["chat"] = [[entry["token_id"], entry["logprob"]] for entry in entries["content"] + entries["other"]]
    return seen


def observe(build: Build, scratch: Path) -> Observation:
    cases = model_cases.served(Variants(scratch))
    with ThreadPoolExecutor(2) as pool:
        jobs = {name: pool.submit(probe, build, *case) for name, case in cases.items()}
        # Every job's own waits have deadlines.
        return {name: job.result() for name, job in jobs.items()}
