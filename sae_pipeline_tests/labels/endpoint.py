"""An OpenAI-compatible endpoint on loopback, which names the commonest marked token and then looks for it."""

import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def sensible(prompt):
    marked = [token.strip() for token in re.findall(r'^\d+\. ".*<<(.*)>>', prompt, re.MULTILINE)]
    if described := re.search(r'described as "token (.*?)"\. Which', prompt):
        return json.dumps([number for number, token in enumerate(marked, 1) if token == described[1]])
    return f"token {Counter(marked).most_common(1)[0][0] if marked else 'none'}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = body["messages"][-1]["content"]
        prompt = content if isinstance(content, str) else json.dumps(content)
        with server.lock:
            server.prompts.append(prompt)
            server.keys.add(self.headers["Authorization"])
            server.active += 1
            server.most_active = max(server.most_active, server.active)
            reply = server.reply(prompt)
        time.sleep(0.002)
        completion = {"choices": [{"index": 0, "message": {"role": "assistant", "content": reply}}]}
        data = reply if isinstance(reply, bytes) else json.dumps(completion).encode()
        with server.lock:
            server.active -= 1
        self.send_response(reply if isinstance(reply, int) else 200)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            "retry-after-ms": 1,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def served():
    """Its `reply` gives the answer's text, a status, or the whole body as bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.reply = f"http://127.0.0.1:{server.server_port}/v1", sensible
        server.prompts, server.keys, server.lock, server.active, server.most_active = [], set(), threading.Lock(), 0, 0
        server.handle_error = lambda *arguments: None  # a client may be killed
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
