"""Running the real commands and servers."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

BIN = Path(sys.executable).parent
MATERIALIZE = [BIN / "dagster", "asset", "materialize", "--select", "*", "-m", "sae_pipeline"]
PATIENCE = 300


def dagster_home(folder, **settings):
    """The environment for a Dagster instance in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    quiet = {"telemetry": {"enabled": False}, "nux": {"enabled": False}}
    (folder / "dagster.yaml").write_text(yaml.safe_dump(quiet | settings))
    return os.environ | {"DAGSTER_HOME": str(folder), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def run(command, cwd=None, env=None, succeeds=True, **options):
    """Both of its streams together."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ended = subprocess.run(command, cwd=cwd, env=env, text=True, timeout=2 * PATIENCE, **streams, **options)
    assert (ended.returncode == 0) == succeeds, ended.stdout[-6000:]
    return ended.stdout


@contextmanager
def serving(command, log, **options):
    """A process that is ended, with all of its descendants, when the block is. A failure prints the end of its log."""
    # A shell's background jobs inherit an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)
    try:
        yield process
    except BaseException:
        print(f"{log}:\n{log.read_text()[-6000:]}")
        raise
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)
            with suppress(psutil.TimeoutExpired):
                process.wait(10)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def wait_for(condition, sleep=time.sleep):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "Waited in vain"
        sleep(0.5)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
