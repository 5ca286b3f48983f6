"""The tables of `DjangoStore`. Read them through a `Conversation`, which knows the format of their text."""

from django.db import models

from agent_sync.stores.store import MAX_ID_LENGTH


class StoredConversation(models.Model):
    """`key` is the SHA-256 of `name`, so ids stay distinct where a collation ignores case or trailing spaces."""

    key = models.CharField(primary_key=True, max_length=64)
    name = models.CharField(max_length=MAX_ID_LENGTH)
    head = models.TextField()
    written_at = models.DateTimeField()


class StoredMessage(models.Model):
    """One message of a conversation."""

    conversation = models.ForeignKey(StoredConversation, models.CASCADE, db_index=False)  # the constraint is its index
    position = models.PositiveIntegerField()
    data = models.TextField()

    class Meta:
        constraints = (models.UniqueConstraint(fields=["conversation", "position"], name="agent_sync_message_place"),)
