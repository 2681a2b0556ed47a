"""The cost model: about how many cycles a launch of a program without dots takes.

It finds the time for which each of five things would hold the launch up, and joins them in a norm, since they overlap
only in part. The benchmarks page has its error. Only the order of a kernel's schedules matters.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

_MULTIPROCESSORS, _THREADS, _BLOCKS, _REGISTERS, _MOST_REGISTERS, _LANES = 132, 2048, 32, 1 << 16, 255, 32


@dataclass(frozen=True)
class Rates:
    """Fitted to an H200's times. They are cycles of one multiprocessor, unless their names say otherwise."""

    memory_bytes: float = 22.0
    cached_bytes: float = 49.0
    cache_size: float = 58000000.0
    wasted_bytes: float = 33.0
    """On each contiguous run of memory."""
    arithmetic: float = 0.14
    access: float = 0.78
    exchange: float = 0.4
    level: float = 7.5
    line: float = 0.72
    written_run: float = 0.12
    exchanged_word: float = 0.2
    far_wait: float = 450.0
    near_wait: float = 34.0
    barrier_wait: float = 90.0
    shuffle_wait: float = 12.0
    own_wait: float = 12.0
    """How many times longer its instructions take a subgroup that runs alone."""
    start_wait: float = 160.0
    block_start: float = 140.0
    block_gap: float = 280.0
    """The least time between the starts of two blocks on one multiprocessor, however many it holds."""
    base_registers: float = 27.0
    registers_for_a_word: float = 1.0
    registers_for_an_access: float = 0.46
    spill_slowdown: float = 1.4
    cached_instructions: float = 7200.0
    cold_instruction: float = 3.0
    """The wait for an instruction that no block has run yet. It is a guess."""
    norm: float = 2.5
    lockstep: float = 0.62
    """How much less things overlap when a multiprocessor has one block, whose threads wait for each other."""
    lone_block: float = 0.51
    """The same, for threads that do not."""
    masked_access: float = 1.0
    masked_wait: float = 0.19
    """How much longer masked loads wait, since the compiler starts fewer of them at once."""
    divergence: float = 0.3
    prefetched_wait: float = 0.7
    """The share of a far wait that is left where barriers have the next loads fetched ahead."""
    few: float = 0.0047
    """The share of the instances in a second call by which a schedule is judged, since extents are not known."""
    weight_of_few: float = 0.18
    launch: float = 2500.0
    """What that call takes anyway, beside which its own time may not matter."""


RATES = Rates()


@dataclass(frozen=True)
class Counts:
    """Of one thread in one instance, unless it says otherwise."""

    threads: float
    """Of a block."""
    rounds: float
    """The launch's instances, over those that a block runs at once."""
    most_blocks: float
    is_ordered: bool
    """Whether the launcher adds blocks to those, to fill the machine."""
    is_prefetched: bool
    growth: float
    padding: float
    """By which the lengths that only the call knows are likely to multiply all but the bytes."""
    diverging: float
    """The logarithm of how many instances wait, in a subgroup, for the one with the longest segment."""
    levels: float
    code: float
    """Instructions as printed."""
    live_words: float
    open_accesses: float
    arithmetic: float = 0
    accesses: float = 0
    masked: float = 0
    """Accesses that test for the end of a tile."""
    exchanged: float = 0
    """Words that pass through shuffles and shared memory."""
    lines: float = 0
    """Of the cache, that a subgroup's loads touch."""
    written_runs: float = 0
    shuffles: float = 0
    barriers: float = 0
    far_waits: float = 0
    near_waits: float = 0
    cached_bytes: float = 0
    """That a block moves through the second cache."""
    kept_bytes: float = 0
    """Those of them that it reads a second time."""
    memory_bytes: float = 0
    """Of the launch, as the next two are."""
    memory_runs: float = 0
    reread_bytes: float = 0


def times(counts: Counts, rates: Rates = RATES, share: float = 1) -> tuple[dict[str, float], float]:
    """Each thing's time for that share of the instances, and how many blocks a multiprocessor runs at once."""
    threads, rounds = counts.threads, max(counts.rounds * share, 1)
    wanted = rates.base_registers + rates.registers_for_a_word * counts.live_words
    wanted = wanted + rates.registers_for_an_access * counts.open_accesses
    registers = min(wanted, min(_MOST_REGISTERS, _REGISTERS / threads))
    resident = min(min(_BLOCKS, _THREADS // threads), _REGISTERS // (threads * registers))
    blocks = min(rounds, max(counts.most_blocks, counts.is_ordered * min(resident, 4) * _MULTIPROCESSORS))
    own_blocks = ceil(blocks / _MULTIPROCESSORS)
    own_rounds, resident = own_blocks * rounds / blocks, min(resident, own_blocks)
    issue = counts.arithmetic * rates.arithmetic + counts.accesses * rates.access + counts.exchanged * rates.exchange
    issue = (issue + counts.levels * rates.level + counts.masked * rates.masked_access) * (
        1 + rates.spill_slowdown * (wanted / registers - 1)
    )
    lines = (
        counts.lines * rates.line + counts.written_runs * rates.written_run + counts.exchanged * rates.exchanged_word
    )
    far_wait = rates.far_wait * (1 + rates.masked_wait * (counts.masked > 0))
    far_wait *= rates.prefetched_wait if counts.is_prefetched else 1
    waits = counts.far_waits * far_wait + counts.near_waits * rates.near_wait + issue * rates.own_wait
    waits = waits + counts.barriers * rates.barrier_wait + counts.shuffles * rates.shuffle_wait
    missed = min(1, (counts.kept_bytes * resident * _MULTIPROCESSORS / rates.cache_size) ** 2)
    moved = counts.memory_bytes + counts.memory_runs * rates.wasted_bytes + counts.reread_bytes * missed
    starting = own_blocks * (rates.block_start / counts.growth + rates.start_wait / resident)
    idling = counts.padding * (1 + rates.divergence * counts.diverging)
    working = own_rounds * threads / _LANES * issue * (1 + counts.code / rates.cached_instructions)
    waiting = max(own_rounds / resident * waits + starting, own_blocks * rates.block_gap / counts.growth)
    return {
        "instructions": idling * working,
        "first cache": own_rounds * threads / _LANES * lines,
        "second cache": own_rounds * counts.cached_bytes / rates.cached_bytes,
        "memory": moved * share / _MULTIPROCESSORS / rates.memory_bytes,
        "waiting": idling * waiting + counts.code * rates.cold_instruction,
    }, resident


def cycles(counts: Counts, rates: Rates = RATES, share: float = 1) -> float:
    parts, resident = times(counts, rates, share)
    norm = 1 + (rates.norm - 1) * (
        1 - (rates.lockstep * (counts.barriers > 0) + rates.lone_block * (counts.barriers == 0)) / resident
    )
    return sum(time**norm for time in parts.values()) ** (1 / norm)  # type: ignore[no-any-return]


def fills_twice(counts: Counts) -> bool:
    """Whether its blocks are more than run at once, but only a few times."""
    return 1 < counts.rounds / (times(counts)[1] * _MULTIPROCESSORS) <= 4


def score(counts: Counts, rates: Rates = RATES, least_share: float = 0) -> float:
    """What a search makes small."""
    many, few = cycles(counts, rates), cycles(counts, rates, max(rates.few, least_share)) + rates.launch
    return many * (few / many) ** rates.weight_of_few  # type: ignore[no-any-return]
