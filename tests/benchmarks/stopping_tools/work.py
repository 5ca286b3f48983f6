"""Ordinary blocking code, which knows nothing of any SDK. Each takes its other end's address, and returns a call."""

import subprocess
import time

from tests.benchmarks.work import API_KEY, MODEL

HI = [{"role": "user", "content": "Hi"}]


def with_openai(url):
    import openai

    create = openai.OpenAI(base_url=url, api_key=API_KEY).chat.completions.create
    return lambda: create(model=MODEL, messages=HI)


def with_anthropic(url):
    import anthropic

    create = anthropic.Anthropic(base_url=url, api_key=API_KEY).messages.create
    return lambda: create(model=MODEL, messages=HI, max_tokens=100)


def with_google_genai(url):
    from google import genai

    client = genai.Client(api_key=API_KEY, http_options={"base_url": url})
    return lambda: client.models.generate_content(model=MODEL, contents="Hi")


def with_boto3(url):
    import boto3

    keys = {"aws_access_key_id": API_KEY, "aws_secret_access_key": API_KEY}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    return lambda: client.converse(modelId=MODEL, messages=[{"role": "user", "content": [{"text": "Hi"}]}])


def with_langchain(url):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=API_KEY)
    return lambda: model.invoke("Hi")


def with_requests(url):
    import requests

    return lambda: requests.get(url)


def with_httpx(url):
    import httpx

    client = httpx.Client(timeout=60)
    return lambda: client.get(url)


def with_redis(url):
    import redis

    client = redis.from_url(url)
    return lambda: client.blpop("jobs")


def with_psycopg(port):
    import psycopg

    db = psycopg.connect(host="127.0.0.1", port=port, user="postgres", autocommit=True)
    return lambda: db.execute("select pg_advisory_xact_lock(1), pg_sleep(60)")


def with_django(port):
    import django
    from django.conf import settings
    from django.db.models.expressions import RawSQL

    if not settings.configured:
        server = {"HOST": "127.0.0.1", "PORT": port, "USER": "postgres", "NAME": "postgres"}
        settings.configure(
            INSTALLED_APPS=["django.contrib.contenttypes"],
            DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **server}},
        )
        django.setup()
    from django.contrib.contenttypes.models import ContentType

    slow = RawSQL("select 1 from (select pg_advisory_xact_lock(1), pg_sleep(60)) slow", [])
    return lambda: ContentType.objects.filter(id__in=slow).count()


def with_subprocess(fifo):
    return lambda: subprocess.run(["sh", "-c", 'sh -c "echo \\$\\$; exec sleep 60" > "$0" & wait', fifo])


def with_sleep(_):
    return lambda: time.sleep(2)


WORK = {
    "openai": with_openai,
    "anthropic": with_anthropic,
    "google-genai": with_google_genai,
    "boto3": with_boto3,
    "LangChain": with_langchain,
    "requests": with_requests,
    "httpx": with_httpx,
    "redis": with_redis,
    "psycopg": with_psycopg,
    "Django's ORM": with_django,
    "subprocess": with_subprocess,
    "sleep": with_sleep,
}
