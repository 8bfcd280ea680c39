"""A private debuginfod that has one file, and fails twice before it gives it: debuginfod.py FILE

It prints its port. It needs `pki` in the current directory, and the header X-Key.
"""

import ssl
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FILE = Path(sys.argv[1]).read_bytes()
failures = [500, 503]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["x-key"] != "s3cret":
            self.send_error(401)
        elif bytes.fromhex(self.path.split("/")[2]) not in FILE:
            self.send_error(404)
        elif failures:
            self.send_error(failures.pop())
        else:
            self.send_response(200)
            self.send_header("content-length", str(len(FILE)))
            self.end_headers()
            self.wfile.write(FILE)

    def log_message(self, *_):
        pass


context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
context.load_cert_chain("pki/127.0.0.1.pem", "pki/127.0.0.1.key")
server = HTTPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
