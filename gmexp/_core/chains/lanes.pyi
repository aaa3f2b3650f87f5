from gmexp._base.types import Floats

from .batch import Batch

def smooth(
    batch: Batch, log_partitions: Floats, marginals: Floats | None, pairs: Floats | None
) -> None: ...
