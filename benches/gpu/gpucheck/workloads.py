"""What is timed beside PyTorch. The networks are those of the peer benchmark."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """A job, `run` or `train`, on a network."""

    job: str
    network: str
    batch: int
    is_small_policy: bool = False
    suits_stand_in: bool = True
    # Whether its inputs and outputs stay on the GPU, where its reference is computed too.
    is_resident: bool = False

    @property
    def name(self) -> str:
        """That of its folder."""
        return f"{self.job}-{self.network}-{self.batch}{'-resident' if self.is_resident else ''}"

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"{'train step' if self.job == 'train' else 'run'} {self.network} b{self.batch}"


# Those that matter least come last, where time may run out.
WORKLOADS = [
    Workload("run", "cartpole", 1, is_small_policy=True),
    Workload("run", "taxi", 1, is_small_policy=True),
    Workload("run", "humanoid", 1, is_small_policy=True),
    Workload("run", "humanoid", 256),
    Workload("run", "nature", 1),
    Workload("run", "nature", 32, suits_stand_in=False),
    Workload("train", "cartpole", 64),
    Workload("train", "humanoid", 256),
    Workload("train", "nature", 32, suits_stand_in=False),
    Workload("run", "resnet50", 1, suits_stand_in=False),
]
LARGE_BATCHES = [
    Workload("run", "locomotion", 4096, is_resident=True),
    Workload("train", "locomotion", 24576, is_resident=True),
    Workload("run", "nature", 1024, is_resident=True),
    Workload("train", "nature", 512, is_resident=True),
    Workload("run", "resnet50", 64, suits_stand_in=False, is_resident=True),
    Workload("train", "resnet50", 64, suits_stand_in=False, is_resident=True),
]
REHEARSAL_BATCH = 2


def large_batches(rehearses: bool) -> list[Workload]:
    """The workloads of the stage `batches`. A rehearsal shrinks those that it runs."""
    return [
        replace(each, batch=REHEARSAL_BATCH) if rehearses and each.suits_stand_in else each
        for each in LARGE_BATCHES
    ]
