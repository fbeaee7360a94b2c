"""Finding and importing `module:name` references to a user's own code."""

import ast
import importlib
import importlib.machinery
import re
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sae_pipeline.errors import ConfigError, first_line, suggest

_REFERENCE = re.compile(r"[\w./-]+:[A-Za-z_]\w*")
_imported_sources: dict[Path, bytes] = {}


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def check_named(reference: str, named: Container[str], checkpoint: str) -> None:
    """Importing runs a module, so a checkpoint alone is never a reason to."""
    if is_reference(reference) and reference not in named:
        raise ConfigError(
            f"{checkpoint} needs the code {reference}, which your project file does not name, so it is not imported. "
            f"If you trust that code, name it there, or pass `trust={reference!r}` to load_sae."
        )


def source_files(reference: str, root: Path) -> dict[str, Path]:
    """The module's file and those it imports from the project or its own package, by module name. Runs no code."""
    module = _module_name(reference)
    search = [str(root), *sys.path]
    if _locate(module, search) is None:
        raise ConfigError(
            f"Cannot find the module {module!r} of {reference!r}. "
            f"Put {module.replace('.', '/')}.py in {root}, or install its package."
        )
    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name in found:
            continue
        same_package = name.partition(".")[0] == module.partition(".")[0]
        path = _locate(name, search if same_package else [str(root)])
        if path is None or (name != module and name.partition(".")[0] == "sae_pipeline"):
            continue
        found[name] = path
        waiting += _imports(name, path)
    return dict(sorted(found.items()))


def import_object(reference: str, root: Path) -> Any:
    """Imports the reference from the source as it is now, even if this process holds an older version."""
    files = source_files(reference, root)
    sources = {path: path.read_bytes() for path in files.values()}
    edited = any(_imported_sources.get(path, text) != text for path, text in sources.items())
    shadowed = any(getattr(sys.modules.get(name), "__file__", str(path)) != str(path) for name, path in files.items())
    if edited or shadowed:
        for name in files:
            sys.modules.pop(name, None)
    importlib.invalidate_caches()
    try:
        with importable(root):
            module = importlib.import_module(_module_name(reference))
    except Exception as error:
        raise ConfigError(f"Importing {reference!r} failed: {first_line(error)}. Fix that module.") from error
    _imported_sources.update(sources)
    attribute = reference.rpartition(":")[2]
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise ConfigError(f"{module.__file__} defines no {attribute!r}. {suggest(attribute, public)}")
    return getattr(module, attribute)


@contextmanager
def importable(root: Path) -> Iterator[None]:
    """Lets the user's code import the modules in the project's folder."""
    # Bytecode is checked by size and whole seconds, so it can outlive a quick edit.
    wrote_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))
        sys.dont_write_bytecode = wrote_no_bytecode


def _module_name(reference: str) -> str:
    return reference.rpartition(":")[0].removesuffix(".py").removeprefix("./").replace("/", ".")


def _locate(module: str, search: list[str]) -> Path | None:
    origin = None
    for part in module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, search) if search and part else None
        if spec is None:
            return None
        origin = spec.origin
        folders = [Path(folder) / part for folder in search]
        search = [str(folder) for folder in folders if folder.is_dir()]
    if origin and origin.endswith(".py"):
        return Path(origin)
    return None


def _imports(module: str, path: Path) -> list[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}. Fix that module.") from None
    if path.name == "__init__.py":
        package = module.split(".")
    else:
        package = module.split(".")[:-1]
    names = [module.rpartition(".")[0]]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else []
            base = ".".join([*parents, *filter(None, [node.module])])
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names
