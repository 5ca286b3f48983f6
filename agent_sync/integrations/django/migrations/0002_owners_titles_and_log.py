"""Owners, titles, searchable text and the run log."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agent_sync", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="StoredLogEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("position", models.PositiveIntegerField()),
                ("data", models.TextField()),
            ],
        ),
        migrations.AlterModelOptions(
            name="storedconversation",
            options={"verbose_name": "conversation"},
        ),
        migrations.AddField(
            model_name="storedconversation",
            name="owner",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="storedconversation",
            name="title",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="storedmessage",
            name="words",
            field=models.TextField(null=True),
        ),
        migrations.AlterField(
            model_name="storedconversation",
            name="name",
            field=models.CharField(max_length=255, verbose_name="id"),
        ),
        migrations.AlterField(
            model_name="storedconversation",
            name="written_at",
            field=models.DateTimeField(verbose_name="updated"),
        ),
        migrations.AddIndex(
            model_name="storedconversation",
            index=models.Index(fields=["owner", "written_at", "key"], name="agent_sync_by_owner"),
        ),
        migrations.AddIndex(
            model_name="storedconversation",
            index=models.Index(fields=["written_at", "key"], name="agent_sync_by_time"),
        ),
        migrations.AddField(
            model_name="storedlogentry",
            name="conversation",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, to="agent_sync.storedconversation"
            ),
        ),
        migrations.AddConstraint(
            model_name="storedlogentry",
            constraint=models.UniqueConstraint(fields=("conversation", "position"), name="agent_sync_entry_place"),
        ),
    ]
