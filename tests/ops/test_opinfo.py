"""PyTorch's own samples and error cases for the three operators that it also has."""

import itertools

import pytest
import torch

import torchlass
from support.checking import gradients

NAMES = {"nn.functional.linear": "linear", "matmul": "matmul", "addmm": "addmm"}
DTYPES = torch.float16, torch.bfloat16, torch.float32
# On torch 2.11 their OpInfos have no error cases. matmul also does dot, which has some.
ERROR_SOURCES = {"dot": "matmul"}


def check_sample(ours, theirs, sample):
    arguments = [sample.input, *sample.args]
    wide = [t.detach().double().requires_grad_() for t in arguments]
    actual, exact = ours(*arguments, **sample.kwargs), theirs(*wide, **sample.kwargs)
    assert actual.dtype == sample.input.dtype and actual.is_contiguous()
    grad = torch.randn_like(actual)
    for mine, truth in zip(
        (actual, *gradients(actual, arguments, grad)),
        (exact, *gradients(exact, wide, grad)),
        strict=True,
    ):
        assert mine.shape == truth.shape
        assert (mine - truth).norm() <= 4 * torch.finfo(mine.dtype).eps * (truth.norm() + 1)


# Importing the samples freezes torch's global flags.
@pytest.mark.isolated
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_samples_and_error_cases(device, built):
    from torch.testing._internal.common_methods_invocations import op_db

    ops = torchlass if device == "cuda" else torch.ops.torchlass
    checked = refused = 0
    for info, dtype in itertools.product(op_db, DTYPES):
        if info.name in NAMES:
            for sample in info.sample_inputs(device, dtype, requires_grad=True):
                for variant in (sample, sample.noncontiguous()):
                    check_sample(getattr(ops, NAMES[info.name]), info.op, variant)
                    checked += 1
    for info in op_db:
        name = (NAMES | ERROR_SOURCES).get(info.name)
        for case in info.error_inputs(device) if name and info.error_inputs_func else []:
            sample = case.sample_input
            arguments = sample.input, *sample.args
            try:
                getattr(torch.nn.functional if name == "linear" else torch, name)(*arguments)
            except case.error_type:
                # Other dtypes never reach the operators, and get torch's own error.
                runner = ops if sample.input.dtype in DTYPES else torchlass
                with pytest.raises(case.error_type), torchlass.flags(strict=False):
                    getattr(runner, name)(*arguments)
                refused += 1
    assert checked > 100 and refused > 0
