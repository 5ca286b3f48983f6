"""Amazon Bedrock: an API key, or else botocore's credential chain and signature."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agent_sync.errors import AuthenticationError, missing_extra
from agent_sync.providers.address import ApiKey, KeyAuth, check_one_login, check_region, either, from_environment
from agent_sync.providers.faults import Advice, first_line
from agent_sync.providers.formats.bedrock import BedrockConverse
from agent_sync.providers.provider import Provider
from agent_sync.providers.wire import Auth

_KEY = "AWS_BEARER_TOKEN_BEDROCK"
_NO_REGION = "bedrock needs a region; set AWS_REGION, or pass region=."
_ADVICE = Advice(
    key=f"the AWS credentials or API key ({_KEY}), and their access to this model in this region",
    address="the region and base_url",
    model="the model's id, which often needs a prefix such as 'us.', and the region",
)


def create(
    name: str,
    base_url: str | None,
    api_key: ApiKey,
    *,
    region: str | None = None,
    profile: str | None = None,
    credentials: Any = None,
    **options: Any,
) -> Provider:
    """`credentials` is botocore's `Credentials`, as from `boto3.Session().get_credentials()`."""
    check_one_login(api_key, credentials or profile)
    region = region or from_environment("AWS_REGION", "AWS_DEFAULT_REGION")
    url = base_url or from_environment("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL")
    if not region and api_key is None and (profile or not from_environment(_KEY)):
        region = _region_of(profile)
    if region:
        domain = "amazonaws.com.cn" if check_region("region", region).startswith("cn-") else "amazonaws.com"
        url = url or f"https://bedrock-runtime.{region}.{domain}"
    if not url:
        raise ValueError(_NO_REGION)
    auth: Auth = _Signer(region, profile, credentials)
    if api_key is not None:
        auth = KeyAuth(api_key, cure="pass one as api_key=, or leave that out to use AWS credentials")
    elif not (credentials or profile):
        auth = either(KeyAuth(None, (_KEY,)), auth)
    return Provider(name, BedrockConverse(), url, auth, _ADVICE, **options)


def _new_session(profile: str | None) -> Any:
    try:
        from botocore.session import Session
    except ImportError as error:
        raise missing_extra("bedrock", f"Bedrock without an API key ({_KEY})") from error
    return Session(profile=profile)


def _region_of(profile: str | None) -> str | None:
    """Reads only the AWS configuration file."""
    session = _new_session(profile)
    from botocore.exceptions import BotoCoreError

    try:
        region: str | None = session.get_config_variable("region")
    except BotoCoreError as error:
        raise ValueError(
            f"Cannot read the AWS configuration ({first_line(error)}); check profile= and AWS_PROFILE."
        ) from None
    return region


class _Signer:
    """Signs each attempt. Credentials are found at the first, and botocore refreshes them."""

    def __init__(self, region: str | None, profile: str | None, credentials: Any) -> None:
        if credentials is not None and not hasattr(credentials, "get_frozen_credentials"):
            raise TypeError("credentials must be botocore's Credentials, as from boto3.Session().get_credentials().")
        self._region, self._profile, self._credentials = region, profile, credentials

    def __call__(self, url: str, body: bytes) -> Mapping[str, str]:
        if not self._region:
            raise AuthenticationError(_NO_REGION)
        session = None if self._credentials else _new_session(self._profile)
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            # Two first calls may both look, and find the same; a lock here could be inherited by a fork.
            credentials = session.get_credentials() if session else self._credentials
            if not credentials:
                raise AuthenticationError(
                    f"There are no AWS credentials; set AWS_PROFILE, AWS_ACCESS_KEY_ID or {_KEY}."
                )
            self._credentials, frozen = credentials, credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise AuthenticationError(
                f"Cannot get AWS credentials ({first_line(error)}); check the profile, or sign in again."
            ) from None
        request = AWSRequest("POST", url, {"Content-Type": "application/json"}, body)
        SigV4Auth(frozen, "bedrock", self._region).add_auth(request)
        return dict(request.headers)
