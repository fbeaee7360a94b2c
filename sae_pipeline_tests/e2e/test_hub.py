import hashlib
import os
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sae_pipeline_tests.e2e.processes import BIN, run

pytestmark = pytest.mark.slow
COMMIT = "c0ffee" * 6 + "0000"


@contextmanager
def hub(folder):
    """Serves one model as the hub does, and gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.partition("/resolve/")[2].partition("/")[2]
            body = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(body))
            self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound")))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_model_that_was_used_once_builds_a_new_store_with_the_hub_unreachable(text_bench, gpt2, tmp_path):
    settings = text_bench.settings
    settings["datasets"]["text"]["tokenizer"] = settings["activations"]["lm"]["model"] = "lab/tiny"
    text_bench.write()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    with hub(gpt2) as environment["HF_ENDPOINT"]:
        run([BIN / "sae-pipeline", "build"], text_bench.root, environment)
    online = text_bench.manifest("reports/s")["fingerprint"]
    shutil.rmtree(text_bench.store)
    output = run([BIN / "sae-pipeline", "build"], text_bench.root, environment)
    assert text_bench.manifest("shards/lm")["inputs"]["model"] == f"lab/tiny@{COMMIT}"
    assert text_bench.manifest("reports/s")["fingerprint"] == online
    assert "Retrying" not in output
