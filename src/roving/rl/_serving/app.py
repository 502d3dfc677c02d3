"""The service over HTTP, as a plain ASGI application, and the pages that describe it.

A framework's routing and validation would cost more than all else that a call does, and could not
describe spaces that are known only at run time.
"""

import asyncio
import hmac
import json
import shlex
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from html import escape

import msgspec

import roving
from roving._web.admission import trust
from roving.rl._serving.requests import (
    CALLS,
    LARGEST,
    Call,
    EndEpisode,
    Json,
    RequestError,
    read_call,
)
from roving.rl._serving.schemas import Schemas
from roving.rl._serving.service import Service

_MEANINGS = {
    "episode_id": "Names the episode. If /start_episode is given none, it makes one.",
    "training_enabled": "If false, the policy takes its best action and learns nothing.",
    "observation": "What the simulator shows now.",
    "action": "The action for that observation.",
    "reward": "Added to the reward for the action before this call. One before the first action "
    "counts in the return, and is not learnt from.",
    "truncated": "True if the episode was cut short, as by a time limit, and could have gone on.",
    "mask": "A 1 for each action that is allowed, and a 0 for each other.",
    "sequence": "Higher with each call of an episode. Its last call, sent again unchanged, "
    "counts once and gets the same reply. A start needs an episode_id for that.",
}
_REFUSALS = {
    "400": "not_json: the body is not JSON, which has no NaN or infinity.",
    "401": "unauthorized: the token is missing or wrong.",
    "404": "unknown_episode: it was never started, or the server has restarted; or unknown_path.",
    "405": "wrong_method: the call takes another method.",
    "408": "incomplete: the body stopped arriving.",
    "409": "episode_open, episode_ended or out_of_sequence.",
    "410": "episode_abandoned: it was silent for too long.",
    "413": "too_large: the body is over the limit.",
    "422": "invalid: a field is missing or unknown, or has the wrong type, shape or range.",
    "429": "too_many_episodes: as many are open as may be.",
}
_LARGEST_EXAMPLE_BYTES = 2000


def _openapi(schemas: Schemas, title: str) -> Json:
    """The server's OpenAPI description, with the spaces that it really has."""
    text, error = {"type": "string"}, _reference("schemas", "Error")
    replies = {
        "/start_episode": _object(episode_id=text, training_enabled={"type": "boolean"}),
        "/get_action": _object(action=_reference("schemas", "Action")),
        "/end_episode": _object(**{"return": {"type": "number"}}, steps={"type": "integer"}),
    }
    refusals = {status: _reference("responses", status) for status in _REFUSALS}
    paths = {
        path: {
            "post": {
                "operationId": path[1:],
                "summary": call.__doc__,
                "requestBody": {"required": True, **_request(call, schemas)},
                "responses": {"200": _response("Done.", replies.get(path, _object())), **refusals},
            }
        }
        for path, call in CALLS.items()
    }
    status = {
        "operationId": "status",
        "summary": "Counts of episodes, actions and steps since the server started.",
        "responses": {"200": _response("Done.", {"type": "object"}), "401": refusals["401"]},
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": title,
            "version": roving.__version__,
            "description": "Start an episode, ask for an action at each observation, report "
            "rewards, and end it. Send the header `Authorization: Bearer TOKEN` with each call. "
            f"A body may have up to {schemas.body_limit:,} bytes, and a number may be up to "
            f"{LARGEST:g} either way. A call that is refused changes nothing. The server closes "
            "connections that are idle, or that it has no room for. Their episodes stay open, so "
            "connect again, and repeat the call with its sequence.",
        },
        "security": [{"token": []}],
        "paths": paths | {"/status": {"get": status}},
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {
                "Observation": schemas.observation.schema(),
                "Action": schemas.action.schema(),
                "Error": _object(error=text, code=text),
            },
            "responses": {key: _response(meaning, error) for key, meaning in _REFUSALS.items()},
        },
    }


def _request(call: type[Call], schemas: Schemas) -> Json:
    schema = msgspec.json.schema(call)["$defs"][call.__name__]
    examples = {"episode_id": "first", "reward": 1.0}
    for name, space in (("observation", schemas.observation), ("action", schemas.action)):
        if name in schema["properties"]:
            schema["properties"][name] = _reference("schemas", name.title())
            examples[name] = space.example()
    fields = schema["properties"]
    if fields.pop("mask", None) is not None and schemas.mask:
        fields["mask"], examples["mask"] = schemas.mask.schema(), schemas.mask.example(1)
        schema["required"] += [] if call is EndEpisode else ["mask"]
    schema["properties"] = {
        name: fields[name] | {"description": meaning}
        for name, meaning in _MEANINGS.items()
        if name in fields
    }
    example = {name: examples[name] for name in ("episode_id", *schema["required"])}
    is_short = len(msgspec.json.encode(example)) <= _LARGEST_EXAMPLE_BYTES
    content = {"schema": schema, **({"example": example} if is_short else {})}
    return {"content": {"application/json": content}}


def _response(meaning: str, schema: Json) -> Json:
    return {"description": meaning, "content": {"application/json": {"schema": schema}}}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _reference(section: str, name: str) -> Json:
    return {"$ref": f"#/components/{section}/{name}"}


_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem }
pre { background: #8882; padding: .75rem; overflow: auto; max-height: 24rem }
table { border-collapse: collapse; width: 100% }
td, th { border-bottom: 1px solid #8884; padding: .3rem 1rem .3rem 0; text-align: left }
</style>"""


def _docs_page(description: Json) -> str:
    """An OpenAPI description as one page that loads nothing, since clusters are often offline."""
    info, components = description["info"], description["components"]
    parts = [_HEAD, _tag("title", info["title"]), _tag("h1", info["title"])]
    parts += _tag("p", info["description"]), '<p><a href="openapi.json">openapi.json</a></p>'
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            parts += _operation(method.upper(), path, operation)
    for name, schema in components["schemas"].items():
        parts += _tag("h2", name), _tag("pre", json.dumps(schema, indent=2, ensure_ascii=False))
    refusals = [(status, each["description"]) for status, each in components["responses"].items()]
    return "\n".join([*parts, _tag("h2", "Refusals"), _table(("Status", "Code"), refusals)])


def _operation(method: str, path: str, operation: Json) -> Iterator[str]:
    yield _tag("h2", f"{method} {path}")
    yield _tag("p", operation["summary"])
    command = f'curl "$URL{path}" -H "Authorization: Bearer $ROVING_TOKEN"'
    if body := operation.get("requestBody"):
        content = body["content"]["application/json"]
        required = content["schema"]["required"]
        fields = [
            (name, _kind(field), "yes" if name in required else "no", field["description"])
            for name, field in content["schema"]["properties"].items()
        ]
        yield _table(("Field", "Type", "Required", "Meaning"), fields)
        data = shlex.quote(json.dumps(content["example"])) if "example" in content else "@body.json"
        command += f" \\\n  -d {data}"
    yield _tag("pre", command)
    reply = operation["responses"]["200"]["content"]["application/json"]["schema"]
    if fields_of_reply := reply.get("properties"):
        listed = ", ".join(f"{name} ({_kind(field)})" for name, field in fields_of_reply.items())
        yield _tag("p", f"The reply has {listed}.")


def _kind(schema: Json) -> str:
    schema = schema.get("anyOf", [schema])[0]
    return str(schema.get("type") or schema["$ref"].rpartition("/")[2])


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[_tag("th", head) for head in heads]]
    lines += [[_tag("td", cell) for cell in row] for row in rows]
    return f"<table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]
Headers = dict[bytes, bytes]

_JSON, _HTML = b"application/json", b"text/html; charset=utf-8"
_SECONDS_FOR_A_BODY = 30
_SECONDS_TO_DISCARD = 1


class App:
    """The ASGI application: it checks the token, reads each call, and answers calls in batches."""

    def __init__(self, service: Service, token: str, title: str) -> None:
        self._service, self._token = service, token.encode()
        self._limit = service.schemas.body_limit
        self._waiting: list[tuple[Call, asyncio.Future[Json | Exception]]] = []
        description = _openapi(service.schemas, title)
        html = _HTML, _docs_page(description).encode()
        # These need no token, which a browser could not send. They show only the spaces.
        self._pages = {
            "/": html,
            "/docs": html,
            "/openapi.json": (_JSON, msgspec.json.encode(description)),
        }
        self._methods = dict.fromkeys(CALLS, "POST") | dict.fromkeys(
            [*self._pages, "/status"], "GET"
        )

    async def __call__(self, scope: Json, receive: Receive, send: Send) -> None:
        status, path, more = 200, scope["path"], []
        try:
            kind, body = await self._respond(scope, receive)
        except RequestError as refusal:
            status, kind = refusal.status, _JSON
            body = msgspec.json.encode({"error": str(refusal), "code": refusal.code})
            if status == 401:
                more.append((b"www-authenticate", b"Bearer"))
            if status == 405:
                more.append((b"allow", self._methods[path].encode()))
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *more]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _respond(self, scope: Json, receive: Receive) -> tuple[bytes, bytes]:
        path, headers = scope["path"], dict(scope["headers"])
        try:
            self._refuse_unread(scope["method"], path, headers)
        except RequestError:
            if b"expect" not in headers:  # With that, the client sends no body until it is asked.
                await _discard_body(receive)
            raise
        if path in self._pages:
            return self._pages[path]
        trust(scope)
        if path == "/status":
            return _JSON, msgspec.json.encode(self._service.status())
        reply = await self._in_next_batch(read_call(path, await self._read_body(receive)))
        if isinstance(reply, Exception):
            raise reply
        return _JSON, msgspec.json.encode(reply)

    def _refuse_unread(self, method: str, path: str, headers: Headers) -> None:
        """Refuse a request for what its headers show, before its body is read."""
        if path not in self._pages:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not (
                hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"
            ):
                raise RequestError(
                    401,
                    "unauthorized",
                    f"The token is {'wrong' if token else 'missing'}. Send the header "
                    "`Authorization: Bearer TOKEN`, with the server's ROVING_TOKEN or the one "
                    "that it made.",
                )
        if (wanted := self._methods.get(path)) is None:
            message = f"There is nothing at {path[:100]}. Use one of {', '.join(self._methods)}."
            raise RequestError(404, "unknown_path", message)
        if method != wanted:
            raise RequestError(405, "wrong_method", f"{path} does not take {method}. Use {wanted}.")
        if int(headers.get(b"content-length", 0)) > self._limit:
            raise self._too_large()

    async def _read_body(self, receive: Receive) -> bytes:
        body = bytearray()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    is_whole = not message.get("more_body")
                    if len(body) > self._limit:
                        if not is_whole:
                            await _discard_body(receive)
                        raise self._too_large()
                    if is_whole:
                        return bytes(body)
        evidence = f"The body did not arrive whole within {_SECONDS_FOR_A_BODY} s."
        raise RequestError(
            408, "incomplete", f"{evidence} Check Content-Length, and send it again."
        )

    def _too_large(self) -> RequestError:
        message = f"The body is over the limit of {self._limit:,} bytes. Send one observation."
        return RequestError(413, "too_large", message)

    def _in_next_batch(self, call: Call) -> Awaitable[Json | Exception]:
        """Queue a call for the loop's next turn, with any others. A lone one never waits."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_batch)
        self._waiting.append((call, future := loop.create_future()))
        return future

    def _answer_batch(self) -> None:
        (calls, futures), self._waiting = zip(*self._waiting, strict=True), []
        replies: Sequence[Json | Exception]
        try:
            replies = self._service.answer(calls)
        except Exception as error:  # As from a user's own network. Each caller gets a 500.
            replies = [error] * len(calls)
        for future, reply in zip(futures, replies, strict=True):
            if not future.cancelled():
                future.set_result(reply)


async def _discard_body(receive: Receive) -> None:
    """Read the rest of a body, or its sender would see a broken connection and not the refusal."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_DISCARD):
            while (await receive()).get("more_body"):
                pass
