"""The tool loop that a program with no agent SDK writes for itself."""

import base64
import json

from tests.benchmarks.work import IMAGE_TYPE, INSTRUCTIONS, MODEL

_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "The name of the city."},
        "days": {"type": "integer", "description": "How many days ahead to look."},
    },
    "required": ["city", "days"],
}


def data_url(image):
    return f"data:{IMAGE_TYPE};base64,{base64.b64encode(image).decode()}"


def user_message(text, images):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts] if parts else text}


def tool_loop(work, complete):
    """The `ask` of a plain run."""
    tools = [(function, "Look up the forecast for a city.", _PARAMETERS) for function in work.functions()]
    run, prompt, images, history = make_agent(work, complete, tools), work.prompt(), work.images(), work.history()
    return lambda: run(user_message(prompt, images), history)


def make_agent(work, complete, tools=()):
    """A function from a message and a history to the answer. Each tool is a function, its description and its schema.

    `complete(body)` returns the text, and each call's id, name and arguments by its index.
    """
    functions = {function.__name__: function for function, _, _ in tools}
    options = {"model": MODEL}
    if work.streamed:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    if tools:
        options["tools"] = [
            {"type": "function", "function": {"name": function.__name__, "description": text, "parameters": schema}}
            for function, text, schema in tools
        ]

    def run(message, history=()):
        messages = [{"role": "system", "content": INSTRUCTIONS}, *history, message]
        while True:
            text, calls = complete({"messages": messages, **options})
            if not calls:
                return text
            made = []
            messages.append({"role": "assistant", "content": text or None, "tool_calls": made})
            for call_id, name, arguments in calls.values():
                made.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
                result = functions[name](**json.loads(arguments))
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    return run
