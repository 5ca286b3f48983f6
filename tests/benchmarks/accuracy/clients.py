"""Each library with its defaults, reaching the server as its manual says. A client raises unless it has succeeded."""


def agent_sync(server, url, task):
    from agent_sync import Agent, create_provider

    provider = create_provider("ollama" if server == "ollama" else "openai-compatible", base_url=f"{url}/v1")
    typed = {"output_type": task.output_type} if task.output_type else {}
    result = Agent(provider.model("local"), tools=task.tools, **typed).invoke(task.prompt)
    result.raise_for_status()
    return result.output


def pydantic_ai(server, url, task):
    from pydantic_ai import Agent
    from pydantic_ai.models.ollama import OllamaModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.ollama import OllamaProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if server == "ollama":
        model = OllamaModel("local", provider=OllamaProvider(base_url=f"{url}/v1"))
    else:
        model = OpenAIChatModel("local", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="unused"))
    return Agent(model, tools=task.tools, output_type=task.output_type or str).run_sync(task.prompt).output


def openai_agents(server, url, task):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("local", AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"))
    agent = Agent("agent", model=model, tools=list(map(function_tool, task.tools)), output_type=task.output_type)
    return Runner.run_sync(agent, task.prompt).final_output


def langchain(server, url, task):
    from langchain.agents import create_agent

    if server == "ollama":
        from langchain_ollama import ChatOllama

        model = ChatOllama(model="local", base_url=url)
    else:
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="unused")
    agent = create_agent(model, tools=task.tools, response_format=task.output_type)
    state = agent.invoke({"messages": [{"role": "user", "content": task.prompt}]})
    return state["structured_response"] if task.output_type else state["messages"][-1].text


CLIENTS = {client.__name__: client for client in (agent_sync, pydantic_ai, openai_agents, langchain)}
