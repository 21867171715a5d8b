"""Logit soft-capping, fused into the output projection: python -m examples.softcap"""

import torch

import torchlass

softcap = torchlass.Epilogue(
    """
    const float t = 1 - __fdividef(2, 1 + __expf(x * __fdividef(2, cap)));  // tanh(x / cap)
    return cap * t;
    """,
    derivative="""
    const float t = 1 - __fdividef(2, 1 + __expf(x * __fdividef(2, cap)));
    return 1 - t * t;
    """,
    scalars=["cap"],
)


def main() -> None:
    hidden = torch.randn(4096, 2304, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    embedding = torch.randn(32000, 2304, device="cuda", dtype=torch.bfloat16)
    logits = torchlass.linear(hidden, embedding, activation=softcap(cap=30.0))
    logits.sum().backward()

    expected = 30 * torch.tanh(hidden.float() @ embedding.float().T / 30)
    print(f"largest logit {logits.max():.1f}, largest error {(logits - expected).abs().max():.3f}")


if __name__ == "__main__":
    main()
