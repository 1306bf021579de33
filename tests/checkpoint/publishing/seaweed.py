"""A real S3 server on loopback, and a proxy in front of it that fails on demand."""

import http.client
import json
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

WEED = Path(sys.prefix, "seaweedfs", "bin", "weed")
KEY, SECRET = "made-up", "also-made-up"


def environment(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


def client(port, bucket="bucket"):
    options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    return S3Store(bucket, config={k.lower(): x for k, x in environment(port).items()}, **options)


def free_ports():
    """Ports below those that the system hands out, as it does for the server's own connections."""
    for port in random.SystemRandom().sample(range(12000, 30000), 1000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


@contextmanager
def serving(folder):
    """Yields its port. The first write makes the bucket."""
    assert WEED.exists(), "`make test-store` installs SeaweedFS"
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "keys").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    free = free_ports()
    ports = {
        f"{part}.port{kind}": next(free)
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.raftHashicorp"
    flags += " -master.electionTimeout=200ms -master.heartbeatInterval=100ms -volume.max=200"
    flags += " -master.volumeSizeLimitMB=256 -s3 -s3.config=keys -s3.port.iceberg=0 -dir=."
    flags += " -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
    command = [WEED, "server", *flags.split(), *(f"-{name}={x}" for name, x in ports.items())]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        for _ in range(600):
            with suppress(BaseError, OSError):
                obstore.put(client(ports["s3.port"]), "ready", b"yes" * 1000)
                break
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            time.sleep(0.1)
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "stall":
            self.server.ended.wait()
            return
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        if fault == "ignore the condition" and "If-None-Match" in self.headers:
            # The header is signed, so it stays, and what it would protect goes.
            obstore.delete(client(self.server.target), self.path.removeprefix("/bucket/"))
        status, headers, data = 401 if fault == "deny" else 503, [], b""
        if fault not in ("refuse", "deny"):
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                if fault != "lose the reply":
                    status, headers, data = reply.status, reply.getheaders(), reply.read()
        self.send_response(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        length = len(data)
        if self.command == "HEAD":
            length = next((x for name, x in headers if name.lower() == "content-length"), 0)
        self.send_header("Content-Length", str(length))
        self.server.reply_sizes.append(len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # A client that finds the queue full tries again only after a second.


@contextmanager
def proxy(port):
    """Set its `fault` to a function of a request's method and path."""
    with _Server(("127.0.0.1", 0), _Forward) as server:
        server.target, server.ended, server.fault = port, threading.Event(), lambda *_: None
        server.requests, server.reply_sizes = [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
