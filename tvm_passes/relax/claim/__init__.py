"""The fusion planner's adapter for Relax: operators become calls of our kernels."""
