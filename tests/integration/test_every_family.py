"""Every causal LM in the installed transformers, at a tiny size, against its stock self."""

import copy
import warnings
from pathlib import Path

import torch

import torchlass
from support.converting import Gemms, assert_as_accurate, packed_layers_in_parts
from support.families import WHOLE, tiny
from support.language_models import labelled

# Each family that must run, and whether it must be fused "whole".
PINNED = dict(map(str.split, Path(__file__).with_name("families.txt").read_text().splitlines()))


def results(model, batch):
    output = model(**batch, use_cache=False)
    # Weighted logits give each parameter a gradient that is well above its rounding.
    weights = torch.randn(output.logits.shape, generator=torch.Generator().manual_seed(1))
    (output.loss + (output.logits * weights).mean()).backward()
    grads = [p.grad.float().flatten() for p in model.parameters() if p.grad is not None]
    trained = torch.tensor([p.grad is not None for p in model.parameters()]).float()
    found = {"logits": output.logits.detach(), "gradients": torch.cat(grads), "trained": trained}
    return found, output.loss.item()


@torch.no_grad()
def decoded(model):
    """So few tokens, and no gradients, take other kernels. One token takes others again."""
    ids = torch.arange(3, 11).view(2, 4)
    batches = {"few": [ids], "one": ids.view(-1, 1, 1)}
    return {
        name: torch.cat([model(input_ids=x, use_cache=False).logits for x in inputs])
        for name, inputs in batches.items()
    }


@packed_layers_in_parts()
def test_every_family(reference_kernels, capsys):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as NAMES

    warnings.simplefilter("ignore")
    batch = labelled()
    batch |= {"position_ids": torch.arange(12) * torch.tensor([[1], [2], [3]])}
    batch |= {"attention_mask": torch.ones_like(batch["input_ids"])}
    run, whole, wrong = [], [], []
    for name in NAMES:
        torch.manual_seed(0)
        try:
            stock = tiny(name)
            ours, wide = copy.deepcopy(stock), copy.deepcopy(stock).float()
            (expected, stock_loss), (truth, loss) = results(stock, batch), results(wide, batch)
            decoded(stock)
        except Exception:
            continue  # The stock model does not run at this size.
        if not expected["gradients"].isfinite().all():
            continue
        run.append(name)
        try:
            with Gemms() as gemms:
                found, our_loss = results(torchlass.convert(ours), batch)
            assert_as_accurate(found, expected, truth)
            assert_as_accurate(*map(decoded, (ours, stock, wide)))
            assert abs(our_loss - loss) <= 3 * abs(stock_loss - loss) + 0.01 * abs(loss)
        except Exception as error:
            wrong.append(f"{name}: {error!r:.200}")
            continue
        rows = torchlass.explain(ours)
        is_clean = all(
            row.outcome.startswith(("converted", "fused")) or row.modules == [""] for row in rows
        )
        if is_clean and gemms.counts["linears"] and any("residual" in row.outcome for row in rows):
            whole.append(name)

    found = {name: "whole" if name in whole else "runs" for name in run}
    with capsys.disabled():
        print(f"\n{len(run)} of {len(NAMES)} families run at a tiny size, {len(whole)} fused whole")
    assert not wrong
    # A family that the installed transformers lacks is not asked for.
    pinned = {name: level for name, level in PINNED.items() if name in NAMES}
    assert not pinned.keys() - found.keys()
    assert not [name for name, level in pinned.items() if level == "whole" != found[name]]
    assert {pinned[name] for name in WHOLE} == {"whole"}
