"""A chat on Django. From the project's root: python -m examples.django_chat"""

import os

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "examples.django_chat.settings")
