"""Check the CUDA back end on a real GPU, and print one Markdown table.

  build   Needs Rust. Writes target/gpu-check.tar.gz, which needs only Linux, a C library
          as new as this machine's, Python 3.11 or later (set PYTHON to choose one) and
          the driver. Unpack it anywhere and run `gpu-check/scripts/gpu-check run`.
  run     Runs the bundle on the first GPU (set CUDA_VISIBLE_DEVICES to choose one).
          Nothing else should use that GPU: the driver's memory figures count every process.

With neither, it builds if there is cargo, and then runs.

stages:
  tests      The CUDA tests that hold on any driver, among them runs beside a thread that
             waits for the whole device, and beside one that captures a graph.
  memory     The ledger, held to the goals, and what the driver counts beyond a bare
             context, which may be 32 MiB more for the kernels' code, streams and graphs.
  restores   Of a 117 MB model, with all checks, beside one copy from pinned memory.
  generation A model of Qwen2.5-0.5B's shape in bf16, with prompts of 128 tokens. A step's time
             is what 32 more tokens add to a call, with sampling and scheduling.
  timings    Runs, and steps of Adam on the mean squared error. They need torch, onnx,
             onnxscript and safetensors, and torchvision for resnet50. Every side starts
             from pageable memory and ends with the output on the host, and must first
             match PyTorch's in f64. PyTorch has cuDNN's autotuning and fused Adam. Its
             faster way counts: eager with or without pinned buffers, and graphs with the
             copies inside or outside.
  batches    Runs and steps at large batches, each in f32, tf32 and bf16: locomotion (an MLP
             of 235-512-256-128-12 with ELU), nature and resnet50. They need the same
             packages, and tf32 and bf16 are skipped below compute capability 8.0. Inputs
             and outputs stay on the GPU, and each call waits once. Our side is called from
             Rust, as in timings. PyTorch replays a CUDA graph, with channels-last for tf32
             and bf16, and autocast for bf16. Both must first match PyTorch's f64 on the GPU,
             as closely as the precision allows. The goal is 1.2 times PyTorch's speed at the
             same precision. If resnet50 runs out of time, use `--stage batches`.
  sanitizer  compute-sanitizer's four tools on the tables of cases, in the time that is
             left. Blocks share granules, so memcheck sees only overruns that leave those.

The exit status is 1 if a test, an output or a memory goal fails, if memcheck, racecheck or
synccheck finds an error, or if a row does not finish. Only reported are a missed speed goal,
what initcheck finds, and the sanitizer's rows and resnet50 if they cannot be run in full.
"""

import argparse
import shutil
import signal
import sys
from pathlib import Path

from . import CheckError, bundle, paths, stages

# It leaves time to unpack, and to end the last processes, within 8 minutes.
MINUTES = 7.5
REHEARSAL_MINUTES = 60


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(
        prog=str(paths.ENTRY),
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", choices=["build", "run"])
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/gpu-check"),
        metavar="FOLDER",
        help="for the logs, table.md and results.json (default: %(default)s)",
    )
    parser.add_argument(
        "--stage",
        action="append",
        choices=list(stages.WEIGHTS),
        help="run only this stage, with all of the time; may be repeated",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"for all stages together (default: {MINUTES}, or {REHEARSAL_MINUTES} to rehearse)",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try the runner without a GPU: on the stand-in driver, with PyTorch on the CPU",
    )
    parser.add_argument(
        "--stand-in",
        type=Path,
        metavar="FOLDER",
        help="what tests/cuda/standin/build wrote; needed to rehearse outside the repository",
    )
    args = parser.parse_args()
    if args.minutes is not None and not 0 < args.minutes <= 24 * 60:
        parser.error("--minutes must be positive, and at most a day")
    if args.stand_in and not (args.rehearse and (args.stand_in / "libcuda.so.1").exists()):
        parser.error("--stand-in needs --rehearse, and a folder that holds libcuda.so.1")
    if paths.MANIFEST.exists() and args.command == "build":
        parser.error("this is a bundle already; build in the repository")
    if paths.MANIFEST.exists() and args.rehearse and not args.stand_in:
        parser.error("in a bundle, --rehearse needs --stand-in")
    return args


def from_repository(args: argparse.Namespace) -> None:
    """Build the bundle, start it, or both."""
    if args.command == "build" or (args.command is None and shutil.which("cargo")):
        bundle.build()
    if args.command != "build":
        arguments = [f"--out={args.out}", *(f"--stage={name}" for name in args.stage or [])]
        if args.minutes:
            arguments.append(f"--minutes={args.minutes}")
        if args.rehearse:
            if not args.stand_in:
                bundle.build_stand_in()
            arguments += ["--rehearse", f"--stand-in={args.stand_in or paths.STAND_IN}"]
        bundle.hand_over(arguments)


def from_bundle(args: argparse.Namespace) -> None:
    """Run the stages."""
    # As an exception, so that the children are ended on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    minutes = args.minutes or (REHEARSAL_MINUTES if args.rehearse else MINUTES)
    chosen, stand_in = args.stage or list(stages.WEIGHTS), args.stand_in and args.stand_in.resolve()
    sys.exit(0 if stages.run(chosen, args.out.resolve(), stand_in, minutes * 60) else 1)


def main() -> None:
    """Do what the command line asks."""
    args = parse_arguments()
    try:
        (from_bundle if paths.MANIFEST.exists() else from_repository)(args)
    except (CheckError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("error: interrupted")


if __name__ == "__main__":
    main()
