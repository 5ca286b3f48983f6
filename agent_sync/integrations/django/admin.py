"""Conversations in Django's admin, to read and search but not to change. Staff need the "view" permission."""

from __future__ import annotations

from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.http import HttpRequest
from django.utils.safestring import mark_safe

from agent_sync.conversation.record import Record
from agent_sync.display import transcript_html
from agent_sync.errors import StoredDataError
from agent_sync.integrations.django.models import StoredConversation, StoredMessage
from agent_sync.integrations.django.store import DjangoStore
from agent_sync.stores.listing import MAX_SEARCH_WORDS, searchable


@admin.register(StoredConversation)
class ConversationAdmin(admin.ModelAdmin):  # type: ignore[type-arg]  # it takes no subscript at run time
    """To show a tenant's staff only their own, unregister it, and register a subclass with its own `get_queryset`."""

    list_display = ("__str__", "owner", "name", "written_at")
    fields = readonly_fields = ("title", "owner", "name", "written_at", "transcript")
    ordering = ("-written_at", "-key")
    search_fields = ("name",)
    search_help_text = "Words that were said, or an exact id or owner."
    show_full_result_count = False

    def get_queryset(self, request: HttpRequest) -> QuerySet[StoredConversation]:
        return super().get_queryset(request).defer("head")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if not (words := searchable(search_term).split()[:MAX_SEARCH_WORDS]):
            return queryset, False
        said = StoredMessage.objects.filter(conversation=OuterRef("pk"))
        has_words = Q(*(Exists(said.filter(words__contains=word)) for word in words))
        name = search_term.strip().replace("\0", "")
        return queryset.filter(has_words | Q(name=name) | Q(owner=name)), False

    @admin.display(description="Messages")
    def transcript(self, conversation: StoredConversation) -> str:
        # A `Conversation` would end a run whose process has died, and this page writes nothing.
        record = Record(DjangoStore(conversation._state.db or "default"), conversation.name)
        try:
            record.read()
            return mark_safe(transcript_html(record.messages().messages))  # which escapes all text
        except StoredDataError as error:
            return str(error)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
