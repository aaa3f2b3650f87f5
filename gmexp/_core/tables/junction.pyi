from collections.abc import Callable
from typing import Any

from gmexp._base.types import Codes, Floats, Offsets
from gmexp.structure.buckets import BucketTree

Tables = tuple[Offsets, Floats, Floats, Floats, bool]

class Propagator:
    room: int
    spare_room: int
    most_lanes: int
    def __init__(self, tree: BucketTree, room: int, spare_room: int, most_lanes: int) -> None: ...
    def load(self, tables: Tables, n_threads: int, share: Callable[..., Any]) -> None: ...
    def sum_product(
        self,
        evidence: Codes,
        lanes: int,
        log_mass: Floats,
        marginal_places: Offsets | None = None,
        marginals: Floats | None = None,
        statistics: Floats | None = None,
        weights: Floats | None = None,
    ) -> None: ...
    def sum_out(self, evidence: Codes, n_buckets: int) -> tuple[Floats, Offsets, bool]: ...
