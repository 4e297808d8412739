"""A plain web server's handler that takes range requests, and fails for as many as its server has `outages`."""

import http.server
import re


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.send_error(503) if self.is_down() else super().do_HEAD()

    def do_GET(self):
        if self.is_down() or "Range" not in self.headers:
            return self.send_error(503) if self.is_down() else super().do_GET()
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(self.translate_path(self.path), "rb") as file:
            body = file.read()[start : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def is_down(self):
        self.server.outages -= (down := self.server.outages > 0 and self.path.endswith("dataset.json"))
        return down
