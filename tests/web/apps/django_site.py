"""A whole Django project, behind the middleware that buffers."""

import threading

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

from agent_sync import ToolContext
from agent_sync.integrations.django import disconnect_token, sse_response
from tests.web.apps.agent import make_agent

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"], ROOT_URLCONF=__name__, MIDDLEWARE=["django.middleware.gzip.GZipMiddleware"]
)


def whereabouts(ctx: ToolContext) -> dict:
    request, thread = ctx.context
    return {"path": request.path, "on_the_views_thread": thread == threading.get_ident()}


def stream(request):
    return sse_response(agent.stream("Hi", context=(request, threading.get_ident())), request, include=["tools"])


def plain(request):
    return HttpResponse(agent.invoke("Hi", cancellation_token=disconnect_token(request)).content)


agent = make_agent(whereabouts)
urlpatterns = [
    path("stream", stream),
    path("plain", plain),
    path("without-request", lambda request: sse_response(agent.stream("Hi"))),
]
app, asgi = get_wsgi_application(), get_asgi_application()

if __name__ == "__main__":
    execute_from_command_line()
