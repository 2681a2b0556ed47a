"""List the kernels, variants, targets and sizes in a built wheel, without running any of it."""

from __future__ import annotations

import argparse
import ast
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tilewheel.call.runtime.signature import Parameter
from tilewheel.errors import ConfigError

_LARGEST_MANIFEST = 1 << 26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", type=Path)


def run(arguments: argparse.Namespace) -> int:
    try:
        with zipfile.ZipFile(arguments.wheel) as wheel:
            manifests = [
                file for file in wheel.infolist() if PurePosixPath(file.filename).match("_*_compiled/manifest.py")
            ]
            lines = [line for manifest in manifests for line in _describe(wheel, manifest)]
    except (zipfile.BadZipFile, SyntaxError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{arguments.wheel} is not a wheel, or is damaged: {error}") from error
    if not lines:
        raise ConfigError(f"{arguments.wheel} holds no kernels that tilewheel built")
    print(f"{arguments.wheel.name}: {_size(arguments.wheel.stat().st_size)}", *lines, sep="\n")
    return 0


class _Floats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id))


def _kernels(text: bytes) -> Any:
    tables = {ast.unparse(node.targets[0]): node.value for node in ast.parse(text).body if isinstance(node, ast.Assign)}
    return ast.literal_eval(_Floats().visit(tables["KERNELS"]))


def _describe(wheel: zipfile.ZipFile, manifest: zipfile.ZipInfo) -> Iterator[str]:
    if manifest.file_size > _LARGEST_MANIFEST:
        raise ValueError(f"{manifest.filename} has over {_LARGEST_MANIFEST} bytes")
    folder = PurePosixPath(manifest.filename).parent
    module = ".".join([*folder.parent.parts, folder.name[1:].removesuffix("_compiled")])
    sizes = {file.filename: file.file_size for file in wheel.infolist() if file.filename.startswith(f"{folder}/")}
    native = sum(size for name, size in sizes.items() if name.endswith(".so"))
    yield f"{module}: {_size(sum(sizes.values()))} unpacked, of which {_size(native)} is native code"
    for name, (parameters, _, _, builds, *_) in _kernels(wheel.read(manifest)).items():
        declared = (Parameter(*fields) for fields in parameters)
        yield f"  {name}({', '.join(f'{parameter.name}: {parameter.annotation}' for parameter in declared)})"
        for target, entries in builds.items():
            variants = [" ".join(f"{k}={v}" for k, v in entry["variant"].items()) or "one variant" for entry in entries]
            data = sum(sizes[f"{folder}/{file}"] for entry in entries for file in entry.get("files", {}).values())
            yield f"    {target}: {', '.join(variants) or 'left out'}" + f" ({_size(data)})" * (data > 0)


def _size(count: int) -> str:
    return f"{count / 1024:,.1f} KiB"
