from pydantic_ai import Agent, BinaryContent, ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.benchmarks.work import API_KEY, IMAGE_TYPE, INSTRUCTIONS, MODEL


def make_agent(url, tools=()):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=API_KEY))
    return Agent(model, name="agent", instructions=INSTRUCTIONS, tools=tools)


def build(url, work):
    agent = make_agent(url, work.functions(awaitable=True))
    text, images = work.prompt(), work.images()
    history = [  # it takes no OpenAI dicts, so it keeps its own form on that row too
        ModelRequest([UserPromptPart(m["content"])]) if m["role"] == "user" else ModelResponse([TextPart(m["content"])])
        for m in work.history()
    ]

    async def ask():
        prompt = [text, *(BinaryContent(image, media_type=IMAGE_TYPE) for image in images)] if images else text
        if not work.streamed:
            return (await agent.run(prompt, message_history=history)).output
        async with agent.run_stream(prompt, message_history=history) as run:
            if work.way == "invoke":
                return await run.get_output()
            return "".join([delta async for delta in run.stream_text(delta=True, debounce_by=None)])

    return ask
