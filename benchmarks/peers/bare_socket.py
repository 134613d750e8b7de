"""The limit: reads a request into a reused buffer and answers with half as many bytes, computing nothing."""

import socket
import socketserver
import sys


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        buffer = memoryview(b"")
        while self.rfile.readline():
            headers = dict(line.lower().split(b":", 1) for line in iter(self.rfile.readline, b"\r\n"))
            length = int(headers[b"content-length"])
            if len(buffer) < length:
                buffer = memoryview(bytearray(length))
            self.rfile.readinto(buffer[:length])
            self.connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (length // 2), socket.MSG_MORE)
            self.connection.sendall(buffer[: length // 2])


if __name__ == "__main__":
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
