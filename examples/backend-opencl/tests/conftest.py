import os
from pathlib import Path

import pytest
from tilewheel.vendor import conda, fill_once


@pytest.fixture(scope="session", autouse=True)
def pocl():
    """Installs PoCL from conda-forge, once for each user."""
    prefix = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tilewheel-pocl")
    vendors = fill_once(prefix, lambda root: conda(root, "pocl-cpu")) / "etc/OpenCL/vendors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCL_ICD_VENDORS", str(vendors))
        patch.setenv("POCL_WORK_GROUP_METHOD", "cbs")
        yield
