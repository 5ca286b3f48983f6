"""A conversation store on Django's ORM."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, DatabaseError, IntegrityError, connections, transaction
from django.db.backends.utils import CursorWrapper
from django.db.models import QuerySet
from django.utils import timezone

from agent_sync.integrations.django.apps import AgentSyncConfig
from agent_sync.stores.store import Store
from agent_sync.worker_connections import close_worker_connections

# What each turn runs is SQL, since building these through the ORM would be half of the turn's cost.
_HEAD = "SELECT [head] FROM [agent_sync_storedconversation] WHERE [key] = %s"
_SWAP = "UPDATE [agent_sync_storedconversation] SET [head] = %s, [written_at] = %s WHERE [key] = %s AND [head] = %s"
_ROWS = "SELECT [data] FROM [agent_sync_storedmessage] WHERE [conversation_id] = %s ORDER BY [position]"
_TRIM = "DELETE FROM [agent_sync_storedmessage] WHERE [conversation_id] = %s AND [position] >= %s"
_ADD = "INSERT INTO [agent_sync_storedmessage] ([conversation_id], [position], [data]) VALUES (%s, %s, %s)"


class DjangoStore(Store):
    """Keeps conversations in the database `using`. Inside `atomic()`, its writes are part of that transaction."""

    def __init__(self, using: str = DEFAULT_DB_ALIAS) -> None:
        self.using = using

    def head(self, id: str) -> str | None:
        return next(iter(self._column(_HEAD, id)), None)

    def rows(self, id: str) -> list[str]:
        return self._column(_ROWS, id)

    def write(self, id: str, old_head: str | None, new_head: str, keep: int, rows: Sequence[str]) -> bool:
        key, now, using = _key(id), timezone.now(), self.using
        with self._cursor() as cursor, transaction.atomic(using):
            if old_head is None:
                try:
                    with transaction.atomic(using):
                        self._conversations().create(key=key, name=id, head=new_head, written_at=now)
                except IntegrityError:
                    return False
            else:
                written_at = cursor.db.ops.adapt_datetimefield_value(now)
                cursor.execute(_quoted(_SWAP, using), [new_head, written_at, key, old_head])
                if not cursor.rowcount:
                    return False
            cursor.execute(_quoted(_TRIM, using), [key, keep])
            if rows:
                cursor.executemany(_quoted(_ADD, using), [(key, *row) for row in enumerate(rows, keep)])
            return True

    def ids(self) -> list[str]:
        with self._cursor():
            return list(self._conversations().order_by("-written_at").values_list("name", flat=True))

    def delete(self, id: str) -> None:
        with self._cursor(), transaction.atomic(self.using):
            conversation = self._conversations().filter(key=_key(id))
            # The update takes the row's lock, so no writer can add a message behind the cascade.
            if conversation.update(head=""):
                conversation.delete()

    def __repr__(self) -> str:
        return f"DjangoStore({self.using!r})"

    def _column(self, sql: str, id: str) -> list[str]:
        with self._cursor() as cursor:
            cursor.execute(_quoted(sql, self.using), [_key(id)])
            return [value for (value,) in cursor.fetchall()]

    def _conversations(self) -> QuerySet[Any, Any]:
        # Models cannot be imported while Django is still importing this package.
        from agent_sync.integrations.django.models import StoredConversation

        return StoredConversation.objects.using(self.using)

    @contextmanager
    def _cursor(self) -> Iterator[CursorWrapper]:
        if not apps.is_installed(AgentSyncConfig.name):
            raise ImproperlyConfigured(f"DjangoStore needs {AgentSyncConfig.name!r} in INSTALLED_APPS; then migrate.")
        try:
            with connections[self.using].cursor() as cursor:
                yield cursor
        except DatabaseError as error:
            if re.search(r"no such table|(relation|Table) \S+ (does not|doesn't) exist", str(error)):
                raise ImproperlyConfigured("DjangoStore's tables are missing; run manage.py migrate.") from error
            raise
        finally:
            close_worker_connections()


@cache
def _quoted(sql: str, using: str) -> str:
    """With each [name] quoted as that database wants."""
    return re.sub(r"\[(\w+)]", lambda name: connections[using].ops.quote_name(name[1]), sql)


def _key(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()
