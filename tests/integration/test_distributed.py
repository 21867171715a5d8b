"""Two real ranks over gloo: on the CPU with the reference kernel, or sharing one GPU."""

import copy
import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import torchlass
from support.checking import assert_exact, integers
from support.converting import (
    DEVICES,
    SMALL_MODEL_GEMMS,
    Gemms,
    assert_as_accurate,
    forward_gemms,
    kernels_on,
    on,
    output_and_gradients,
    small_model,
    tokens,
)
from support.language_models import labelled, language_model, mixture_of_experts
from support.padding import BlockTokens, padded

RANKS = 2


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def check_ranks_against_stock(parallelise, device, x):
    """Returns the models converted before and after `parallelise`, and their GEMMs."""
    torch.manual_seed(0)
    base = small_model(device)

    def results(model):
        return {k: local(v).clone() for k, v in output_and_gradients(model, on(x)).items()}

    stock = results(parallelise(copy.deepcopy(base)))
    truth = results(parallelise(copy.deepcopy(base).float()))
    outcomes = []
    for model in (
        parallelise(torchlass.convert(copy.deepcopy(base))),
        torchlass.convert(parallelise(copy.deepcopy(base))),
    ):
        with Gemms() as gemms:
            assert_as_accurate(results(model), stock, truth)
        assert not gemms.counts["torch"]
        outcomes.append((model, gemms.counts))
    return outcomes


def ddp(mesh, device):
    torch.manual_seed(mesh.get_local_rank())
    x = tokens(device=device)
    for model, gemms in check_ranks_against_stock(nn.parallel.DistributedDataParallel, device, x):
        assert gemms["activation_gradient"] == gemms["gated_gradient"] == 1
        grad = model.module[1].gate.weight.grad
        total = grad.float()
        dist.all_reduce(total)
        assert torch.equal(total, RANKS * grad.float())


def fsdp2(mesh, device):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    def shard(model):
        # One MLP is a unit itself. The other's down projection is, and so has hooks.
        for module in (model[0], model[1].down, model):
            fully_shard(module, mesh=mesh)
        return model

    torch.manual_seed(mesh.get_local_rank())
    x = tokens(device=device)
    torch.manual_seed(0)
    model = shard(torchlass.convert(small_model(device)))
    torch.manual_seed(0)
    stock = shard(small_model(device))
    torch.manual_seed(0)
    truth = shard(small_model(device).float())
    # The second step sees weights that have been freed, changed and gathered again.
    for _ in range(2):
        with Gemms() as gemms:
            results = [output_and_gradients(model, on(x))]
        results += [output_and_gradients(side, on(x)) for side in (stock, truth)]
        assert_as_accurate(*({k: local(v) for k, v in side.items()} for side in results))
        assert (gemms.counts["activation_gradient"], gemms.counts["torch"]) == (1, 0)
        with torch.no_grad():
            for side in (model, stock, truth):
                for parameter in side.parameters():
                    parameter.mul_(2)

    assert forward_gemms(torchlass.revert(model), x) == {"torch": 6}
    assert isinstance(model[0], FSDPModule)
    # FSDP2's own classes are now in place, and stay. The plain layers are converted.
    assert forward_gemms(torchlass.convert(model), x) == {"activation": 1, "plain": 4, "torch": 1}
    assert isinstance(model[1].down, FSDPModule)


def checkpointed_blocks(mesh, device):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    base = language_model("qwen3", device, torch.float32, num_hidden_layers=2)
    base.gradient_checkpointing_enable()
    ids = labelled(device)["input_ids"].roll(mesh.get_local_rank())

    def results(model, dtype):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        found = output_and_gradients(model, lambda model: model(ids).logits.float())
        return {name: local(tensor) for name, tensor in found.items()}

    with Gemms() as gemms:
        ours = results(torchlass.convert(copy.deepcopy(base)), torch.bfloat16)
    assert_as_accurate(ours, results(copy.deepcopy(base), torch.bfloat16), results(base, None))
    assert gemms.counts["linears"] == gemms.passes["rotate"] == 4 and not gemms.counts["torch"]


def sharded_experts(mesh, device):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    base = mixture_of_experts("qwen3_moe", device)
    ids = labelled(device)["input_ids"].roll(mesh.get_local_rank())

    def results(model):
        for module in (model.model.layers[0].mlp.experts, *model.model.layers, model):
            fully_shard(module, mesh=mesh)
        found = output_and_gradients(model, lambda model: model(ids).logits)
        return {name: local(tensor) for name, tensor in found.items()}

    with Gemms() as gemms:
        ours = results(torchlass.convert(copy.deepcopy(base)))
    assert_as_accurate(ours, results(copy.deepcopy(base)), results(base.float()))
    assert gemms.grouped == {"experts": 1}


def fused_loss(mesh, device):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    torch.manual_seed(0)
    base = language_model("llama", device, tie_word_embeddings=True)
    torch.manual_seed(mesh.get_local_rank())
    batch = labelled(device)

    def results(model):
        found = output_and_gradients(model, lambda model: model(**batch).loss)
        return {name: local(tensor) for name, tensor in found.items()}

    for parallelise in (shard, nn.parallel.DistributedDataParallel):
        stock = results(parallelise(copy.deepcopy(base)))
        truth = results(parallelise(copy.deepcopy(base).float()))
        for keep_logits, route in [(True, "stored loss"), (False, "fused loss")]:
            model = parallelise(torchlass.convert(copy.deepcopy(base), keep_logits=keep_logits))
            for _ in range(2):
                with Gemms() as gemms:
                    assert_as_accurate(results(model), stock, truth)
                assert gemms.counts[route] == 1


def skipped_padding(mesh, device):
    """The ranks have different numbers of tokens, and on one the padding may have to stay."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    rank = mesh.get_local_rank()
    torch.manual_seed(0)
    base = language_model("qwen3", device, attention="sdpa", num_hidden_layers=2)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(rank)
    batch = padded("right", device, [(12, 5, 8), (3, 12, 2)][rank])
    counting_pads = batch | {"labels": batch["input_ids"]} if rank else batch

    def shard(model):
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(model.dtype))
        return model

    def results(model, batch):
        found = output_and_gradients(model, lambda model: model(**batch).loss)
        return {name: local(tensor).clone() for name, tensor in found.items()}

    for parallelise in (shard, nn.parallel.DistributedDataParallel):
        stock, wide = parallelise(copy.deepcopy(base)), parallelise(copy.deepcopy(base).float())
        model = parallelise(torchlass.convert(copy.deepcopy(base), skip_padding=True))
        for given, counts in [(batch, (25, 17)), (counting_pads, (25, 36))]:
            with BlockTokens() as seen:
                found = results(model, given)
            assert_as_accurate(found, results(stock, given), results(wide, given))
            assert seen.counts == {counts[rank]}


def head_as_a_unit(mesh, device):
    """accelerate shards the output layer by itself, or with the last norm and a tied embedding."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(mesh.get_local_rank())
    batch = labelled(device)

    def shard(model, dtype, names):
        head = [model.get_submodule(name) for name in (*names, "lm_head")]
        for unit in (*model.model.layers, head, model):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        return model

    def results(model):
        found = output_and_gradients(model, lambda model: model(**batch).loss)
        return {name: local(tensor) for name, tensor in found.items()}

    for names in ([], ["model.norm"], ["model.norm", "model.embed_tokens"]):
        torch.manual_seed(0)
        base = language_model("llama", device, torch.float32, tie_word_embeddings=len(names) > 1)
        stock = results(shard(copy.deepcopy(base), torch.bfloat16, names))
        truth = results(shard(copy.deepcopy(base), None, names))
        for keep_logits, route in [(True, "stored loss"), (False, "fused loss")]:
            model = torchlass.convert(copy.deepcopy(base), keep_logits=keep_logits)
            shard(model, torch.bfloat16, names)
            for _ in range(2):
                with Gemms() as gemms:
                    assert_as_accurate(results(model), stock, truth)
                assert gemms.counts[route] == 1


def tensor_parallel(mesh, device):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def split(model):
        plan = {name: ColwiseParallel() for name in ("0.fc1", "1.gate", "1.up")}
        plan |= {name: RowwiseParallel() for name in ("0.fc2", "1.down")}
        return parallelize_module(model, mesh, plan, src_data_rank=None)

    torch.manual_seed(1)
    x = tokens(device=device)
    for model, gemms in check_ranks_against_stock(split, device, x):
        assert gemms == {"plain": 17}
        assert local(model[1].down.weight).size(1) == model[1].down.in_features // RANKS
    if device == "cpu":
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), model(x))

    def split_the_first(model):
        plan = {"0.fc1": ColwiseParallel(), "0.fc2": RowwiseParallel()}
        return parallelize_module(model, mesh, plan, src_data_rank=None)

    # The second MLP is fused, and its input is a reduction that may still be under way.
    for _, gemms in check_ranks_against_stock(split_the_first, device, x):
        assert gemms["gated"] == gemms["gated_gradient"] == 1
    # Uneven shards make DTensor gather, which crashes torch's gloo backend on CUDA tensors.
    if device == "cpu":
        dtensor_functions(mesh, device)


def dtensor_functions(mesh, device):
    """Exact results and gradients, with shards of uneven size."""
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    def spread(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=None)

    def check(actual, exact):
        if actual.placements == (Partial(),):
            actual = actual.redistribute(placements=[Replicate()])
        assert actual.shape == exact.shape
        assert_exact(actual.to_local(), spread(exact, actual.placements[0]).to_local())

    layouts = [
        (Replicate(), Shard(0), Shard(0), Shard(2)),
        (Shard(2), Shard(1), Replicate(), Partial()),
        (Shard(1), Replicate(), Replicate(), Shard(1)),
        (Replicate(), Replicate(), Replicate(), Replicate()),
    ]
    for *placements, output_placement in layouts:
        for activation in (None, "relu"):
            whole = [integers(*shape, device=device) for shape in [(2, 5, 9), (7, 9), (7,)]]
            grad = integers(2, 5, 7, device=device)
            leaves = [spread(t, p).requires_grad_() for t, p in zip(whole, placements, strict=True)]
            with Gemms() as gemms:
                y = torchlass.linear(*leaves, activation=activation)
                reduced = Replicate() if output_placement.is_partial() else output_placement
                assert y.placements == (reduced if activation else output_placement,)
                y.redistribute(placements=[reduced]).backward(spread(grad, reduced))
            assert gemms.counts.total() == 3 and not gemms.counts["torch"]

            exact_leaves = [tensor.double().requires_grad_() for tensor in whole]
            exact = nn.functional.linear(*exact_leaves)
            exact = exact.relu() if activation else exact
            exact.backward(grad.double())
            check(y.detach(), exact)
            for leaf, exact_leaf in zip(leaves, exact_leaves, strict=True):
                check(leaf.grad, exact_leaf.grad)

            def penalty_gradients(linear, leaves, activation=activation):
                y = linear(*leaves, activation=activation)
                first = torch.autograd.grad(y, leaves, y, create_graph=True)
                return torch.autograd.grad(first, leaves, [g.detach() for g in first])

            def eager(*leaves, activation):
                y = nn.functional.linear(*leaves)
                return y.relu() if activation else y

            # Few non-zeros keep every value exact in float16.
            small = [(t * (torch.rand(t.shape) < 0.3)).clamp(-1, 1).half() for t in whole]
            leaves = [spread(t, p).requires_grad_() for t, p in zip(small, placements, strict=True)]
            expected = penalty_gradients(eager, [t.double().requires_grad_() for t in small])
            assert expected[1].any()
            for actual, exact in zip(
                penalty_gradients(torchlass.linear, leaves), expected, strict=True
            ):
                check(actual, exact)

    # A bias of -inf masks an output.
    x, weight, bias = whole
    bias[0] = -torch.inf
    y = torchlass.linear(spread(x, Shard(2)), spread(weight, Shard(1)), spread(bias, Replicate()))
    check(y, x.double() @ weight.double().T + bias)


def expert_parallel(mesh, device, folder):
    import transformers
    from transformers.distributed import DistributedConfig

    rank = str(mesh.get_local_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(RANKS), CUDA_VISIBLE_DEVICES="")
    torch.manual_seed(0)
    ids, has_size = labelled()["input_ids"], hasattr(DistributedConfig, "ep_size")

    def load(dtype):
        options = (
            {"ep_size": RANKS, "tp_plan": {}} if has_size else {"enable_expert_parallel": True}
        )
        config = DistributedConfig(tp_size=RANKS, **options)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, distributed_config=config
        )

    def results(model):
        assert local(model.model.layers[0].mlp.experts.down_proj).size(0) == 4 // RANKS
        found = output_and_gradients(model, lambda model: model(ids).logits)
        return {name: local(tensor) for name, tensor in found.items()}

    with Gemms() as gemms:
        ours = results(torchlass.convert(load(torch.bfloat16)))
    assert_as_accurate(ours, results(load(torch.bfloat16)), results(load(torch.float32)))
    assert gemms.grouped == {"experts": 1}


def test_transformers_expert_parallelism(built, tmp_path):
    mixture_of_experts("qwen3_moe", num_key_value_heads=2).save_pretrained(tmp_path / "model")
    scenario = functools.partial(expert_parallel, folder=tmp_path / "model")
    torch.multiprocessing.spawn(run_rank, (scenario, "cpu", tmp_path / "store"), RANKS)


def transformers_tensor_parallel(mesh, device, folder):
    import transformers
    from transformers.distributed import DistributedConfig

    rank = str(mesh.get_local_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(RANKS), CUDA_VISIBLE_DEVICES="")
    torch.manual_seed(0)
    ids = labelled()["input_ids"]

    def load(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, distributed_config=DistributedConfig(tp_size=RANKS)
        )

    def results(model):
        assert local(model.model.layers[0].mlp.up_proj.weight).size(0) == 72 // RANKS
        found = output_and_gradients(model, lambda model: model(ids).logits)
        with torch.no_grad():
            found["without gradients"] = model(ids).logits
        return {name: local(tensor) for name, tensor in found.items()}

    model = torchlass.convert(load(torch.bfloat16))
    with Gemms() as gemms:
        ours = results(model)
    assert_as_accurate(ours, results(load(torch.bfloat16)), results(load(torch.float32)))
    assert gemms.counts == {"plain": 4 * 8}
    assert forward_gemms(torchlass.revert(model), ids) == {"torch": 8}


def test_transformers_tensor_parallelism(built, tmp_path):
    language_model("llama", num_key_value_heads=2, vocab_size=68).save_pretrained(
        tmp_path / "model"
    )
    scenario = functools.partial(transformers_tensor_parallel, folder=tmp_path / "model")
    torch.multiprocessing.spawn(run_rank, (scenario, "cpu", tmp_path / "store"), RANKS)


def older_wrappers(mesh, device):
    from torch.distributed._composable import replicate
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.manual_seed(0)
    stock, x = small_model(device), tokens(device=device)
    model = replicate(torchlass.convert(copy.deepcopy(stock)))
    assert forward_gemms(model, x) == SMALL_MODEL_GEMMS
    assert "Converted" not in [base.__name__ for base in type(torchlass.revert(model)).__mro__]
    assert torch.equal(model(x), stock(x))

    ours, theirs = (
        FullyShardedDataParallel(copy.deepcopy(stock), use_orig_params=True, device_id=x.device)
        for _ in range(2)
    )
    assert forward_gemms(torchlass.convert(ours), x) == SMALL_MODEL_GEMMS
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0.01)


def test_replicate_and_fsdp1(built, tmp_path):
    torch.multiprocessing.spawn(run_rank, (older_wrappers, "cpu", tmp_path / "store"), RANKS)


def run_rank(rank, scenario, device, store):
    if device == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    # init_device_mesh would pick NCCL, which refuses two ranks on one GPU.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    with kernels_on(device), torchlass.flags(strict=True):
        scenario(mesh, device)
    dist.barrier()
    dist.destroy_process_group()
    # The mesh keeps gloo's threads, and one that frees a tensor while Python shuts down aborts.
    os._exit(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "scenario",
    [
        ddp,
        fsdp2,
        checkpointed_blocks,
        sharded_experts,
        fused_loss,
        skipped_padding,
        head_as_a_unit,
        tensor_parallel,
    ],
)
def test_two_ranks(scenario, device, built, tmp_path):
    torch.multiprocessing.spawn(run_rank, (scenario, device, tmp_path / "store"), nprocs=RANKS)
