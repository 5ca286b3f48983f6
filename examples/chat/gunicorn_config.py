"""For either chat: gunicorn --config examples/chat/gunicorn_config.py examples.django_chat.wsgi"""

workers = 2
threads = 16  # each open stream holds one


def post_worker_init(worker):
    from agent_sync.integrations.wsgi import drain_on_sigterm  # here, so that a gevent worker can patch first

    drain_on_sigterm(grace=worker.cfg.graceful_timeout * 2 / 3)
