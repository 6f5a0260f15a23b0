"""An example of an HTTP service for an export. Copy it beside standalone.py: it needs nothing more than that does.

    python serve.py model.onnx [--conf best] [--port 8000]
    curl --data-binary @photo.jpg http://127.0.0.1:8000/

POST an image file to get its detections as JSON. GET describes the model. There is no authentication and no TLS, so
put a reverse proxy in front of it before you let other machines in with --host.
"""

import argparse
import json
import os
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any

# A small file can hold a huge image. OpenCV reads this limit when it is imported.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", "64000000")

import cv2
from standalone import Model, decode_image

MAX_PIXELS = int(os.environ["OPENCV_IO_MAX_IMAGE_PIXELS"])


class Service(ThreadingHTTPServer):
    """Receives many uploads at once, and decodes and searches one at a time, which bounds the pixels in memory."""

    request_queue_size = 64

    def __init__(self, address: tuple[str, int], model: Model, max_bytes: int) -> None:
        super().__init__(address, Handler)
        self.model, self.max_bytes, self._turn = model, max_bytes, Lock()

    def detect(self, upload: bytes) -> list[dict[str, Any]]:
        """Return the detections in an image file. Raises ValueError, with the remedy, if it cannot be searched."""
        with self._turn:
            try:
                image = decode_image(upload)
            except (ValueError, cv2.error):
                raise ValueError(
                    f"The body is not an image file of at most {MAX_PIXELS:,} pixels. "
                    "Send the file itself, not a form, as `curl --data-binary @photo.jpg` does."
                ) from None
            return self.model.describe(self.model(image))


class Handler(BaseHTTPRequestHandler):
    """Answers in JSON. A refusal is {"error": the cause and the remedy}."""

    server: Service
    protocol_version = "HTTP/1.1"  # Or curl would wait a second before each large upload.
    timeout = 30

    def do_GET(self) -> None:
        self.answer({key: self.server.model.metadata[key] for key in ("task", "classes", "size")})

    def do_POST(self) -> None:
        stated, limit = self.headers.get("Content-Length", ""), self.server.max_bytes
        if not stated.isdecimal():
            self.send_error(HTTPStatus.LENGTH_REQUIRED, "Send an image file, with its Content-Length.")
        elif int(stated) > limit:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"Send at most {limit:,} bytes (--max-mb).")
            self.discard(int(stated))
        elif len(upload := self.rfile.read(int(stated))) < int(stated):
            self.send_error(HTTPStatus.BAD_REQUEST, "The upload broke off. Send it again.")
        else:
            try:
                self.answer(self.server.detect(upload))
            except ValueError as error:
                self.send_error(HTTPStatus.BAD_REQUEST, str(error))

    def discard(self, count: int) -> None:
        """Most clients read no answer until they have sent all."""
        while count and (part := self.rfile.read(min(count, 2**16))):
            count -= len(part)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.answer({"error": message or HTTPStatus(code).phrase}, code)

    def answer(self, content: object, status: int = HTTPStatus.OK) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--conf", metavar="X|best|A=X,B=Y", help="the thresholds (default: as at export)")
    parser.add_argument("--host", default="127.0.0.1", help="default: only this machine can connect")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--max-mb", type=int, default=32, help="the largest upload (default: 32)")
    args = parser.parse_args()
    try:
        service = Service((args.host, args.port), Model(args.model, args.conf), args.max_mb * 10**6)
    except Exception as error:  # The runtimes' errors share no other base.
        parser.exit(2, f"error: cannot serve {args.model} on {args.host}:{args.port}: {error}\n")
    with service, suppress(KeyboardInterrupt):
        print("Serving on http://{}:{}/".format(*service.server_address), flush=True)
        service.serve_forever()


if __name__ == "__main__":
    main()
