"""The dashboard's HTTP routes. They serve its own page, and are not an API for other programs."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from importlib import resources
from typing import Annotated, Any

import msgspec
from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

from roving._dashboard import form
from roving._dashboard.catalog import DISK
from roving._dashboard.curves import AXES, MOST_KEYS
from roving._dashboard.files import file_response, page_after, page_before, search_after, search_log
from roving._dashboard.guard import Guard, is_same, signature
from roving._dashboard.service import DashboardService
from roving._dashboard.storage import FilePiece, Missing
from roving._dashboard.sweeps import Sweeps
from roving._errors import RovingError, Unreachable, UsageError
from roving._web.admission import trust

_ASSET_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_STATUSES = (Missing, 404), (UsageError, 400), (Unreachable, 503), (RovingError, 409)

_Offset = Annotated[int | None, Query(ge=0, lt=1 << 62)]
_Names = Annotated[list[str] | None, Query()]
_Searched = Annotated[str, Query(min_length=1, max_length=200)]

SECONDS_TO_WAIT = 1.5
MOST_CALLS_PER_TARGET = 24
_SECONDS_TO_COLLECT = 60


@dataclasses.dataclass
class BackgroundCall:
    """A call in a thread of its own, and the target that it may be waiting for."""

    id: str
    target: str
    outcome: "asyncio.Future[Any]"
    last_asked: float


class BackgroundCalls:
    """Runs calls that may wait on a cluster or a disk, and keeps their results until collected.

    A browser opens six connections to a server, and six that hang would freeze the page. So a slow
    call is answered with an id, with which the page asks again. Only the event loop uses this.

    Each target has its own limit on calls, so a dead one cannot hold up the others.
    """

    def __init__(self) -> None:
        self._calls: dict[str, BackgroundCall] = {}

    def start(self, target: str, work: Callable[[], Any]) -> BackgroundCall:
        long_ago = time.monotonic() - _SECONDS_TO_COLLECT
        self._calls = {
            k: c for k, c in self._calls.items() if c.last_asked > long_ago or not c.outcome.done()
        }
        waiting = sum(c.target == target and not c.outcome.done() for c in self._calls.values())
        if waiting >= MOST_CALLS_PER_TARGET:
            raise Unreachable(f"{target} has not answered the last {waiting} questions.")
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def carry_out() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        # An executor's threads would hold up the exit for as long as a cluster hangs.
        threading.Thread(target=carry_out, name="roving-dashboard", daemon=True).start()
        call = BackgroundCall(
            secrets.token_hex(8), target, asyncio.wrap_future(future), time.monotonic()
        )
        # Asyncio would log an error that no page was left to collect.
        call.outcome.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._calls[call.id] = call
        return call

    def find(self, call_id: str) -> BackgroundCall:
        if call_id not in self._calls:
            raise Missing("The dashboard has lost track of this request. It may have been done.")
        self._calls[call_id].last_asked = time.monotonic()
        return self._calls[call_id]

    async def collect(self, call: BackgroundCall) -> Any:
        await asyncio.wait([call.outcome])
        self._calls.pop(call.id, None)
        return call.outcome.result()

    async def respond(self, call: BackgroundCall) -> Response:
        """Answer with a call's result if that comes soon, and otherwise with its id."""
        done, _ = await asyncio.wait([call.outcome], timeout=SECONDS_TO_WAIT)
        if not done:
            return _json({"call": call.id, "waiting_for": call.target}, 202)
        try:
            return _json(await self.collect(call))
        except RovingError:
            raise
        except Exception as error:  # Clusters' own clients raise what they like.
            logging.getLogger("roving").exception("The dashboard could not answer a request.")
            return _json({"error": f"{type(error).__name__}: {error}"}, 500)

    def endpoint(
        self, work: Callable[..., Any], target_of: Callable[[str], str] | None
    ) -> Callable[..., Awaitable[Response]]:
        """Make a route of `work`. `target_of` its `key` is what it waits for, if not the disk."""

        async def route(**arguments: Any) -> Response:
            target = target_of(arguments["key"]) if target_of else DISK
            return await self.respond(self.start(target, partial(work, **arguments)))

        # FastAPI takes a request's parameters from this.
        vars(route)["__signature__"] = inspect.signature(work).replace(return_annotation=Response)
        return route


@contextlib.contextmanager
def dashboard(token: str, host: str, ip: str) -> Iterator[Guard]:
    """Yield the ASGI application, behind its guard."""
    app = FastAPI(openapi_url=None)
    with contextlib.closing(DashboardService(token)) as service:
        calls = BackgroundCalls()
        _add_api(app, service, calls)
        _add_downloads(app, service, calls, token)
        _add_assets(app)
        app.add_exception_handler(RovingError, _error_response)
        app.add_exception_handler(RequestValidationError, _error_response)
        yield Guard(app, token, host, ip)


def _add_api(app: FastAPI, service: DashboardService, calls: BackgroundCalls) -> None:
    catalog, sweeps = service.catalog, Sweeps(service.catalog)

    def runs(columns: _Names = None) -> object:
        return catalog.listing(columns or ()) | {"sweeps": sweeps.rows()}

    def overviews(runs: _Names = None) -> object:
        return catalog.overviews(runs or ())

    def sweep(
        key: str,
        metric: str | None = None,
        lowest: bool | None = None,
        over: _Names = None,
        columns: _Names = None,
        known: str = "",
    ) -> object:
        asked = {"metric": metric, "lowest": lowest, "over": over and list(filter(None, over))}
        changes = {name: value for name, value in asked.items() if value is not None}
        return sweeps.page(key, changes, columns or (), known)

    def bands(key: str, metric: str, over: _Names = None, of: _Names = None) -> object:
        return sweeps.bands(key, metric, over or (), of or ())

    def summary(key: str, training: _Offset = None) -> object:
        return service.summary(key, training)

    def log(key: str, name: str, before: _Offset = None, after: _Offset = None) -> object:
        _refuse_both(before, after)
        if after is None:
            return page_before(service.folder(key), name, before)
        return page_after(service.folder(key), name, after)

    def search(
        key: str, name: str, text: _Searched, before: _Offset = None, after: _Offset = None
    ) -> object:
        _refuse_both(before, after)
        if after is None:
            return search_log(service.folder(key), name, text, before)
        return search_after(service.folder(key), name, text, after)

    def scale(key: str, workers: Annotated[int, Body(embed=True, strict=True)]) -> object:
        return service.scale(key, workers)

    files, job = catalog.target_of_files, catalog.target_of_job
    routes: list[tuple[str, str, Callable[..., Any], Callable[[str], str] | None]] = [
        ("GET", "targets", form.targets, None),
        ("GET", "runs", runs, None),
        ("GET", "overviews", overviews, None),
        ("GET", "sweeps/{key}", sweep, None),
        ("GET", "sweeps/{key}/bands", bands, None),
        ("POST", "sweeps/{key}/fetch", sweeps.fetch, sweeps.target_of),
        ("GET", "runs/{key}", catalog.overview, None),
        ("GET", "runs/{key}/curves", service.curves, files),
        ("GET", "runs/{key}/summary", summary, files),
        ("GET", "runs/{key}/events", service.events, files),
        ("GET", "runs/{key}/record", service.record, files),
        ("GET", "runs/{key}/files", service.files, files),
        ("GET", "runs/{key}/log", log, files),
        ("GET", "runs/{key}/search", search, files),
        ("GET", "runs/{key}/workers", service.workers, job),
        ("POST", "runs/{key}/stop", service.stop, job),
        ("POST", "runs/{key}/scale", scale, job),
    ]
    for method, path, work, target_of in routes:
        app.add_api_route(f"/api/{path}", calls.endpoint(work, target_of), methods=[method])

    @app.get("/api/calls/{call}")
    async def poll_call(call: str) -> Response:
        return await calls.respond(calls.find(call))

    @app.post("/api/runs")
    async def submit(request: Request) -> Response:
        try:
            filled = msgspec.json.decode(await request.body(), type=form.Form)
        except ClientDisconnect:
            raise UsageError("The form did not arrive whole. Send it again.") from None
        except ValueError as error:
            raise UsageError(f"This is not the form: {error}.") from None
        return await calls.respond(calls.start(filled.target, partial(service.submit, filled)))


def _refuse_both(before: int | None, after: int | None) -> None:
    if before is not None and after is not None:
        raise UsageError("Give before or after, and not both.")


def _add_downloads(
    app: FastAPI, service: DashboardService, calls: BackgroundCalls, token: str
) -> None:
    @app.get("/files/{key}")
    async def download(request: Request, key: str, name: str) -> Response:
        if not is_same(request.query_params.get("signature", ""), signature(token, key, name)):
            return _json({"error": "This link is not one that the dashboard made."}, 401)
        trust(request.scope)

        async def read(offset: int, length: int) -> FilePiece:
            call = calls.start(
                service.catalog.target_of_files(key),
                lambda: service.folder(key).read(name, offset, length),
            )
            piece: FilePiece = await calls.collect(call)
            return piece

        return await file_response(name, request.headers.get("range", ""), read)


def _add_assets(app: FastAPI) -> None:
    """Serve the page's files. They hold nothing of any run, and so need no token."""
    root = resources.files(__package__) / "assets"
    if not root.is_dir():
        raise RovingError(
            "This copy of Roving was shipped to a job, and has no dashboard. "
            "Run `roving dashboard` where you submit runs."
        )
    assets = {
        f"{prefix}{file.name}": (file.read_bytes(), kind)
        for prefix, folder in (("", root), ("vendor/", root / "vendor"))
        for file in folder.iterdir()
        if (kind := _ASSET_TYPES.get(os.path.splitext(file.name)[1]))
    }
    constants = f"export const AXES = {json.dumps(AXES)}, MOST_KEYS = {MOST_KEYS};"
    assets["constants.js"] = constants.encode(), _ASSET_TYPES[".js"]

    @app.get("/{name:path}")
    async def asset(name: str) -> Response:
        if not (found := assets.get(name or "index.html")):
            raise Missing("There is no such page.")
        return Response(found[0], media_type=found[1])


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        said = (f"{each['loc'][-1]}: {each['msg']}." for each in error.errors())
        return _json({"error": " ".join(said)}, 400)
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    fields = error.errors if isinstance(error, form.Rejected) else {}
    return _json({"error": str(error), "fields": fields}, status)


def _json(content: object, status: int = 200) -> Response:
    try:
        encoded = msgspec.json.encode(content)
    except UnicodeEncodeError:  # A name that is not UTF-8.
        encoded = json.dumps(msgspec.to_builtins(content)).encode()
    return Response(encoded, status, media_type="application/json")
