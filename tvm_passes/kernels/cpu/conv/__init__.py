"""Convolutions on a CPU. A `*_plan` file chooses the tiles, and its namesake writes the loops."""
