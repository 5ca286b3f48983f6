"""The command line: a terminal chat, or with no arguments a tour on the scripted server."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence

from agent_sync.agent import Agent
from agent_sync.cli.chat import chat
from agent_sync.providers.model import Model
from agent_sync.providers.registry import PROVIDER_NAMES, create_provider

_KEY_VARIABLE = "AGENT_SYNC_API_KEY"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m agent_sync",
        description="Chat in the terminal; Ctrl-C stops an answer and keeps the conversation.",
        epilog=f"With no arguments it plays a scripted tour. A server given by URL gets the key in {_KEY_VARIABLE}.",
    )
    parser.add_argument("target", nargs="?", help="provider:model, or the base URL of an OpenAI-compatible server")
    parser.add_argument("name", nargs="?", help="the model's name, after a base URL or a provider")
    parser.add_argument("--model", dest="model_name", metavar="NAME", help="the same as name")
    parser.add_argument("--base-url", metavar="URL", help="the server's address, for the model named first")
    parser.add_argument("--instructions", metavar="TEXT", help="the system prompt")
    options = parser.parse_args(arguments)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if not (options.target or options.base_url or options.model_name):
        from agent_sync.cli.tour import tour

        return tour()
    try:
        model = _choose_model(options.target, options.name or options.model_name, options.base_url)
        agent = Agent(model, instructions=options.instructions)
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    return chat(agent)


def _choose_model(target: str | None, name: str | None, base_url: str | None) -> Model | str:
    if target and re.match(r"(localhost|[\d.]+):\d+(/|$)", target):
        target = f"http://{target}"
    if target and "://" in target:
        base_url, target = target, None
    if target and name:
        target = f"{target}:{name}"
    wanted = target or name or "default"
    if not base_url:
        return wanted
    key = os.environ.get(_KEY_VARIABLE, ...)
    provider, _, model = wanted.partition(":")
    if target and model and provider in PROVIDER_NAMES:  # a model's own name may hold a colon, as qwen3:8b does
        return create_provider(provider, base_url=base_url, api_key=key).model(model)
    return create_provider("openai-compatible", base_url=base_url, api_key=key).model(wanted)
