"""Small servers on loopback that speak OpenAI's and OpenEnv's protocols."""

import json
import random
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from websockets import ConnectionClosed
from websockets.sync.server import serve


class _Completions(BaseHTTPRequestHandler):
    """Answers with `server.answer(request)`, once the server's `faults` are used up.

    A fault is a status, a status with headers and a body, or a reply's text or message.
    """

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append((self.path, self.headers["Authorization"], request))
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
            fault = server.faults.pop(0) if server.faults else None
        time.sleep(server.delay)
        reply = server.answer(request) if fault is None else fault
        if isinstance(reply, int):
            reply = reply, {}, "{}"
        if not isinstance(reply, tuple):
            message = {"content": reply} if isinstance(reply, str) else reply
            ending = message.get("finish_reason", "stop")
            choices = [{"message": message, "finish_reason": ending}]
            reply = 200, {}, json.dumps({"choices": choices})
        with server.lock:
            server.busy -= 1
        self.send_response(reply[0])
        for header in reply[1].items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(reply[2].encode())

    def log_message(self, *_):
        pass


@contextmanager
def chat_server(answer, delay=0.0):
    kind = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})
    with kind(("127.0.0.1", 0), _Completions) as server:
        vars(server).update(requests=[], faults=[], busy=0, busiest=0, lock=threading.Lock())
        server.answer, server.delay = answer, delay
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class Coins:
    """An OpenEnv server. Each turn shows a coin, and naming its side earns 1, and otherwise -0.5.

    tests/manual/openenv_server.py checks the same behaviour against OpenEnv's own server.
    """

    def __init__(self, capacity=4, turns=2, drops_seed="", delay=0.0, lists=True):
        vars(self).update(capacity=capacity, turns=turns, drops_seed=drops_seed, delay=delay)
        self.sessions = self.busy = self.busiest = 0
        self.is_dead, self.lock = lambda: False, threading.Lock()
        side = {"type": "string"} | ({"enum": ["heads", "tails"]} if lists else {})
        fields = {"metadata": {"type": "object"}, "side": {"$ref": "#/$defs/Side"}}
        self.schema = {"properties": fields, "required": ["side"], "$defs": {"Side": side}}

    @contextmanager
    def running(self):
        with serve(self._session, "127.0.0.1", 0, process_request=self._http) as server:
            self.url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield self
            self.is_dead = lambda: True

    def _http(self, connection, request):
        if self.is_dead():
            return connection.respond(503, "")
        if request.path == "/schema":
            return connection.respond(200, json.dumps({"action": self.schema}))

    def _session(self, socket):
        with self.lock:
            is_full = self.sessions >= self.capacity
            self.sessions += not is_full
        if is_full:
            return socket.send(json.dumps({"type": "error", "data": {"code": "CAPACITY_REACHED"}}))
        state = {}
        with suppress(ConnectionClosed):
            for text in socket:
                if self.is_dead():
                    break
                socket.send(json.dumps(self._reply(state, **json.loads(text))))
        with self.lock:
            self.sessions -= 1

    def _reply(self, state, type, data):
        reward = None
        if type == "reset":
            rng = random.Random(None if self.drops_seed == "at once" else data["seed"])
            state.update(rng=rng, left=self.turns, table=rng.randrange(10**6))
        elif data["side"] not in ("heads", "tails"):
            code = "EXECUTION_ERROR" if data["side"] == "edge" else "VALIDATION_ERROR"
            return {"type": "error", "data": {"code": code, "message": "no such side"}}
        else:
            with self.lock:
                self.busy += 1
                self.busiest = max(self.busiest, self.busy)
            time.sleep(self.delay)
            with self.lock:
                self.busy -= 1
            reward, state["left"] = data["side"] == state["coin"] or -0.5, state["left"] - 1
            state["rng"] = random.Random() if self.drops_seed == "later" else state["rng"]
        state["coin"] = state["rng"].choice(["heads", "tails"])
        seen = {"table": state["table"], "coin": state["coin"], "metadata": {"at": time.time()}}
        data = {"observation": seen, "reward": reward, "done": not state["left"]}
        return {"type": "observation", "data": data}
