"""Start a kernel package that installs and passes its test."""

from __future__ import annotations

import argparse
import json
import keyword
import os
import re
import shlex
import string
import sys
from importlib import metadata
from pathlib import Path

from tilewheel.backend import NativeArtifact
from tilewheel.backend.discovery import NATIVE, expand_target, find_target
from tilewheel.build.config import TARGETS_SETTING, default_targets
from tilewheel.cli.files import write_new_files
from tilewheel.compiler.probe import probe
from tilewheel.errors import ConfigError, Error
from tilewheel.frontend import trace
from tilewheel.jit import kernel

_TEMPLATES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    ".gitignore": "gitignore.in",
    ".github/workflows/wheels.yml": "wheels.yml.in",
    "src/{package}/__init__.py": "init.py.in",
    "src/{package}/kernels.py": "kernels.py.in",
    "tests/test_kernels.py": "test_kernels.py.in",
}
_FOLDER = Path(__file__).with_name("template")
_SHAPE = {"M": 256, "N": 1024}
_NEEDED_MODULES = {"tilewheel", "numpy", "ml_dtypes", "pluggy", "pytest", "packaging", "pathspec"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the folder to fill, whose last part names the package")
    parser.add_argument("-t", "--target", action="append", help="name or name:arch; may be repeated (default: cpu)")


def run(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.name)
    name = Path(os.path.abspath(folder)).name
    package = re.sub(r"[-.]", "_", name).lower()
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9._-]*[A-Za-z0-9])?", name):
        raise ConfigError(f'"{name}" cannot name a package', hint="use ASCII letters, then digits, - or _ between")
    if keyword.iskeyword(package) or package in sys.stdlib_module_names | _NEEDED_MODULES:
        raise ConfigError(f'"{package}" is a keyword or a module that a build needs', hint=f"try {name}-kernels")
    targets = [text.lower() for text in arguments.target or default_targets()]
    found = [find_target(each) for text in targets for each in expand_target(text)]
    published = _published(targets)
    origins = dict.fromkeys(["tilewheel", *(backend.origin for backend, _ in found)])
    needs_shapes = any(target.needs_fixed_extents for _, target in found)
    requires = [_requirement(origin) for origin in origins]
    shape = ", ".join(f"{dim} = {extent}" for dim, extent in _SHAPE.items())
    extras = dict.fromkeys(backend.template(target) for backend, target in found)
    fields = {
        "name": name,
        "package": package,
        "requires": json.dumps(requires, ensure_ascii=False),
        "dependencies": json.dumps(["numpy", *(each for extra in extras for each in extra.dependencies)]),
        "jobs": "".join(extra.jobs for extra in extras).replace("$package", package),
        "tests": "".join(extra.tests for extra in extras).replace("$package", package),
        "targets": json.dumps(targets),
        "shapes": f"\n[tool.tilewheel.shapes]\nsoftmax = [{{ {shape} }}]\n" if needs_shapes else "",
        **_publishing(published, is_listed=published == targets),
    }
    files = {
        path.format(package=package): string.Template((_FOLDER / template).read_text("utf-8")).safe_substitute(fields)
        for path, template in _TEMPLATES.items()
    }
    write_new_files(folder, files | {f"src/{package}/py.typed": ""})
    test = "pytest" if _runs_anywhere(targets) else "tilewheel check   # or pytest, where a target takes NumPy arrays"
    print(f"Created {folder}. Next:\n\n  cd {shlex.quote(str(folder))}\n  pip install '.[test]'\n  {test}")
    if any(" @ file:" in each or " @ git+file:" in each for each in requires):
        print("\nIts [build-system] requires a path on this machine. Its README says how to build it elsewhere.")
    return 0


def _runs_anywhere(targets: list[str]) -> bool:
    """Whether the package's test needs no device."""
    return any(text.partition(":")[0] in (*default_targets(), NATIVE) for text in targets)


def _published(targets: list[str]) -> list[str]:
    """What the workflow builds for other people's machines."""
    published = []
    for each in (each for text in targets for each in expand_target(text)):
        name, _, arch = each.partition(":")
        portable = name if arch == NATIVE or each not in targets else each
        backend, target = find_target(portable)
        wider = backend.template(target).published_arch
        published.append(f"{name}:{wider}" if wider else portable)
    return list(dict.fromkeys(published))


def _publishing(targets: list[str], is_listed: bool) -> dict[str, str]:
    """cibuildwheel refuses a pure wheel. Of native targets, only the default is known to build on every system."""
    native = [text for text in targets if _is_native(text)]
    if not native:
        return {
            "systems": "ubuntu-latest",
            "builder": "build",
            "build": "build --outdir wheelhouse",
            "cibuildwheel": "",
        }
    table = (_FOLDER / "cibuildwheel.toml.in").read_text("utf-8")
    test = 'test-extras = ["test"]\ntest-command = "pytest {project}/tests"\n'
    table += f'config-settings = {{ "{TARGETS_SETTING}" = {json.dumps(",".join(targets))} }}\n' * (not is_listed)
    return {
        "systems": "ubuntu-latest" + ", ubuntu-24.04-arm, macos-latest" * (native == default_targets()),
        "builder": "'cibuildwheel~=4.4'",
        "build": "cibuildwheel --archs native --output-dir wheelhouse",
        "cibuildwheel": f"\n{table}{test * _runs_anywhere(targets)}",
    }


def _is_native(text: str) -> bool:
    """Only lowering something tells."""
    backend, target = find_target(text)
    try:
        program = trace(kernel(probe), {"N": _SHAPE["N"]} if target.needs_fixed_extents else {}).program
        return isinstance(backend.lower(program, target, {}), NativeArtifact)
    except Error:
        return False


def _requirement(distribution: str) -> str:
    """How an isolated build finds the distribution: where this copy came from, if that was not an index (PEP 610)."""
    installed = metadata.distribution(distribution)
    origin = json.loads(installed.read_text("direct_url.json") or "null")
    if origin is None:
        return f"{distribution}>={installed.version}"
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        # Older pips, such as the one that comes with Python 3.11, refuse a `git+` requirement with no host.
        url = re.sub("^file:///", "file://localhost/", url)
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{distribution} @ {url}"
