"""A store for pushes, over mutual TLS, in the current directory.

It prints its port, answers 503 while a file `down` exists, and keeps each request as a line of `pushes`.
"""

import json
import ssl
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import ExportProfilesServiceRequest


def leaves(body):
    request = ExportProfilesServiceRequest.FromString(body)
    tables, sums = request.dictionary, {}
    for table in (tables.mapping_table, tables.location_table, tables.function_table, tables.attribute_table, tables.stack_table):
        assert table[0].ByteSize() == 0
    assert tables.string_table[0] == "" and tables.link_table[0].trace_id == bytes(16)
    for resource in request.resource_profiles:
        service = next(it.value.string_value for it in resource.resource.attributes if it.key == "service.name")
        for profile in resource.scope_profiles[0].profiles:
            assert profile.time_unix_nano and profile.duration_nano
            for sample in profile.samples:
                location = tables.location_table[tables.stack_table[sample.stack_index].location_indices[0]]
                function = tables.function_table[location.lines[0].function_index]
                names = [tables.string_table[at] for at in (profile.sample_type.type_strindex, function.name_strindex)]
                key = " ".join([service, *names])
                sums[key] = sums.get(key, 0) + sample.values[0]
    return sums


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        is_down = Path("down").exists()
        if not is_down:
            content = leaves(body) if self.path == "/v1development/profiles" else body.hex()
            with open("pushes", "a") as pushes:
                print(json.dumps({"path": self.path, "headers": dict(self.headers), "content": content}), file=pushes)
        self.send_response(503 if is_down else 200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="pki/ca.pem")
context.load_cert_chain("pki/127.0.0.1.pem", "pki/127.0.0.1.key")
context.verify_mode = ssl.CERT_REQUIRED
server = HTTPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
