"""Random kernels. `python -m tilewheel.testing.fuzz cpu` runs more."""

import tilewheel as tw
from hypothesis import HealthCheck, given, settings, strategies
from tilewheel.testing.random_kernels import random_kernels


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(random_kernels(), strategies.sampled_from([{}, {"tile": 5}]))
def test_random_kernels_match_the_interpreter(random, options):
    random.check(lambda kernel: tw.compile(kernel, "cpu:generic", options))
