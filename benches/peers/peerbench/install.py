"""Installs the peers, builds the Rust sides and writes the fixtures."""

import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from . import BenchmarkError, paths
from .rows import SpeedRow
from .sides import OURS_IN_C, Side, guest

# Later libraries serve the API of an earlier header.
ORT_HEADERS = "onnxruntime-cpp=1.24.2=*_cpu"


def python_peers() -> None:
    """Make the venv, unless it already holds exactly the pinned packages."""
    wanted = paths.REQUIREMENTS.read_text()
    installed = paths.VENV / "requirements.txt"
    if installed.exists() and installed.read_text() == wanted:
        return
    _call(sys.executable, "-m", "venv", "--clear", paths.VENV)
    # Resolving dependencies would bring in OpenVINO's telemetry package.
    _call(paths.PYTHON, "-m", "pip", "install", "--no-deps", "-r", paths.REQUIREMENTS)
    installed.write_text(wanted)


def rust_side(side: Side) -> None:
    """Build one contestant of the Rust crate, with the programs that need no more than it does."""
    selection = ["--bins", "--features", side.name]
    _cargo_build(paths.CRATE, paths.CARGO_TARGET, selection)


def c_side(side: Side) -> None:
    """Build one of the C contestants, and the program that loads and times it."""
    _cargo_build(paths.CRATE, paths.CARGO_TARGET, ["--bins", "--features", "c_caller"])
    include, library = _our_c_library() if side == OURS_IN_C else _ort_c_library()
    flags = ["-O2", "-shared", "-fPIC", f"-I{include}", f"-Wl,-rpath,{library.parent}"]
    built = paths.C_PRODUCTS / f"{side.name}.so"
    _call("cc", *flags, paths.C_SOURCES / f"{side.name}.c", library, "-o", built)


def _our_c_library() -> tuple[Path, Path]:
    prefix = paths.C_PRODUCTS / "steadygraph"
    _call(paths.ROOT / "capi" / "install", prefix, "--no-default-features")
    return prefix / "include", prefix / "lib" / "libsteadygraph.so"


def _ort_c_library() -> tuple[Path, Path]:
    package = paths.C_PRODUCTS / "onnxruntime-cpp"
    headers = Path(os.environ.get("ONNXRUNTIME_INCLUDE", package / "include"))
    if "ONNXRUNTIME_INCLUDE" not in os.environ and not headers.exists():
        choice = ["--no-deps", "--override-channels", "--channel", "conda-forge", ORT_HEADERS]
        _call("micromamba", "create", "--yes", "--prefix", package, *choice)
    header = next(headers.rglob("onnxruntime_c_api.h"), None)
    if header is None:
        raise BenchmarkError(f"there is no onnxruntime_c_api.h under {headers}")
    # The loader asks for this name, which the wheel does not have.
    link = paths.C_PRODUCTS / "libonnxruntime.so.1"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(next(paths.VENV.glob("lib/*/*/onnxruntime/capi/libonnxruntime.so.*")))
    return header.parent, link


def command_line() -> None:
    """Build the `steadygraph` binary as a user would."""
    _cargo_build(paths.ROOT, paths.COMMAND_LINE.parents[1], ["--bin", "steadygraph"])


def python_package() -> None:
    """Build our package and install it beside the peers, as a user would."""
    _call(paths.PYTHON, "-m", "pip", "install", "--no-deps", "--force-reinstall", paths.ROOT)


def fixtures(rows: Iterable[SpeedRow]) -> None:
    """Write each row's models, checkpoints, input and expected outputs, unless current."""
    sources = [paths.REQUIREMENTS, paths.GUESTS / "fixtures.py", paths.GUESTS / "networks.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    for row in rows:
        stamp = row.folder / "sources.sha256"
        if stamp.exists() and stamp.read_text() == digest:
            continue
        print(f"Exporting for {row.title}", file=sys.stderr)
        # The stamp goes first and comes back last, so that an interrupted export is redone.
        stamp.unlink(missing_ok=True)
        job = "train" if row.job == "train" else "run"
        _call(*guest("fixtures"), job, row.network, str(row.batch or 1), row.folder, row.dtype)
        stamp.write_text(digest)


def _cargo_build(crate: Path, target: Path, selection: list[str]) -> None:
    places = [f"--manifest-path={crate / 'Cargo.toml'}", f"--target-dir={target}"]
    _call("cargo", "build", "--release", *places, *selection)


def _call(*command: str | Path) -> None:
    try:
        # Standard output is kept for the table.
        subprocess.run(command, stdout=sys.stderr, check=True)
    except FileNotFoundError as error:
        raise BenchmarkError(f"{command[0]} is not installed") from error
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(f"failed: {shlex.join(map(str, command))}") from error
