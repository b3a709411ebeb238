"""A TCP proxy between a worker and a test's own server, which can lose what passes."""

import contextlib
import socket
import threading

from worker.sandbox.process import HOST, free_port


class Proxy(contextlib.ExitStack):
    """`fate(request)` says what becomes of each piece that a client sends.

    None passes it on, "swallow" does not, and "lose reply" passes it on and hangs up on the answer.
    `rewrite(request)` is what is passed on. New connections go to the port `target`.
    """

    def __init__(self, port):
        super().__init__()
        self.fate, self.lost_replies = lambda request: None, 0
        self.target, self.rewrite = port, lambda request: request
        self.port = free_port()
        listener = socket.create_server((HOST, self.port))
        self.callback(_hang_up, listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        is_doomed = threading.Event()

        def relay_replies(server):
            with contextlib.suppress(OSError):
                while reply := server.recv(1 << 20):
                    if is_doomed.is_set():
                        self.lost_replies += 1
                        break
                    client.sendall(reply)
            _hang_up(client)

        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(_hang_up, client)
            stack.callback(_hang_up, server := socket.create_connection((HOST, self.target)))
            replies = threading.Thread(target=relay_replies, args=(server,), daemon=True)
            replies.start()
            while request := client.recv(1 << 20):
                if (fate := self.fate(request)) == "lose reply":
                    is_doomed.set()
                if fate != "swallow":
                    server.sendall(self.rewrite(request))
            if is_doomed.is_set():  # the client has given up, but the server is still to get to its answer
                replies.join()


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
