"""Tensor expressions (TE): our plain computes, and schedules for any compute on llvm and cuda."""
