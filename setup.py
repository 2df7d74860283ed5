"""The optional C extension. All else is declared in setup.cfg."""

import sys
from glob import glob

from setuptools import Extension, setup

loops = Extension(
    "torchest.core.native._loops",
    sources=sorted(glob("torchest/core/native/*.c")),
    depends=glob("torchest/core/native/*.h"),
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # without a compiler, the NumPy code serves
)

setup(ext_modules=[loops], options={"bdist_wheel": {"py_limited_api": "cp310"}})
