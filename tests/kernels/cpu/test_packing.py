"""The cache of packed weights, judged by the products that come out of it."""

from dataclasses import replace

import numpy as np
import pytest

from greenroom.kernels.cpu import packing
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Constant
from greenroom.kernels.weights import disk_cache
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from support import kernel_cases as cases
from support import kernel_runs as runs
from support.damage import flip_a_bit


def named_case(name, factor=1):
    case = cases.linear(3, 37, [45], cases.F32)
    [op] = case.plan.body
    op = replace(op, weights=(Constant(name, op.weights[0].array * np.float32(factor)),))
    return replace(case, plan=replace(case.plan, body=(op,)))


def check(case, folder):
    runs.check(CpuTarget(best_library(), threads=1, exact=True, packed_folder=folder), case)


def test_a_second_load_maps_the_file_and_packs_nothing(tmp_path, monkeypatch):
    check(named_case("w"), tmp_path)
    monkeypatch.setattr(packing, "pack", lambda *_: pytest.fail("it packed again"))
    check(named_case("w"), tmp_path)


def test_weights_of_one_shape_and_two_names_do_not_share_a_file(tmp_path):
    check(named_case("first"), tmp_path)
    check(named_case("second", factor=2), tmp_path)


def test_a_weight_that_came_with_a_request_is_not_cached(tmp_path):
    check(named_case(None), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_file_is_packed_again(tmp_path, kept):
    check(named_case("w"), tmp_path)
    [path] = tmp_path.glob("*.panels")
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    check(named_case("w"), tmp_path)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("damaged", ["*.panels", "*"])
def test_a_flipped_bit_is_packed_again(tmp_path, generators, damaged):
    check(named_case("w"), tmp_path)
    [path] = tmp_path.glob("*.panels")
    whole = path.read_bytes()
    for random in generators(5):
        for file in tmp_path.glob(damaged):
            if file.stat().st_size:
                flip_a_bit(file, random)
        check(named_case("w"), tmp_path)
        assert path.read_bytes() == whole


def test_a_file_that_was_only_touched_is_read_once_and_kept(tmp_path, monkeypatch):
    check(named_case("w"), tmp_path)
    monkeypatch.setattr(packing, "pack", lambda *_: pytest.fail("it packed again"))
    next(tmp_path.glob("*.panels")).touch()
    check(named_case("w"), tmp_path)
    monkeypatch.setattr(disk_cache.hashlib, "file_digest", lambda *_: pytest.fail("it read again"))
    check(named_case("w"), tmp_path)


def test_an_unwritable_folder_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()  # permissions would not stop root
    check(named_case("w"), tmp_path / "file" / "packed")
    assert "packed weights stay in memory" in caplog.text


def test_a_full_disk_leaves_no_partial_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk_cache.os, "fsync", fail)
    check(named_case("w"), tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


@pytest.mark.parametrize("kind", [cases.BF16, "int4", "rounded to 8", "rounded to 4"], ids=str)
@pytest.mark.parametrize("widths", [[70, 3, 130, 64], [150, 150]], ids=["side by side", "gated"])
def test_packing_in_parts_on_threads_gives_the_bytes_of_the_whole(kind, widths, monkeypatch):
    is_ours = str(kind).startswith("rounded")
    features = ["gated"] * (len(widths) == 2)
    plan = cases.linear(1, 67, widths, cases.F32 if is_ours else kind, *features).plan
    [op] = (at_precision(plan, f"int{kind[-1]}") if is_ours else plan).body
    monkeypatch.setattr(packing, "_WEIGHTS_IN_A_PART", 1)
    packer = packing.Packer(best_library(), exact=False, folder=None, threads=3)
    np.testing.assert_array_equal(
        packer.load([op])[0], packing.pack(op, packer.format(op), best_library())
    )
