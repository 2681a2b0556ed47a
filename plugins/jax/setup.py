"""Builds the handler, a plain shared library, with the headers that jaxlib ships."""

import importlib.util
from pathlib import Path

from setuptools import Extension, setup

headers = Path(importlib.util.find_spec("jaxlib").submodule_search_locations[0], "include")
handler = Extension("tilewheel_jax._handler", ["handler.c"], include_dirs=[str(headers)], py_limited_api=True)
setup(ext_modules=[handler], options={"bdist_wheel": {"py_limited_api": "cp310"}})
