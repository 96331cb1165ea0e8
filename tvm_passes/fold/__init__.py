"""The planner: where each BatchNorm goes, or why it cannot. It knows numpy and no IR."""
