"""One SDK, as a process of its own. Each line on standard input is a job, and is answered with how it went."""

import asyncio
import json
import sys
import time

from tests.benchmarks.processes import allow_many_sockets

KEY = "benchmark"
AT_ONCE = 48  # for the SDKs that have no default, and for all at their best


def agent_sync(url, model, is_tuned, concurrency):
    from agent_sync import Agent, create_provider

    agent = Agent(create_provider("openai-compatible", base_url=url, api_key=KEY).model(model))
    options = {"concurrency": concurrency} if is_tuned else {}
    return lambda prompts: agent.map(prompts, **options).outputs


def langchain(url, model, is_tuned, concurrency):
    """The chat model's own `batch`, which is lighter than an agent's. Tuned, it is told a limit on requests."""
    from langchain_core.rate_limiters import InMemoryRateLimiter
    from langchain_openai import ChatOpenAI

    limit, options = json.loads(model), {"max_retries": 50} if is_tuned else {}
    if is_tuned and "rate" in limit and limit.get("kind") != "tokens":
        rate = limit["rate"]
        options["rate_limiter"] = InMemoryRateLimiter(
            requests_per_second=rate, check_every_n_seconds=0.02, max_bucket_size=rate
        )
    chat = ChatOpenAI(model=model, base_url=url, api_key=KEY, **options)
    config = {"max_concurrency": concurrency} if is_tuned else None
    return lambda prompts: [
        getattr(each, "content", None) for each in chat.batch(prompts, config, return_exceptions=True)
    ]


def pydantic_ai(url, model, is_tuned, concurrency):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel(model, provider=OpenAIProvider(openai_client=openai_client(url, is_tuned))))

    async def ask(prompt):
        return (await agent.run(prompt)).output

    return gathered(ask, concurrency)


def openai(url, model, is_tuned, concurrency):
    client = openai_client(url, is_tuned)

    async def ask(prompt):
        completion = await client.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}])
        return completion.choices[0].message.content

    return gathered(ask, concurrency)


def openai_client(url, is_tuned):
    from openai import AsyncOpenAI, DefaultAioHttpClient

    options = {"max_retries": 50, "http_client": DefaultAioHttpClient()} if is_tuned else {}
    return AsyncOpenAI(base_url=url, api_key=KEY, **options)


def gathered(ask, concurrency):
    async def run(prompts):
        slots = asyncio.Semaphore(concurrency)

        async def one(prompt):
            async with slots:
                return await ask(prompt)

        return await asyncio.gather(*map(one, prompts), return_exceptions=True)

    return lambda prompts: loop.run_until_complete(run(prompts))


CLIENTS = {"agent_sync": agent_sync, "langchain": langchain, "pydantic-ai": pydantic_ai, "openai": openai}
loop = asyncio.new_event_loop()
kept = []  # so that no client is collected, and complains of its open connections, during a later job


def run_job(client, url, model, rows, is_tuned=False, concurrency=AT_ONCE):
    """Each prompt has 20 to 200 tokens, and its answer is its first word."""
    prompts = [f"{number} " + "word " * (16 + number * 37 % 144) for number in range(rows)]
    kept.append(run := CLIENTS[client](url, model, is_tuned, concurrency))
    began = time.process_time()
    answers = run(prompts)
    cpu = time.process_time() - began
    return {"lost": sum(answer != str(number) for number, answer in enumerate(answers)), "cpu": cpu}


if __name__ == "__main__":
    allow_many_sockets()
    for line in sys.stdin:
        print(json.dumps(run_job(**json.loads(line))), flush=True)
