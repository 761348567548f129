"""From a model's name to weights on the device: the hub, checkpoint formats, adapters and random models."""
