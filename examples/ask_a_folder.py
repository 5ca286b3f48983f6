"""Questions over a folder, answered with their sources. It needs the `documents` and `local` extras.

python examples/ask_a_folder.py docs "How do I stop a run?" --base-url http://localhost:8080/v1   # llama.cpp
python examples/ask_a_folder.py docs "How do I stop a run?" --model openai:gpt-5-mini
"""

import argparse
from pathlib import Path

from agent_sync import Agent, Knowledge, LocalEmbedder, SQLiteIndex, create_provider

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--model", default="local", help="provider:name, or the model's name at --base-url")
parser.add_argument("--base-url", help="an OpenAI-compatible server")
parser.add_argument("--index", default="knowledge.db", help="the file to keep the index in")
options = parser.parse_args()
if not options.base_url and ":" not in options.model:
    parser.error("give --base-url, or --model as provider:name")

# Each folder is a scope. The next start embeds only what has changed.
index, scope = SQLiteIndex(options.index, embedder=LocalEmbedder()), str(options.folder.resolve())
index.add_folder(scope, options.folder, prune=True, on_progress=print)
print()

model = options.model
if options.base_url:
    model = create_provider("openai-compatible", base_url=options.base_url).model(model, temperature=0, max_tokens=200)
agent = Agent(model, plugins=[Knowledge(index, scope=scope, k=3)])

with agent.stream(options.question) as run:
    for text in run.iter_text():
        print(text, end="", flush=True)
result = run.result()
result.raise_for_status()

answer, found = result.messages[-1], [hit for each in result.messages if each.role == "tool" for hit in each.data or ()]
print()
for marker, title in sorted({(answer.text[each.start : each.end], each.title) for each in answer.citations}):
    print(marker, title)
if not answer.citations:  # very small models do not cite
    print("The model cited nothing. It read:", ", ".join(dict.fromkeys(hit["id"] for hit in found)) or "nothing")
