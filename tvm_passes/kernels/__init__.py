"""Kernels: a frozen spec and a TE compute for each operator, and its schedules per back end."""
