"""An S3 server on loopback, whose requests a test can watch and fail."""

import contextlib
import itertools
import os
import threading
from typing import NamedTuple

import fsspec
from werkzeug.serving import WSGIRequestHandler, make_server

_BUCKETS = itertools.count()  # moto keeps them for the process, whichever server made them
_STATUS = {"InternalError": 500, "AccessDenied": 403, "NotImplemented": 501}


class Request(NamedTuple):
    method: str
    path: str
    query: str
    environ: dict


class LostAnswer(str):
    """An error code that is sent although the request was carried out."""


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app  # not in each forked process

        self._app, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.fault = lambda request: None  # returns the code of an error to answer with
        self._http = make_server("127.0.0.1", 0, self, threaded=True, request_handler=_Quiet)
        self.endpoint = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def __call__(self, environ, start_response):
        request = Request(
            *map(environ.get, ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING")), environ
        )
        if (code := self.fault(request)) is None:
            with self._one_at_a_time:  # or moto's conditional write would not be atomic
                return list(self._app(environ, start_response))
        if isinstance(code, LostAnswer):
            with self._one_at_a_time:
                list(self._app(environ, lambda *_: None))
        else:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(f"{_STATUS[code]} {code}", [("Content-Type", "application/xml")])
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return [] if request.method == "HEAD" else [body]

    @contextlib.contextmanager
    def failing(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            self.fault = lambda request: None

    def new_bucket(self):
        client().mkdir(name := f"bucket-{next(_BUCKETS)}")
        return f"s3://{name}"

    def close(self):
        self._http.shutdown()
        self._http.server_close()


def client():
    return fsspec.filesystem("s3", use_listings_cache=False)


def use(endpoint):
    """In a process of a test's own."""
    os.environ["AWS_ENDPOINT_URL"] = endpoint


def outage(request):
    return "InternalError"


def contents(url):
    """Each file below `url`, by its path from there."""
    root = url.removeprefix("s3://") + "/"
    return {name.removeprefix(root): client().cat_file(name) for name in client().find(url)}
