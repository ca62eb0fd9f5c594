"""Export of a model directory as a TorchScript file or as `torch.export` programs."""
