"""The server: who is answered, its routes, and its start and stop."""

import asyncio
import json
import os
import re
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, HTTPError, RequestHandler
from xstatic.pkg import leaflet

from pipeline.base.errors import RunError, UserError
from pipeline.base.redaction import logger_for
from pipeline.base.tokens import is_token, new_token
from pipeline.viewer.catalog import Catalog, ReplacedError
from pipeline.viewer.layers import UnfinishedError
from pipeline.viewer.requests import REQUESTS, Add, Draft, Edit, Request, ShapeError, Thumbnail, Train

log = logger_for(__name__)

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)  # a tunnel may change the port
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}
HOST = "127.0.0.1"
_LARGEST_BODY = 2**22


class Guarded(RequestHandler):
    """The base of every handler.

    The page's address has the token as `?token=`, and the page puts it first in each path. A cookie would not do, since
    browsers send it to every port of the host, and so to other users' servers.
    """

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        host, origin = (self.request.headers.get(name) for name in ("Host", "Origin"))
        if not _LOOPBACK.fullmatch(host or "") or origin not in (None, f"http://{host}"):
            raise HTTPError(403, reason="Only the viewer's own page on 127.0.0.1 or localhost is answered")
        token = self.request.path[1:].partition("/")[0] or self.get_query_argument("token", "")
        if not is_token(token, self.settings["token"]):
            raise HTTPError(403, reason="Open the complete address that seamfree view printed, with its token")

    def write_error(self, status_code: int, **details: Any) -> None:
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(self._reason)

    def log_exception(self, kind: Any, error: Any, traceback: Any) -> None:
        """Log unexpected errors alone, and without the address, which has the token."""
        if not isinstance(error, HTTPError):
            log.error("the viewer met an error", exc_info=error)


_FILES |= {name: Path(leaflet.BASE_DIR, name) for name in ("leaflet.js", "leaflet.css")}

_READING = ThreadPoolExecutor(4, "read")
_EDITING = ThreadPoolExecutor(1, "edit")  # one thread, so that changes keep their order
_TRAINING = ThreadPoolExecutor(1, "train")


def application(catalog: Catalog, token: str) -> Application:
    """Make the routes for some results. No request is logged, since each has the token."""
    routes: list[Any] = [
        ("/", _Page),
        (r"/[^/]+/static/([\w.-]+)", _File),
        (r"/[^/]+/results", _Catalog),
        (r"/[^/]+/results/(\d{1,9})/(\w+)", _Result),
    ]
    return Application(routes, catalog=catalog, token=token, default_handler_class=_Absent, log_function=lambda _: None)


class _Absent(Guarded):
    def prepare(self) -> None:
        super().prepare()
        raise HTTPError(404)


class _Page(Guarded):
    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.finish((_STATIC / "page.html").read_text(encoding="utf-8").replace("{token}", self.settings["token"]))


class _File(Guarded):
    def get(self, name: str) -> None:
        if name not in _FILES:
            raise HTTPError(404)
        self.set_header("Content-Type", f"{_TYPES[_FILES[name].suffix]}; charset=utf-8")
        self.finish(_FILES[name].read_bytes())


class _Working(Guarded):
    """A handler whose work runs on another thread."""

    _is_wanted = True

    def on_connection_close(self) -> None:
        self._is_wanted = self.request.method != "GET"  # the page drops the tiles that have left its view

    async def _reply(self, pool: ThreadPoolExecutor, work: Callable[[], Any]) -> None:
        self.set_header("Cache-Control", "no-store")
        try:
            answer = await asyncio.wrap_future(pool.submit(lambda: work() if self._is_wanted else Draft()))
        except UnfinishedError:
            answer = Draft()
        except (UserError, RunError, OSError) as error:
            self.set_status(409 if isinstance(error, ReplacedError) else 422)
            answer = {"error": str(error), "final": isinstance(error, ShapeError)}
        if isinstance(answer, dict):
            self.set_header("Content-Type", "application/json")
            self.finish(json.dumps(answer))
            return
        if isinstance(answer, Draft):
            self.set_status(202)
            answer = answer.picture
        else:
            self.set_header("Cache-Control", "private, max-age=3600")
        self.set_header("Content-Type", "image/png" if answer.startswith(b"\x89PNG") else "image/jpeg")
        self.finish(answer)


class _Catalog(_Working):
    async def get(self) -> None:
        await self._reply(_READING, self.settings["catalog"].describe)


class _Result(_Working):
    """The arguments are JSON: the body of a POST, or `?with=` of a GET. `?version=` is that of the page's result."""

    async def get(self, number: str, name: str) -> None:
        request = self._parse(name, self.get_query_argument("with", "{}"))
        await self._reply(_READING, partial(self._answer, int(number), request))

    async def post(self, number: str, name: str) -> None:
        request = self._parse(name, self.request.body)
        await self._reply(
            _TRAINING if isinstance(request, Train) else _EDITING, partial(self._answer, int(number), request)
        )
        if isinstance(request, Add):  # someone who draws will soon train
            _TRAINING.submit(import_module, "pipeline.viewer.training")

    def _parse(self, name: str, arguments: str | bytes) -> Request:
        if name not in REQUESTS or REQUESTS[name].method != self.request.method:
            raise HTTPError(404)
        try:
            return REQUESTS[name].model_validate_json(arguments)
        except ValidationError:
            raise HTTPError(400, reason="A value of the request is missing, or past its limit") from None

    def _answer(self, number: int, request: Request) -> Any:
        catalog: Catalog = self.settings["catalog"]
        version = self.get_query_argument("version", "") or catalog.version(number)
        if isinstance(request, Edit):  # a shape belongs to the image that it was drawn on, even if that is replaced
            return request.answer(catalog.opened(number, version))
        catalog.check(number, version)
        try:
            if isinstance(request, Thumbnail) and catalog.is_batch:  # the list must not push out the results in use
                with closing(catalog.open(number, version)) as opened:
                    return request.answer(opened)
            return request.answer(catalog.opened(number, version))
        finally:
            catalog.check(number, version)  # if it was replaced meanwhile, the answer or the error is of no use


@contextmanager
def serve(catalog: Catalog, port: int = 0) -> Iterator[str]:
    """Serve on another thread while the block runs, and give the page's address. Port 0 is any free one."""
    token = new_token()
    sockets = _listen(port)
    started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

    async def run() -> None:
        server = HTTPServer(application(catalog, token), max_body_size=_LARGEST_BODY)
        stop = asyncio.Event()
        server.add_sockets(sockets)
        started.set_result((asyncio.get_running_loop(), stop))
        await stop.wait()
        server.stop()
        await server.close_all_connections()

    thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
    thread.start()
    loop, stop = started.result()
    try:
        yield f"http://{HOST}:{sockets[0].getsockname()[1]}/?token={token}"
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


def _listen(port: int) -> list[socket.socket]:
    try:
        return bind_sockets(port, HOST)
    except OSError as error:
        log.info("port %d cannot be used (%s), so another is taken", port, error.strerror)
        return bind_sockets(0, HOST)


@contextmanager
def browser_on(address: str) -> Iterator[None]:
    """Open an address in the user's browser, if there is a screen.

    The browser gets a private file that leads there, since other users can read a command's arguments.
    """
    with tempfile.TemporaryDirectory(prefix="seamfree-") as folder:
        if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
            page = Path(folder, "open.html")
            page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">', encoding="utf-8")
            threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        yield
