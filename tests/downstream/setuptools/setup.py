"""An extension module built against the installed allfold, or against the prefix in NCCL_ROOT."""

import os

from setuptools import Extension, setup

import allfold

if root := os.environ.get("NCCL_ROOT"):
    allfold.check(root)
    include, lib = f"{root}/include", f"{root}/lib"
else:
    allfold.check()
    include, lib = str(allfold.get_include()), str(allfold.get_library_dir())

summer = Extension(
    "summer",
    ["summer.c"],
    include_dirs=[include, ".."],
    library_dirs=[lib],
    runtime_library_dirs=[lib],
    libraries=["nccl"],
)
setup(name="summer", version="1.0", ext_modules=[summer])
