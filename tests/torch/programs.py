"""`python -m tests.torch.programs [COUNT [FIRST]]` compiles random PyTorch programs.

It prints those that are not right, and exits 1 if one is neither right nor refused.
"""

import copy
import random
import re
import sys
import warnings
from collections import Counter

import numpy as np
import torch
from torch import nn

import tvm_passes
from tests.isolation import outcomes
from tests.support import assert_close

from .steps import STEPS

NAMES = {"torch": torch, "nn": nn, "F": nn.functional}
TOLERANCES = {torch.float16: 1e-2, torch.float32: 5e-5, torch.float64: 1e-9}
DTYPES = [*[torch.float32] * 6, torch.float64, torch.float16, torch.int64, torch.uint8]


class Step(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.layer = source, eval(source, NAMES) if source.startswith("nn.") else None
        self.function = eval(f"lambda x, y: {source}", NAMES)
        for name, value in self.state_dict().items():
            if "Norm" in source and value.is_floating_point():
                value.uniform_(0.5 if name.endswith(("var", "weight")) else -1, 1.5)

    def forward(self, x, y):
        result = self.layer(x) if self.layer else self.function(x, y)
        return result[0] if isinstance(result, tuple) else result


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = nn.ModuleList(steps)

    def forward(self, x, *others):
        for step, y in zip(self.steps, others, strict=True):
            x = step(x, y)
        return x


def filled(template, x, rng):
    def blank(match):
        axes = range(x.ndim)
        choices = {
            "flag": lambda: rng.random() < 0.5,
            "dim": lambda: rng.choice(axes) - rng.choice([0, x.ndim]),
            "order": lambda: rng.sample(axes, x.ndim),
            "repeats": lambda: [rng.choice([1, 2]) for _ in axes],
            "C": lambda: x.shape[1],
            "W": lambda: x.shape[-1],
            "D": lambda: max(x.ndim - 2, 0),
        }
        return str(choices[match[1]]())

    chosen = re.sub("«(.*?)»", lambda match: rng.choice(match[1].split("|")), template)
    return re.sub(r"\{(\w+)\}", blank, chosen)


def tensor(shape, dtype):
    return (
        (torch.randn(shape) * (1 if dtype.is_floating_point else 40))
        .to(torch.int64 if dtype == torch.uint8 else dtype)
        .to(dtype)
    )


def in_float64(program, inputs):
    torch.set_default_dtype(torch.float64)
    try:
        wide = (x.double() if x.is_floating_point() else x for x in inputs)
        return copy.deepcopy(program).double()(*wide).numpy()
    finally:
        torch.set_default_dtype(torch.float32)


def tolerance_of(*tensors):
    return max(TOLERANCES.get(x.dtype, 0) for x in tensors)


def draw(seed):
    """A program whose first step is the next in turn, its inputs, and the error that is allowed.

    A step is drawn again if PyTorch refuses it, or if rounding decides its result.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    steps, count, tolerance = [], rng.randint(1, 4), 0
    for _ in range(2000):
        if not steps:
            shape = [rng.choice([1, 2]), rng.choice([3, 4, 8])]
            shape += [rng.randint(4, 10) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
            inputs = [x := tensor(shape, rng.choice(DTYPES))]
        y = tensor([rng.choice([n, n, 1]) for n in x.shape[rng.choice([0, 0, 1]) :]], x.dtype)
        try:
            step = Step(filled(rng.choice(STEPS) if steps else STEPS[seed % len(STEPS)], x, rng))
            step = step.eval().to(x.dtype if x.is_floating_point() else torch.float32)
            result = step(x, y)
            allowed = max(tolerance, tolerance_of(x, result))
            want = in_float64(Program([*steps, step]), [*inputs, y])
            assert_close(result.numpy(), want, allowed / 8)
            assert 0 < result.numel() < 20_000
            assert np.isfinite(want).any()
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            continue
        steps, inputs, x, tolerance = [*steps, step], [*inputs, y], result, allowed
        if len(steps) == count:
            break
    assert steps, f"{STEPS[seed % len(STEPS)]} never runs"
    return Program(steps), inputs, tolerance


def verdict(seed):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program, inputs, tolerance = draw(seed)
        dtype, want = program(*inputs).numpy().dtype, in_float64(program, inputs)
        exported = torch.export.export(program, tuple(inputs))
    text = f"{inputs[0].dtype}{list(inputs[0].shape)}: " + "; ".join(
        s.source for s in program.steps
    )
    feed = dict(zip(exported.graph_signature.user_inputs, inputs, strict=True))
    try:
        (got,) = tvm_passes.compile(exported, threads=1).run(feed)
        assert got.dtype == dtype, f"{got.dtype} for {dtype}"
        assert_close(got, want, tolerance)
    except tvm_passes.Error as error:
        return f"refused {text}: {error}"
    except AssertionError as error:
        return f"wrong {text}: {error}"
    return "right"


def main(count=1000, first=0):
    totals = Counter()
    for seed, result in outcomes(verdict, range(first, first + count)):
        totals[result.split()[0]] += 1
        if result != "right":
            print(f"{seed}: {' '.join(result.split())[:900]}", flush=True)
    right, refused = totals.pop("right", 0), totals.pop("refused", 0)
    print(f"{right} right, {refused} refused, {totals.total()} failed")
    return bool(totals)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
