"""The forward pass of AdapterLayer."""

import torch
from helpers import apply_backend

from fairseq.modules.transformer_layer import AdapterLayer
from fairseq.ops.backend import Hidden


def test_initialized_adapter_is_the_identity():
    adapter = apply_backend(AdapterLayer(32, 8), "cpu")
    adapter.reset_parameters()
    x = torch.randn(5, 32)
    assert torch.equal(adapter(Hidden(x, x)).residual, x)


def test_adapter_computes_a_residual_bottleneck():
    adapter = apply_backend(AdapterLayer(32, 8), "cpu")
    for parameter in adapter.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(5, 32)
    latent = (adapter.layer_norm(x) @ adapter.down_proj.weight.T + adapter.down_proj.bias).relu()
    expected = x + latent @ adapter.up_proj.weight.T + adapter.up_proj.bias
    assert torch.allclose(adapter(Hidden(x, x)).residual, expected, atol=1e-4)
