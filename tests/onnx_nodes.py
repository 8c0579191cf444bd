#!/usr/bin/env python3
"""Run ONNX's own node tests through `steadygraph run`.

The onnx package generates the tests. Inputs that decide shapes become constants, as they are
in exported models, and the others stay inputs. Outputs must have the expected type and shape,
and floats must be within the test's tolerances. Random draws are checked for type and shape only.

A test is in scope if docs/ops.md lists all its ops and it uses only tensors of supported types.
Those out of scope run too: they may be refused, but may not be wrong or crash.

The exit status is 1 if any test is wrong or crashes. Without name patterns, it is also 1 if
under 95% of the tests in scope pass, or if docs/ops.md does not state the measured counts.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum, auto
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import safetensors.numpy
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs" / "ops.md"
REQUIRED_PERCENT = 95
TIMEOUT_SECONDS = 60

# By their names in safetensors. Tests in the narrow integers are out of scope, but can be fed.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
SUPPORTED_TYPES = {
    helper.np_dtype_to_tensor_dtype(DTYPES[name])
    for name in ("BOOL", "U8", "I32", "I64", "F16", "BF16", "F32", "F64")
}
TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}

# By op, the inputs that a static graph must know when it is built. Reductions' axes are too.
STATIC_INPUTS = {
    "AffineGrid": [1],
    "CenterCropPad": [1],
    "Col2Im": [1, 2],
    "ConstantOfShape": [0],
    "CumProd": [1],
    "CumSum": [1],
    "Dropout": [1, 2],
    "Expand": [1],
    "If": [0],
    "LogCumSumExp": [1],
    "Loop": [0, 1],
    "MaxUnpool": [2],
    "OneHot": [1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "SequenceAt": [1],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "SplitToSequence": [1],
    "Squeeze": [1],
    "Tile": [1],
    "TopK": [1],
    "Trilu": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
}
# By op, the input of which only the shape or the type is read.
UNREAD_INPUT = {"CastLike": 1, "EyeLike": 0, "Shape": 0, "Size": 0}

Array = NDArray[Any]


class Outcome(StrEnum):
    """How a test ended."""

    PASSED = auto()
    REFUSED = auto()
    WRONG = auto()
    CRASHED = auto()


@dataclass(frozen=True)
class Result:
    """A test that has run. `reason` is empty if it passed."""

    name: str
    in_scope: bool
    outcome: Outcome
    reason: str


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """The graph's nodes in order, each followed by those of its subgraphs."""
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The node's branches or body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def supported_ops(page: str) -> set[str]:
    """The names in the first paragraph under the page's heading for them."""
    found = re.search(r"^#+ Supported ops\n\s*([\w`,\s]+)\.$", page, re.MULTILINE)
    if not found:
        sys.exit("error: no comma-separated list with a full stop follows 'Supported ops'")
    return set(re.findall(r"\w+", found[1]))


def is_in_scope(model: ModelProto, ops: set[str]) -> bool:
    """Whether the model keeps to the given ops, and to tensors of the supported types."""
    graph = model.graph
    # A sequence or an optional reads as a tensor of undefined type.
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {tensor.data_type for tensor in graph.initializer}
    for node in all_nodes(graph):
        if node.domain not in ("", "ai.onnx") or node.op_type not in ops:
            return False
        types |= {a.t.data_type for a in node.attribute if a.HasField("t")}
        types |= {a.i for a in node.attribute if a.name in TYPE_ATTRIBUTES}
    return types <= SUPPORTED_TYPES


def static_values(graph: GraphProto) -> set[str]:
    """The values that reach a static input, directly or through other nodes."""
    static: set[str] = set()
    pending = True
    # A branch's results are marked after its nodes were visited, so one pass is not enough.
    while pending:
        before = len(static)
        for node in reversed(list(all_nodes(graph))):
            op = node.op_type
            positions = [1] if op.startswith("Reduce") else STATIC_INPUTS.get(op, [])
            if static.intersection(node.output):
                positions = [i for i in range(len(node.input)) if i != UNREAD_INPUT.get(op)]
                static.update(value.name for each in subgraphs(node) for value in each.output)
            static.update(name for i, name in enumerate(node.input) if name and i in positions)
        pending = len(static) > before
    return static


def with_constants(model: ModelProto, constants: dict[str, Array]) -> ModelProto:
    """A copy of the model in which the given inputs are Constant nodes."""
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.input[:]
    copy.graph.input.extend(value for value in model.graph.input if value.name not in constants)
    for name, array in constants.items():
        node = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        copy.graph.node.insert(0, node)
    return copy


def is_random(graph: GraphProto, inputs: dict[str, Array]) -> bool:
    """Whether the expected outputs are one draw of many that would be right."""
    for node in all_nodes(graph):
        if node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial"):
            return True
        if node.op_type == "Dropout" and len(node.input) == 3:
            ratio, training = node.input[1:]
            if inputs.get(training, False) and inputs.get(ratio, 0.5) > 0:
                return True
    return False


def as_array(value: object) -> Array | None:
    """A test's input or output, or None if safetensors has no way to carry it."""
    if isinstance(value, TensorProto):
        value = numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype in DTYPES.values():
        return np.array(value, order="C")
    return None


def read_tensors(path: Path) -> dict[str, Array]:
    """Load a safetensors file. The library's own NumPy loader lacks bfloat16."""
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def difference(got: Array, want: Array | None, case: TestCase, random: bool) -> str:
    """How an output departs from the expected one, or nothing if it matches."""
    if want is None:
        return "should be of a type that safetensors cannot carry"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if random:
        return ""
    if want.dtype.kind in "biu":
        close = got == want
    else:
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if want.dtype == DTYPES["BF16"] else case.rtol
        close = np.isclose(got.astype(float), want.astype(float), rtol, case.atol, equal_nan=True)
    if close.all():
        return ""
    bad = np.flatnonzero(~close)
    first = f"element {bad[0]} is {got.flat[bad[0]]}, not {want.flat[bad[0]]}"
    return f"differs in {bad.size} of {want.size}: {first}"


def execute(
    binary: Path, model: ModelProto, inputs: dict[str, Array]
) -> dict[str, Array] | tuple[Outcome, str]:
    """Run a model, and return its outputs or why there are none."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        safetensors.numpy.save_file(inputs, folder / "in.safetensors")
        # Relative paths keep the folder's name out of the messages, which are grouped.
        files = ["model.onnx", "--input", "in.safetensors", "--output", "out.safetensors"]
        try:
            done = subprocess.run(
                [binary, "run", *files], cwd=folder, capture_output=True, timeout=TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return Outcome.CRASHED, f"still running after {TIMEOUT_SECONDS} s"
        message = " ".join(done.stderr.decode(errors="replace").split())
        panicked = "panicked at" in message
        if done.returncode == 1 and message and not panicked:
            return Outcome.REFUSED, message
        if done.returncode != 0 or panicked:
            return Outcome.CRASHED, f"exit status {done.returncode}: {message}"
        try:
            return read_tensors(folder / "out.safetensors")
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            return Outcome.WRONG, f"the output file is unreadable: {error}"


def judge(binary: Path, case: TestCase) -> tuple[Outcome, str]:
    """Run a test on each of its data sets."""
    assert case.model and case.data_sets
    graph = case.model.graph
    static = static_values(graph)
    for given, wanted in case.data_sets:
        pairs = zip(graph.input, map(as_array, given), strict=True)
        inputs = {value.name: array for value, array in pairs if array is not None}
        random = is_random(graph, inputs)
        constants = {name: inputs.pop(name) for name in sorted(static.intersection(inputs))}
        outputs = execute(binary, with_constants(case.model, constants), inputs)
        if isinstance(outputs, tuple):
            return outputs
        names = [value.name for value in graph.output]
        if set(outputs) != set(names):
            return Outcome.WRONG, f"the outputs are {sorted(outputs)}, not {sorted(names)}"
        for name, want in zip(names, wanted, strict=True):
            if problem := difference(outputs[name], as_array(want), case, random):
                return Outcome.WRONG, f"{name} {problem}"
    return Outcome.PASSED, ""


def run_test(binary: Path, ops: set[str], case: TestCase) -> Result:
    """Decide a test's scope, and only then run it."""
    assert case.model
    return Result(case.name, is_in_scope(case.model, ops), *judge(binary, case))


def report(results: list[Result], verbose: bool) -> None:
    """Print the refusals in scope by reason, every failure, and the counts."""
    refusals = defaultdict(list)
    for result in results:
        if result.in_scope and result.outcome == Outcome.REFUSED:
            # Node names and shapes would give each test a reason of its own.
            reason = re.sub(r"`[^`]*`|\"[^\"]*\"|\[[^\]]*\]|\b\d+\b", "_", result.reason)
            refusals[reason].append(result)
    for group in sorted(refusals.values(), key=len, reverse=True):
        print(f"{len(group)} refused in scope, such as: {group[0].reason}")
        print(f"    {' '.join(result.name for result in group)}")

    for result in results:
        if verbose or result.outcome in (Outcome.WRONG, Outcome.CRASHED):
            scope = "" if result.in_scope else " (out of scope)"
            print(f"{result.outcome:8}{result.name}{scope} {result.reason}".rstrip())

    for label, in_scope in (("in scope", True), ("out of scope", False)):
        counts = Counter(result.outcome for result in results if result.in_scope == in_scope)
        print(f"{counts.total()} {label}: {', '.join(f'{counts[o]} {o}' for o in Outcome)}")


def shortfalls(results: list[Result], page: str) -> Iterator[str]:
    """What is amiss with the pass rate of a whole run, or with the page's account of it."""
    outcomes = [result.outcome for result in results if result.in_scope]
    passed, total = outcomes.count(Outcome.PASSED), len(outcomes)
    if not total or 100 * passed < REQUIRED_PERCENT * total:
        yield f"{passed} of the {total} tests in scope pass, under {REQUIRED_PERCENT}%"
    claim = f"{passed} of the {total} node tests"
    # The page may wrap the sentence, and group the digits.
    prose = " ".join(re.sub(r"(?<=\d),(?=\d{3})", "", page).split())
    if not re.search(rf"\b{claim}", prose):
        yield f"the page of supported ops should say '{claim}'"


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "patterns", nargs="*", metavar="NAME_PATTERN", help="part of a name; may hold * and ?"
    )
    parser.add_argument(
        "--binary",
        type=Path,
        default=ROOT / "target" / "debug" / "steadygraph",
        help="the command to test (default: the debug build)",
    )
    parser.add_argument(
        "--ops", type=Path, default=DOCS, metavar="FILE", help="a page in place of docs/ops.md"
    )
    parser.add_argument("--verbose", action="store_true", help="print every test's outcome")
    args = parser.parse_args()
    for path in (args.binary, args.ops):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return args


def main() -> None:
    """Generate the tests, run them, and judge the whole."""
    args = parse_arguments()
    page = args.ops.read_text()
    ops = supported_ops(page)
    # The generators overflow and divide by zero on purpose.
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    if args.patterns:
        cases = [c for c in cases if any(fnmatch(c.name, f"*{p}*") for p in args.patterns)]
    if not cases:
        sys.exit("error: no test matches")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(partial(run_test, args.binary.resolve(), ops), cases))
    report(results, args.verbose)

    errors = [] if args.patterns else list(shortfalls(results, page))
    if failed := sum(result.outcome in (Outcome.WRONG, Outcome.CRASHED) for result in results):
        errors.append(f"{failed} wrong or crashed")
    if errors:
        sys.exit("\n".join(f"error: {error}" for error in errors))


if __name__ == "__main__":
    main()
