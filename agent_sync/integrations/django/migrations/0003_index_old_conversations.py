"""Titles and searchable text for the conversations that are already there."""

from typing import Any

from django.db import migrations

from agent_sync.integrations.django.store import DjangoStore


def index(apps: Any, editor: Any) -> None:
    DjangoStore(editor.connection.alias).index_old_conversations()


class Migration(migrations.Migration):
    dependencies = [("agent_sync", "0002_owners_titles_and_log")]

    operations = [migrations.RunPython(index, migrations.RunPython.noop, hints={"model_name": "storedconversation"})]
