"""Where the benchmark's sources are, and where its products go."""

from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1]
REQUIREMENTS = SOURCES / "requirements.txt"
GUESTS = SOURCES / "peerbench" / "guests"
CRATE = SOURCES / "rust"
C_SOURCES = SOURCES / "c"
ROOT = SOURCES.parents[1]

COMMAND_LINE = ROOT / "target" / "release" / "steadygraph"
PRODUCTS = ROOT / "target" / "peers"
VENV = PRODUCTS / "venv"
PYTHON = VENV / "bin" / "python"
CARGO_TARGET = PRODUCTS / "cargo"
PEAK = CARGO_TARGET / "release" / "peak"
DISTURBED = CARGO_TARGET / "release" / "disturbed"
C_CALLER = CARGO_TARGET / "release" / "c_caller"
C_PRODUCTS = PRODUCTS / "c"
FIXTURES = PRODUCTS / "fixtures"
