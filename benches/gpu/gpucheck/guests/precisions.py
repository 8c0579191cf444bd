"""How PyTorch's modules and inputs are set up for f32, tf32, bf16, and the reference's f64."""

import torch

from .devices import Device

# Tensor cores are faster with this layout, and plain f32 is slower.
CHANNELS_LAST = {"tf32", "bf16"}


def adapt_module(module: torch.nn.Module, precision: str, device: Device) -> torch.nn.Module:
    """Move it to the device. In bf16 its weights stay in f32, as ours do."""
    module.to(device.name, torch.float64 if precision == "f64" else torch.float32)
    if precision in CHANNELS_LAST:
        module.to(memory_format=torch.channels_last)
    if precision == "bf16":
        # Autocast's cache of converted weights does not work with a capture.
        autocast = torch.autocast(device.name, torch.bfloat16, cache_enabled=False)
        module.forward = autocast(module.forward)
    return module


def adapt_input(x: torch.Tensor, precision: str) -> torch.Tensor:
    """Convert it once, so that no timed call has to."""
    if precision in CHANNELS_LAST and x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x.double() if precision == "f64" else x
