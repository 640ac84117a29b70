"""A stand-in for a ClickHouse server: the real engine (chDB) behind its HTTP interface.

It speaks as much of that interface as clickhouse-connect uses.
Usage: python clickhouse_front.py FOLDER PORT [USER:PASSWORD]
Inserts into the tables that $DISCARDED_TABLES names are read and acknowledged, but not stored.
"""

import base64
import os
import re
import sys
import tempfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import chdb

# Parameters of the interface itself; every other one is a setting of the query.
TRANSPORT = {
    "client_protocol_version",
    "database",
    "enable_http_compression",
    "http_headers_progress_interval_ms",
    "query",
    "query_id",
    "send_progress_in_http_headers",
    "session_id",
    "wait_end_of_query",
}
INSERT_WITH_DATA = re.compile(rb"\s*(INSERT INTO [^\n]*?) FORMAT (\w+)\n(.*)", re.DOTALL)
INSERTED_TABLE = re.compile(rb"\s*INSERT INTO `?(\w+)")
DISCARDED_TABLES = os.environb.get(b"DISCARDED_TABLES", b"").split()


def quoted(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def execute(folder, arguments, request):
    if (table := INSERTED_TABLE.match(request)) and table[1] in DISCARDED_TABLES:
        return b""
    bound = {name[6:]: value for name, value in arguments.items() if name.startswith("param_")}
    settings = [
        f"{name} = {quoted(value)}"
        for name, value in arguments.items()
        if name not in TRANSPORT and not name.startswith("param_")
    ]
    with closing(chdb.connect(folder)) as session:
        if database := arguments.get("database"):
            session.query(f"USE `{database}`")
        if settings:
            session.query(f"SET {', '.join(settings)}")
        if insert := INSERT_WITH_DATA.fullmatch(request):
            with tempfile.NamedTemporaryFile() as data:
                data.write(insert[3])
                data.flush()
                source = f"FROM INFILE {quoted(data.name)} FORMAT {insert[2].decode()}"
                session.query(f"{insert[1].decode()} {source}")
            return b""
        return session.query(request.decode(), "TabSeparated", params=bound).bytes()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        url = urlsplit(self.path)
        arguments = dict(parse_qsl(url.query, keep_blank_values=True))
        request = self.read_body()
        if "query" in arguments:
            request = arguments["query"].encode() + b"\n" + request
        if url.path == "/ping":
            return self.reply(200, b"Ok.\n")
        if self.server.login and self.headers["Authorization"] != self.server.login:
            return self.fail(403, "Code: 516. DB::Exception: Authentication failed")
        try:
            result = execute(self.server.folder, arguments, request)
        except Exception as error:
            return self.fail(500, str(error))
        return self.reply(200, result)

    do_GET = do_POST

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def fail(self, status, message):
        code = re.search(r"Code: (\d+)", message)
        self.reply(status, message.encode(), code[1] if code else "1002")

    def reply(self, status, body, code=None):
        self.send_response(status)
        if code:
            self.send_header("X-ClickHouse-Exception-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def main(folder, port, login=None):
    server = Server(("127.0.0.1", int(port)), Handler)
    server.folder = folder
    server.login = login and f"Basic {base64.b64encode(login.encode()).decode()}"
    with closing(chdb.connect(folder)):  # keeps the engine up between requests
        print("listening", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
