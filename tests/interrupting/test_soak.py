import pytest

from tests.interrupting.soak import soak
from tests.postgres import postgres, postgres_server  # noqa: F401


def test_random_interrupts_harm_no_neighbour_and_leak_nothing(postgres):  # noqa: F811
    for name in ("httpx", "psutil", "redis", "sqlalchemy"):
        pytest.importorskip(name)
    soak(postgres, 500)
