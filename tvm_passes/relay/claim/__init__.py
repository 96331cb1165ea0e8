"""The fusion planner's adapter for Relay: operators become calls of our kernels."""
