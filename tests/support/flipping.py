"""Forked servers in which a test can flip one byte of a rank's next read.

The flip stands in for a faulty card or driver: it comes after the real backend has read, and before
anyone is told so.
"""

from concurrent.futures import Future
from functools import partial

from tests.support import forked


class Flips:
    def __init__(self, folder, monkeypatch):
        """It holds for the forked servers that start from now on."""
        self._folder = folder
        monkeypatch.setattr(forked, "_Command", partial(_Flipping, folder))

    def next_read(self, rank=0, share=0.0):
        """`share` is how far into the read, from 0 to 1."""
        (self._folder / f"flip {rank}").write_text(str(share))


class _Flipping(forked._Command):
    def __init__(self, folder, *arguments):
        super().__init__(*arguments)
        self._folder = folder

    def run(self):
        from engine.worker import mover

        def open_transport(settings, rank, buffer, *others, real=mover.open_transport):
            transport = real(settings, rank, buffer, *others)
            transport.read = partial(_read, transport.read, buffer, self._folder / f"flip {rank}")
            return transport

        mover.open_transport = open_transport
        super().run()


def _read(real, buffer, trigger, peer, pieces):
    def landed(reading):
        if reading.exception():
            told.set_exception(reading.exception())
            return
        if share is not None:
            piece = pieces[round(share * (len(pieces) - 1))]
            buffer.array[piece.local + round(share * (piece.size - 1)) | 3] ^= 0x40  # a float32's exponent
        told.set_result(None)

    told, share = Future(), float(trigger.read_text()) if trigger.exists() else None
    trigger.unlink(missing_ok=True)
    real(peer, pieces).add_done_callback(landed)
    return told
