"""Programs with known habits of memory, to watch and supervise: `programs.py NAME [ARG]...`."""

import ctypes
import mmap
import os
import signal
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

MIB = 1 << 20
PIECE = MIB // 8
SECONDS = 8.0


def touched(size: int, flags: int = mmap.MAP_PRIVATE) -> mmap.mmap:
    """Pages of their own, so that no allocator decides when they are given back."""
    return mmap.mmap(-1, size, flags | mmap.MAP_POPULATE)


def ticks(seconds: float) -> Iterator[float]:
    started = time.monotonic()
    while (now := time.monotonic() - started) < seconds:
        yield now
        time.sleep(0.02)


def follow(mebibytes: Callable[[float], float], seconds: float = SECONDS) -> None:
    pieces: list[mmap.mmap] = []
    for now in ticks(seconds):
        wanted = int(mebibytes(now) * MIB / PIECE)
        del pieces[wanted:]
        pieces += [touched(PIECE) for _ in range(wanted - len(pieces))]


def sawtooth(now: float) -> float:
    return 6 * int(now % 1.2 / 0.3)


SHAPES: dict[str, Callable[[float], float]] = {
    "plateau": lambda now: 30,
    "sawtooth": sawtooth,
    "warm-up": lambda now: 8 * min(now, 5),
    "step": lambda now: 10 if now < 4 else 50,
    "leak": lambda now: now,
    "leak-under-sawtooth": lambda now: now + sawtooth(now),
}


def shape(name: str, seconds: str = str(SECONDS)) -> None:
    follow(SHAPES[name], float(seconds))


def forked(work: Callable[[], object]) -> int:
    if child := os.fork():
        return child
    work()
    os._exit(0)


def grandchild(fate: str) -> None:
    def leak() -> None:
        print(os.getpid(), flush=True)
        shape("leak")

    def parent() -> None:
        forked(leak)
        if fate != "orphaned":
            os.wait()

    os.waitpid(forked(parent), 0)


def shared(kind: str) -> None:
    block = touched(10**9, mmap.MAP_SHARED if kind == "mapped" else mmap.MAP_PRIVATE)

    def read() -> None:
        block[:: mmap.PAGESIZE]
        time.sleep(1.5)

    for child in [forked(read) for _ in range(10)]:
        os.waitpid(child, 0)


def churns(manner: str) -> None:
    """200 MiB stay shared, while the processes that share them come and go."""
    block = touched(200 * MIB)

    def family() -> None:
        for _ in range(3):
            os.fork()
        time.sleep(0.03)

    def starts_another_program() -> None:
        time.sleep(0.01)
        os.execvp("true", ["true"])

    for _ in ticks(4):
        if manner == "spawns":
            for _ in range(50):
                os.waitpid(os.posix_spawnp("true", ["true"], {}), 0)
        else:
            os.waitpid(forked(family if manner == "orphans" else starts_another_program), 0)
    block.close()


def outlives_its_first_thread() -> None:
    def work() -> None:
        time.sleep(0.2)
        with touched(100 * MIB):
            time.sleep(2)
        os._exit(0)

    threading.Thread(target=work).start()
    ctypes.CDLL(None).pthread_exit(None)


def maps_a_file() -> None:
    # Under the tree, since the temporary folder may be shared memory.
    with tempfile.TemporaryFile(dir=Path(__file__).parent) as file:
        file.truncate(200 * MIB)
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        pages[:: mmap.PAGESIZE]
        print(os.getpid(), flush=True)
        time.sleep(60)


def hold(mebibytes: str) -> None:
    block = touched(int(mebibytes) * MIB)
    print(os.getpid(), flush=True)
    time.sleep(60)
    block.close()


def counts_signals() -> None:
    """Exits with ten times the SIGUSR1s and once the others, a moment after the first of those."""
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print(os.getpid(), flush=True)
    count = 0
    while heard := signal.sigtimedwait(numbers, 0.5 if count % 10 else 60):
        count += 10 if heard.si_signo == signal.SIGUSR1 else 1
    sys.exit(count)


def presses_ctrl_c(*command: str) -> None:
    """Runs the command on a terminal until it has printed a line, and exits as it does."""
    child, terminal = os.forkpty()
    if not child:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(command[0], command)
    with os.fdopen(terminal, "r+b", buffering=0) as stream:
        print(stream.readline().decode().strip(), flush=True)
        time.sleep(0.3)
        stream.write(b"\x03")
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def named(*names: str) -> None:
    """A leaking process of each name, which offers restores as steadygraph's own do."""

    def work(name: str) -> None:
        set_name = 15
        ctypes.CDLL(None).prctl(set_name, name.encode())
        beacon = Path(os.environ["STEADYGRAPH_WATCH"], str(os.getpid()))
        beacon.write_bytes(struct.pack("<4Q", 1, 7, MIB, 0))
        shape("leak", "5")

    for child in [forked(partial(work, name)) for name in names]:
        os.waitpid(child, 0)


def job(folder: str, manner: str, steps: str) -> None:
    """Leaks 2 MiB a step, and logs each. Unless it is orderly, it saves at every step."""
    checkpoint, asked = Path(folder, "checkpoint"), list[int]()
    handlers = {"ignoring": signal.SIG_IGN, "unprepared": signal.SIG_DFL}
    stop = signal.SIGUSR1 if manner == "usr1" else signal.SIGTERM
    signal.signal(stop, handlers.get(manner, lambda number, _: asked.append(number)))
    step, leaked = int(checkpoint.read_text()) if checkpoint.exists() else 0, []

    def save() -> None:
        Path(folder, "unfinished").write_text(str(step))
        Path(folder, "unfinished").replace(checkpoint)

    with Path(folder, "log").open("a", buffering=1) as log:
        while step < int(steps) and not asked:
            leaked.append(touched(2 * MIB))
            log.write(f"{step}\n")
            step += 1
            if manner in handlers:
                save()
            time.sleep(0.04)
    time.sleep(0.3)
    print("saving", flush=True)
    save()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
