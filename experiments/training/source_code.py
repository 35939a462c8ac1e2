"""A hash of the code that defines a model: Partwise's, and the user's modules that a recipe names."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from partwise.features.cache import compute_cache_key

HASH_LENGTH = 16
PROJECT_ROOT = Path(__file__).resolve().parents[2]
MODEL_PACKAGES = ("boosting", "lightning_modules", "partwise")
# Prefixes of the paths in those packages that only draw, log or export, and cannot change a metric
EXCLUDED_PATHS = (
    *("partwise/__init__.py", "partwise/exporting/", "partwise/visualization/", "partwise/runtime/progress.py"),
    *("partwise/io/output", "lightning_modules/history.py", "lightning_modules/report"),
    *("lightning_modules/detection/report.py", "lightning_modules/categorization/report.py"),
)
LIBRARY_PACKAGES = (
    *(*MODEL_PACKAGES, "datamodules", "experiments"),
    *("albumentations", "lightning", "pytorch_lightning", "timm", "torch", "torchvision"),
)


def _parse_source(path: Path) -> ast.Module:
    """Parse a file without its docstrings. A syntax tree has no comments, line endings or layout."""
    tree = ast.parse(path.read_bytes(), path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _hash_trees(trees: Iterable[ast.Module]) -> str:
    # Unlike `ast.dump`, `ast.unparse` does not change when a version of Python adds a field to a node.
    return compute_cache_key(*sorted(ast.unparse(tree) for tree in trees))


@cache
def _hash_partwise_source() -> str:
    paths = [path for package in MODEL_PACKAGES for path in (PROJECT_ROOT / package).rglob("[!.]*.py")]
    model_paths = [path for path in paths if not path.relative_to(PROJECT_ROOT).as_posix().startswith(EXCLUDED_PATHS)]
    return _hash_trees(map(_parse_source, model_paths))


def _find_source_path(module_name: str) -> Path | None:
    """Return a module's file without importing it, since a function may import it only later."""
    package_name, *submodule_names = module_name.split(".")
    if module_name == "__main__":
        candidates = [Path(getattr(sys.modules[module_name], "__file__", ""))]
    elif package_name in (*LIBRARY_PACKAGES, *sys.stdlib_module_names):
        return None
    else:
        is_imported = package_name in sys.modules
        spec = sys.modules[package_name].__spec__ if is_imported else importlib.util.find_spec(package_name)
        if spec is None:
            return None
        stems = [Path(directory, *submodule_names) for directory in spec.submodule_search_locations or ()]
        candidates = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
        if not submodule_names:
            candidates = [Path(spec.origin or "")]
    return next((path.resolve() for path in candidates if path.suffix == ".py" and path.is_file()), None)


def _list_imported_names(tree: ast.Module, package_name: str) -> Iterator[str]:
    """Yield the absolute name of each module that `tree` may import. Some are names of functions or classes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package_name.split(".") if package_name else ()):
            module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
            yield module_name
            yield from (f"{module_name}.{alias.name}" for alias in node.names)


def is_installed(path: Path) -> bool:
    """Return whether a resolved `path` is in a directory that pip installs packages into."""
    directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")]
    return any(path.is_relative_to(Path(directory).resolve()) for directory in directories)


def parse_user_modules(module_names: Iterable[str]) -> dict[Path, ast.Module]:
    """Return the syntax trees of the user's modules among `module_names`, and of those that they import in turn.

    An installed package counts as the user's only if one of `module_names` is in it.
    """
    pending_names = list(module_names)
    named_packages = {name.partition(".")[0] for name in pending_names}
    trees: dict[Path, ast.Module] = {}
    while pending_names:
        module_name = pending_names.pop(0)
        path = _find_source_path(module_name)
        if path is None or path in trees:
            continue
        if is_installed(path) and module_name.partition(".")[0] not in named_packages:
            continue
        try:
            trees[path] = _parse_source(path)
        except SyntaxError:  # It cannot have been imported.
            continue
        package_name = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
        pending_names += _list_imported_names(trees[path], package_name)
    return trees


def hash_model_source(module_names: Iterable[str]) -> str:
    """Hash Partwise's model code and `parse_user_modules(module_names)`. Paths, comments and layout do not count."""
    user_hash = _hash_trees(parse_user_modules(module_names).values())
    return compute_cache_key(_hash_partwise_source(), user_hash)[:HASH_LENGTH]
