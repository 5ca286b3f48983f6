"""Django keeps the active time zone and language for each thread. This takes a view's along to the run's threads."""

from __future__ import annotations

from collections.abc import Callable

from django.apps import apps
from django.conf import settings
from django.utils import timezone, translation

from agent_sync.cancellation.workers import carry_to_workers


@carry_to_workers
def current_locale() -> Callable[[], None] | None:
    """A function that activates this thread's time zone and language elsewhere, or None if both are the defaults.

    Call it in a context of its own, since nothing deactivates them.
    """
    if not apps.ready:
        return None
    zone, language = timezone.get_current_timezone(), translation.get_language()
    if zone is timezone.get_default_timezone() and language == settings.LANGUAGE_CODE:
        return None

    def activate() -> None:
        timezone.activate(zone)
        if language:
            translation.activate(language)
        else:
            translation.deactivate_all()

    return activate
