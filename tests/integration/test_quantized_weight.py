"""A quantised module's weight behaves as its weight."""

import copy
import io
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import torchlass
from support.converting import Gemms
from support.fp8 import error
from support.language_models import labelled, language_model, mixture_of_experts
from support.packing import DTYPES, WIDE, decoded_twin, outcomes, tiny_t5, with_adapters
from torchlass._weights.packed import PackedWeight

transformers = pytest.importorskip("transformers")
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def layer_and_twin(dtype, device="cpu"):
    layer = nn.Linear(64, 8, device=device, dtype=torch.bfloat16).requires_grad_(False)
    return torchlass.quantize(layer, dtype, group_size=32), decoded_twin(layer)


def is_packed(module):
    return any(name.endswith("_scale") for name in module.state_dict())


def counting_decodes():
    return mock.patch.object(
        PackedWeight, "decoded", autospec=True, side_effect=PackedWeight.decoded
    )


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned_as_data(weight):
    other = torch.empty_like(weight)
    other.data = weight
    return other


READS = [
    assigned_as_data,
    lambda w: assigned_as_data(w.data[3:].T),
    lambda w: w + 0,
    lambda w: w.float().T @ w.data.float(),
    lambda w: w[2:, 5::3].T.contiguous(),
    lambda w: w.reshape(4, -1).to(torch.bfloat16).sum(1),
    lambda w: torch.cat(w.chunk(2)[::-1]),
    lambda w: w[torch.tensor([3, 1], device=w.device)],
    lambda w: w.view(torch.int16)[1:] + 0,
    lambda w: w[:0] + 0,
    lambda w: torch.tensor(w[1].tolist()),
    lambda w: torch.zeros_like(w).copy_(w),
    copy.deepcopy,
    reloaded,
]


@each_dtype
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading(device, dtype, mode):
    layer, twin = layer_and_twin(dtype, device)
    outside = layer.weight
    with mode():
        for read in READS:
            assert torch.equal(read(layer.weight), read(twin.weight))
            assert torch.equal(read(outside), read(twin.weight))
    assert is_packed(layer) and repr(layer.weight) == repr(twin.weight.data)


def add_to_data(layer):
    layer.weight.data += 1


def set_data(layer):
    layer.weight.data = layer.weight.data * 2


def set_row(layer):
    layer.weight[1] = 3


def set_parameter(layer):
    layer.weight = nn.Parameter(layer.weight.flip(0))


def swap_and_restore(layer):
    old = layer.weight.data
    layer.weight.data = torch.zeros_like(old)
    layer.weight.data = old.add_(1)


def write_through_two_aliases(layer):
    rows, columns = layer.weight[:2], layer.weight.T
    rows.add_(1)
    columns[:3].mul_(2)
    rows.copy_(rows.flip(0))


WRITES = [
    lambda layer: layer.weight.copy_(torch.ones(64)),
    lambda layer: layer.weight.data.mul_(2).add_(1),
    lambda layer: nn.init.normal_(layer.weight),
    lambda layer: nn.init.eye_(layer.weight),
    lambda layer: layer.reset_parameters(),
    lambda layer: layer.weight.detach().view(-1)[5:70].zero_(),
    lambda layer: torch.neg(layer.weight, out=layer.weight),
    lambda layer: torch._foreach_mul_([layer.weight], 3),
    lambda layer: layer.load_state_dict({"weight": torch.ones(8, 64), "bias": torch.ones(8)}),
    add_to_data,
    set_data,
    set_row,
    set_parameter,
    swap_and_restore,
    write_through_two_aliases,
]


@each_dtype
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_takes_effect(device, dtype, mode):
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    for write in WRITES:
        layer, twin = layer_and_twin(dtype, device)
        for side in (layer, twin):
            torch.manual_seed(1)
            with mode():
                write(side)
        torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
        with torch.no_grad():
            assert error(layer(x), twin(x).double()) < 0.01
    assert "its weight was changed" in outcomes(layer)[""]
    assert is_packed(torchlass.quantize(layer, dtype, group_size=32))


@each_dtype
def test_what_changes_nothing_leaves_it_packed(dtype):
    layer, twin = layer_and_twin(dtype)
    layer.weight = layer.weight
    layer.weight.data = layer.weight.data.to(torch.bfloat16)
    layer.weight.requires_grad = False
    layer.weight.clone().zero_()
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    with pytest.raises(RuntimeError, match="reshape a quantised weight in place"):
        layer.weight.t_()
    with pytest.raises(TypeError, match="must be a Parameter"):
        layer.weight = torch.ones(8, 64)
    assert is_packed(layer) and torch.equal(layer.weight, twin.weight)
    with pytest.raises(ValueError, match="read-only"):
        layer.float().weight.numpy()[0] = 0


@each_dtype
def test_asking_for_its_gradient_gives_one(dtype):
    for ask in (
        lambda layer: layer.requires_grad_(),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
    ):
        layer, _ = layer_and_twin(dtype)
        ask(layer)
        layer(torch.ones(64).bfloat16()).sum().backward()
        assert layer.weight.grad.eq(1).all()


@each_dtype
def test_t5_decodes_nothing_to_learn_a_dtype(device, dtype):
    model, ids = torchlass.quantize(tiny_t5(device), dtype, group_size=32), labelled(device)
    exact = decoded_twin(model).float()(**ids).logits.double()
    weight = torchlass.convert(model).encoder.block[0].layer[1].DenseReluDense.wo.weight
    with torch.no_grad(), counting_decodes() as decodes:
        assert (weight.dtype, weight.T.shape) == (torch.bfloat16, (64, 64))
        assert error(model(**ids).logits, exact) < 0.03
    assert not decodes.called


@each_dtype
def test_mamba_multiplies_by_the_weight(dtype):
    model = language_model("mamba", dtype=torch.float32, time_step_rank=32, intermediate_size=64)
    torchlass.quantize(model, dtype, group_size=32)
    ids = labelled()["input_ids"]
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model(ids).logits, decoded_twin(model)(ids).logits.double()) < 0.02


@pytest.mark.parametrize("dtype", ["int4", "fp8"])
def test_code_that_reads_it_compiles_and_exports(device, dtype):
    model = torchlass.quantize(tiny_t5(device), dtype, group_size=32)
    mlp = model.encoder.block[0].layer[1].DenseReluDense
    x = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x), mlp(x))
        assert torch.equal(torch.export.export(mlp, (x,)).module()(x), mlp(x))
        mlp.wo.weight.zero_()
        assert not compiled(x).any()


@each_dtype
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_merging_an_adapter(device, dtype, safe_merge, use_dora):
    model = torchlass.convert(torchlass.quantize(language_model("llama", device, **WIDE), dtype))
    sides, ids = [decoded_twin(model), model], labelled(device)["input_ids"]
    base = model(ids).logits
    # DoRA multiplies by the weight itself, on torch's ops.
    for index, side in enumerate(sides):
        torch.manual_seed(0)
        sides[index] = with_adapters(side, use_dora=use_dora)
    expected = sides[0](ids).logits.double()
    assert error(sides[1](ids).logits, expected) < 0.05 and error(base, expected) > 0.3
    twin, merged = (side.merge_and_unload(safe_merge=safe_merge) for side in sides)
    torch.testing.assert_close(merged.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert error(merged(ids).logits, expected) < 0.05
    assert not any(parameter.requires_grad for parameter in merged.parameters())


def test_unloading_an_adapter_leaves_it_packed():
    model = with_adapters(torchlass.quantize(language_model("llama", **WIDE), "int4")).unload()
    assert is_packed(model.model.layers[0].mlp.up_proj)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("adapts_first", [False, True])
@pytest.mark.parametrize(("name", "head"), [("llama", "score"), ("roberta", "classifier")])
def test_a_task_head_is_spared_and_trains(dtype, adapts_first, name, head):
    config = language_model(name, **WIDE).config
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    before = copy.deepcopy(getattr(model, head).state_dict())
    steps = [
        lambda m: torchlass.quantize(m, dtype),
        lambda m: with_adapters(m, task_type="SEQ_CLS"),
    ]
    for step in steps[:: -1 if adapts_first else 1]:
        model = step(model)
    model(input_ids=labelled()["input_ids"], labels=torch.tensor([0, 1, 0])).loss.backward()
    trained = getattr(model, head).modules_to_save["default"]
    torch.testing.assert_close(trained.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad.any() for p in trained.parameters()) and is_packed(model)


@pytest.mark.parametrize("method", ["Lora", "Miss", "Road", "PrefixTuning", "saved"])
def test_no_filter_reaches_what_peft_added(method):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": ["q_proj"]}
    config = {
        "Lora": lambda: peft.LoraConfig(r=32, **targets),
        "Miss": lambda: peft.MissConfig(r=32, **targets),
        "Road": lambda: peft.RoadConfig(**targets),
        "PrefixTuning": lambda: peft.PrefixTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True
        ),
        "saved": lambda: peft.LoraConfig(modules_to_save=["mlp"], **targets),
    }[method]()
    model = peft.get_peft_model(language_model("llama", **WIDE), config)
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    torchlass.quantize(model, "int8", group_size=32, module_filter_fn=lambda *_: True)
    assert trained == {name for name, p in model.named_parameters() if p.requires_grad}
    assert is_packed(model)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("saved", ["down_proj", "mlp"])
def test_modules_to_save_that_were_quantised_train(dtype, saved):
    model = torchlass.quantize(language_model("llama", **WIDE), dtype)
    model = with_adapters(model, target_modules=["q_proj"], modules_to_save=[saved])
    model(**labelled()).loss.backward()
    copies = {name: p for name, p in model.named_parameters() if "modules_to_save" in name}
    assert copies and all(name.endswith(".weight") and p.grad.any() for name, p in copies.items())


def test_a_layer_that_is_a_target_parameter_stays_whole():
    targets = dict(target_modules=["q_proj"], target_parameters=["k_proj.weight"])
    model = with_adapters(mixture_of_experts("mixtral", **WIDE), **targets)
    torchlass.quantize(model, "int8")(**labelled()).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert "target_parameters" in str(torchlass.explain(model)) and is_packed(model)


def trainable(model):
    return {name for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("freezes_first", [False, True])
@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: model,
        lambda model: model.requires_grad_(False),
        lambda model: model.model.layers[1].requires_grad_(False) and model,
        lambda model: model.model.embed_tokens.requires_grad_(False) and model,
        lambda model: model.model.layers[0].self_attn.q_proj.requires_grad_(False) and model,
        lambda model: with_adapters(model, target_modules=["v_proj"]),
    ],
)
def test_revert_keeps_what_is_frozen(freeze, freezes_first):
    model = mixture_of_experts("mixtral", **WIDE, num_hidden_layers=2)
    expected = trainable(freeze(copy.deepcopy(model)))
    steps = [lambda model: torchlass.quantize(model, "int8"), freeze]
    for step in steps[:: -1 if freezes_first else 1]:
        model = step(model)
    assert trainable(torchlass.revert(model)) == expected


def quantised_moe(dtype, device="cpu"):
    model = mixture_of_experts("qwen3_moe", device, **WIDE, moe_intermediate_size=64).eval()
    return torchlass.quantize(model, dtype, group_size=64)


@pytest.mark.parametrize("dtype", ["int4", "fp8"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_any_implementation_runs_packed_experts(dtype, implementation):
    model, ids = quantised_moe(dtype), labelled()["input_ids"]
    exact = decoded_twin(model).float()(ids).logits.double()
    for name in ("batched_mm", implementation):
        model.set_experts_implementation(name)
    assert error(model(ids).logits, exact) < 0.05 and is_packed(model.model.layers[0].mlp)


@pytest.mark.parametrize("dtype", ["int4", "fp8"])
def test_the_weights_of_experts(device, dtype):
    model, ids = torchlass.convert(quantised_moe(dtype, device)), labelled(device)["input_ids"]
    twin, logits = decoded_twin(model).requires_grad_(False), model(ids).logits
    ours, theirs = (side.model.layers[0].mlp.experts for side in (model, twin))
    with counting_decodes() as decodes:
        assert torch.equal(ours.gate_up_proj[2].T, theirs.gate_up_proj[2].T)
    assert [len(call.args[0].values) for call in decodes.call_args_list] == [1]
    for viewed in torch.uint8, torch.int32:
        assert torch.equal(ours.down_proj.view(viewed)[1], theirs.down_proj.view(viewed)[1])
    assert torch.equal(reloaded(model)(ids).logits, logits)
    for side in (ours, theirs):
        side.down_proj[1].zero_()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert type(ours) is type(theirs)
    assert error(model(ids).logits, twin.float()(ids).logits.double()) < 0.05


@pytest.mark.parametrize("dtype", ["int4", "fp8"])
def test_a_block_with_packed_experts_compiles(device, dtype):
    model, ids = torchlass.convert(quantised_moe(dtype, device)), labelled(device)["input_ids"]
    torch.compiler.reset()
    with torch.no_grad():
        expected = model(ids).logits
        model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
        assert error(model(ids).logits, expected.double()) < 0.02


@pytest.mark.parametrize("dtype", ["int4", "fp8"])
def test_data_parallel_replicas(device, dtype):
    model, ids = torchlass.convert(quantised_moe(dtype, device)), labelled(device)["input_ids"]
    module = sys.modules["torch.nn.parallel.replicate"]
    # Copying to other GPUs is all that needs them.
    with mock.patch.multiple(
        module,
        _broadcast_coalesced_reshape=lambda tensors, *_, **__: [[t.clone() for t in tensors]],
        _get_device_index=lambda index, _: index,
    ):
        (replica,) = module.replicate(model, [0])
    with torch.no_grad(), Gemms() as gemms:
        assert error(replica(ids).logits, model(ids).logits.double()) < 0.03
    assert gemms.counts["packed_grouped"] == 4


@each_dtype
def test_accelerate_offloads_it(dtype):
    accelerate = pytest.importorskip("accelerate")
    model, ids = quantised_moe(dtype), labelled()["input_ids"]
    expected = model(ids).logits
    accelerate.cpu_offload(model, "cpu")
    assert torch.equal(model(ids).logits, expected)
    for change in (torchlass.revert, lambda m: m.model.layers[0].self_attn.q_proj.weight.zero_()):
        with pytest.raises(RuntimeError, match="offloaded"):
            change(model)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(model(ids).logits, expected)


def interrupt(function, model, line):
    """Raises KeyboardInterrupt at that line of ours. False if the function ends first."""
    files, seen = ("packed_module.py", "quantizing.py", "classes.py", "/experts.py"), [0]

    def trace(frame, event, _):
        seen[0] += event == "line"
        if seen[0] == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(files) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(model)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("reverts", [False, True])
def test_an_interruption_loses_no_weight(reverts):
    block = mixture_of_experts("mixtral", intermediate_size=32).model.layers[0].mlp
    start = nn.Sequential(nn.Linear(32, 32, dtype=torch.bfloat16), block).eval()
    x = torch.randn(1, 3, 32, dtype=torch.bfloat16)
    exact = start(x).double()

    def quantize(model):
        return torchlass.quantize(model, "int8", group_size=None)

    start, line = quantize(start) if reverts else start, 1
    while interrupt(torchlass.revert if reverts else quantize, model := copy.deepcopy(start), line):
        assert error(model(x), exact) < 0.05
        assert error(torchlass.revert(model)(x), exact) < 0.05
        line += 1
    assert line > 50
