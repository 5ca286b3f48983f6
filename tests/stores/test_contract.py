import pytest

from agent_sync import MemoryStore, SQLiteStore
from agent_sync.testing.store_contract import StoreContract


class TestMemoryStore(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestSQLiteStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return SQLiteStore(tmp_path / "chats.db")


class TestAStoreThatOverridesTheFiveMethods(StoreContract):
    @pytest.fixture
    def store(self):
        class Reversing(MemoryStore):
            def rows(self, id):
                return [row[::-1] for row in super().rows(id)]

            def write(self, id, old_head, new_head, keep, rows):
                return super().write(id, old_head, new_head, keep, [row[::-1] for row in rows])

        return Reversing()
