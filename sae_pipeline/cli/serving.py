"""The command that serves a project's reports with the model behind them."""

import secrets
import socket
from functools import partial
from typing import Annotated

import typer

from sae_pipeline import api
from sae_pipeline.cli.options import Device, ProjectFile
from sae_pipeline.config.finding import existing_project
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages.saes.as_parent import version_of

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]


def serve(port: Port = 8765, project: ProjectFile = None, device: Device = "auto") -> None:
    """Open the studies, circuits and reports with the model behind them: trace, search, steer and name features."""
    import uvicorn

    from sae_pipeline.engine.pipeline.devices import candidates
    from sae_pipeline.web.live.app import create_app
    from sae_pipeline.web.live.edition import Sources
    from sae_pipeline.web.live.guard import HOST
    from sae_pipeline.web.live.library import Library

    file = existing_project(project).file
    load_sae = partial(api.load_sae, device=next(iter(candidates(device))))
    library = Library(Sources(partial(existing_project, file), load_sae, version_of))
    if not (library.names() or library.studies() or library.circuits.transcoders()):
        raise ConfigError(f"{file} has no report yet. Run `sae-pipeline build` first.")
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise ConfigError(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.") from None
    # Without this, each small answer would wait 40 ms for the browser's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    token = secrets.token_urlsafe(24)
    print(f"Open http://{HOST}:{listener.getsockname()[1]}/?token={token}\nPress Ctrl+C to stop.", flush=True)
    app = create_app(library, token)
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=1
    )
    uvicorn.Server(config).run([listener])
