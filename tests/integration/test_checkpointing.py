"""Activation checkpointing: nothing leaks, and recomputation takes forward's route."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchlass
from support.converting import WIDTH, Gated, Gemms, Mlp, tokens


class Activated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return nn.functional.gelu(self.fc(x))


def square_mlp():
    """All its saved tensors have one shape, so checkpointing cannot notice a mix-up."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


@pytest.fixture(params=[square_mlp, Mlp, Gated, Activated])
def model(request, device):
    return torchlass.convert(request.param().to(device, torch.bfloat16))


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def test_a_node_that_recomputation_stops_in_is_freed(model, device):
    storages = []

    def block(x):
        doubled = x * 2
        storages.append(StorageWeakRef(doubled.untyped_storage()))
        return x + model(doubled)

    checkpoint(block, tokens(device=device).requires_grad_(), use_reentrant=False).sum().backward()
    gc.collect()
    assert [storage.expired() for storage in storages] == [True, True]


@contextlib.contextmanager
def hook_on(layer):
    with layer.register_forward_hook(lambda *_: None):
        yield


DISTURBANCES = {
    "flop counter": lambda model: FlopCounterMode(display=False),
    "first layer hooked": lambda model: hook_on(layers_of(model)[0]),
    "last layer hooked": lambda model: hook_on(layers_of(model)[-1]),
    "forward-mode level": lambda model: forward_ad.dual_level(),
}


@pytest.mark.parametrize("disturb", DISTURBANCES.values(), ids=DISTURBANCES)
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_what_only_one_pass_sees_leaves_the_gradients_alone(model, device, disturb, when):
    x = tokens(WIDTH, device=device).requires_grad_()
    leaves = [x, *model.parameters()]

    def gradients(run):
        for leaf in leaves:
            leaf.grad = None
        with disturb(model) if when == "forward" else contextlib.nullcontext():
            loss = run(x).square().sum()
        with disturb(model) if when == "backward" else contextlib.nullcontext():
            # The second backward recomputes again.
            loss.backward(retain_graph=True)
            loss.backward()
        return [leaf.grad for leaf in leaves]

    with torchlass.flags(strict=False):
        actual = gradients(lambda x: checkpoint(model, x, use_reentrant=False))
        torch.testing.assert_close(actual, gradients(model), rtol=0, atol=0)


def test_each_call_of_a_module_is_recomputed_by_its_own_route(model, device):
    def hooked_then_fused(x):
        with hook_on(layers_of(model)[0]) if is_forward else contextlib.nullcontext():
            x = model(x)
        return checkpoint(model, model(x), use_reentrant=False).square()

    x, is_forward = tokens(WIDTH, device=device).requires_grad_(), True
    expected = torch.autograd.grad(hooked_then_fused(x).sum(), x)
    loss, is_forward = checkpoint(hooked_then_fused, x, use_reentrant=False).sum(), False
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=0, atol=0)


def test_a_backward_under_vmap_recomputes(model, device):
    x = tokens(WIDTH, device=device).requires_grad_()
    grads = tokens(3, WIDTH, device=device)

    def products(y):
        return torch.vmap(lambda grad: torch.autograd.grad(y, x, grad, retain_graph=True))(grads)

    actual = products(checkpoint(model, x, use_reentrant=False))
    torch.testing.assert_close(actual, products(model(x)), rtol=0, atol=0)


def live_tensor_bytes(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    # The CPU allocator keeps no count, so the storages that the GEMMs made are followed.
    return sum(size for storage, size in Outputs.storages if not storage.expired())


class Outputs(Gemms):
    storages = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "torchlass":
            for tensor in result if isinstance(result, (list, tuple)) else [result]:
                Outputs.storages += ((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes),)
        return result


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("family", "gemm"), [("qwen2", "gated"), ("bert", "activation")])
def test_memory_stays_flat_in_the_trainer(family, gemm, autocast, checkpointing, device, tmp_path):
    import transformers

    sizes = dict(hidden_size=32, intermediate_size=72, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.AutoConfig.for_model(family, vocab_size=67, num_hidden_layers=2, **sizes)
    factory = transformers.AutoModelForMaskedLM if family == "bert" else None
    model = (factory or transformers.AutoModelForCausalLM).from_config(copy.deepcopy(config))
    torchlass.convert(model.to(torch.float32 if autocast else torch.bfloat16))
    allocated = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            gc.collect()
            allocated.append(live_tensor_bytes(device))

    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=7,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        bf16=autocast,
        use_cpu=device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 67, (64, 12))]
    Outputs.storages = ()
    with Outputs() as gemms:
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Watch()]).train()
    assert gemms.counts[gemm] >= 7 * 2 * 2
    assert max(allocated[2:]) <= allocated[1]


def test_a_memory_budget_treats_our_gemms_as_torchs(device):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def recomputed(model, budget):
        counts = []

        def count(graph, _):
            targets = [str(node.target) for node in graph.graph.nodes if node.op != "placeholder"]
            counts.append(sum("gemm" in name or "mm." in name for name in targets))
            return graph

        backend = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            x = torch.randn(256, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
            torch.compile(model, backend=backend)(x).sum().backward()
        return counts[1] - 2 * counts[0]

    layers = [part for _ in range(6) for part in (nn.Linear(16, 16), nn.Softplus())]
    stock = nn.Sequential(*layers).to(device, torch.bfloat16)
    ours = torchlass.convert(copy.deepcopy(stock))
    found, expected = ([recomputed(m, budget) for budget in (0.9, 0.3)] for m in (ours, stock))
    assert found == expected and expected[0] < expected[1] < 6
