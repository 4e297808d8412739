"""Headless Chromium, driven through its DevTools protocol on a pair of pipes, so that no driver need be installed."""

import base64
import json
import os
import re
import select
import subprocess

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-features=IsolateSandboxedIframes",  # so that a notebook's frame is part of its page's session
]
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
_SECONDS = 60


def samples_on(page):
    """What a gallery's text holds for its script, read without a browser."""
    return json.loads(re.search(r'"application/json">(.*?)</script>', page)[1])["samples"]


class Browser:
    """One tab. `events` has what it has reported since the last `open`."""

    def __init__(self, program, profile):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        on_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        command = [*on_pipes, program, *_FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._calls, self._session, self.events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        self._process.stdin.close()  # which ends the browser
        try:
            self._process.wait(_SECONDS)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._next()).get("id") != self._calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def _next(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _SECONDS)[0], "the browser does not answer"
            more = self._process.stdout.read(1 << 20)
            assert more, "the browser has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def reported(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, file, width=1280, height=800, scheme="light", scale=1):
        self.resize(width, height, scale)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.reported("Page.loadEventFired"):
            self._next()

    def resize(self, width, height, scale=1):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=scale, mobile=False
        )

    def value(self, script, **options):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True, **options)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, script="e.textContent", **options):
        """The script's value for each element `e` that matches."""
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {script})", **options)

    def rectangles(self, selector):
        return self.each(selector, "(r => [r.left, r.top, r.right, r.bottom])(e.getBoundingClientRect())")

    def settle(self):
        self.value("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def point(self, selector, number=0, at=(0.5, 0.5), click=False):
        """Moves the mouse over an element, to whatever lies on top there."""
        left, top, right, bottom = self.rectangles(selector)[number]
        place = {"x": left + at[0] * (right - left), "y": top + at[1] * (bottom - top)}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        for kind in ("mousePressed", "mouseReleased") if click else ():
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def press(self, *keys):
        for key in keys:
            text = "\r" if key == "Enter" else key if len(key) == 1 else ""
            code = _KEY_CODES.get(key) or ord(key.upper())
            for kind in ("keyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, key=key, text=text, windowsVirtualKeyCode=code)

    def screenshot(self):
        self.value("Promise.allSettled([...document.images].map(image => image.decode()))")
        self.value("Promise.allSettled(document.getAnimations().map(animation => animation.finished))")
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
