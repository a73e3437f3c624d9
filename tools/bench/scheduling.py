"""Compare the scheduler with two common ways to pack a step, and time its planning.

Efficiency is modelled, not timed: useful work, over the ranks times the slowest rank of each pass. The
exchanges of a split sample count as lost time.
"""

import argparse
import timeit
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from packtune.packing.cost import Cost
from packtune.packing.schedule import Plan, schedule

COST = Cost(quadratic=1 / 57_259)  # Llama 3 8B, its head included
SPLITTING = COST._replace(heads=32)
STEPS = 200
SHORT_TAIL, LONG_TAIL = (600, 1.0, 16, 4096), (2048, 1.1, 64, 16384)  # lognormal: mean, sigma, least, most
# (lengths, capacity, ranks, samples)
CASES = [
    (SHORT_TAIL, 8192, 8, 128),
    (SHORT_TAIL, 8192, 8, 512),
    (LONG_TAIL, 16384, 8, 128),
    (LONG_TAIL, 16384, 32, 256),
]


def draw(shape: tuple[int, float, int, int], samples: int, seed: int) -> list[int]:
    mean, sigma, least, most = shape
    lengths = np.random.default_rng(seed).lognormal(np.log(mean) - sigma**2 / 2, sigma, samples)
    return [int(length) for length in lengths.clip(least, most)]


def arrival_order(lengths: list[int], capacity: int, ranks: int) -> Plan:
    """Megatron's dp_balanced: fill packs as samples come, then peel samples off to fill the ranks."""
    packs: list[list[int]] = [[]]
    for number, length in enumerate(lengths):
        if sum(lengths[n] for n in packs[-1]) + length > capacity:
            packs.append([])
        packs[-1].append(number)
    return deal(packs, ranks)


def first_fit_decreasing(lengths: list[int], capacity: int, ranks: int) -> Plan:
    packs: list[list[int]] = [[] for _ in lengths]
    room = np.full(len(lengths), capacity)
    for number in np.argsort(lengths)[::-1].tolist():
        first = int((room >= lengths[number]).argmax())
        packs[first].append(number)
        room[first] -= lengths[number]
    return deal([pack for pack in packs if pack], ranks)


def deal(packs: list[list[int]], ranks: int) -> Plan:
    while len(packs) % ranks:
        giver = next((pack for pack in reversed(packs) if len(pack) > 1), None)
        packs.append([giver.pop()] if giver else [])
    return [packs[first : first + ranks] for first in range(0, len(packs), ranks)]


def efficiency(
    planner: Callable[[list[int], int, int], Plan], steps: list[list[int]], capacity: int, ranks: int
) -> float:
    useful = spent = 0.0
    for lengths in steps:
        work = COST.work(lengths)
        useful += work.sum()
        for each_rank in planner(lengths, capacity, ranks):
            holders = Counter(number for numbers in each_rank for number in numbers)
            for number, count in holders.items():
                if count > 1:
                    work[number] = SPLITTING.part_work(lengths[number], count)
            spent += ranks * max(work[numbers].sum() for numbers in each_rank)
    return useful / spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="to average over")
    count = parser.parse_args().steps
    planners: dict[str, Callable[[list[int], int, int], Plan]] = {
        "Arrival order": arrival_order,
        "First-fit decreasing": first_fit_decreasing,
        "packtune, whole": partial(schedule, cost=COST),
        "packtune": partial(schedule, cost=SPLITTING),
    }
    print("| Mean, sigma, clip | Capacity | Ranks | Samples |", " | ".join(planners), "|")
    print("|---" * 8 + "|")
    for shape, capacity, ranks, samples in CASES:
        steps = [draw(shape, samples, seed) for seed in range(count)]
        figures = " | ".join(f"{efficiency(plan, steps, capacity, ranks):.3f}" for plan in planners.values())
        print("| {:,}, {}, {} to {:,}".format(*shape), f"| {capacity:,} | {ranks} | {samples} | {figures} |")
    for samples, ranks in ((4096, 64), (65536, 1024)):
        for label, shared in (("nothing shared", None), ("a common prefix", [0] + [15] * (samples - 1))):
            plan = partial(schedule, draw(SHORT_TAIL, samples, 0), 8192, ranks, SPLITTING, shared)
            milliseconds = 1000 * np.median(timeit.repeat(plan, number=1, repeat=9))
            print(f"Planning {samples:,} samples for {ranks:,} ranks, {label}: {milliseconds:.1f} ms")


if __name__ == "__main__":
    main()
