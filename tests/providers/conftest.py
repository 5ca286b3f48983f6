import os

import pytest

from agent_sync.providers.vendors.compatible import SERVERS

_VENDORS = (
    "OPENAI",
    "AZURE",
    "ANTHROPIC",
    "AWS",
    "GOOGLE",
    "GEMINI",
    "OLLAMA",
    *(s.prefix for s in SERVERS.values() if s.prefix),
)


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch, tmp_path):
    """A developer's own keys, addresses and configuration files must not reach these tests."""
    for name in [name for name in os.environ if name.startswith(_VENDORS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.setenv(name, str(tmp_path / name))
