"""A conversation store on Django's ORM."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, DatabaseError, IntegrityError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from agent_sync.integrations.django.apps import AgentSyncConfig
from agent_sync.stores.store import Store
from agent_sync.worker_connections import close_worker_connections


class DjangoStore(Store):
    """Keeps conversations in the database `using`. Inside `atomic()`, its writes are part of that transaction."""

    def __init__(self, using: str = DEFAULT_DB_ALIAS) -> None:
        self.using = using

    def head(self, id: str) -> str | None:
        with self._tables() as (conversations, _):
            return conversations.filter(key=_key(id)).values_list("head", flat=True).first()

    def rows(self, id: str) -> list[str]:
        with self._tables() as (_, messages):
            return list(messages.filter(conversation=_key(id)).order_by("position").values_list("data", flat=True))

    def write(self, id: str, old_head: str | None, new_head: str, keep: int, rows: Sequence[str]) -> bool:
        key, changes = _key(id), {"head": new_head, "written_at": timezone.now()}
        with self._tables() as (conversations, messages), transaction.atomic(self.using):
            if old_head is None:
                try:
                    with transaction.atomic(self.using):
                        conversations.create(key=key, name=id, **changes)
                except IntegrityError:
                    return False
            elif not conversations.filter(key=key, head=old_head).update(**changes):
                return False
            messages.filter(conversation=key, position__gte=keep).delete()
            messages.bulk_create(
                messages.model(conversation_id=key, position=position, data=data)
                for position, data in enumerate(rows, keep)
            )
            return True

    def ids(self) -> list[str]:
        with self._tables() as (conversations, _):
            return list(conversations.order_by("-written_at").values_list("name", flat=True))

    def delete(self, id: str) -> None:
        with self._tables() as (conversations, _), transaction.atomic(self.using):
            # The update takes the row's lock, so no writer can add a message behind the cascade.
            if conversations.filter(key=_key(id)).update(head=""):
                conversations.filter(key=_key(id)).delete()

    def __repr__(self) -> str:
        return f"DjangoStore({self.using!r})"

    @contextmanager
    def _tables(self) -> Iterator[tuple[QuerySet[Any, Any], QuerySet[Any, Any]]]:
        if not apps.is_installed(AgentSyncConfig.name):
            raise ImproperlyConfigured(f"DjangoStore needs {AgentSyncConfig.name!r} in INSTALLED_APPS; then migrate.")
        # Models cannot be imported while Django is still importing this package.
        from agent_sync.integrations.django.models import StoredConversation, StoredMessage

        try:
            yield StoredConversation.objects.using(self.using), StoredMessage.objects.using(self.using)
        except DatabaseError as error:
            if re.search(r"no such table|(relation|Table) \S+ (does not|doesn't) exist", str(error)):
                raise ImproperlyConfigured("DjangoStore's tables are missing; run manage.py migrate.") from error
            raise
        finally:
            close_worker_connections()


def _key(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()
