"""Quantised models under FSDP2, on two ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from integration.test_distributed import RANKS, run_rank

import torchlass
from support.converting import DEVICES, Gemms
from support.fp8 import error
from support.language_models import labelled, mixture_of_experts
from support.packing import DTYPES, WIDE


def train_around_packed_weights(mesh, device):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for dtype in DTYPES:
        torch.manual_seed(0)
        model = mixture_of_experts("mixtral", device, **WIDE)
        torchlass.convert(torchlass.quantize(model, dtype))
        whole, inputs = copy.deepcopy(model), labelled(device)
        policy = MixedPrecisionPolicy(torch.bfloat16)
        for module in (model.float().model.layers[0], model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        layer = model.model.layers[0].self_attn.q_proj
        assert layer.weight_packed.to_local().size(0) == layer.out_features // RANKS
        assert layer.weight.shape == (128, 128)

        with Gemms() as gemms:
            outputs = [side(**inputs) for side in (model, whole)]
        assert (
            gemms.counts["packed"] and error(outputs[0].logits, outputs[1].logits.double()) < 0.01
        )
        for output in outputs:
            output.loss.backward()
        ours, truth = (side.model.embed_tokens.weight.grad for side in (model, whole))
        assert error(ours.to_local(), truth.chunk(RANKS)[dist.get_rank()].double()) < 0.02
        with pytest.raises(RuntimeError, match="it is sharded"):
            torchlass.revert(model)
        with pytest.raises(RuntimeError, match="it is sharded"):
            layer.weight.zero_()


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp2(device, built, tmp_path):
    arguments = train_around_packed_weights, device, tmp_path / "store"
    torch.multiprocessing.spawn(run_rank, arguments, nprocs=RANKS)
