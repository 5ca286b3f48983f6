"""What `"agent_sync.integrations.django"` in INSTALLED_APPS installs."""

from django.apps import AppConfig


class AgentSyncConfig(AppConfig):
    """The tables of `DjangoStore`."""

    name = "agent_sync.integrations.django"
    label = "agent_sync"
    verbose_name = "Agents"
    default_auto_field = "django.db.models.BigAutoField"
