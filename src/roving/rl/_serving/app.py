"""The service over HTTP, as a plain ASGI application.

A framework's routing and validation would cost more than all else that a call does, and could not
describe spaces that are known only at run time.
"""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import msgspec

from roving._web.admission import trust
from roving.rl._serving import openapi
from roving.rl._serving.requests import CALLS, Call, Json, Refusal, read_call
from roving.rl._serving.service import Service

Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]
Headers = dict[bytes, bytes]

_JSON, _HTML = b"application/json", b"text/html; charset=utf-8"
_SECONDS_FOR_A_BODY = 30
_SECONDS_TO_DISCARD = 1


class App:
    def __init__(self, service: Service, token: str, title: str) -> None:
        self._service, self._token = service, token.encode()
        self._limit = service.forms.body_limit
        self._waiting: list[tuple[Call, asyncio.Future[Json | Exception]]] = []
        description = openapi.describe(service.forms, title)
        html = _HTML, openapi.render(description).encode()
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
        except Refusal as refusal:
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
        except Refusal:
            if b"expect" not in headers:  # With that, the client sends no body until it is asked.
                await _discard_body(receive)
            raise
        if path in self._pages:
            return self._pages[path]
        trust(scope)
        if path == "/status":
            return _JSON, msgspec.json.encode(self._service.status())
        answer = await self._in_next_batch(read_call(path, await self._read_body(receive)))
        if isinstance(answer, Exception):
            raise answer
        return _JSON, msgspec.json.encode(answer)

    def _refuse_unread(self, method: str, path: str, headers: Headers) -> None:
        if path not in self._pages:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not (
                hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"
            ):
                raise Refusal(
                    401,
                    "unauthorized",
                    f"The token is {'wrong' if token else 'missing'}. Send the header "
                    "`Authorization: Bearer TOKEN`, with the server's ROVING_TOKEN or the one "
                    "that it made.",
                )
        if (wanted := self._methods.get(path)) is None:
            message = f"There is nothing at {path[:100]}. Use one of {', '.join(self._methods)}."
            raise Refusal(404, "unknown_path", message)
        if method != wanted:
            raise Refusal(405, "wrong_method", f"{path} does not take {method}. Use {wanted}.")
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
        raise Refusal(408, "incomplete", f"{evidence} Check Content-Length, and send it again.")

    def _too_large(self) -> Refusal:
        message = f"The body is over the limit of {self._limit:,} bytes. Send one observation."
        return Refusal(413, "too_large", message)

    def _in_next_batch(self, call: Call) -> Awaitable[Json | Exception]:
        """A batch is whatever has arrived by the loop's next turn, so a lone call never waits."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_batch)
        self._waiting.append((call, future := loop.create_future()))
        return future

    def _answer_batch(self) -> None:
        (calls, futures), self._waiting = zip(*self._waiting, strict=True), []
        answers: Sequence[Json | Exception]
        try:
            answers = self._service.answer(calls)
        except Exception as error:  # As from a user's own network. Each caller gets a 500.
            answers = [error] * len(calls)
        for future, answer in zip(futures, answers, strict=True):
            if not future.cancelled():
                future.set_result(answer)


async def _discard_body(receive: Receive) -> None:
    """A client that is still sending would see a broken connection in place of the refusal."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_DISCARD):
            while (await receive()).get("more_body"):
                pass
