"""Measure steadygraph beside other runtimes, and print a Markdown table.

Needs Linux, cargo and Python 3.11 or later (set PYTHON to choose one). The first run
installs the pinned peers, about 7 GB, and compiles for some 20 CPU-minutes. They are
kept in target/peers/, as are the exported models, and each run's samples and chart.
Only the sides that enter the chosen rows are compiled, and only those rows' models are
exported. The smollm2 rows download two checkpoints of 257 MiB from Hugging Face.

method:
  Peers get a frozen, optimised model of fixed shape. steadygraph gets the reloadable
  export with a dynamic batch, and takes its weights from a checkpoint. All compute in f32.
  A peer restores by loading a checkpoint if it can, and otherwise a new frozen model.
  JAX and candle sit out resnet50, which would have to be written for them by hand.
  Each side enters once per thread count (1 and 2) and calling convention, as a
  long-lived process pinned to that many cores, and its best entry counts. For training
  resnet50, where a step takes seconds, only 2 threads enter.
  PyTorch also enters compiled, on 1 thread in the small rows and on 2 in the others.
  Every entry's outputs must match PyTorch's in f64 before anything is timed.
  In each round every entry times itself for one slice, in shuffled order, and the next
  one starts only when its threads have gone to sleep. A slice is stretched, by up to a
  second, until it holds five timed calls.
  Figures are medians over the rounds. The ratio is the best peer's figure over ours,
  taken round by round; its spread is the 10th to the 90th percentile.
  A row is marked as disturbed if other processes were busy while it was timed.
  The share of the peak counts the operations of direct products and convolutions, against
  what our best entry's cores reach with multiply-adds in registers.
  minilm encodes 128 tokens. distilgpt2 decodes one after 127, and gives the longer cache.
  A rollout call is 64 greedy steps of every environment, on one core. The peer steps
  Gymnasium's CartPole, or for a batch its NumPy vector version.

loading and exporting:
  To load, every side opens the same frozen file, runs it once and drops it, again and again in one
  process. A side that keeps its weights on the heap then reuses pages, where we take new ones.
  To export, both sides write a model with a dynamic batch, with their default settings.

weights:
  The target of restoring cartpole is against the faster of candle and rten, and those of
  nature and resnet50 are against PyTorch's `load_file` and `load_state_dict`. The other
  peers' times are in the second table. smollm2 is SmolLM2-135M, whose base and instruct
  checkpoints are restored in turn, and which both sides keep in bf16.
  A `run-*-bf16` row is against our own f32, with the same checkpoint in bf16. At batch 1
  its networks are far larger than a cache. smollm2 decodes one token after 15.
  To publish, we check the values, write a new file with checksums, sync it and remove an
  old one. The peer calls `safetensors.torch.save_file` and `os.fsync`.
  The follower's memory is the kernel's resident peak while a loaded model takes new
  versions from a folder and runs each once. Its target is twice the file plus 16 MiB.

generation:
  Both sides hold SmolLM2-135M-Instruct in bf16, and are called from Python on 2 threads. Each
  sequence has a prompt of its own, of 128 random tokens. llama.cpp enters with and without flash
  attention, and keeps its cache in f16 where ours is f32. Its times are those of `llama_decode`
  and leave out sampling. Ours are whole calls of `generate` at temperature 1: decoding is a call
  for 65 tokens less a call for 1. Before any timing, each side's log-probabilities must match
  transformers' in f32: ours within 0.001, and the peer's, which rounds activations, within 0.5.
  To start, a new interpreter loads the model from the page cache and reads one prompt of ids.

learning:
  Stable-Baselines3, SBX and our agents train with equal settings in Gymnasium's own environments,
  which each steps in its own process. Each enters on 1 thread and on 2, and trains for one slice
  before any is timed, so that no time of JAX's compiler counts. A time is that of a whole call of
  `learn`. The targets are against Stable-Baselines3, and SBX's times are in the second table.

controls:
  The first times runs of cartpole at batch 256 on one thread, for 3 s with the other core
  idle and for 3 s while that restores resnet50 each second. The second lets eight
  `worker` processes with 1,024 environments each share two cores, with their default
  threads and with one each.

memory:
  A private row is the highest anonymous memory seen in samples 2 ms apart: what each
  further worker costs. A resident row is the kernel's own peak, which adds the mapped
  code that all workers share.

from Python:
  The `python-` rows put our Python package beside its peers, in the same venv. To run, each
  enters with a plain call, and with its output bound to an array. For memory both call the
  model in a loop, and ours also follows a folder.

from C:
  The `c-` rows time C code that calls our shared library, built by `capi/install` with no
  default features. `c-overhead` is against our own Rust call, and `c-run` against ONNX
  Runtime's C API. That enters with a plain `Run`, with a preallocated output and with an
  I/O binding. Its library is the one in its wheel. The wheel has no header, so micromamba
  fetches conda-forge's, unless ONNXRUNTIME_INCLUDE names a folder that has one.

training:
  A step is the forward pass, the mean squared error, its gradients and Adam. PyTorch
  enters with each of its three Adams; JAX compiles the whole step and donates its buffers.
  What must match PyTorch's in f64 is the loss at each of three steps, and not the weights,
  in which Adam amplifies rounding wherever a gradient is near zero.
  The timed steps start afresh with a learning rate of 0, given at run time. That is the
  same work, but the gradients stay as they are, so that they never vanish and no average
  decays into the subnormal numbers.

solving:
  A round is a seed. Ours is the whole `steadygraph train cartpole` process, with no
  workers and with the default, including its evaluations, its publishing and its goal of
  495. Stable-Baselines3 has the RL Zoo's settings, and only its time in `learn` counts,
  less evaluation, until the first update after which its greedy policy has a mean of 475
  over 100 episodes. The ratio is of the medians, and its spread is over all pairs of seeds.

The exit status is 1 if a side fails, computes a wrong output or does not solve its
environment. The other rows are still printed, as they are after Ctrl-C. A missed target is
only reported.
"""

import argparse
import subprocess
import sys
from fnmatch import fnmatch

from . import (
    BenchmarkError,
    chart,
    controls,
    generation,
    install,
    learning,
    machine,
    memory,
    race,
    report,
    solve,
)
from .results import Result
from .rows import (
    CROWDED,
    DISTURBED,
    ROWS,
    ControlRow,
    FollowerMemoryRow,
    GenerationRow,
    LearningRow,
    MemoryRow,
    PythonMemoryRow,
    Row,
    SolveRow,
    SpeedRow,
)
from .sides import ORT_IN_C, OURS, OURS_IN_C, OURS_IN_F32, OURS_IN_PYTHON, OURS_IN_RUST, PEERS, Side


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and turn the row patterns into rows."""
    parser = argparse.ArgumentParser(
        prog="benches/peers/run",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {r.name:<33}{r.title}" for r in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    peers = [peer.name for peer in PEERS]
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["*"],
        metavar="ROW",
        help="names or patterns, such as 'run-*-1' (default: all)",
    )
    parser.add_argument(
        "--peers",
        nargs="+",
        default=peers,
        choices=peers,
        metavar="PEER",
        help=f"for the speed rows, any of {', '.join(peers)} (default: all)",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=15,
        metavar="N",
        help=f"rounds per row (default: 15; at most {solve.MAX_ROUNDS} for solving and controls"
        f", {memory.MAX_ROUNDS} for memory"
        f" and {generation.MAX_ROUNDS} for generation and learning)",
    )
    parser.add_argument(
        "--slice",
        type=float,
        default=0.1,
        metavar="SECONDS",
        help="time for each entry in each round (default: 0.1)",
    )
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.slice < 3600:
        parser.error("--rounds must be positive, and --slice between 0 and 3600")
    for pattern in args.rows:
        if not any(fnmatch(row.name, pattern) for row in ROWS):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    args.rows = [r for r in ROWS if any(fnmatch(r.name, p) for p in args.rows)]
    return args


def measure(rows: list[Row], sides: list[Side], rounds: int, seconds: float) -> list[Result]:
    """Build all that the rows need, and only then measure them. Those that fail are left out."""
    entered = {
        row: [side for side in sides if side.enters(row)]
        for row in rows
        if isinstance(row, SpeedRow)
    }
    for row, rivals in entered.items():
        if len(rivals) < 2:
            raise BenchmarkError(f"none of the chosen peers enters {row.name}")
        if row.against and not any(side.name in row.against for side in rivals):
            raise BenchmarkError(f"{row.name} needs {' or '.join(row.against)} among the peers")

    install.python_peers()
    for side in sides:
        is_needed = any(side in s for s in entered.values()) or side == OURS
        if side.language == "rust" and is_needed:
            install.rust_side(side)
        if side.language == "c" and is_needed:
            install.c_side(side)
    if any(isinstance(row, SolveRow | MemoryRow) or row == CROWDED for row in rows):
        install.command_line()
    in_python = [
        row for row in rows if isinstance(row, PythonMemoryRow | GenerationRow | LearningRow)
    ]
    if in_python or any(row.from_python for row in entered):
        install.python_package()
    followed = [row.work for row in rows if isinstance(row, FollowerMemoryRow)]
    install.fixtures([*entered, *followed, *[controls.RESTORED] * (DISTURBED in rows)])

    results = []
    for each in rows:
        print(f"Measuring {each.title}", file=sys.stderr)
        try:
            if isinstance(each, SpeedRow):
                results.append(race.measure(each, entered[each], rounds, seconds))
            elif isinstance(each, SolveRow):
                results.append(solve.measure(each, rounds))
            elif isinstance(each, GenerationRow):
                results.append(generation.measure(each, rounds))
            elif isinstance(each, LearningRow):
                results.append(learning.measure(each, rounds))
            elif isinstance(each, ControlRow):
                results.append(controls.measure(each, rounds))
            elif isinstance(each, FollowerMemoryRow):
                results.append(memory.measure_follower(each, rounds))
            else:
                results.append(memory.measure(each, rounds))
        except (BenchmarkError, subprocess.CalledProcessError) as error:
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            break
        else:
            print(f"  a ratio of {results[-1].ratio:.3g}", file=sys.stderr)
    return results


def main() -> None:
    """Run the benchmark."""
    args = parse_arguments()
    sides = [
        OURS,
        OURS_IN_F32,
        OURS_IN_PYTHON,
        OURS_IN_C,
        OURS_IN_RUST,
        *(peer for peer in (*PEERS, ORT_IN_C) if peer.name in args.peers),
    ]
    try:
        results = measure(args.rows, sides, args.rounds, args.slice)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    setting = {
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "rounds": f"{args.rounds}, in slices of {args.slice:g} s",
    }
    print(report.markdown(results, setting))
    samples = report.write_json(results, setting)
    samples.with_suffix(".svg").write_text(chart.svg(results))
    print(f"Samples are in {samples}, with a chart beside them", file=sys.stderr)
    if missing := [row.name for row in args.rows if all(done.row != row for done in results)]:
        sys.exit(f"error: not measured: {', '.join(missing)}")


if __name__ == "__main__":
    main()
