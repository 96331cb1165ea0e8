"""Running a compiled model: its virtual machine and its threads."""
