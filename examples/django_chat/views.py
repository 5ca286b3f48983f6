import secrets

from django.core.cache import cache
from django.http import HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET, require_POST

from agent_sync import Conversation, ConversationConflictError, StopFlags
from agent_sync.integrations.django import DatabasePlugin, DjangoStore, sse_response
from examples.chat import page
from examples.chat.assistant import make_agent

agent = make_agent(DatabasePlugin())
store = DjangoStore()
flags = StopFlags(cache)


def visitor(request) -> str:
    """It comes from the session and never from the request, so nobody can name another's conversation or run."""
    return request.session.setdefault("visitor", secrets.token_hex(16))  # with logins: str(request.user.pk)


@require_GET
def index(request):
    visitor(request)
    response = render(request, "chat.html", {"framework": "Django"})
    response["Content-Security-Policy"] = page.CONTENT_SECURITY_POLICY
    return response


@require_GET
def history(request):
    return JsonResponse(page.history(Conversation(agent, store=store, id=visitor(request))))


@require_POST
def chat(request):
    conversation = Conversation(agent, store=store, id=visitor(request))
    try:
        turn = page.Turn.model_validate_json(request.body)
        token = flags.flag(f"{visitor(request)}:{turn.run_id}")
        if turn.decisions is None:
            stream = conversation.stream(turn.text, cancellation_token=token)
        else:
            stream = conversation.resume_stream(turn.decisions, cancellation_token=token)
    except ConversationConflictError:  # another tab has answered that approval
        return HttpResponse(status=409)
    except ValueError:
        return HttpResponse(status=400)
    return sse_response(stream, request, include=["tools"])


@require_POST
def stop(request):
    try:
        flags.stop(f"{visitor(request)}:{page.Turn.model_validate_json(request.body).run_id}")
    except ValueError:
        return HttpResponse(status=400)
    return HttpResponse(status=204)


@require_POST
def reset(request):
    store.delete(visitor(request))
    return HttpResponse(status=204)
