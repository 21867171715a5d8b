"""`tune` and its file."""

import concurrent.futures
import contextlib
import json
import threading
from pathlib import Path

import pytest
import torch

import torchlass
from support.checking import H100, MENU, assert_exact, integers
from torchlass._plan import tuning, tuning_file
from torchlass._spec.config import parse_config
from torchlass._spec.problem import Problem

PORTABLE = next(config for config in MENU if config.kernel == "portable")
VERSION_1 = Path(__file__).parents[1] / "data" / "tuning_v1.json"


@pytest.fixture(autouse=True)
def no_winners():
    tuning._winners.clear()
    yield
    tuning._winners.clear()
    tuning.plan_afresh()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "winners; $(echo).json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_loads(path, encoding):
    path.write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    with torchlass.tune(path):
        pass
    assert {key: str(config) for key, config in tuning._winners.items()} == {
        (
            "NVIDIA A100-SXM4-80GB",
            Problem(0, 1, 512, 50257, 768, out_aligned=False),
        ): "portable 128x128x32 multistage",
        ("NVIDIA H100 80GB HBM3", Problem(1, 1, 768, 768, 16384, False, False)): (
            "hopper 128x256x64 cooperative cluster=2x1 split_k=2 in cluster"
        ),
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"gpus": {', '"gpus": ', "is damaged"),
        ('"version": 1,', "", "is damaged .'version' is missing"),
        ('"m": 512', '"m": "512"', "is damaged .m is '512'"),
        ('"float16"', '"float8"', "is damaged .unknown dtype 'float8'"),
        ("128x128x32", "big", "is damaged .*is not a config"),
        ('"version": 1', '"version": 99', "has version 99"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(path, old, new, message):
    damaged = VERSION_1.read_text().replace(old, new)
    path.write_text(damaged)
    with pytest.raises(ValueError, match=message) as error, torchlass.tune(path):
        pass
    assert str(path) in str(error.value)
    assert path.read_text() == damaged


def test_a_kernel_that_is_gone_is_skipped_but_kept(path):
    path.write_text(VERSION_1.read_text().replace("128x128x32", "999x128x32"))
    with pytest.warns(UserWarning, match="skipping 'portable 999x128x32"), torchlass.tune(path):
        assert len(tuning._winners) == 1
    tuning_file.save(path, {("another GPU", Problem(0, 1, 1, 1, 1)): PORTABLE})
    assert "999x128x32" in path.read_text()


def test_writers_that_share_a_file_lose_nothing(path):
    def save_and_read(rank):
        tuning_file.save(path, {("GPU", Problem(0, 1, rank, 8, 8)): PORTABLE})
        return ("GPU", Problem(0, 1, rank, 8, 8)) in tuning_file.load(path)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(save_and_read, range(16)))
    assert len(tuning_file.load(path)) == 16


@pytest.mark.gpu
def test_winners_are_saved_and_used(path, capsys):
    x, weight = integers(100, 264, grad=True), integers(72, 264, grad=True)
    random_state = torch.cuda.get_rng_state()
    with torchlass.record() as calls, torchlass.tune(path):
        y = torchlass.linear(x, weight)
        y.sum().backward()
    assert_exact(y, x.double() @ weight.double().T)
    assert torch.equal(random_state, torch.cuda.get_rng_state())
    assert "3 shapes" in capsys.readouterr().err
    document = json.loads(path.read_text())
    entries = document["gpus"][torch.cuda.get_device_name()]
    assert {(e["m"], e["config"]) for e in entries} == {(c.m, str(c.config)) for c in calls}

    for entry in entries:
        entry["config"] = str(PORTABLE)
    path.write_text(json.dumps(document))
    with torchlass.tune(path):
        pass
    with torchlass.record() as calls:
        torchlass.linear(x, weight)
    assert calls[0].config == PORTABLE


@pytest.mark.gpu
def test_tuning_waits_until_graph_capture_ends():
    x, weight = integers(24, 128), integers(40, 128)
    graph = torch.cuda.CUDAGraph()
    with torchlass.tune():
        with torch.cuda.graph(graph):
            y = torchlass.linear(x, weight)
        assert not tuning._winners
    assert len(tuning._winners) == 1
    graph.replay()
    assert_exact(y, x.double() @ weight.double().T)


def test_saving_keeps_the_files_mode_and_its_version_1_entries(path):
    path.write_text(VERSION_1.read_text())
    path.chmod(0o664)
    launch = Problem(0, 1, 8, 8, 8, family="gated", activation="silu", outputs=3)
    tuning_file.save(path, {("GPU", launch): PORTABLE})
    assert path.stat().st_mode & 0o777 == 0o664
    assert tuning_file.load(path) == tuning_file.load(VERSION_1) | {("GPU", launch): PORTABLE}


def test_a_winner_whose_tile_is_retired_loads_as_the_nearest(path):
    path.write_text(VERSION_1.read_text().replace("128x256x64", "128x192x64"))
    tiles = [config.tile for config in tuning_file.load(path).values()]
    assert tiles == [(128, 128, 32), (128, 224, 64)]


def test_a_stored_float32_winner_serves_its_unaligned_output(path):
    launch = Problem(2, 1, 512, 50257, 768, outputs=1)
    config = "hopper 128x128x32 cooperative cluster=2x1"
    entries = [tuning_file._encode(launch, config)]
    path.write_text(json.dumps({"version": 2, "gpus": {H100.name: entries}}))
    with torchlass.tune(path):
        pass
    assert str(tuning.tuned_config(0, launch._replace(out_aligned=False), H100)) == config


def test_a_version_1_winner_serves_every_launch_of_its_shape():
    with torchlass.tune(VERSION_1):
        pass
    launch = Problem(1, 1, 768, 768, 16384, False, False, sources=1, outputs=1)
    config = tuning.tuned_config(0, launch, H100._replace(name="NVIDIA H100 80GB HBM3"))
    assert config.split_k == 2


@pytest.mark.parametrize(
    ("stored", "stored_k", "family", "segments"),
    [
        ("adapted_gated", 2056, "gated", 2),
        ("pair", 2056, "products", 2),
        ("products", 1028, "products", 3),
    ],
)
def test_a_version_2_winner_serves_its_segments(path, stored, stored_k, family, segments):
    launch = Problem(1, 1, 512, 768, 4112, family=family, outputs=1, segments=segments)
    config = "hopper 128x192x64 pingpong cluster=2x1"
    entry = tuning_file._encode(launch._replace(family=stored, k=stored_k), config)
    del entry["segments"]
    path.write_text(json.dumps({"version": 2, "gpus": {H100.name: [entry]}}))
    with torchlass.tune(path):
        pass
    assert str(tuning.tuned_config(0, launch, H100)) == config
    assert tuning.tuned_config(0, launch._replace(segments=1), H100) is None


def test_a_winner_that_float16_has_lost_is_timed_again(path, monkeypatch):
    launch, kept = Problem(0, 1, 512, 768, 4096, outputs=1), "hopper 128x224x64 cooperative"
    tuning_file.save(path, {(H100.name, launch): parse_config(kept)})
    monkeypatch.setattr(tuning._Tuner, "_time", lambda *_: PORTABLE)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with torchlass.tune(path):
        assert tuning.tuned_config(0, launch, H100) == PORTABLE
    assert tuning_file.load(path) == {(H100.name, launch): PORTABLE}


def test_a_file_that_cannot_be_written_fails_before_any_timing(tmp_path, monkeypatch):
    # No user, root included, can make a folder under a file.
    (tmp_path / "taken").touch()
    monkeypatch.setattr(tuning, "run_contest", pytest.fail)
    message = r"cannot be saved in the tuning file .*winners.json"
    with torchlass.tune(tmp_path / "taken" / "winners.json"), pytest.raises(OSError, match=message):
        tuning._tuners[0]._time(Problem(0, 1, 8, 8, 8), H100)


@pytest.mark.gpu
def test_a_float32_gemm_is_tuned_as_such_under_autocast():
    a = integers(200, 200, dtype=torch.float32)
    with torchlass.tune(), torch.autocast("cuda", torch.bfloat16):
        y = torchlass.matmul(a, a, out=torch.empty_like(a))
    assert_exact(y, a.double() @ a.double())
    assert [problem.dtype for _, problem in tuning._winners] == ["float32"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_that_share_a_launch_are_tuned_and_stored(dtype, path):
    x, weights = integers(2000, 512), [integers(n, 512, dtype=dtype, grad=True) for n in (900, 200)]
    with torchlass.tune(path):
        with torch.autocast("cuda", torch.bfloat16):
            outputs = torchlass.linears(x, weights)
        grads = [integers(*y.shape) for y in outputs]
        torch.autograd.backward(outputs, grads)
    for weight, grad in zip(weights, grads, strict=True):
        assert_exact(weight.grad, grad.double().T @ x.double())
    assert "weight_gradients" in [problem.family for _, problem in tuning_file.load(path)]


@pytest.mark.gpu
def test_other_threads_can_draw_random_numbers_and_synchronise():
    done = threading.Event()

    def disturb():
        while not done.wait(1e-3):
            torch.rand(8, device="cuda")
            torch.cuda.synchronize()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(disturb)
        try:
            with torchlass.tune():
                torchlass.linear(integers(64, 128), integers(72, 128))
        finally:
            done.set()
        other.result()
    assert len(tuning._winners) == 1


@pytest.mark.gpu
def test_a_broadcast_operand_is_timed_as_one():
    a, b = integers(1024, 1024), integers(1024, 1024, 8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torchlass.tune():
        torchlass.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - before < 350e6
