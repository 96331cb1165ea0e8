"""Our results and speed beside those of other runtimes."""
