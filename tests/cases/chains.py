"""What the random chains for ONNX and for Relay share."""

SIZES = 1, 2, 3, 4, 5, 6, 8, 12, 16, 20, 24, 32
MOST_ELEMENTS = 20_000


class Chain:
    """For a builder that has an `rng`, and methods named `step_...` that each extend the chain."""

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def steps(self):
        return [getattr(self, name) for name in dir(self) if name.startswith("step_")]
