"""What changes a fingerprint, and what does not."""

import subprocess
import sys
import time
from argparse import Namespace
from functools import partial

import numpy as np
import pytest
from torch import nn

from rlpipe.utils.fingerprint import fingerprint


def holding(value):
    return lambda: value


def reading_global(value):
    return eval("lambda: (lambda: scale)", {"scale": value, "__name__": "__main__"})


class Shaper:
    def __init__(self, **values):
        vars(self).update(values)

    def __call__(self, ctx):
        pass


MAKERS = {
    "closure": holding,
    "global": reading_global,
    "code": lambda x: eval(f"lambda r: r * {x}", {"__name__": "__main__"}),
    "default": lambda x: lambda scale=x: scale,
    "partial": lambda x: partial(dict, scale=x),
    "attribute": lambda x: Shaper(_scale=x),
    "method": lambda x: Shaper(scale=x).__call__,
    "arguments": lambda x: holding(Namespace(scale=x)),
    "array": lambda x: {"observations": np.full(3, x)},
    "width": lambda x: nn.Sequential(nn.Linear(2, x)),
    "layer": lambda x: nn.Sequential(nn.Linear(2, 2), [nn.ReLU, nn.Tanh][x - 1]()),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_it_is_equal_for_equal_values_only(kind):
    one, again, two = (fingerprint(MAKERS[kind](value)) for value in (1, 1, 2))
    assert one == again != two


def test_what_differs_between_seeds_and_secrets_are_left_out():
    def middleware(seed):
        history = [0.5] * seed
        shaper = Shaper(seed=seed, log=f"/home/run_{seed}/log.txt", api_key=f"k{seed}", began=time.time() + seed)
        return lambda ctx: history.append(shaper(ctx))

    assert fingerprint(middleware(1), run_name="run_1") == fingerprint(middleware(2), run_name="run_2")


def test_a_cycle_ends_and_the_text_is_a_name_and_a_digest():
    shaper = Shaper(path="/home/me")
    shaper.again = [shaper]
    name, digest = fingerprint(shaper).split("#")
    assert (name, len(digest)) == ("Shaper", 8)


def test_another_process_gets_the_same():
    source = "lambda x, names={'a', 'b', 'c'}: [y for y in x if y in {'d', 'e', 'f'}]"
    script = f"from rlpipe.utils.fingerprint import fingerprint; print(fingerprint({source}))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == fingerprint(eval(source, {"__name__": "__main__"}))
