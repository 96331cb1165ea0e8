"""What a kernel computes, as frozen dataclasses. Nothing here imports TVM."""
