"""Two gloo processes on the CPU, under DDP and FSDP2. The scenarios, with their own assertions, are in two_ranks.py."""

import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_vp as vp
from tests import two_ranks
from tests.harness import QUIET
from tests.models import Model, blob_loaders, mlp
from tests.test_resume import GATHERED_AGAIN

pytestmark = pytest.mark.xdist_group("two ranks")
both = pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*launch, "-m", "tests.two_ranks", folder],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-20_000:]
    return folder


def logged(folder, strategy, scenario):
    return torch.load(folder / strategy / f"{scenario}.pt")


def assert_same(ours, reference, strategy, resumed=False):
    """Float32 rounding differs with the split of a batch, and under FSDP curvature comes from finite differences."""
    assert ours.keys() == reference.keys()
    for tag, values in ours.items():
        if not tag.startswith("vp_bands"):
            rough = tag.endswith("stderr") or (
                strategy == "fsdp2" and any(x in tag for x in ("curvature", "hessian", "smooth"))
            )
            first = resumed * (8 if GATHERED_AGAIN.match(tag) else 4)
            values, expected = ({t: x for t, x in curve.items() if t >= first} for curve in (values, reference[tag]))
            assert values == pytest.approx(
                expected, rel=0.05 if rough else 2e-3, abs=2e-4 if "sharp" in tag else 2e-6
            ), tag


@both
def test_two_ranks_report_what_one_does(folder, tmp_path, strategy):
    assert_same(logged(folder, strategy, "figures")["tags"], two_ranks.figures(tmp_path, None).ours(), strategy)


@both
def test_two_ranks_give_the_self_influence_of_one(folder, tmp_path, strategy):
    ours = logged(folder, strategy, "adam")["tags"]["vp_self_influence"]
    assert ours == pytest.approx(two_ranks.adam(tmp_path, None)["vp_self_influence"], rel=2e-3)


@both
def test_a_resume_continues_on_two_ranks_and_on_one(folder, tmp_path, strategy):
    whole = logged(folder, strategy, "figures")["tags"]
    assert_same(logged(folder, strategy, "resumed")["tags"], whole, None, resumed=True)
    alone = two_ranks.resumed(tmp_path, None, folder / strategy / "figures" / "epoch=0.ckpt")
    assert_same(alone.ours(), whole, strategy, resumed=True)


def test_a_stream_that_every_rank_reads_is_counted_once(folder, tmp_path):
    result = logged(folder, "ddp", "streamed")
    assert "101 random samples" in result["card"]
    assert_same(result["tags"], two_ranks.streamed(tmp_path, None).ours(), "ddp")


@both
def test_training_is_bit_identical(folder, strategy):
    assert "vp_curvature/a/train" in logged(folder, strategy, "identical")["tags"]


@both
def test_a_spike_on_rank_1_is_skipped_by_all_and_logged_by_rank_0(folder, tmp_path, strategy):
    tags = logged(folder, strategy, "spike")["tags"]
    assert list(tags["vp_watch/log10_p"]) == [25]
    assert tags["vp_loss/heldout"][30] == pytest.approx(
        two_ranks.spike(tmp_path, None).last("vp_loss/heldout"), rel=1e-4
    )


def test_a_failure_on_one_rank_switches_the_diagnostic_off_on_all(folder):
    result = logged(folder, "ddp", "failure")
    assert "rank 1 raised KeyError" in result["card"]
    assert list(result["tags"]["vp_sharpness/isotropic"]) == [1]
    assert list(result["tags"]["vp_deviation/isotropic"]) == [0, 1, 2, 3]


def test_a_skip_on_one_rank_holds_for_all_and_a_probe_on_one_rank_hangs_none(folder):
    assert "the ranks made different calls" in logged(folder, "ddp", "one_sided")["card"]


def test_a_step_that_gathers_gets_equal_rows_and_the_exact_loss(folder, tmp_path):
    assert_same(logged(folder, "ddp", "gathers")["tags"], two_ranks.gathers(tmp_path, None).ours(), "ddp")


def test_an_error_of_our_own_on_one_rank_ends_no_fit(folder):
    assert list(logged(folder, "ddp", "own_errors")["tags"]["vp_loss/gap"]) == [1]


def test_a_probe_that_fails_on_one_rank_before_the_steps_own_collective(folder):
    assert "the step uses an iterator" in logged(folder, "ddp", "fails_before_a_collective")["card"]


def test_held_out_data_that_is_sharded_by_hand_is_used_whole(folder, tmp_path):
    result = logged(folder, "ddp", "sharded_by_hand")
    assert "100 random samples of 100" in result["card"]
    assert result["tags"]["vp_loss/heldout"] == pytest.approx(
        two_ranks.sharded_by_hand(tmp_path, None)["vp_loss/heldout"]
    )


def test_a_leak_is_found_across_ranks(folder):
    result = logged(folder, "ddp", "leaked")
    assert "40% of its rows" in result["card"]
    assert list(result["tags"]["vp_loss/gap"]) == [1]


def test_the_table_of_samples_pools_both_ranks_across_a_resume(folder):
    assert "45 samples are ranked" in logged(folder, "ddp", "samples")["card"]


def test_state_is_sharded_like_the_weights(folder):
    assert "vp_trace/r" in logged(folder, "fsdp2", "shard_sizes")["tags"]


def test_a_bfloat16_policy_gives_the_figures_that_stand_above_its_rounding(folder, tmp_path):
    tags, full = logged(folder, "fsdp2", "halved")["tags"], two_ranks.halved(tmp_path, None)
    assert not tags.keys() & {"vp_sharpness/tiny", "vp_sensitivity/tiny"}
    for tag in ("vp_loss/heldout", "vp_deviation/tiny", "vp_sharpness/large", "vp_sensitivity/large"):
        step = max(tags[tag])
        assert tags[tag][step] == pytest.approx(full[tag][step], rel=0.1), tag


def test_ddp_spawn(tmp_path):
    logger, options = (
        TensorBoardLogger(tmp_path, version=0),
        {**QUIET, "accelerator": "cpu", "enable_checkpointing": False},
    )
    callbacks = vp.diagnostics({"s": vp.Isotropic(1.0), "f": vp.FixedGeometry({"net.0.bias": 2.0})}, every_n_steps=1)
    trainer = L.Trainer(strategy="ddp_spawn", devices=2, max_steps=3, logger=logger, callbacks=callbacks, **options)
    trainer.fit(Model(mlp()), *blob_loaders())
    scalars = vp.read_run(logger.log_dir).scalars
    assert scalars["vp_accumulated_trace/s"].values == [0, 195, 390, 585]
    assert scalars["vp_bound/s"].steps == [0, 1, 2, 3]
