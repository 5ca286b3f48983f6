"""A chat on Flask. From the project's root: flask --app examples.flask_chat.app run

Set CHAT_REDIS_URL to move its runs to Celery, and add a worker: celery --app examples.flask_chat.app:celery worker
"""
