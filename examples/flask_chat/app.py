import os
import secrets
from functools import partial

from cachelib import FileSystemCache
from flask import Flask, abort, render_template, request, session

from agent_sync import Conversation, ConversationBusyError, ConversationConflictError, SQLiteStore, StopFlags
from agent_sync.integrations.flask import sse_response
from examples.chat import files, page
from examples.chat.assistant import make_agent

app = Flask(__name__, static_folder=files.STATIC, template_folder=files.TEMPLATES)
app.config.update(SECRET_KEY=files.secret_key(), SESSION_COOKIE_SAMESITE="Lax", MAX_CONTENT_LENGTH=100_000)
app.json.sort_keys = False  # a tool's arguments keep their order

agent = make_agent()
store = SQLiteStore(files.DATA / "flask.sqlite3")

if redis_url := os.environ.get("CHAT_REDIS_URL"):
    from celery import Celery
    from redis import Redis

    from agent_sync.integrations.celery import RemoteAgent

    celery = Celery(broker=redis_url)
    open_conversation = RemoteAgent(celery, agent, redis_url=redis_url, store=store).conversation
    flags = StopFlags(Redis.from_url(redis_url))
else:
    open_conversation = partial(Conversation, agent, store=store)
    flags = StopFlags(FileSystemCache(str(files.DATA / "flask_cache")))


def conversation():
    """The id comes from the session and never from the request, so nobody can name another's conversation."""
    return open_conversation(id=session["visitor"])


def flag_id(turn: page.Turn) -> str:
    return f"{session['visitor']}:{turn.run_id}"


@app.before_request
def identify_and_check_csrf():
    session.setdefault("visitor", secrets.token_hex(16))  # with logins, use the user's id
    expected = session.setdefault("csrf_token", secrets.token_hex(16))
    given = request.headers.get("X-CSRFToken", "")
    if request.method == "POST" and not secrets.compare_digest(given.encode(), expected.encode()):
        abort(403)


@app.get("/")
def index():
    html = render_template("chat.html", framework="Flask", csrf_token=session["csrf_token"])
    return html, {"Content-Security-Policy": page.CONTENT_SECURITY_POLICY}


@app.get("/history")
def history():
    return page.history(conversation())


@app.post("/chat")
def chat():
    try:
        turn = page.Turn.model_validate_json(request.data)
        token = flags.flag(flag_id(turn))
        if turn.decisions is None:
            stream = conversation().stream(turn.text, cancellation_token=token)
        else:
            stream = conversation().resume_stream(turn.decisions, cancellation_token=token)
    except (ConversationBusyError, ConversationConflictError):  # another tab was quicker
        abort(409)
    except ValueError:
        abort(400)
    return sse_response(stream, include=["tools"])


@app.post("/stop")
def stop():
    try:
        flags.stop(flag_id(page.Turn.model_validate_json(request.data)))
    except ValueError:
        abort(400)
    return "", 204


@app.post("/reset")
def reset():
    store.delete(session["visitor"])
    return "", 204
