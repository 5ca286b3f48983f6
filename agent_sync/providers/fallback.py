"""A model that stands for several, tried in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from agent_sync.cancellation.token import CancellationToken
from agent_sync.chunks import Chunk, ModelChosen
from agent_sync.errors import AbortError
from agent_sync.log import log
from agent_sync.providers.model import Model, ModelRequest, check_request
from agent_sync.providers.registry import resolve_model


class FallbackModel:
    """Asks the next model when one fails, its own retries spent, before any output. A cancel is not a failure.

    Each call starts again with the first model. If all fail, the last one's error is raised.
    """

    def __init__(self, first: Model | str, *others: Model | str) -> None:
        self.models = tuple(resolve_model(model) for model in (first, *others))
        self.name, self.provider, self.api = self.models[0].name, self.models[0].provider, self.models[0].api

    def check(self, request: ModelRequest) -> None:
        """Raise the last model's `ValueError` if none of them can take the request."""
        for model in self.models[:-1]:
            with suppress(ValueError):
                return check_request(model, request)
        return check_request(self.models[-1], request)

    def stream(self, request: ModelRequest, token: CancellationToken) -> Iterator[Chunk]:
        """The answer of the first model that gives one."""
        for number, model in enumerate(self.models, 1):
            token.raise_if_cancelled()
            yield ModelChosen(model.name, model.provider, model.api, getattr(model, "price", None))
            request.status.mark_sent()
            has_output, chunks = False, None
            try:
                for chunk in (chunks := model.stream(request, token)):
                    has_output = has_output or chunk.is_output
                    yield chunk
                return
            except Exception as error:
                token.raise_if_cancelled()
                if has_output or number == len(self.models) or isinstance(error, AbortError):
                    raise
                log.warning("%s:%s failed, so the next model is asked: %s", model.provider, model.name, error)
            finally:
                if close := getattr(chunks, "close", None):
                    close()

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(f'{model.provider}:{model.name}' for model in self.models)})"
