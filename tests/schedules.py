"""Runs the programs of a launch at once, in a seeded random order.

Each program is a thread, and one has the turn at a time. It may lose the turn at any access to
memory. Some programs are given it much more often than others, so they run as far ahead as the
kernel's barriers let them.
"""

import random
import threading

# So many looks at a counter, with nothing stored between them, are a deadlock.
_PATIENCE = 20_000


class Deadlock(Exception):
    pass


class _Abandoned(BaseException):
    """Another program has failed."""


class Schedule:
    def __init__(self, seed, on_turn):
        """`on_turn(program)` is called whenever one is about to go on."""
        self.random, self.on_turn = random.Random(seed), on_turn
        self.turns, self.current, self.error, self.looks = {}, None, None, 0

    def run(self, programs, body):
        self.turns = {program: threading.Semaphore(0) for program in programs}
        self.shares = {program: self.random.choice([1, 4, 16]) for program in programs}
        self.restless = self.random.choice([0.02, 0.2, 0.7])
        threads = [
            threading.Thread(target=self._program, args=(p, body), daemon=True) for p in programs
        ]
        for thread in threads:
            thread.start()
        self._hand_on()
        for thread in threads:
            thread.join()
        error, self.current, self.error = self.error, None, None
        if error:
            raise error

    def access(self, waits=False, changes=False):
        """Call before each. A program that `waits` is looking at a counter."""
        if self.current is None:
            return
        self.looks = 0 if changes else self.looks + waits
        if self.looks > _PATIENCE:
            raise Deadlock
        if waits or self.random.random() < self.restless:
            own = self.current
            self._hand_on(evenly=waits)
            self._await(own)

    def _hand_on(self, evenly=False):
        if programs := list(self.turns):
            shares = None if evenly else [self.shares[program] for program in programs]
            self.current = self.random.choices(programs, shares)[0]
            self.turns[self.current].release()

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
        del self.turns[program]
        self._hand_on()
