import pytest
import torch
from transformers.activations import ACT2FN

from sae_pipeline.models.gelu import use_quick_gelu


@pytest.mark.parametrize("name", ["gelu_new", "gelu_pytorch_tanh"])
def test_every_bfloat16_value_is_looked_up_as_torch_computes_it(name):
    model = torch.nn.Sequential(ACT2FN[name])
    every = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16).expand(2, 8, -1).transpose(1, 2)
    small = torch.linspace(-8, 8, 1000).double()
    exact = model(small)
    use_quick_gelu(model)
    torch.testing.assert_close(model(small), exact)
    expected = torch.nn.functional.gelu(every.contiguous(), approximate="tanh")
    torch.testing.assert_close(model(every), expected, rtol=0, atol=0, equal_nan=True)
    assert model(every.clone().requires_grad_()).grad_fn
