"""Passes that give each operator one spelling, one order of axes and a safe dtype."""
