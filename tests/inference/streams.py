"""A camera's web server, on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2

from tests.inference.samples import picture


def motion_jpeg(seeds):
    images = (cv2.imencode(".jpg", picture(seed))[1].tobytes() for seed in seeds)
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
    return b"".join(part % (len(image), image) for image in images)


@contextmanager
def serving(monkeypatch, bodies, hang_up=None):
    """Yield the address of a server that gives each connection the next body, and then only errors.

    With the event `hang_up`, a connection stays open until that is set.
    """
    remaining = iter(bodies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = next(remaining, None)
            self.send_response(200 if body else 503)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body or b"")
            if hang_up:
                hang_up.wait(60)

        def log_message(self, *_):
            pass

    monkeypatch.delenv("http_proxy", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
