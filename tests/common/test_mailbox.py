import asyncio
import select
import threading
import time

import zmq

from common.host.mailbox import Mailbox


def test_a_send_from_another_thread_does_not_hide_a_message_that_has_just_come():
    async def scenario(ours, theirs):
        mailbox = Mailbox(ours)
        receiving = asyncio.create_task(mailbox.receive())
        await asyncio.sleep(0)
        # The loop does not run from here on, so the send is the first to see the socket's signal.
        theirs.send(b"in")
        assert select.select([ours.fileno()], [], [], 10)[0]
        time.sleep(0.02)  # a send looks for news only if the last look is some milliseconds old
        sender = threading.Thread(target=mailbox.send, args=(b"out", b"and more"))
        sender.start()
        sender.join()
        assert await asyncio.wait_for(receiving, 10) == [b"in"]
        assert theirs.recv_multipart() == [b"out", b"and more"]
        mailbox.close()
        assert not mailbox.send(b"too late")

    with zmq.Context() as context, context.socket(zmq.PAIR) as ours, context.socket(zmq.PAIR) as theirs:
        ours.bind("inproc://pair")
        theirs.connect("inproc://pair")
        asyncio.run(scenario(ours, theirs))
