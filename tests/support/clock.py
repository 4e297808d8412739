"""A clock that sleeping moves at once, so that a wait before another try takes no time."""

import math
import time


class Clock:
    def __init__(self):
        self.slept, self.alarm, self.ring = 0, math.inf, None
        self._monotonic, self._sleep = time.monotonic, time.sleep

    def monotonic(self):
        return self._monotonic() + self.slept

    def sleep(self, seconds):
        if seconds < 0.1:  # someone polls
            return self._sleep(seconds)
        if self.slept + seconds >= self.alarm:
            self.ring()
        self.slept += seconds
