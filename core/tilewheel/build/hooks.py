"""Each hook reads the configuration, and passes on to scikit-build-core with the settings that follow from it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewheel.build import tuning
from tilewheel.build.config import Config, Settings, read_config
from tilewheel.build.contents import Contents, compile_project
from tilewheel.compiler.jobs import to_stderr
from tilewheel.errors import Error


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return list(_pass_on("get_requires_for_build_wheel", config_settings))


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return list(_pass_on("get_requires_for_build_editable", config_settings))


def get_requires_for_build_sdist(config_settings: Settings | None = None) -> list[str]:
    return list(_pass_on("get_requires_for_build_sdist", config_settings))


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings | None = None) -> str:
    return str(_pass_on("prepare_metadata_for_build_wheel", config_settings, metadata_directory))


def prepare_metadata_for_build_editable(metadata_directory: str, config_settings: Settings | None = None) -> str:
    return str(_pass_on("prepare_metadata_for_build_editable", config_settings, metadata_directory))


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    with _reported():
        config = read_config(Path.cwd(), config_settings)
        return _write("build_sdist", sdist_directory, _settings(config, config_settings))


# The prepared metadata is not passed on: only compiling tells whether the wheel is pure, which its WHEEL file says.
def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return _build(wheel_directory, config_settings, editable=False)


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return _build(wheel_directory, config_settings, editable=True)


def _build(directory: str, config_settings: Settings | None, *, editable: bool) -> str:
    with _reported(), tempfile.TemporaryDirectory(prefix="tilewheel-") as staging:
        config = read_config(Path.cwd(), config_settings)
        contents = compile_project(config, editable=editable, progress=to_stderr)
        settings = _settings(config, config_settings, contents)
        for number, (name, data) in enumerate(contents.files.items()):
            # With no suffix it is copied into an editable wheel too, where a module would be linked to.
            staged = Path(staging, str(number))
            staged.write_bytes(data)
            staged.chmod(0o755 if name.endswith(".so") else 0o644)
            settings[f"wheel.force-include.{staged}"] = name
        return _write("build_editable" if editable else "build_wheel", directory, settings)


def _pass_on(hook: str, config_settings: Settings | None, *arguments: str) -> Any:
    with _reported():
        config = read_config(Path.cwd(), config_settings)
        return getattr(_scikit_build(), hook)(*arguments, _settings(config, config_settings))


def _write(hook: str, directory: str, settings: dict[str, Any]) -> str:
    """The archive gets its name in `directory` only once it is whole."""
    with tempfile.TemporaryDirectory(prefix="tilewheel-") as scratch:
        name: str = getattr(_scikit_build(), hook)(scratch, settings)
        Path(directory).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".writing-") as near:
            Path(shutil.move(Path(scratch, name), Path(near, "draft"))).replace(Path(directory, name))
    return name


def _settings(config: Config, given: Settings | None, contents: Contents | None = None) -> dict[str, Any]:
    """Config settings beat `[tool.scikit-build]`, so a default is added only where the user has set nothing."""
    settings = {key: value for key, value in (given or {}).items() if not key.startswith("tilewheel.")}

    def users(key: str) -> Any:
        found: Any = config.scikit_build
        for name in key.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return settings.get(key, settings.get(f"skbuild.{key}", found))

    defaults: dict[str, Any] = {"wheel.reproducible": "true", "wheel.packages": config.packages()}
    if users("cmake.source-dir") is None and not (config.root / "CMakeLists.txt").exists():
        # Without a version, scikit-build-core warns that it found no CMakeLists.txt to read one from.
        defaults |= {"wheel.cmake": "false", "cmake.version": ""}
        if contents is None or contents.is_native:
            defaults |= {"wheel.platlib": "true", "wheel.py-api": "cp310"}
    # Files that git ignores would otherwise be left out of the sdist.
    included = users("sdist.include") or []
    included = included.split(";") if isinstance(included, str) else included
    needed = [f"/{file.path.relative_to(config.root).as_posix()}" for file in config.files]
    needed.append(f"/{tuning.FILE_NAME}")
    return (
        {key: value for key, value in defaults.items() if users(key) is None}
        | settings
        | {"sdist.include": [*included, *needed]}
    )


def _scikit_build() -> ModuleType:
    # Importing it reads the pyproject.toml of the current folder, so it waits until ours has been checked.
    import scikit_build_core.build

    return scikit_build_core.build


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    """One message in the installer's log, with no traceback."""
    try:
        yield
    except Error as error:
        raise SystemExit(f"tilewheel: error: {error}") from None
    except OSError as error:
        raise SystemExit(f"tilewheel: error: the build stopped: {error}") from None
