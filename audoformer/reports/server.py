"""The local web server of `review`. It answers only its own page, in a browser on this machine."""

import io
import json
import re
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from audoformer.errors import InputError, TrainingError
from audoformer.reports.labelling import Labelling, digit_keys
from audoformer.reports.progress import STEPS
from audoformer.reports.review_file import Answer

_LOOPBACK = "127.0.0.1"
_LARGEST_SIDE = 1280
_LARGEST_REQUEST = 2**20
_FAILURES = InputError, TrainingError, OSError


class ReviewServer(ThreadingTCPServer):
    """Its address holds a secret token, without which it answers nothing."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, labelling: Labelling, port: int) -> None:
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on --port {port}: {error}. Leave it out for a free one."
            ) from error
        self.labelling = labelling
        self.lock = threading.Lock()
        """Held by whichever thread uses the `labelling`."""
        self.token = labelling.progress.token
        self.hosts = [f"{name}:{self.server_address[1]}" for name in (_LOOPBACK, "localhost")]
        self.url = f"http://{self.hosts[0]}/{self.token}/"

    def service_actions(self) -> None:
        """`serve_forever` calls this between requests."""
        with self.lock, suppress(*_FAILURES):  # the page's next request reports them
            self.labelling.watch()

    def answer(self, request: Any) -> dict[str, Any]:
        """Carry out a request of the page, and return its new state or an "error".

        A request is one of these. A label is a class's index, or -1 for none of the classes.
            {}                                     nothing changes
            {"step": step}                         go to this step
            {"step": step, "label": [image, label]}
            {"step": step, "skip": image}
            {"undo": [image, label]}               with a label of null for a skip
            {"unskip": true}                       show the skipped images again
        """
        self._require_valid(request)
        labelling = self.labelling
        with self.lock:
            try:
                if "label" in request:
                    labelling.label(Answer(*request["label"]), request["step"])
                elif "skip" in request:
                    labelling.skip(request["skip"], request["step"])
                elif "undo" in request:
                    image, label = request["undo"]
                    if labelling.undo(image, label):
                        return labelling.state(show_again=image)
                elif "unskip" in request:
                    labelling.unskip()
                elif "step" in request:
                    labelling.go_to(request["step"])
                return labelling.state()
            except _FAILURES as error:
                return {"error": str(error)}

    def _require_valid(self, request: Any) -> None:
        images = range(len(self.labelling.run.names))
        labels = range(-1, len(self.labelling.run.classes))
        if not isinstance(request, dict) or request.get("step", STEPS[0]) not in STEPS:
            raise ValueError("no such step")
        if "label" in request:
            image, label = request["label"]
            if not (_is_among(image, images) and _is_among(label, labels)):
                raise ValueError("no such image or class")
        if "skip" in request and not _is_among(request["skip"], images):
            raise ValueError("no such image")
        if "undo" in request and not _is_among(request["undo"][0], images):
            raise ValueError("no such image")


def _is_among(number: Any, valid: range) -> bool:
    return type(number) is int and number in valid


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        run = self.server.labelling.run
        route = self._route()
        if route is None:
            self.send_error(
                HTTPStatus.FORBIDDEN, explain="Open the whole address that `review` printed when it started"
            )
        elif route == "":
            page = Path(__file__).with_name("review.html").read_text(encoding="utf-8")
            self._send(page.replace("NONCE", self.server.token).encode(), "text/html; charset=utf-8")
        elif route == "run":
            facts = {"name": run.folder.resolve().name, "classes": run.classes}
            self._send(json.dumps(facts | {"digitKeys": digit_keys(run.classes)}).encode())
        elif re.fullmatch(r"image/[0-9]{1,9}", route):
            self._send_picture(int(route.removeprefix("image/")))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        route = self._route()
        is_from_own_page = self.headers["Origin"] == f"http://{self.headers['Host']}"
        if route == "step" and is_from_own_page:
            self._answer_request()
        elif route == "quit" and is_from_own_page:
            self._send(b"{}")
            self.server.shutdown()
        else:
            self.send_error(HTTPStatus.FORBIDDEN)

    def handle(self) -> None:
        with suppress(ConnectionError):  # the tab was closed
            super().handle()

    def log_message(self, *_: Any) -> None:
        """Print nothing for each request."""

    def _route(self) -> str | None:
        """The path after the token, or None if the request may not be answered."""
        start = f"/{self.server.token}/"
        knows_token = secrets.compare_digest(self.path[: len(start)].encode(), start.encode())
        # Another site can make its own name lead here (DNS rebinding), but that name stays in `Host`.
        if knows_token and self.headers["Host"] in self.server.hosts:
            return self.path[len(start) :]
        return None

    def _answer_request(self) -> None:
        try:
            length = int(self.headers["Content-Length"])
            if not 0 < length <= _LARGEST_REQUEST:
                self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
                return
            reply = self.server.answer(json.loads(self.rfile.read(length)))
        except (ValueError, TypeError, LookupError, RecursionError):
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        self._send(json.dumps(reply).encode())

    def _send_picture(self, image: int) -> None:
        run = self.server.labelling.run
        with self.server.lock:
            picture = run.picture(image, _LARGEST_SIDE) if image < len(run.names) else None
        if picture is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        buffer = io.BytesIO()
        picture.save(buffer, "JPEG", quality=95, subsampling=0)
        self._send(buffer.getvalue(), "image/jpeg")

    def _send(self, content: bytes, content_type: str = "application/json") -> None:
        nonce = f"'nonce-{self.server.token}'"
        headers = {
            "Content-Type": content_type,
            "Content-Length": str(len(content)),
            "Content-Security-Policy": f"default-src 'none'; script-src {nonce}; style-src {nonce}; "
            "img-src 'self' data:; connect-src 'self'; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cache-Control": "no-store",
        }
        self.send_response(HTTPStatus.OK)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
