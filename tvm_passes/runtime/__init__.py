"""Running a compiled model: its inputs, its virtual machine and its threads."""
