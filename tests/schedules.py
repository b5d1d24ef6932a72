"""Lets the interpreter run programs that wait for each other.

Each program is a thread, and keeps the turn until it polls a counter. Races are the business of the
stand-in card.
"""

import threading
from collections import deque

# So many polls, with no arrival between them, are a deadlock.
_PATIENCE = 2000


class Deadlock(Exception):
    pass


class _Abandoned(BaseException):
    """Another program has failed."""


class Schedule:
    def __init__(self, on_turn):
        """`on_turn(program)` is called whenever one is about to go on."""
        self.on_turn, self.queue = on_turn, deque()  # its first has the turn

    def run(self, programs, body):
        self.queue, self.error, self.polls = deque(programs), None, 0
        self.turns = {program: threading.Semaphore(0) for program in programs}
        threads = [
            threading.Thread(target=self._program, args=(p, body), daemon=True) for p in programs
        ]
        for thread in threads:
            thread.start()
        self._hand_on()
        for thread in threads:
            thread.join()
        if self.error:
            raise self.error

    def arrive(self):
        self.polls = 0

    def wait(self):
        if not self.queue:
            return
        self.polls += 1
        if self.polls > _PATIENCE:
            raise Deadlock
        own = self.queue[0]
        self.queue.rotate(-1)
        self._hand_on()
        self._await(own)

    def _hand_on(self):
        if self.queue:
            self.turns[self.queue[0]].release()

    def _await(self, program):
        self.turns[program].acquire()
        if self.error:
            raise _Abandoned
        self.on_turn(program)

    def _program(self, program, body):
        try:
            self._await(program)
            body()
        except BaseException as error:
            self.error = self.error or error
        self.queue.popleft()
        self._hand_on()
