"""Inductor's time must not grow exponentially with the depth at which an operator first comes.

Each test has a process of its own, in which Inductor has met no operator, and a time limit.
"""

import pytest
import torch

import torchlass
from support.converting import kernels_on
from support.language_models import language_model

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize("last", ["norm", "defined later"])
def test_an_operator_at_the_end_of_a_residual_stream(last, built):
    import torch._inductor.graph

    @torch.library.custom_op("torchlass::defined_later", mutates_args=())
    def defined_later(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    defined_later.register_fake(torch.empty_like)

    def network(x, weight):
        for _ in range(32):
            x = torchlass.linear(x, weight, residual=x)
        return torchlass.norm(x) if last == "norm" else defined_later(x)

    x, weight = torch.randn(4, 16).bfloat16(), torch.randn(16, 16).bfloat16() / 16
    with kernels_on("cpu"), torch.compiler.config.patch(force_disable_caches=True):
        assert torch.equal(torch.compile(network, fullgraph=True)(x, weight), network(x, weight))


@pytest.mark.gpu
def test_a_deep_llama_generates_with_a_static_cache():
    sizes = dict(num_hidden_layers=16, hidden_size=128, head_dim=64, use_cache=True)
    model = torchlass.convert(language_model("llama", "cuda", attention="sdpa", **sizes)).eval()
    ids = torch.arange(3, 8, device="cuda")[None]
    options = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    options |= dict(min_new_tokens=4, max_new_tokens=4, cache_implementation="static")
    with torch.compiler.config.patch(force_disable_caches=True):
        output = model.generate(ids, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]

    with torch.no_grad():
        expected = model(output.sequences[:, :-1]).logits[:, -4:].float()
    assert (torch.stack(output.logits, 1) - expected).norm() <= 0.1 * expected.norm()
