"""Transfer engines that move bytes as late as they may, or fail, with no dependence on time."""

from collections import deque

import kvtier


class ScriptedLink:
    def __init__(self, engine_class):
        self._engine_class = engine_class
        self.engines = []
        # How many polls a new transfer stays unfinished for.
        self.lag = lambda direction, engine: 0
        # None, "at once" or "midway".
        self.fault = lambda direction, engine: None

    def open(self, *arguments, **options):
        engine = self._engine_class(*arguments, **options)
        self.engines.append(_Engine(self, engine, len(self.engines)))
        return self.engines[-1]

    def in_flight(self, direction):
        return sum(len(engine.queues[direction]) for engine in self.engines)

    def run_all(self):
        """What synchronising the device does."""
        for engine in self.engines:
            for queue in engine.queues.values():
                while queue:
                    queue[0].run()


class _Engine:
    def __init__(self, link, real, number):
        self._link, self._real, self._number = link, real, number
        self.queues = {"backup": deque(), "load": deque()}
        self.stats, self.close = real.stats, real.close

    def backup(self, source, destination):
        return self._queue("backup", source, destination)

    def load(self, source, destination):
        return self._queue("load", source, destination)

    def _queue(self, direction, source, destination):
        fault = self._link.fault(direction, self._number)
        if fault == "at once":
            raise kvtier.UnavailableError("scripted failure")

        def move():
            count = len(source) // 2 if fault else len(source)
            getattr(self._real, direction)(source[:count], destination[:count]).synchronize()

        lag = self._link.lag(direction, self._number)
        return _Transfer(self.queues[direction], move, lag, fails=bool(fault))


class _Transfer:
    def __init__(self, queue, move, lag, fails):
        self._queue, self._move, self._lag, self._fails = queue, move, lag, fails
        queue.append(self)

    def run(self):
        while self in self._queue:
            self._queue.popleft()._move()

    def done(self):
        self._lag -= 1
        if self._lag >= 0 and self in self._queue:
            return False
        self.synchronize()
        return True

    def synchronize(self):
        self.run()
        if self._fails:
            raise kvtier.UnavailableError("scripted failure")

    wait = synchronize
