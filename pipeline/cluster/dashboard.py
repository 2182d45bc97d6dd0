"""Dask's dashboard, loaded when it is first visited. Importing Bokeh would add a fifth to the start of every run."""

from typing import Any

from distributed import Scheduler
from tornado import web
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest


def serve_dashboard(scheduler: Scheduler) -> None:
    """Add the dashboard to a scheduler that was started without one."""
    scheduler.http_application.add_application(_Loader(scheduler))


class _Loader(web.Application):
    """It has no pages. Dask asks each application in turn, so the one that this adds gets the same request."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler, self._loaded = scheduler, False

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> HTTPMessageDelegate:  # type: ignore[override]
        if not self._loaded:
            from distributed.dashboard.scheduler import connect

            connect(self._scheduler.http_application, self._scheduler.http_server, self._scheduler, prefix="/")
            self._loaded = True
        return super().find_handler(request, **options)
