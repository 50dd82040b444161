import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_sdist_holds_the_cpp_and_gives_a_wheel_even_with_no_compiler(tmp_path):
    source = tmp_path / "source"
    built = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for folder in ("audoformer", "kernels", "csrc"):
        shutil.copytree(ROOT / folder, source / folder, ignore=built)
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)

    missing = str(tmp_path / "no-compiler")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"CC": missing, "CXX": missing})

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {f"csrc/{path.name}" for path in (source / "csrc").iterdir()} <= shipped

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        installed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    packages = [*(source / "audoformer").rglob("*.py"), *(source / "kernels").rglob("*.py")]
    assert {path.relative_to(source).as_posix().removeprefix("kernels/") for path in packages} <= installed
    assert {name.split("/")[0] for name in installed} == {"audoformer", "audoformer_kernels"}
    assert not any(name.endswith(".so") for name in installed)
