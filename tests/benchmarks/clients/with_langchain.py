from langchain.agents import create_agent
from langchain_core.messages import convert_to_messages
from langchain_openai import ChatOpenAI

from tests.benchmarks.clients.by_hand import user_message
from tests.benchmarks.work import API_KEY, INSTRUCTIONS, MODEL


def make_agent(url, tools=(), streaming=True, **options):
    model = ChatOpenAI(model=MODEL, base_url=url, api_key=API_KEY, streaming=streaming, stream_usage=True)
    return create_agent(model, tools, system_prompt=INSTRUCTIONS, **options)


def build(url, work):
    agent = make_agent(url, work.functions(), work.streamed)
    text, images, history = work.prompt(), work.images(), work.history()
    if not work.dicts:
        history = convert_to_messages(history)

    def ask():
        state = {"messages": [*history, user_message(text, images)]}
        if work.way == "invoke":
            return agent.invoke(state)["messages"][-1].content
        return "".join(
            chunk.content for chunk, _ in agent.stream(state, stream_mode="messages") if chunk.type != "tool"
        )

    return ask
