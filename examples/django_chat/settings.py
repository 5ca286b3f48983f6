from examples.chat import files

SECRET_KEY = files.secret_key()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "examples.django_chat.urls"
INSTALLED_APPS = ["django.contrib.sessions", "agent_sync.integrations.django"]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "examples.django_chat.views.Refusals",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "DIRS": [files.TEMPLATES]}]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": files.DATA / "django.sqlite3"}}
DATA_UPLOAD_MAX_MEMORY_SIZE = 7_000_000  # a 5 MB file, as base64

# Without DEBUG, Django would keep a view's traceback off the console.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}
