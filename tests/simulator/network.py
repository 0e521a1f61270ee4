"""Control links, as ZeroMQ over TCP gives them: in order, late by any amount, and lossy only at a break."""

from collections import deque

from tests.simulator.clock import Actor


class Process(Actor):
    """It gets `receive(end, message)` and `broken(end)` from its links."""

    def __init__(self, world, name):
        super().__init__(world.clock, name)
        self.world, self.ends = world, []
        self.cut_until = {}  # by peer: nothing that it sends there arrives sooner

    def connect(self, other):
        name = f"{self.name}#{next(self.world.link_numbers)}".encode()
        ours, theirs = End(self, name), End(other, name)
        ours.far, theirs.far = theirs, ours
        other.accept(theirs)
        return ours

    def delay_to(self, other):
        clock = self.clock
        return max(self.cut_until.get(other, 0) - clock.now, 0) + clock.about(self.world.conditions.latency)

    def exit(self, why):
        if self.alive:
            self.note("EXITS:", why)
            self.alive = False
            for end in list(self.ends):
                end.close()

    def broken(self, end):
        pass


class End:
    """One end of a connection."""

    def __init__(self, owner, name):
        self.owner, self.name = owner, name
        self.far, self.open, self._inbox = None, True, deque()
        self.flushes = deque()  # when each Flush on its way was asked for
        owner.ends.append(self)

    def send(self, message):
        """False once this side knows that the connection has ended."""
        far = self.far
        if self.open and far.open:
            far._inbox.append(message)
            # Each event takes the oldest message, so the order holds whatever the delays.
            far.owner.after(self.owner.delay_to(far.owner), far._deliver)
        return self.open

    def close(self):
        """Sockets do not linger, so the last messages may be lost. The other side finds out later."""
        if not self.open:
            return
        self.open, far = False, self.far
        self.owner.ends.remove(self)
        self._inbox.clear()
        for _ in range(self.owner.clock.rng.randint(0, len(far._inbox))):
            far._inbox.pop()
        far.owner.after(self.owner.delay_to(far.owner), far.reset)

    def reset(self):
        """The connection ends under its owner."""
        if self.open:
            self.owner.note("loses link", self.name.decode())
            self.close()
            self.owner.broken(self)

    def _deliver(self):
        if self._inbox:
            owner, message = self.owner, self._inbox.popleft()
            if owner.clock.trace:
                owner.note("<-", self.far.owner.name, message)
            owner.receive(self, message)
