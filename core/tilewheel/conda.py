"""`python -m tilewheel.conda PREFIX PACKAGE...` makes an environment of packages from conda-forge."""

from __future__ import annotations

import argparse
import asyncio
import functools
import os
import sys
from collections.abc import Sequence

import rattler


async def create(prefix: str, packages: Sequence[str], bare: Sequence[str], subdir: str | None) -> None:
    target = rattler.Subdir(subdir) if subdir else rattler.Subdir.current()
    solve = functools.partial(
        rattler.solve, ["conda-forge"], platforms=[target, "noarch"], virtual_packages=rattler.VirtualPackage.detect()
    )
    records = await solve(packages)
    if bare:
        names = {rattler.MatchSpec(spec).name.normalized for spec in bare}
        everything = await solve([*packages, *bare], locked_packages=records)
        records += [record for record in everything if record.name.normalized in names]
    await rattler.install(records, prefix, platform=target, execute_link_scripts=False, show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix")
    parser.add_argument("packages", nargs="*")
    parser.add_argument("--bare", action="append", default=[])
    parser.add_argument("--subdir")
    status = 0
    try:
        asyncio.run(create(**vars(parser.parse_args())))
    except Exception as error:  # rattler's errors share no other base.
        print(error, file=sys.stderr, flush=True)
        status = 1
    # rattler's threads cannot be stopped, and crash a Python that shuts down soon after their work.
    os._exit(status)
