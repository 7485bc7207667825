"""Loading, device placement and state handling for torch networks. The modules import torch."""
