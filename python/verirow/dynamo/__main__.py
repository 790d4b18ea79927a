"""Loads the model, and serves it as a Dynamo endpoint until a signal comes or the engine fails."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from typing import Any

from .. import _native
from ..errors import EngineError, RequestError
from ._batcher import Batcher
from ._cache_events import CacheEventRelay
from ._prompt_lengths import PromptLengths

try:
    from dynamo import llm
    from dynamo.runtime import dynamo_worker

    from ._handler import Handler
except ImportError as error:
    sys.exit(f"error: this worker needs the package ai-dynamo: {error}")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Returns the worker's own arguments, and the flags for the engine."""
    parser = argparse.ArgumentParser(
        "python -m verirow.dynamo",
        description="Serves a model to NVIDIA Dynamo's front end.",
        epilog="It also takes the flags of `verirow batch` that set up the engine, such as --device and --threads.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a Hugging Face Hub id or a folder")
    parser.add_argument("--served-model-name", help="the name that clients ask for, if it isn't that of --model")
    parser.add_argument("--chat-template", help="a Jinja file for the front end to use in place of the model's")
    parser.add_argument("--endpoint", default="dynamo.backend.generate", help="NAMESPACE.COMPONENT.ENDPOINT")
    parser.add_argument("--dyn-tool-call-parser", help="the name of the front end's parser for tool calls")
    parser.add_argument("--dyn-reasoning-parser", help="the name of the front end's parser for reasoning")
    parser.add_argument(
        "--shared-state",
        metavar="URL",
        default=os.environ.get("VERIROW_SHARED_STATE"),
        help="a Valkey or Redis, which requests with a frequency or presence penalty or a thinking budget need",
    )
    arguments, engine_flags = parser.parse_known_args()
    refusals = {
        "--revision": "the front end would use another revision's tokenizer. Give the revision's folder as --model",
        "--lora-modules": "this worker serves only the base model",
        "--return-sampling-mask": "Dynamo doesn't carry a sampling mask",
        "--enable-return-routed-experts": "Dynamo doesn't carry routed experts",
    }
    for word in engine_flags:
        flag = word.partition("=")[0]
        if flag in refusals:
            parser.error(f"{flag} can't be used, because {refusals[flag]}")
    if arguments.model.lower().endswith(".gguf"):
        parser.error("--model can't be a GGUF file, because the front end needs the files of a Hugging Face model")
    return arguments, [f"--model={arguments.model}", *engine_flags]


async def serve(runtime: Any, arguments: argparse.Namespace, model: _native.Model) -> None:
    endpoint = runtime.endpoint(arguments.endpoint)
    page_tokens = model.start_cache_events()
    relay = CacheEventRelay(llm.KvEventPublisher(endpoint, kv_block_size=page_tokens), page_tokens)
    batcher = Batcher(model, relay.publish)
    handler = Handler(batcher, PromptLengths(arguments.shared_state), model.tokenizer().label)

    config = llm.ModelRuntimeConfig()
    config.context_length = model.max_model_len()
    config.tool_call_parser = arguments.dyn_tool_call_parser
    config.reasoning_parser = arguments.dyn_reasoning_parser
    await llm.register_model(
        llm.ModelInput.Tokens,
        llm.ModelType.Chat | llm.ModelType.Completions,
        endpoint,
        arguments.model,
        arguments.served_model_name or arguments.model,
        worker_type=llm.WorkerType.Aggregated,
        kv_cache_block_size=page_tokens,
        runtime_config=config,
        custom_template_path=arguments.chat_template,
        ignore_weights=True,
    )
    # After a shutdown, the endpoint still finishes the requests that it has.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, runtime.shutdown)
    stepping = asyncio.create_task(batcher.run())
    stepping.add_done_callback(lambda _: runtime.shutdown())
    print(f"Serving {model.fingerprint()} at {arguments.endpoint}", flush=True)
    await endpoint.serve_endpoint(handler.generate)
    if stepping.done():
        stepping.result()


def main() -> None:
    logging.basicConfig()
    arguments, engine_flags = parse_arguments()
    try:
        asyncio.run(dynamo_worker()(serve)(arguments, _native.Model(engine_flags)))
    except (RequestError, EngineError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
