"""Builds the compiled kernels. Everything else about the package is in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup

kernels = Extension(
    "dataprovider.kernels.compiled",
    sources=["dataprovider/kernels/compiled.c"],
    depends=["dataprovider/kernels/arguments.h", "dataprovider/kernels/copier.h"],
    py_limited_api=True,
    optional=True,  # Without a compiler, the kernels run in NumPy.
)
wheel_options = {}
if not sysconfig.get_config_var("Py_GIL_DISABLED"):  # Such a Python has no stable ABI.
    wheel_options["py_limited_api"] = "cp311"

setup(ext_modules=[kernels], options={"bdist_wheel": wheel_options})
