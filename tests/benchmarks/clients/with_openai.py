from openai import OpenAI

from tests.benchmarks.clients.by_hand import tool_loop
from tests.benchmarks.work import API_KEY


def completer(url, work):
    client = OpenAI(base_url=url, api_key=API_KEY)

    def complete(body):
        texts, calls = [], {}
        for chunk in client.chat.completions.create(**body):
            for choice in chunk.choices:
                if text := choice.delta.content:
                    texts.append(text)
                for part in choice.delta.tool_calls or ():
                    calls.setdefault(part.index, [part.id, part.function.name, ""])[2] += part.function.arguments
        return "".join(texts), calls

    def complete_whole(body):
        message = client.chat.completions.create(**body).choices[0].message
        calls = enumerate(message.tool_calls or ())
        return message.content, {i: [call.id, call.function.name, call.function.arguments] for i, call in calls}

    return complete if work.streamed else complete_whole


def build(url, work):
    return tool_loop(work, completer(url, work))
