"""Vertex AI, which serves Gemini and Claude each in its own format, with google-auth's credentials or a key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from agent_sync.errors import AuthenticationError, ProviderError, missing_extra
from agent_sync.providers.address import ApiKey, KeyAuth, check_one_login, check_region, from_environment
from agent_sync.providers.faults import Advice, first_line
from agent_sync.providers.formats.anthropic import AnthropicMessages
from agent_sync.providers.formats.gemini import Gemini
from agent_sync.providers.provider import Provider
from agent_sync.providers.wire import FittedRequest, Json, WireFormat

_CLAUDE = ("claude", "anthropic/")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ADVICE = Advice(
    key="the Google credentials or API key, and their access to Vertex AI in this project",
    address="the location and base_url",
    model="the model's name, the project, and that the location serves this model",
)


def create(
    name: str,
    base_url: str | None,
    api_key: ApiKey,
    *,
    project: str | None = None,
    location: str | None = None,
    credentials: Any = None,
    **options: Any,
) -> Provider:
    """`credentials` is google-auth's. As in Google's SDK, a key alone uses no project, and a project no ambient key."""
    check_one_login(api_key, credentials)
    if api_key is None or project or location:
        project = project or from_environment("GOOGLE_CLOUD_PROJECT")
        location = location or from_environment("GOOGLE_CLOUD_LOCATION")
    if api_key is None and not (project or location or credentials):
        api_key = from_environment("GOOGLE_API_KEY")
    location = check_region("location", location or "global")
    url = base_url or from_environment("GOOGLE_VERTEX_BASE_URL") or f"https://{_host(location)}"
    return _Vertex(name, url, api_key, _Login(credentials), project, location, options)


def _host(location: str) -> str:
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return "aiplatform.googleapis.com" if location == "global" else f"{location}-aiplatform.googleapis.com"


class _Claude(AnthropicMessages):
    """The model moves from the body to the path, and the version from a header to the body."""

    def path(self, model: str, stream: bool) -> str:
        return f"/models/{quote(model, safe='@')}:{'streamRawPredict' if stream else 'rawPredict'}"

    def encode(self, request: FittedRequest) -> Json:
        body = super().encode(request)
        del body["model"]
        return {"anthropic_version": self.version, **body}


class _Login:
    """Application Default Credentials, found and refreshed on the worker."""

    def __init__(self, credentials: Any) -> None:
        if credentials is not None and not hasattr(credentials, "refresh"):
            raise TypeError("credentials must be google-auth's Credentials, as from google.auth.default().")
        self._given = credentials
        self._found: tuple[Any, str | None] | None = None

    def find(self) -> tuple[Any, str | None]:
        """The credentials and their project."""
        if self._found is None:
            with _google_auth():
                import google.auth
                from google.auth.credentials import with_scopes_if_required

                if self._given is None:
                    self._found = google.auth.default(scopes=_SCOPES)
                else:
                    scoped = with_scopes_if_required(self._given, _SCOPES)  # type: ignore[no-untyped-call]
                    self._found = scoped, getattr(scoped, "project_id", None)
        return self._found

    def __call__(self, url: str, body: bytes) -> Mapping[str, str]:
        credentials = self.find()[0]
        if not credentials.valid:
            with _google_auth():
                from google.auth.transport.requests import Request

                credentials.refresh(Request())
        headers: dict[str, str] = {}
        credentials.apply(headers)
        return headers


@contextmanager
def _google_auth() -> Iterator[None]:
    try:
        from google.auth.exceptions import GoogleAuthError
    except ImportError as error:
        raise missing_extra("vertex", "Vertex AI without an API key") from error
    try:
        yield
    except GoogleAuthError as error:
        raise AuthenticationError(
            f"Cannot get Google credentials ({first_line(error)});"
            " run gcloud auth application-default login, or set GOOGLE_APPLICATION_CREDENTIALS.",
            retryable=error.retryable,
        ) from None


class _Vertex(Provider):
    def __init__(
        self, name: str, url: str, api_key: ApiKey, login: _Login, project: str | None, location: str, options: Json
    ) -> None:
        cure = "pass one as api_key=, or leave that out to use Google credentials"
        auth = login if api_key is None else KeyAuth(api_key, header="x-goog-api-key", cure=cure)
        super().__init__(name, Gemini(), url, auth, _ADVICE, **options)
        self._login = login if api_key is None else None
        self._project, self._location = project, location

    def wire_for(self, model: str, api: str | None = None) -> WireFormat:
        return _Claude("vertex-2023-10-16") if model.startswith(_CLAUDE) else super().wire_for(model)

    def path_for(self, model: str, wire: WireFormat | None = None) -> str:
        version, publisher = ("v1", "anthropic") if model.startswith(_CLAUDE) else ("v1beta1", "google")
        if model.count("/") == 1 and not model.startswith("models/"):  # Google's short form, publisher/model
            publisher, model = model.split("/")
        path = self.wire_for(model).path(model, self.streams)
        if path.startswith("/models/"):
            path = f"/publishers/{publisher}{path}"
        if path.startswith("/projects/") or not (self._project or self._login):
            return f"/{version}{path}"
        if not (project := self._project or (self._login and self._login.find()[1])):
            raise ProviderError("vertex needs a project; set GOOGLE_CLOUD_PROJECT, or pass project=.")
        return f"/{version}/projects/{quote(project, safe=':')}/locations/{self._location}{path}"
