"""Requests to the API server, which ride out its outages.

The official client brings the kubeconfig, the logins and the connections. Objects stay plain
dictionaries: its generated classes take seconds to import, and change with each release.

Commands in pods and forwarded ports are WebSockets, in whose messages the first byte is a channel.
"""

import atexit
import contextlib
import json
import os
import random
import select
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import urlencode

from roving import _stdlib
from roving._errors import MissingExtra, QueueFull, UsageError, unknown
from roving._messages import inform
from roving._runner.disk import write_all
from roving.backends import EngineError, Streams
from roving.backends._options import KubernetesOptions

Object = dict[str, Any]
_T = TypeVar("_T")

SECONDS_OF_OUTAGE = 300.0
# A server that has never answered is more likely a wrong address than an outage.
SECONDS_OF_FIRST_CONTACT = 10.0
# A login that has worked may fail for a moment as it is renewed, or be mended in another terminal.
SECONDS_TO_LOG_IN_AGAIN = 60.0
_ITEMS_IN_PAGE = 500
_AFTER_JOBS_ARE_STOPPED = -20
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_GROUPS = {
    "jobs": "apis/batch/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}
_ADVICE = {
    401: " Log in to the cluster again.",
    403: " Ask the cluster's administrator for that right.",
}


class Api:
    """A client for one namespace of the API server."""

    def __init__(self, options: KubernetesOptions) -> None:
        try:
            from kubernetes import config
        except ModuleNotFoundError:
            raise MissingExtra("kubernetes", "kubernetes") from None
        named, usual = os.environ.get("KUBECONFIG"), os.path.expanduser("~/.kube/config")
        self._kubeconfig = named or usual
        has_kubeconfig = named or os.path.exists(usual)
        self.in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not has_kubeconfig
        self.context = "" if self.in_cluster else options.context
        if self.in_cluster and not os.path.exists(f"{_ACCOUNT}/token"):
            raise UsageError(
                "This pod has no account's token, so it can start no pods. A worker never has one. "
                "For a driver, give --workers-on local, or see what `roving doctor` says to ask of "
                "the cluster's administrator."
            )
        try:
            default = self._log_in()
        except Exception as error:
            raise UsageError(
                f"Cannot log in to Kubernetes: {str(error).rstrip('.')}. "
                "Check that `kubectl get pods` works here."
            ) from None
        _stdlib.finalize(None, config.kube_config._cleanup_temp_files, _AFTER_JOBS_ARE_STOPPED)
        self.namespace = options.namespace or default
        self._has_answered = self._was_accepted = False

    def _log_in(self) -> str:
        """Read the login, which runs its plugin anew, and return the default namespace."""
        from kubernetes import client, config
        from kubernetes.client.rest import RESTClientObject

        configuration = client.Configuration()
        configuration.connection_pool_maxsize = 8
        if self.in_cluster:
            config.load_incluster_config(configuration)
            with open(f"{_ACCOUNT}/namespace") as file:
                namespace = file.read().strip()
        else:
            listed, current = config.list_kube_config_contexts(self._kubeconfig)
            contexts = {each["name"]: each["context"] for each in listed}
            self.context = self.context or current["name"]
            if self.context not in contexts:
                raise unknown("context", self.context, contexts)
            config.load_kube_config(self._kubeconfig, self.context, configuration)
            # It would delete its copies of the keys at exit, before our jobs have been stopped.
            atexit.unregister(config.kube_config._cleanup_temp_files)
            namespace = contexts[self.context].get("namespace") or "default"
        self._configuration = configuration
        self._pool = RESTClientObject(configuration).pool_manager
        return namespace

    def get(self, path: str, **query: Any) -> Object | None:
        return self._unless_missing("GET", path, **query)

    def items(self, kind: str, **query: Any) -> list[Object]:
        """List objects, a page at a time."""
        found, rest = [], dict[str, Any]()
        while True:
            page = self.call("GET", kind, limit=_ITEMS_IN_PAGE, **query, **rest)
            found += page["items"]
            if not (token := page.get("metadata", {}).get("continue")):
                return found
            rest = {"continue": token}

    def visible(self, kind: str, **query: Any) -> list[Object] | None:
        """List objects, or return None if this user may not."""
        with EngineError.ignoring(403):
            return self.items(kind, **query)
        return None

    def create(self, manifest: Object) -> Object:
        return self.call("POST", f"{manifest['kind'].lower()}s", manifest, fieldValidation="Strict")

    def patch(self, path: str, changes: Object) -> None:
        self._unless_missing("PATCH", path, changes)

    def add_owner(self, path: str, owner: Object) -> bool:
        """Give an object one more owner. Returns False if it has gone, or is going."""
        owned = self._unless_missing("PATCH", path, {"metadata": {"ownerReferences": [owner]}})
        return bool(owned and not is_deleted(owned))

    def delete(self, path: str, **options: object) -> None:
        # By default a Job's pods would be left behind.
        self._unless_missing("DELETE", path, {"propagationPolicy": "Background", **options})

    def _unless_missing(
        self, method: str, path: str, body: Object | None = None, **query: Any
    ) -> Object | None:
        with EngineError.ignoring(404):
            return self.call(method, path, body, **query)
        return None

    def call(self, method: str, path: str, body: Object | None = None, **query: Any) -> Object:
        began, pause, is_repeat = time.monotonic(), 0.2, False
        while True:
            try:
                response = self._send(method, self._url(path, query), body, seconds=30)
                self._has_answered = True
                self._was_accepted |= response.status != 401
                if response.status < 300:
                    return dict(json.loads(response.data))
                # The other kind of 409 is a race for a quota, which is worth another try.
                exists = response.status == 409 and b'"AlreadyExists"' in response.data
                if exists and is_repeat and body:
                    # The first try got through. A driver may make Secrets, but not read them.
                    name = body["metadata"]["name"]
                    return body if path == "secrets" else self.call("GET", f"{path}/{name}")
                failure = _refusal(response.status, response.data)
                if exists or (response.status not in (401, 409, 429) and response.status < 500):
                    raise failure
                asked = response.headers.get("Retry-After", "")
                pause = max(pause, float(asked)) if asked.isdecimal() else pause
            except ConnectionError as error:
                failure = EngineError(f"{error} Check that `kubectl get pods` works here.")
            patience = SECONDS_OF_OUTAGE if self._has_answered else SECONDS_OF_FIRST_CONTACT
            if failure.status == 401:
                patience = SECONDS_TO_LOG_IN_AGAIN if self._was_accepted or not is_repeat else 0
            waited = time.monotonic() - began
            if waited > patience:
                raise failure
            if waited < 3 <= waited + pause:
                inform(f"Waiting for Kubernetes. {failure}")
            time.sleep(pause * random.uniform(1, 1.2))
            pause, is_repeat = min(2 * pause, 5), True
            if failure.status == 401:
                with contextlib.suppress(Exception):  # The next answer says whether it has helped.
                    self._log_in()

    def _logged_in(self, connect: Callable[[], _T]) -> _T:
        """Open a stream. If its login is refused, renew that by a request, and try again."""
        with EngineError.ignoring(401):
            return connect()
        self.call("GET", "/api")
        return connect()

    def lines(self, path: str, seconds: float, **query: Any) -> Iterator[bytes]:
        """Yield a stream's lines. After `seconds` of silence, raise `ConnectionError`."""

        def connect() -> Any:
            url = self._url(path, query)
            response = self._send("GET", url, None, seconds, preload_content=False)
            if response.status >= 300:
                with self._as_connection_error(), contextlib.closing(response):
                    raise _refusal(response.status, response.data)
            return response

        response = self._logged_in(connect)
        with self._as_connection_error(), contextlib.closing(response):
            rest = b""
            for chunk in response.stream(1 << 16):
                *whole, rest = (rest + chunk).split(b"\n")
                yield from (line + b"\n" for line in whole)
            if rest:
                yield rest

    def websocket(self, path: str, protocols: str, **query: Any) -> Any:
        from kubernetes.stream.ws_client import create_websocket
        from websocket import WebSocketBadStatusException, WebSocketException

        def connect() -> Any:
            url = self._url(path, query).replace("http", "ws", 1)
            headers = {**self._login(), "sec-websocket-protocol": protocols}
            try:
                return create_websocket(self._configuration, url, headers)
            except WebSocketBadStatusException as error:
                raise _refusal(error.status_code, error.resp_body or b"") from None
            except (WebSocketException, OSError) as error:
                raise ConnectionError(f"Kubernetes does not answer: {error}.") from None

        return self._logged_in(connect)

    def _url(self, path: str, query: dict[str, object]) -> str:
        if not path.startswith("/"):
            group = _GROUPS.get(path.partition("/")[0], "api/v1")
            scope = "" if path in ("nodes", "namespaces") else f"namespaces/{self.namespace}/"
            path = f"/{group}/{scope}{path}"
        return f"{self._configuration.host}{path}?{urlencode(query, doseq=True)}"

    def _login(self) -> dict[str, str]:
        """Return the login's headers. They are read each time, since tokens expire."""
        logins: Any = self._configuration.auth_settings().values()
        return {login["key"]: login["value"] for login in logins if login["value"]}

    def _send(self, method: str, url: str, body: Object | None, seconds: float, **more: Any) -> Any:
        import urllib3

        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        with self._as_connection_error():
            return self._pool.urlopen(
                method,
                url,
                body=json.dumps(body) if body else None,
                headers={**self._login(), "Content-Type": f"application/{kind}"},
                timeout=urllib3.Timeout(connect=5, read=seconds),
                retries=False,
                **more,
            )

    @contextlib.contextmanager
    def _as_connection_error(self) -> Iterator[None]:
        import urllib3

        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            host, cause = self._configuration.host, error.__cause__ or error
            raise ConnectionError(f"Kubernetes does not answer at {host}: {cause}.") from None


def _refusal(status: int, body: bytes) -> EngineError:
    try:
        message = json.loads(body)["message"]
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace").strip()[:500] or f"HTTP {status}"
    advice = _ADVICE.get(status, "") if "quota" not in message else ""
    if message.startswith("namespaces ") and status == 404:
        advice = " Check its name, or create it with --up."
    return EngineError(f"Kubernetes says: {message.rstrip('.')}.{advice}", status)


@contextlib.contextmanager
def quota_as_full_queue() -> Iterator[None]:
    """Raise `QueueFull` where a quota has no room for one more Job, Secret or claim."""
    try:
        yield
    except EngineError as refusal:
        if is_over_quota(refusal):
            raise QueueFull(f"{refusal} `roving clean` removes what ended runs hold.") from None
        raise


def is_deleted(found: Object) -> bool:
    """Whether an object has been deleted. It can still be read until it has finished going."""
    return "deletionTimestamp" in found["metadata"]


def is_over_quota(refusal: EngineError) -> bool:
    return refusal.status == 403 and "exceeded quota" in str(refusal)


_INPUT, _OUTPUT, _ERRORS, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_V4, _V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"
_READ_BYTES = 1 << 17
_PORT_BYTES = 2
_SECONDS_BETWEEN_PINGS = 20
_SECONDS_STUCK = 120


def execute(api: Api, pod: str, container: str, command: list[str], streams: Streams) -> int:
    wanted = {"stdin": streams.stdin is not None, "stdout": True, "tty": streams.terminal}
    query = {key: str(on).lower() for key, on in {**wanted, "stderr": not streams.terminal}.items()}
    path = f"pods/{pod}/exec"
    link = api.websocket(path, f"{_V5},{_V4}", container=container, command=command, **query)
    if streams.terminal:
        columns, rows = os.get_terminal_size(streams.stdout)
        link.send_binary(bytes([_RESIZE]) + json.dumps({"Width": columns, "Height": rows}).encode())
    report = b""
    for channel, data in _exchange(link, streams.stdin, ends_with_input=False):
        if channel == _STATUS:
            report += data
        elif channel in (_OUTPUT, _ERRORS):
            write_all(streams.stdout if channel == _OUTPUT else streams.stderr, data)
    if not report:
        raise EngineError(f"The connection to the pod {pod} broke. Try again.")
    status = json.loads(report)
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status.get("status") != "Success":  # It may be empty if the container has just ended.
        raise EngineError(f"Kubernetes says: {status.get('message', 'the command was cut off')}.")
    return 0


def forward(api: Api, pod: str, port: int, stream: socket.socket) -> None:
    link = api.websocket(f"pods/{pod}/portforward", _V4, ports=port)
    to_skip = {0: _PORT_BYTES, 1: _PORT_BYTES}  # Each channel begins with the port's number.
    for channel, message in _exchange(link, stream.fileno(), ends_with_input=True):
        data, to_skip[channel] = message[to_skip[channel] :], 0
        if channel and data:
            raise ConnectionError(data.decode(errors="replace"))
        stream.sendall(data)


def _exchange(link: Any, source: int | None, ends_with_input: bool) -> Iterator[tuple[int, bytes]]:
    """Send what `source` gives, and yield what comes. One thread does both, as TLS demands."""
    from websocket import ABNF, WebSocketException

    sock = link.sock
    link.settimeout(_SECONDS_STUCK)
    poll = select.poll()
    for fd in (sock.fileno(), *([] if source is None else [source])):
        poll.register(fd, select.POLLIN)
    try:
        with contextlib.suppress(WebSocketException):
            while True:
                buffered = hasattr(sock, "pending") and sock.pending()
                ready = dict(poll.poll(0 if buffered else _SECONDS_BETWEEN_PINGS * 1000))
                if buffered or sock.fileno() in ready:
                    kind, data = link.recv_data(control_frame=True)
                    if kind == ABNF.OPCODE_CLOSE:
                        return
                    if kind == ABNF.OPCODE_BINARY and data:
                        yield data[0], data[1:]
                elif not ready:
                    link.ping()  # Load balancers drop a quiet connection.
                elif source is not None and (data := os.read(source, _READ_BYTES)):
                    with contextlib.suppress(OSError):  # What was sent to us says why.
                        link.send_binary(bytes([_INPUT]) + data)
                elif ends_with_input:
                    return
                elif source is not None:
                    poll.unregister(source)
                    if link.getheaders().get("sec-websocket-protocol") == _V5:
                        with contextlib.suppress(OSError):
                            link.send_binary(bytes([_CLOSE, _INPUT]))
    finally:
        link.shutdown()
