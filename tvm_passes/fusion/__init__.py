"""The fusion planner: which operators form a kernel, and in what layout. It knows no IR."""
