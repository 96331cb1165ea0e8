"""The layers of a network, as against operators on single elements or on shapes."""
