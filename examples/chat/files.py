"""Where the chats keep things. CHAT_DATA moves the folder that they write to."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

STATIC = Path(__file__).with_name("static")
TEMPLATES = Path(__file__).with_name("templates")
DATA = Path(os.environ.get("CHAT_DATA") or Path(__file__).with_name("data"))
DATA.mkdir(mode=0o700, parents=True, exist_ok=True)
REFUNDS = DATA / "refunds"
REFUNDS.mkdir(exist_ok=True)


def secret_key() -> str:
    """Made on the first start. Workers start together, so it appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=DATA) as scratch, suppress(FileExistsError):
        draft = Path(scratch, "key")
        draft.touch(mode=0o600)
        draft.write_text(secrets.token_hex(32))
        os.link(draft, DATA / "secret_key")
    return (DATA / "secret_key").read_text()
