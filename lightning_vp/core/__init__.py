"""The mathematics, on plain tensors and loss functions. Nothing here knows of Lightning."""
