"""`torch.export` programs, against PyTorch itself in float64."""
