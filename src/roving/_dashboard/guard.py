"""Decide who may call. The dashboard starts programs, so no other site's page may reach it.

The token travels in a header and never in a cookie, which a browser would also send to every other
port of this host. A video or a download cannot set a header, so its link is signed for that file.
"""

import hashlib
import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from roving._web.admission import trust

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_ALWAYS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
_LARGEST_BODY = 1 << 20


def signature(token: str, key: str, name: str) -> str:
    message = f"{key}/{name}".encode(errors="replace")
    return hmac.new(token.encode(), message, hashlib.sha256).hexdigest()[:32]


def is_same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())


class Guard:
    """ASGI middleware that checks a request's host, origin and token, and adds security headers."""

    def __init__(self, app: ASGIApp, token: str, host: str, ip: str) -> None:
        """Wrap `app`. `host` is the name that the user gave, and `ip` is its address."""
        self._app, self._token = app, token
        self._is_exposed = not ipaddress.ip_address(ip).is_loopback
        self._names = {"localhost", host.lower()}
        if self._is_exposed:
            self._names.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _ALWAYS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._refusal(scope)
        app = JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            return 403, "This is not the dashboard's name. Use the URL that it printed."
        # A proxy in front may have added TLS.
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return 403, "Another site's page may not call the dashboard."
        if not scope["path"].startswith("/api/"):
            return None
        if not is_same(headers.get("authorization", ""), f"Bearer {self._token}"):
            return 401, "The token is missing or wrong. Use the URL that the dashboard printed."
        trust(scope)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _LARGEST_BODY:
            return 413, "A request must state its length, and be under 1 MB."
        return None

    def _is_ours(self, host: str) -> bool:
        """Whether a `Host` header names this server. Any port will do, since a tunnel changes it.

        Names must be known ones, because another site can point its own name at this machine.
        """
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or self._is_exposed
        except ValueError:
            return name in self._names
