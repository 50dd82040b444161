"""Builds the C++ kernel where a compiler exists. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError


class BuildWithOpenMPIfPossible(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # On Linux, OpenMP shares torch's thread pool. Elsewhere a second OpenMP runtime can crash the first.
        if sys.platform != "linux":
            return super().build_extension(ext)
        plain = ext.extra_compile_args, ext.extra_link_args
        try:
            ext.extra_compile_args, ext.extra_link_args = ([*flags, "-fopenmp"] for flags in plain)
            return super().build_extension(ext)
        except CCompilerError:
            ext.extra_compile_args, ext.extra_link_args = plain
            return super().build_extension(ext)


# A plain shared library for ctypes. It includes no torch or Python header, so one build serves every version.
cpu_kernels = Extension(
    "audoformer_kernels._cpu_kernels",
    sources=sorted(path.as_posix() for path in Path("csrc").glob("*.cpp")),
    depends=sorted(path.as_posix() for path in Path("csrc").glob("*.h")),
    language="c++",
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fopenmp-simd",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)

setup(
    packages=find_packages(include=["audoformer", "audoformer.*"]) + find_packages("kernels"),
    ext_modules=[cpu_kernels],
    cmdclass={"build_ext": BuildWithOpenMPIfPossible},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
