"""Ask a chat model for a JSON object, through an SDK or any function."""

import importlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from checkrail.policy.errors import suggest
from checkrail.trace.errors import InputError

T = TypeVar("T")

Messages = list[dict[str, str]]
# Given messages with `role` and `content`, the first of them the system's, returns the reply.
ChatModel = Callable[[Messages], str | Mapping[str, Any]]

PROVIDERS = ("openai", "anthropic")
TIMEOUT = 120.0
RETRIES = 2
_MAX_TOKENS = 4096
_MAX_REPLY = 100_000
_MAX_OPENINGS = 200
_MISCONFIGURED = (401, 403, 404)


class BadReply(ValueError):
    """The model answered, but not as asked. The text is written for the model."""


def chat_model(
    name: str,
    *,
    base_url: str | None = None,
    provider: str | None = None,
    timeout: float = TIMEOUT,
    retries: int = RETRIES,
) -> ChatModel:
    """A model behind Anthropic's API or an OpenAI-compatible one. Keys come from the environment.

    Without a `provider`, a name that starts with "claude" and has no `base_url` is Anthropic's.
    """
    provider = provider or ("anthropic" if name.startswith("claude") and not base_url else "openai")
    if provider not in PROVIDERS:
        raise InputError(f"unknown provider {provider!r}; {suggest(provider, PROVIDERS)}")
    if base_url is not None and not _is_http(base_url):
        raise InputError("the base URL must be one such as http://localhost:11434/v1")
    if not timeout > 0 or retries < 0:
        raise InputError("the timeout must be above 0, and retries can't be negative")
    try:
        sdk = importlib.import_module(provider)
    except ImportError:
        raise InputError(f"this model needs its provider's SDK: pip install {provider}") from None
    variable = f"{provider.upper()}_API_KEY"
    options: dict[str, Any] = {"base_url": base_url, "timeout": timeout, "max_retries": retries}
    if not (os.environ.get(variable) or os.environ.get(f"{provider.upper()}_AUTH_TOKEN")):
        if not (base_url or os.environ.get(f"{provider.upper()}_BASE_URL")):
            raise InputError(f"set {variable}, or give the base URL of an endpoint that needs none")
        options["api_key"] = "none"  # a local server needs no key, but the SDK insists on one
    client = sdk.OpenAI(**options) if provider == "openai" else sdk.Anthropic(**options)
    send = _ask_openai if provider == "openai" else _ask_anthropic

    def ask(messages: Messages) -> str:
        try:
            return send(client, name, messages)
        except sdk.APIStatusError as error:
            if error.status_code not in _MISCONFIGURED:
                raise
            # Every other request would fail alike. The body is left out: it may quote the key.
            raise InputError(
                f"the endpoint answered {error.status_code} for the model {name!r}; "
                f"check the model's name, the base URL and {variable}"
            ) from None

    return ask


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


# Neither sets a temperature or a response format, which many models and servers refuse.
def _ask_openai(client: Any, name: str, messages: Messages) -> str:
    reply = client.chat.completions.create(model=name, messages=messages)
    return "".join(choice.message.content or "" for choice in reply.choices[:1])


def _ask_anthropic(client: Any, name: str, messages: Messages) -> str:
    reply = client.messages.create(
        model=name, max_tokens=_MAX_TOKENS, system=messages[0]["content"], messages=messages[1:]
    )
    return "".join(block.text for block in reply.content if block.type == "text")


def ask_for_json(model: ChatModel, messages: Messages, read: Callable[[dict[str, Any]], T]) -> T:
    """Return what `read` makes of the reply. If it raises BadReply, say why and ask once more."""
    reply = model(list(messages))
    try:
        return read(_object_in(reply))
    except BadReply as problem:
        correction = f"That reply can't be used: {problem}. Send only the corrected JSON object."
    again = [
        *messages,
        {"role": "assistant", "content": str(reply).strip()[:_MAX_REPLY] or "(nothing)"},
        {"role": "user", "content": correction},
    ]
    return read(_object_in(model(again)))


def _object_in(reply: Any) -> dict[str, Any]:
    """The last JSON object in a reply: models put thoughts, quotes and code fences before it."""
    if isinstance(reply, Mapping):
        return dict(reply)
    text = reply[-_MAX_REPLY:] if isinstance(reply, str) else ""
    found: dict[str, Any] | None = None
    end = 0
    for _ in range(_MAX_OPENINGS):
        if (start := text.find("{", end)) < 0:
            if found is None:
                break
            return found
        try:
            found, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError):
            # What came before may be a quote from the trace, and this the answer, cut short.
            found, end = None, start + 1
    raise BadReply("it does not end with a JSON object")
