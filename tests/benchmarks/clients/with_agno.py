from agno.agent import Agent
from agno.media import Image
from agno.models.message import Message
from agno.models.openai import OpenAIChat

from tests.benchmarks.work import API_KEY, IMAGE_TYPE, INSTRUCTIONS, MODEL


def make_agent(url, tools=(), **options):
    model = OpenAIChat(id=MODEL, base_url=url, api_key=API_KEY)
    return Agent(model=model, instructions=INSTRUCTIONS, tools=list(tools), telemetry=False, **options)


def build(url, work):
    agent = make_agent(url, work.functions())
    text, images, history = work.prompt(), work.images(), work.history()
    if not work.dicts:
        history = [Message(**message) for message in history]

    def ask():
        prompt = [*history, Message(role="user", content=text)] if history else text
        if not work.streamed:
            return agent.run(prompt).content
        attached = [Image(content=image, mime_type=IMAGE_TYPE) for image in images]
        return "".join(event.content or "" for event in agent.run(prompt, images=attached or None, stream=True))

    return ask
