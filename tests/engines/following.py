"""Followers for tests: a `pydist follow` process, one that a test steps, and a URL that fails."""

import queue
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

from pydist.checkpoint.storage.lookup import open_storage
from pydist.serving.trainer.follower import Follower, FollowOptions
from tests.ranks import free_port


class FollowerProcess:
    def __init__(self, process):
        self.process, self.heard, self._lines = process, "", queue.Queue()
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put("")

    def hear(self, *texts):
        """Wait until each text has been said, in any order. Returns the line that had the last."""
        awaited = set(texts)
        while awaited:
            try:
                line = self._lines.get(timeout=240)
            except queue.Empty:
                line = ""
            self.heard += line
            assert line, f"{awaited} not in:\n{self.heard}"
            awaited = {text for text in awaited if text not in line}
        return line


@contextmanager
def following(place, *arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "pydist", "follow", place, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--poll=0.05"], **options) as process:
        follower = FollowerProcess(process)
        try:
            yield follower
        finally:
            process.terminate()
            follower.reader.join()


def step(model):
    for parameter in model.parameters():
        parameter.data.view(-1)[::97] += 0.05


def stepped_follower(place, *urls, **options):
    """A follower in this process, which polls only when it is told to."""
    return closing(Follower(open_storage(place), urls, FollowOptions(**options)))


def until(follower, condition):
    """Poll until `condition(news)` holds, and return that news."""
    for _ in range(600):
        if condition(news := follower.step()):
            return news
        time.sleep(0.1)
    raise AssertionError("the follower never got there")


def next_news(follower):
    return until(follower, lambda news: news is not None)


class Front:
    """A URL on loopback. It is down until `lead_to` gives it a server, and can be frozen."""

    def __init__(self):
        self._port, self._listener, self.is_thawed = free_port(), None, threading.Event()
        self.url = f"http://127.0.0.1:{self._port}"
        self.is_thawed.set()

    def lead_to(self, url):
        self._target = urlsplit(url).port
        if self._listener is None:
            self._listener = socketserver.ThreadingTCPServer(("127.0.0.1", self._port), self._relay)
            self._listener.daemon_threads = True
            threading.Thread(target=self._listener.serve_forever, args=(0.05,)).start()

    def _relay(self, client, *_):
        def pump(source, sink):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    self.is_thawed.wait()
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", self._target)) as server:
            threading.Thread(target=pump, args=(client, server), daemon=True).start()
            pump(server, client)

    def close(self):
        self.is_thawed.set()
        if self._listener:
            self._listener.shutdown()
            self._listener.server_close()
