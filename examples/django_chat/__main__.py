"""This project's manage.py. With no command, it migrates and serves."""

import os
import sys

from django.core.management import execute_from_command_line

if len(sys.argv) > 1:
    execute_from_command_line()
else:
    execute_from_command_line([sys.argv[0], "migrate"])
    execute_from_command_line([sys.argv[0], "runserver", os.environ.get("PORT", "8000")])
