"""The planner: where each BatchNorm is folded, or why it cannot be. It uses numpy and no IR."""
