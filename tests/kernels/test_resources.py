"""Memory over a long run, running out of it, and sizes past the limits."""

import concurrent.futures
import random
import resource

import pytest
import torch

import torchlass
from support.checking import assert_exact, integers


@pytest.mark.gpu
@pytest.mark.isolated
def test_memory_stays_flat_over_100_000_calls():
    pools = [integers(2048, 512, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def work(stream, seed, calls):
        rng = random.Random(seed)
        with torch.cuda.stream(stream):
            for _ in range(calls):
                pool, k = rng.choice(pools), rng.randrange(1, 500)
                x, weight = pool[: rng.randrange(1, 2048), :k], pool[: rng.randrange(1, 256), -k:]
                y = torchlass.linear(x, weight, activation=rng.choice([None, "relu"]))
            # One row, on the host: the check itself must not take memory, as cuBLAS would.
            exact = (x[-1].cpu().double() * weight[:8].cpu().double()).sum(1)
            assert_exact(y[-1, :8].cpu().relu(), exact.relu())

    def memory_after(first_seed, calls):
        seeds = range(first_seed, first_seed + len(streams))
        list(threads.map(work, streams, seeds, [calls // len(streams)] * len(streams)))
        torch.cuda.synchronize()
        host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return host, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    with concurrent.futures.ThreadPoolExecutor(len(streams)) as threads:
        # Long enough to fill the plan cache.
        before, after = memory_after(0, 20_000), memory_after(100, 100_000)
    host, allocated, reserved = (end - start for start, end in zip(before, after, strict=True))
    print(f"growth in bytes: host {host}, allocated {allocated}, reserved {reserved}")
    assert host < 8 * 2**20 and allocated == 0 and reserved <= 64 * 2**20


@pytest.mark.gpu
@pytest.mark.isolated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_call_after_running_out_of_memory_works(dtype, hopper):
    x = torch.empty(8192, 4099, device="cuda", dtype=dtype).random_(-2, 3)
    out = x.new_empty(8192, 8192)
    with pytest.raises(torch.OutOfMemoryError):
        torchlass.linear(x[:1].expand(2**30, -1), x)

    # With `out` given, it is the scratch that does not fit.
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    with pytest.raises(torch.OutOfMemoryError):
        torchlass.matmul(x, x.T, out=out)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_exact(torchlass.matmul(x, x.T, out=out)[-8:], x[-8:].double() @ x.double().T)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2**31, 8), (8, 4096)],
        [(2**16, 2**15, 8), (8, 4096)],
        [(4096, 8), (8, 2**31)],
        [(8, 2**31), (2**31, 8)],
        [(2**31, 64, 8), (2**31, 8, 64)],
    ],
    ids=str,
)
def test_a_size_past_the_limit_is_refused_at_once(backend, shapes):
    a, b = (integers(1, device=backend.device).expand(shape) for shape in shapes)
    with pytest.raises(RuntimeError, match="may be at most 2147479552, got 2147483648"):
        backend.ops.matmul(a, b)
