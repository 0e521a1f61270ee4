"""The side that is read from. As a program, it serves one session on a connection that it inherits."""

import logging
import os
import socket
import sys
import time

import msgspec

from kvtransfer import TransferError
from kvtransfer.bench import session
from kvtransfer.bench.session import Blast, Channel, Cpu, Open, Opened, Refused, Side
from kvtransfer.buffers import SharedBuffer


def serve(connection: socket.socket, side: Side) -> None:
    """Returns, or raises OSError, when the reader leaves."""
    channel = Channel(connection)
    request = channel.receive(Open)
    try:
        if request.version != session.VERSION or request.size < 1 or not 0 <= request.seed < 2**64:
            raise TransferError("it is another version of this benchmark. Use the same on both sides.")
        session.check_room(2 * request.size)
        buffer = side.allocate(request.size, request.backend)
        contents = session.pattern(request.size, request.seed)
        if isinstance(buffer, SharedBuffer):
            buffer.prepare(0, request.size)  # as a worker's steps do
        session.overwrite(buffer, request.size, session.on_device_of(buffer, contents))
        transport = side.transport(buffer, request.backend, channel)
    except TransferError as error:
        channel.send(Refused(str(error)))
        return
    with transport:
        channel.send(Opened(transport.endpoint))
        while True:
            match channel.receive(Blast | Cpu):
                case Blast(size):
                    connection.sendall(contents[:size].data)
                case Cpu():
                    channel.send(Cpu(time.process_time()))


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the reader gives the same ones
    try:
        serve(socket.socket(fileno=int(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=Side))
    except (OSError, KeyboardInterrupt):
        os._exit(0)
