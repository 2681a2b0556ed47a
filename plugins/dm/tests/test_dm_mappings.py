import contextlib
import random

import pytest
import tilewheel as tw
from tilewheel_dm import Axis, Broadcast, Device, HbmTensor, MappingError, Pair, Reframe, TensorError, mapping

SEEDS = range(8)


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def random_mapping(rng, depth, names="ABC"):
    if depth == 0:
        name = rng.choice([*names, None])
        return Axis(name, 2 + ord(name) % 5) if name else Broadcast(rng.randint(1, 3))
    inner, symbol = random_mapping(rng, depth - 1, names), rng.choice(",,/%=#")
    if symbol == ",":
        return Pair(*rng.sample([inner, random_mapping(rng, rng.randrange(depth) // 2, names)], 2))
    choices = {"=": range(1, inner.size + 1), "#": range(inner.size, inner.size + 4)}
    return Reframe(inner, symbol, rng.choice(choices.get(symbol) or divisors(inner.size)))


def visited(expression):
    indices = map(expression.index, range(expression.size))
    return [index and {name: at for name, at in index.items() if at} for index in indices]


def test_worked_examples():
    extents = {"A": 8, "B": 512, "C": 13, "D": 61}
    assert mapping("A, B", **extents).index(519) == {"A": 1, "B": 7}
    assert mapping("B, A", **extents).index(519) == {"A": 7, "B": 64}
    assert mapping("B / 64, B % 32, B / 32 % 2", **extents).index(67) == {"B": 97}
    assert mapping("[A, B] / 4", **extents).index(129) == {"A": 1, "B": 4}
    assert mapping("C, D = 2", **extents).index(3) == {"C": 1, "D": 1}
    assert mapping("3").index(2) == {}
    padded = mapping("C, D # 64", **extents)
    assert (padded.size, padded.index(61), padded.index(64)) == (832, None, {"C": 1, "D": 0})
    assert mapping("D # 64 / 8, D # 64 % 8", **extents).equivalent(mapping("D # 64", **extents))
    for position in (-1, 832):
        with pytest.raises(IndexError, match="whose size is 832"):
            padded.index(position)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A / 3", "3 does not divide"),
        ("A % 5", "5 does not divide"),
        ("A = 9", "9 is above"),
        ("A # 7", "7 is below"),
        ("A / 0", "at least 1"),
        ("Z", "Z has no extent"),
        ("", "expected an axis"),
        ("A,", "expected an axis"),
        ("[A", "expected `]`"),
        ("A A", "expected `,`"),
        ("A / A", "expected a number"),
        ("[" * 9999, "limit of 256 tokens"),
        ("A # " + "9" * 5000, "limit of 30 digits"),
    ],
    ids=lambda text: text[:20],
)
def test_ill_formed_mappings_name_their_fault(text, message):
    with pytest.raises(MappingError, match=message):
        mapping(text, A=8)


def test_an_error_points_at_its_token():
    with pytest.raises(tw.Error) as caught:
        mapping("A / 2,\tA % 300, 4", A=8)
    assert str(caught.value).startswith("<mapping>:1:12: ")
    assert str(caught.value).endswith("\n    A / 2, A % 300, 4\n               ^^^")


SCRAPS = (
    *"ABCZ_0129[],/%=#-.*(){}'\\ \t\n\0\ufeffé²٣",
    "[" * 300,
    "9" * 29,
    "9" * 5000,
    ", 9" * 120,
    "# 2",
    "/ 1" * 120,
)


def mutated(rng, text):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        stop = min(len(text), start + rng.choice((0, 0, 1, 1, 4)))
        text = text[:start] + rng.choice(("", text[start:stop] * 2, *rng.sample(SCRAPS, 4))) + text[stop:]
    return text


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_text_is_a_mapping_or_an_error_with_a_place(seed):
    rng, extents, parsed = random.Random(seed), {name: 2 + ord(name) % 5 for name in "ABC"}, 0
    for _ in range(400):
        text, device = mutated(rng, str(random_mapping(rng, rng.randint(1, 5)))), Device()
        try:
            found = mapping(text, **extents)
        except tw.Error as error:
            assert 0 <= error.location.column <= error.location.end_column <= len(text)
            assert str(error).startswith("<mapping>:1:")
            continue
        parsed += 1
        assert mapping(str(found), **extents).equivalent(found)
        assert set(found.index(found.size - 1) or {}) <= set(extents)
        source = HbmTensor.from_addr(device, tw.f32, 0, mapping("A, B, C", **extents))
        with contextlib.suppress(TensorError):
            assert source.to_hbm(device.tdma, 1 << 20, text).element == found
    assert 10 < parsed < 200


@pytest.mark.parametrize("seed", SEEDS)
def test_laws(seed):
    rng = random.Random(seed)
    for _ in range(40):
        a, b, c = (random_mapping(rng, 3, name) for name in "ABC")
        one, plain = Broadcast(1), Reframe(Axis("D", 21), "#", 24)
        by = rng.choice(divisors(plain.size))
        laws = [
            (Pair(a, one), a),
            (Pair(one, a), a),
            (Pair(Pair(a, b), c), Pair(a, Pair(b, c))),
            (Reframe(Pair(a, b), "/", b.size), a),
            (Reframe(Pair(a, b), "%", b.size), b),
            (Reframe(a, "/", 1), a),
            (Reframe(a, "#", a.size), a),
            (Reframe(a, "=", a.size), a),
            (Reframe(a, "%", 1), one),
            (Reframe(Reframe(a, "#", a.size + 3), "=", a.size), a),
            (Pair(Reframe(plain, "/", by), Reframe(plain, "%", by)), plain),
        ]
        for left, right in laws:
            assert left.equivalent(right) and right.equivalent(left), f"{left} and {right}"


@pytest.mark.parametrize("seed", SEEDS)
def test_printing_arrays_and_equivalence_agree_with_visiting(seed):
    rng = random.Random(seed)
    expressions = [random_mapping(rng, rng.randint(1, 5)) for _ in range(80)]
    contents = list(map(visited, expressions))
    for expression, held in zip(expressions, contents, strict=True):
        assert mapping(str(expression), **expression.axes) == expression
        indices, is_live = expression.indices()
        for position in range(expression.size):
            found = {name: along[position] for name, along in indices.items()} if is_live[position] else None
            assert found == expression.index(position)
        assert [expression.equivalent(other) for other in expressions] == [held == other for other in contents]


def test_equivalence_does_not_visit_positions():
    extents = {"A": 2**40, "B": 3**30, "C": 10**18 + 9}

    def equivalent(left, right):
        return mapping(left, **extents).equivalent(mapping(right, **extents))

    assert mapping("A, B, C", **extents).size == 2**40 * 3**30 * (10**18 + 9)
    assert equivalent("A / 1024, A % 1024, B, C", "[A, B, C] / 1")
    assert equivalent(f"[A, B, C] / {10**18 + 9} / 81", "A, B / 81")
    assert not equivalent("A, B", "B, A")
    assert not equivalent(f"A, C = {10**18} # {10**18 + 9}", "A, C")
