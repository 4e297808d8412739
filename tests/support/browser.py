"""Headless Chromium, driven through its DevTools protocol on a pair of pipes, so that no driver need be installed."""

import base64
import json
import os
import re
import select
import subprocess
from contextlib import contextmanager

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-extensions",
    # The first keeps a notebook's frame in its page's session. The others would start processes that no test uses.
    "--disable-features=IsolateSandboxedIframes,BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI",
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

    def open(self, file, width=1280, height=800, scale=1, phone=False, address=""):
        """Load a page afresh. A `phone` has a touch screen."""
        self.resize(width, height, scale, phone)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.prefer("light")
        self._mouse("mouseMoved", (0, 0))
        # With a new query each time, since an address that differs only after its # loads nothing.
        self._load("Page.navigate", url=f"{file.as_uri()}?{self._calls}{address}")

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def reload(self):
        """Load the page's address again, once the browser's own process has learnt of the last change to it."""
        while (found := self.history())[1][found[0]]["url"] != self.value("location.href"):
            self.settle()
        self._load("Page.reload")

    def _load(self, method, **params):
        self.events.clear()
        self.call(method, **params)
        while not self.reported("Page.loadEventFired"):
            self._next()

    @contextmanager
    def awaiting(self, event, **options):
        """Wait, at the end of the block, until the page has had this event and handled it."""
        listen = f"addEventListener('{event}', () => setTimeout(done), {{once: true, capture: true}})"
        self.value(f"void (window.awaited = new Promise(done => {listen}))", **options)
        yield
        self.value("window.awaited", **options)

    def history(self):
        """The number of the current entry, and all entries."""
        found = self.call("Page.getNavigationHistory")
        return found["currentIndex"], found["entries"]

    def go(self, by):
        """Press Back (-1) or Forward (1), within one page."""
        at, entries = self.history()
        with self.awaiting("popstate"):
            self.call("Page.navigateToHistoryEntry", entryId=entries[at + by]["id"])

    def resize(self, width, height, scale=1, phone=False):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=scale, mobile=phone
        )

    def value(self, script, **options):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True, **options)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, script="e.textContent", **options):
        """The script's value for each element `e` that matches."""
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {script})", **options)

    def rectangles(self, selector, **options):
        return self.each(selector, "(r => [r.left, r.top, r.right, r.bottom])(e.getBoundingClientRect())", **options)

    def settle(self):
        self.value("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def place(self, selector, number=0, at=(0.5, 0.5), **options):
        """A point of an element, given in fractions of its sides. Input goes to whatever lies on top there."""
        left, top, right, bottom = self.rectangles(selector, **options)[number]
        return left + at[0] * (right - left), top + at[1] * (bottom - top)

    def _mouse(self, kind, place, **options):
        self.call("Input.dispatchMouseEvent", type=kind, x=place[0], y=place[1], **options)

    def point(self, *target, **options):
        self._mouse("mouseMoved", self.place(*target, **options))

    def click(self, *target, **options):
        place = self.place(*target, **options)
        self._mouse("mousePressed", place, button="left", clickCount=1)
        self._mouse("mouseReleased", place, button="left", clickCount=1)

    def drag_over(self, selector, number=0, **options):
        """Drag the mouse from an element's left edge to its right one, and return the text that is then selected."""
        start, end = (self.place(selector, number, (x, 0.5), **options) for x in (0.001, 0.999))
        self._mouse("mousePressed", start, button="left", clickCount=1)
        self._mouse("mouseMoved", end, button="left")
        self._mouse("mouseReleased", end, button="left", clickCount=1)
        return self.value("getSelection().toString()", **options)

    def tap(self, *target, **options):
        x, y = self.place(*target, **options)
        with self.awaiting("click"):
            self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
            self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def clipboard(self, **options):
        """What Ctrl-V pastes."""
        self.value("pasted = null; document.onpaste = e => (pasted = e.clipboardData.getData('text'))", **options)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="v", modifiers=2, commands=["paste"])
        return self.value("pasted", **options)

    def type(self, text):
        """Replace the text of the field that has the focus."""
        self.call("Input.dispatchKeyEvent", type="keyDown", key="a", modifiers=2, commands=["selectAll"])
        self.call("Input.insertText", text=text)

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
