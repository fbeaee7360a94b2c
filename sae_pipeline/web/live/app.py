"""The server's routes: the reports' own files, the scripts that make them live, and the questions."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from sae_pipeline.errors import PipelineError, first_line
from sae_pipeline.web import pages
from sae_pipeline.web.live import questions
from sae_pipeline.web.live.answers import Answers, Json
from sae_pipeline.web.live.circuits import Circuits, Intervene, Trace
from sae_pipeline.web.live.guard import Guard, refusal
from sae_pipeline.web.live.library import Library

_QUESTIONS: dict[str, tuple[type[questions.Question], Callable[[Answers, Any], Json | Iterator[Json]]]] = {
    "names": (questions.Question, Answers.names),
    "name": (questions.Naming, Answers.name),
    "abilities": (questions.Question, Answers.abilities),
    "search": (questions.Search, Answers.search),
    "features": (questions.Input, Answers.features),
    "attribute": (questions.Attribute, Answers.attribute),
    "steer": (questions.Steer, Answers.steer),
    "generate": (questions.Generate, Answers.generate),
}
_SCRIPTS = ("input.js", "firings.js", "attribution.js", "steering.js", "saving.js", "live.js")
_LIVE_HEAD = '<link rel="stylesheet" href="/site/live/live.css">' + "".join(
    f'<script src="/site/live/{script}"></script>' for script in _SCRIPTS
)


def create_app(library: Library, token: str) -> Starlette:
    routes = [
        Route("/", _first_page),
        Route("/reports/{name}/{file:path}", _report_file),
        Route("/studies/{name}/{file:path}", _study_file),
        Route("/circuits/{name}/{file:path}", _circuit_file),
        Route("/api/trace", partial(_about_circuits, Trace, Circuits.trace), methods=["POST"]),
        Route("/api/intervene", partial(_about_circuits, Intervene, Circuits.intervene), methods=["POST"]),
        Route("/api/{name}/{question}", _question, methods=["POST"]),
        Mount("/site", StaticFiles(directory=str(resources.files("sae_pipeline.web") / "site"))),
    ]
    handlers = {PipelineError: _users_error, ValidationError: _invalid_question}
    app = Starlette(routes=routes, middleware=[Middleware(Guard, token)], exception_handlers=handlers)
    app.state.library = library
    return app


def _first_page(request: Request) -> Response:
    names = request.app.state.library.names()
    studies = request.app.state.library.studies()
    circuits: Circuits = request.app.state.library.circuits
    transcoders = circuits.transcoders()
    built = circuits.built()
    if len(names) == 1 and not (studies or transcoders or built):
        return RedirectResponse(f"/reports/{names[0]}/index.html#live")
    if len(studies) == 1 and not (names or transcoders or built):
        return RedirectResponse(f"/studies/{studies[0]}/index.html")
    listed = {"names": names, "studies": studies, "transcoders": transcoders, "circuits": built}
    return HTMLResponse(pages.render("live/reports.html", **listed))


def _circuit_file(request: Request) -> Response:
    name = request.path_params["file"] or "index.html"
    file = request.app.state.library.circuits.file(request.path_params["name"], name)
    if file is None:
        return PlainTextResponse(f"The circuit has no file {name}.", 404)
    if name != "index.html":
        return FileResponse(file)
    live = '<script src="/site/live/tracing.js"></script>'
    return HTMLResponse(file.read_text(encoding="utf-8").replace("</head>", f"{live}</head>", 1))


async def _about_circuits(form: type[BaseModel], answer: Callable[[Circuits, Any], Json], request: Request) -> Response:
    asked = form.model_validate_json(await request.body())
    library: Library = request.app.state.library

    def answered() -> Response:
        with library.model_lock:
            return JSONResponse(answer(library.circuits, asked))

    return await run_in_threadpool(answered)


def _study_file(request: Request) -> Response:
    study = request.app.state.library.study(request.path_params["name"])
    file = request.path_params["file"] or "index.html"
    if file not in study.manifest.files:
        return PlainTextResponse(f"The study has no file {file}.", 404)
    return FileResponse(study.checked(file, deep=False))


def _report_file(request: Request) -> Response:
    library: Library = request.app.state.library
    name = request.path_params["name"]
    file = request.path_params["file"] or "index.html"
    report = library.report(name)
    if file not in report.manifest.files:
        return PlainTextResponse(f"The report {name} has no file {file}.", 404)
    if library.is_sweep(name) and file.endswith("/index.html"):  # its copy of a variant's report
        return RedirectResponse(f"/reports/{file}")
    if library.is_sweep(name) or file != "index.html":
        return FileResponse(report.checked(file, deep=False))
    page = library.edition(name).report.checked(file).read_text(encoding="utf-8")
    return HTMLResponse(page.replace("</head>", f"{_LIVE_HEAD}</head>", 1))


async def _question(request: Request) -> Response:
    if request.path_params["question"] not in _QUESTIONS:
        return refusal(404, f"Ask one of: {', '.join(_QUESTIONS)}.")
    form, answer = _QUESTIONS[request.path_params["question"]]
    asked = form.model_validate_json(await request.body())
    library: Library = request.app.state.library

    def answered() -> Response:
        edition = library.edition(request.path_params["name"])
        if asked.stamp != edition.stamp:
            return refusal(409, "This report has been rebuilt since you opened it.")
        found = answer(Answers(library, edition), asked)
        if isinstance(found, dict):
            return JSONResponse(found)
        return StreamingResponse(_as_lines(found), media_type="application/x-ndjson")

    return await run_in_threadpool(answered)


def _as_lines(parts: Iterator[Json]) -> Iterator[str]:
    """The status has been sent by then, so an error is one more line."""
    try:
        yield from (json.dumps(part) + "\n" for part in parts)
    except (PipelineError, RuntimeError) as error:
        yield json.dumps({"error": first_line(error)}) + "\n"


def _users_error(request: Request, error: Exception) -> Response:
    if request.method == "GET":
        return PlainTextResponse(str(error), 404)
    return refusal(400, str(error))


def _invalid_question(_: Request, error: Exception) -> Response:
    assert isinstance(error, ValidationError)
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ")
    where = ".".join(map(str, first["loc"]))
    return refusal(400, f"{where}: {reason}." if where else f"{reason[0].upper()}{reason[1:]}.")
