"""Orders a graph into statements, and fuses arithmetic into as few tensor operations as TCL's rules allow."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewheel_dm.graph import (
    Broadcast,
    Commit,
    Computed,
    Contraction,
    Dimension,
    Outcome,
    Reduction,
    Repeat,
    Select,
    State,
    Tensor,
    Vector,
)

_MAX_CHAIN = 32
_MAX_READS = 6


@dataclass(frozen=True)
class Statement:
    """One operation, or a chain of them in which each takes the one before."""

    chain: tuple[Tensor, ...]
    reads: tuple[Tensor, ...]
    """The first is streamed, and sets the shape of the chain."""

    @property
    def result(self) -> Tensor:
        return self.chain[-1]


@dataclass(frozen=True)
class Loop:
    op: Repeat
    outcomes: Mapping[Tensor, Tensor]
    """By the state or the stacked value, for those that are used."""
    body: Block


Block = tuple[Statement | Loop, ...]
Rank = Callable[[Tensor], tuple[int, ...]]


def flattened(block: Block) -> Iterator[Statement | Loop]:
    for item in block:
        yield item
        if isinstance(item, Loop):
            yield from flattened(item.body)


def fenced(block: Block) -> set[Tensor]:
    """The results that must be kept apart from their readers.

    The vendor's compiler fuses further, and then refuses a chain that tests two conditions, or a value of its own.
    It also makes again the chains on which it panics, which `_is_allowed` names.
    """
    with_test, found = set[Tensor](), set[Tensor]()
    upstream: dict[Tensor, set[Tensor]] = defaultdict(set)
    for statement in flattened(block):
        if isinstance(statement, Loop):
            continue
        tested = {each.args[0] for each in statement.chain if isinstance(each.op, Select)}
        fused = set()
        if isinstance(statement.chain[0].op, Vector | Select | Commit | Broadcast):
            streamed = statement.reads[0]
            fused, upstream[statement.result] = with_test & set(statement.reads), {streamed, *upstream[streamed]}
            if tested:
                found |= fused | {each for each in tested & upstream[streamed] if isinstance(each.op, Computed)}
        if isinstance(statement.chain[0].op, Reduction) and _widens(statement.chain):
            found |= with_test & {statement.reads[0]}
        if tested or fused:
            with_test.add(statement.result)
    return found


def schedule(results: Collection[Tensor]) -> Block:
    """Each tensor is computed in the outermost loop that it can be."""
    users: dict[Tensor, set[Tensor | None]] = {result: {None} for result in results}
    pending = list(users)
    while pending:
        user = pending.pop()
        for arg in user.args:
            pending += [] if arg in users else [arg]
            users.setdefault(arg, set()).add(user)
    tensors = sorted(users, key=lambda tensor: tensor.serial)
    depths: dict[Tensor, int] = {}
    for tensor in tensors:
        depths[tensor] = 1 + max((depths[arg] for arg in tensor.args), default=0)
    needed, statements = set(results), []
    for tensor in reversed(tensors):
        if tensor in needed:
            statements.append(_statement(tensor, users, depths))
            needed.update(statements[-1].reads)
    blocks: dict[Dimension | None, list[Statement | Loop]] = defaultdict(list)
    for statement in reversed(statements):
        tensor = statement.result
        if isinstance(tensor.op, Repeat):
            outcomes = {each.op.of: each for each in users[tensor] if each and isinstance(each.op, Outcome)}
            blocks[tensor.home].append(Loop(tensor.op, outcomes, tuple(blocks.pop(tensor.op.step, ()))))
        elif not isinstance(tensor.op, State | Outcome):
            blocks[tensor.home].append(statement)
    return tuple(blocks[None])


def _statement(root: Tensor, users: Mapping[Tensor, set[Tensor | None]], depths: Mapping[Tensor, int]) -> Statement:
    if not isinstance(root.op, Computed):
        return Statement((root,), root.args)
    # The deepest argument may be a reduction that widens again. If it is not, the largest saves more.
    ranks: tuple[Rank, ...] = (lambda arg: (depths[arg],), lambda arg: (arg.size, depths[arg]))
    chains = [_longest_chain(root, users, rank) for rank in ranks]
    chain = max(chains, key=lambda chain: sum(each.size for each in chain))
    return Statement(tuple(chain), _reads(chain))


def _longest_chain(root: Tensor, users: Mapping[Tensor, set[Tensor | None]], rank: Rank) -> list[Tensor]:
    """Follows the arguments of highest rank back from `root`, while nothing else uses them and TCL allows it."""
    chain, reads = [root], set[Tensor]()
    while len(chain) < _MAX_CHAIN and not (isinstance(chain[0].op, Contraction | Broadcast) or _is_repeated(chain[0])):
        args = chain[0].args[isinstance(chain[0].op, Select) :]
        fusable = [arg for arg in args if isinstance(arg.op, Vector | Select | Reduction | Contraction)]
        before = max((arg for arg in fusable if arg.home is root.home), key=rank, default=None)
        if before is None or not (users[before].issubset(chain) or _is_repeated(before)):
            break
        reads.update(arg for arg in chain[0].args if not arg.is_immediate)
        reads.discard(before)
        if len(reads) > _MAX_READS:
            break
        chain.insert(0, before)
    while len(chain) > 1 and not _is_allowed(chain):
        del chain[0]
    return chain


def _is_repeated(tensor: Tensor) -> bool:
    """Whether it masks a product by a matrix. Each reader does that again, since alone it would take a whole pass."""
    if not isinstance(tensor.op, Select) or not 1 < len(tensor.args[0].dims) < len(tensor.dims):
        return False
    varying = [arm for arm in tensor.args[1:] if not arm.is_immediate]
    while len(varying) == 1 and isinstance(varying[0].op, Vector):
        varying = [arg for arg in varying[0].args if not arg.is_immediate]
    return len(varying) == 1 and isinstance(varying[0].op, Contraction)


def _reads(chain: Sequence[Tensor]) -> tuple[Tensor, ...]:
    head = chain[0]
    if not isinstance(head.op, Vector | Select):
        first = list(head.args)
    else:
        first = sorted(dict.fromkeys(arg for arg in head.args if not arg.is_immediate), key=lambda arg: -arg.size)
    others = (arg for each in chain[1:] for arg in each.args if not (arg.is_immediate or arg in chain or arg in first))
    return (*first, *dict.fromkeys(others))


def is_outer(head: Tensor) -> bool:
    """Whether an instruction's result has more dimensions than either argument."""
    return isinstance(head.op, Vector) and all(len(arg.dims) < len(head.dims) for arg in head.args)


def _widens(chain: Sequence[Tensor]) -> bool:
    return any(len(each.dims) > len(before.dims) for before, each in itertools.pairwise(chain))


def _is_allowed(chain: Sequence[Tensor]) -> bool:
    head = chain[0]
    full = set(head.args[0].dims if isinstance(head.op, Reduction) else head.dims)
    reductions = [each for each in chain if isinstance(each.op, Reduction)]
    tested = [each.args[0] for each in chain if isinstance(each.op, Select)]
    most_reductions = 0 if isinstance(head.op, Contraction) else 1 if is_outer(head) else len(chain)
    kinds = {(frozenset(each.dims), frozenset(each.args[0].dims)) for each in reductions}
    if len(reductions) > most_reductions or len(kinds) > 1 or any(source != full for _, source in kinds):
        return False
    if len(tested) > 1 or set(tested) & set(chain) or len(_reads(chain)) > _MAX_READS:
        return False
    if not isinstance(head.op, Select) and _reads(chain)[0] in tested:
        # The vendor's compiler would fuse what made that tensor into the chain, and then refuse to test it.
        return False
    if any(isinstance(each.op, Select) and not (each.args[1].dims or each.args[2].dims) for each in chain[1:]):
        return False
    if isinstance(head.op, Contraction) and any(arg in head.args for each in chain[1:] for arg in each.args):
        return False
    if _widens(chain) and isinstance(head.op, Select) and not _is_repeated(head):
        # In some layouts it panics if what was selected is used again after a reduction.
        return False
    if any(isinstance(each.op, Reduction) and each.op.spelling == "cumsum" for each in chain):
        return False
    # Only a reduction's result can widen, back to the chain's shape.
    return all(
        not is_outer(head) and set(each.dims) == full and any(set(arg.dims) == full for arg in each.args)
        for before, each in itertools.pairwise(chain)
        if set(each.dims) != set(before.dims) and not isinstance(each.op, Reduction | Commit)
    )
