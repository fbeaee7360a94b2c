"""`sae-pipeline serve` in a process of its own, and a client for it."""

import re
import subprocess
import sys
from contextlib import contextmanager

import httpx


class Tab:
    """One report, as a page that has just been opened asks about it."""

    def __init__(self, client, name):
        self._client = client
        self._name = name
        page = client.get(f"/reports/{name}/index.html").raise_for_status().text
        self.stamp = re.search(r'data-stamp="(\w+)"', page)[1]

    def post(self, question, **values):
        return self._client.post(f"/api/{self._name}/{question}", json={"stamp": self.stamp, **values})

    def ask(self, question, **values):
        response = self.post(question, **values)
        assert response.status_code == 200, response.text
        return response.json()


class Server:
    def __init__(self, address, client):
        """`address` has the token, and the client gets its cookie."""
        self.address = address
        self.origin = address.partition("/?")[0]
        self.client = client
        client.get(address, follow_redirects=False)

    def tab(self, name):
        return Tab(self.client, name)


@contextmanager
def served(project_file):
    command = [sys.executable, "-c", "from sae_pipeline.cli import main; main()", "serve", "--port", "0"]
    with subprocess.Popen([*command, "--project", project_file], stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://\S+", process.stdout.readline())[0]
            with httpx.Client(base_url=address.partition("/?")[0], timeout=300, trust_env=False) as client:
                yield Server(address, client)
        finally:
            process.terminate()
