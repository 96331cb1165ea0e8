"""Tensor expressions (TE): our computes, their schedules, and the fallback for any other."""
