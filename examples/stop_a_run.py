"""A tool call and a streamed answer that Ctrl-C stops, then a next turn on the history that was kept.

python examples/stop_a_run.py                                       # on a scripted model
AGENT_SYNC_MODEL=openai:gpt-5-mini python examples/stop_a_run.py    # on a real one
"""

import os

from agent_sync import Agent, tool
from agent_sync.testing import ScriptedModel, call, say


@tool
def get_weather(city: str) -> str:
    """The current weather in a city."""
    return f"18 degrees and sunny in {city}"


words = ["It ", "is ", "18 ", "degrees ", "and ", "sunny ", "in ", "Paris."]
scripted = ScriptedModel(call("get_weather", city="Paris"), say(*words, gap=0.2), "No, leave it at home.")
agent = Agent(os.environ.get("AGENT_SYNC_MODEL") or scripted, tools=[get_weather])

with agent.stream("What is the weather in Paris?") as run:
    try:
        for text in run.iter_text():
            print(text, end="", flush=True)
    except KeyboardInterrupt:
        print(" [stopped]", end="")

print("\n" + agent.invoke("Do I need a coat?", history=run.result().messages).content)
