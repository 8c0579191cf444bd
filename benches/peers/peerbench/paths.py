"""Where the benchmark's sources are, and where its products go."""

from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1]
REQUIREMENTS = SOURCES / "requirements.txt"
GUESTS = SOURCES / "peerbench" / "guests"
CRATE = SOURCES / "rust"
ROOT = SOURCES.parents[1]

COMMAND_LINE = ROOT / "target" / "release" / "steadygraph"
PRODUCTS = ROOT / "target" / "peers"
VENV = PRODUCTS / "venv"
PYTHON = VENV / "bin" / "python"
CARGO_TARGET = PRODUCTS / "cargo"
PEAK = CARGO_TARGET / "release" / "peak"
DISTURBED = CARGO_TARGET / "release" / "disturbed"
FIXTURES = PRODUCTS / "fixtures"
