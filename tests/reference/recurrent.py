"""ONNX's LSTM, GRU and RNN, one sequence and one step at a time."""

from functools import partial

import numpy as np

ACTIVATIONS = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "HardSigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "Affine": lambda x, a, b: a * x + b,
    "ScaledTanh": lambda x, a, b: a * np.tanh(b * x),
    "Elu": lambda x, a: np.where(x < 0, a * np.expm1(x), x),
    "LeakyRelu": lambda x, a: np.where(x < 0, a * x, x),
    "ThresholdedRelu": lambda x, a: np.where(x > a, x, 0),
}


def _functions(names, *numbers):
    numbers = [iter(given) for given in numbers]
    for function in map(ACTIVATIONS.get, names):
        count = function.__code__.co_argcount - 1 if hasattr(function, "__code__") else 0
        own = tuple(map(next, numbers[:count]))
        yield lambda x, f=function, own=own: f(x, *own)


def _lstm_step(functions, inputs, r, b, h, c, p, attributes):
    gate, candidate, output = functions
    i, o, f, new = (inputs + r @ h + b).reshape(4, -1)
    i = gate(i + p[0] * c)
    f = 1 - i if attributes.get("input_forget") else gate(f + p[2] * c)
    c = f * c + i * candidate(new)
    return gate(o + p[1] * c) * output(c), c


def _gru_step(functions, inputs, r, b, h, c, p, attributes):
    (gate, candidate), inputs = functions, inputs.reshape(3, -1)
    r, b = r.reshape(3, len(h), -1), b.reshape(3, -1)
    update, reset = gate(inputs[:2] + r[:2] @ h + b[:2])
    if attributes.get("linear_before_reset"):
        new = candidate(inputs[2] + reset * (r[2] @ h + b[2]))
    else:
        new = candidate(inputs[2] + r[2] @ (reset * h) + b[2])
    return (1 - update) * new + update * h, c


def _rnn_step(functions, inputs, r, b, h, c, p, attributes):
    return functions[0](inputs + r @ h + b), c


def _layer(step, defaults, x, w, r, b=None, lengths=None, h=None, c=None, p=None, **attributes):
    if attributes.pop("layout", 0):
        x, h, c = (None if a is None else a.swapaxes(0, 1) for a in (x, h, c))
        y, h, c = _layer(step, defaults, x, w, r, b, lengths, h, c, p, **attributes)
        return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    (steps, batch, _), (ways, rows, cells) = x.shape, r.shape
    h, c = (np.zeros((ways, batch, cells)) if a is None else a.copy() for a in (h, c))
    b = np.zeros((ways, 2, rows)) if b is None else b.reshape(ways, 2, rows)
    p = np.zeros((ways, 3, cells)) if p is None else p.reshape(ways, 3, cells)
    names = [name.decode() for name in attributes.get("activations", ())]
    numbers = (attributes.get(f"activation_{name}", ()) for name in ("alpha", "beta"))
    functions = list(_functions(names or defaults * ways, *numbers))
    y, limit = np.zeros((steps, ways, batch, cells)), attributes.get("clip", np.inf)
    for d, n in np.ndindex(ways, batch):
        own = functions[len(defaults) * d : len(defaults) * (d + 1)]
        # An LSTM's cell state is not clipped.
        own[:2] = (lambda x, f=f: f(x.clip(-limit, limit)) for f in own[:2])
        times = range(steps if lengths is None else lengths[n])
        for t in times[::-1] if d or attributes.get("direction") == "reverse" else times:
            inputs = w[d] @ x[t, n] + b[d, 0]
            h[d, n], c[d, n] = step(own, inputs, r[d], b[d, 1], h[d, n], c[d, n], p[d], attributes)
            y[t, d, n] = h[d, n]
    return y, h, c


lstm = partial(_layer, _lstm_step, ["Sigmoid", "Tanh", "Tanh"])
gru = partial(_layer, _gru_step, ["Sigmoid", "Tanh"])
rnn = partial(_layer, _rnn_step, ["Tanh"])
