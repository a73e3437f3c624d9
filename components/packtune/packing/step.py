"""From one step's rows to one rank's packs, with the counts of the whole step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from packtune.config.batch import BatchConfig
from packtune.data.rows import Location, Sample
from packtune.packing.cost import Cost
from packtune.packing.pack import FILLER_TOKENS, Pack, filler, pack, pack_part, pad
from packtune.packing.prefixes import count_distinct_targets, shared_lengths, sort_by_prefix
from packtune.packing.schedule import schedule, schedule_padded, schedule_whole
from packtune.packing.steps import Batch


@dataclass(frozen=True)
class Step:
    """`packs` are this rank's, and every rank has as many. The counts are over all ranks."""

    packs: list[Pack]
    batch: Batch
    pack_tokens: int | None  # what it was packed for
    valid_tokens: int
    loss_tokens: int
    scored_tokens: int  # tokens that go through the head: the loss tokens, with a shared one counted once
    spans: list[tuple[int, int]]  # (first, end) of the positions computed of each sample, and of filler
    split_samples: int

    @property
    def rows(self) -> int:
        return len(self.batch.rows)

    @property
    def locations(self) -> list[Location]:
        return [row.location for row in self.batch.rows]

    @property
    def computed_tokens(self) -> int:
        return sum(end - first for first, end in self.spans)

    def pin_memory(self) -> "Step":
        """What torchdata's PinMemory node calls."""
        return replace(self, packs=[each.pin_memory() for each in self.packs])


def shares_prefixes(cfg: BatchConfig, cost: Cost) -> bool:
    return cfg.packing and cfg.share_prefixes and cost.can_share


def pack_step(
    batch: Batch, cfg: BatchConfig, cost: Cost = Cost(), rank: int = 0, ranks: int = 1, whole: bool = False
) -> Step:
    """Schedule the step for all `ranks`, and build the packs of this `rank`.

    With `whole`, each row's samples stay together and in order in one pack, which lists its `whole_rows`.
    """
    sharing, dp_size = shares_prefixes(cfg, cost), ranks // cost.stages
    # A pipeline's packs are evened out as those of ranks are.
    rank, ranks = rank % dp_size, dp_size * cost.packs
    rows = sorted(batch.rows, key=lambda row: row.samples[0].input_ids.tobytes()) if whole else batch.rows
    samples = [sample for row in rows for sample in row.samples]
    if sharing and not whole:
        samples = sort_by_prefix(samples)
    lengths = [len(sample.input_ids) for sample in samples]
    shared = shared_lengths(samples) if sharing else [0] * len(samples)
    capacity = cfg.pack_tokens or len(samples) * max(lengths)
    firsts_of_rows = np.cumsum([0, *(len(row.samples) for row in rows)]).tolist() if whole else []
    if whole:
        plan = schedule_whole(firsts_of_rows, lengths, capacity, ranks, cost, shared, cfg.packing)
    elif cfg.packing:
        plan = schedule(lengths, capacity, ranks, cost, shared)
    else:
        plan = schedule_padded(lengths, capacity, ranks)

    holders = Counter(number for each_rank in plan for numbers in each_rank for number in numbers)
    split = [number for number, count in holders.items() if count > 1]
    spans = [(0, lengths[number]) for number in split]
    scored_tokens = int(sum(np.count_nonzero(samples[number].trained) for number in split))
    packs, row_at = [], dict(zip(firsts_of_rows, rows, strict=False))
    for each_rank in plan:
        for numbers in each_rank:
            if members := [samples[number] for number in numbers if holders[number] == 1]:
                ends = [len(sample.input_ids) for sample in members]
                firsts = shared_lengths(members) if sharing else [0] * len(members)
                spans += zip(firsts, ends if cfg.packing else [max(ends)] * len(ends), strict=True)
                scored_tokens += count_distinct_targets(members, firsts)
            elif not numbers:
                spans.append((0, FILLER_TOKENS))
        for numbers in each_rank[rank::dp_size]:
            own = [(samples[number], holders[number]) for number in numbers]
            held = tuple(row_at[number] for number in numbers if number in row_at)
            packs.append(replace(_build(own, rank, cfg.packing, sharing), whole_rows=held))
    loss_tokens = int(sum(np.count_nonzero(sample.trained) for sample in samples))
    return Step(packs, batch, cfg.pack_tokens, sum(lengths), loss_tokens, scored_tokens, spans, len(split))


def _build(own: Sequence[tuple[Sample, int]], rank: int, packing: bool, sharing: bool) -> Pack:
    """One pack from its samples, each with the number of ranks that hold it."""
    built = None
    if whole := [sample for sample, holders in own if holders == 1]:
        built = pack(whole, sharing) if packing else pad(whole)
    for sample, holders in own:
        if holders > 1:
            built = pack_part(sample, rank % holders, holders, built)
    return built or filler()
