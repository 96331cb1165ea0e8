"""How loops are written in TensorIR, for both back ends."""
