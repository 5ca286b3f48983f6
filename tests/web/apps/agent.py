"""What the test sites share. MODEL_URL names the scripted server."""

import os

from agent_sync import Agent, create_provider


def make_agent(*tools):
    provider = create_provider("openai-compatible", base_url=os.environ["MODEL_URL"], api_key="scripted-key")
    return Agent(provider.model("scripted"), tools=tools)
