import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Callback, EarlyStopping
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import lightning_vp as vp
from lightning_vp.core.cadence import Cadence
from tests.harness import spy
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp
from tests.setups import SETUPS

costs = st.lists(st.floats(0.01, 60), min_size=1, max_size=4).map(
    lambda values: dict(zip("abcd", values, strict=False))
)


def due_steps(cadence, name, end):
    step = -1
    while (step := cadence.next_due(name, step + 1)) < end:
        yield step


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(costs, st.integers(1, 20_000), st.floats(0.01, 0.3))
def test_the_budget_is_kept_unless_that_would_leave_fewer_than_five_points(costs, planned, budget):
    cadence = Cadence(costs, budget, planned, earliest_end=None)
    steps = {name: set(due_steps(cadence, name, planned)) for name in costs}
    dearest = steps[max(costs, key=costs.get)]
    assert len(dearest) >= min(5, planned)
    assert all(dearest <= others for others in steps.values())
    if len(dearest) > 5 and planned > 10:
        assert sum(costs[name] * len(steps[name]) for name in costs) <= budget * planned


def test_an_open_ended_fit_is_measured_densely_at_first_and_then_within_budget():
    cadence = Cadence({"cheap": 2.0, "dear": 20.0}, 0.05, None, earliest_end=17)
    cheap, dear = (list(due_steps(cadence, name, 100_000)) for name in ("cheap", "dear"))
    assert dear[4] <= 16
    assert len(cheap) > 4 * len(dear)
    assert 0.04 < (2 * len(cheap) + 20 * len(dear)) / 100_000 <= 0.05


def test_a_real_fit_keeps_its_passes_within_the_budget(fit):
    def loss(module, batch):
        note(len(batch[0]) * (1.0 if module.training else 0.3))
        return cross_entropy(module, batch)

    (note, counted), loaders = spy(), (DataLoader(blobs(256, 1), 128), DataLoader(blobs(256, 2), 128))
    options = {"max_steps": 2000, "limit_val_batches": 0, "log_every_n_steps": 1000}
    result = fit(Model(mlp(), loss), vp.diagnostics(budget=0.2), *loaders, **options)
    assert 1.1 < sum(counted) / (128 * 2000) <= 1.2
    assert len(result["vp_loss/gap"]) > len(result["vp_sharpness/isotropic"]) >= 10
    assert "over budget" not in result.card
    assert 0 < result.last("vp_overhead/fraction") < 1


def test_a_fit_that_stops_early_gets_five_measurements(fit):
    stopper = EarlyStopping("seen", patience=1, check_on_train_epoch_end=False, stopping_threshold=2.0)
    result = fit(Model(mlp()), [stopper, *vp.diagnostics()], *blob_loaders(640), max_epochs=500)
    assert result.trainer.global_step == 40
    assert list(result["vp_deviation/isotropic"]) == [2, 4, 9, 19, 39]


def test_a_short_fit_gets_five_measurements_and_says_so(fit):
    result = fit(Model(mlp()), vp.diagnostics(), *blob_loaders(), max_steps=30)
    assert min(len(result[tag]) for tag in ("vp_deviation/isotropic", "vp_sharpness/isotropic", "vp_loss/batch")) == 5
    assert "over budget" in result.card


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("fused_scaler", [False, True])
def test_a_step_without_a_measurement_reads_no_tensor_on_the_host(fit, fused_scaler, adaptive):
    reads, active = [], []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            waits = ("_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors", "_linalg_eigh", "masked_select")
            reads.append(func.overloadpacket.__name__ in waits)
            return func(*args, **(kwargs or {}))

    def bracket(action):
        hooks = ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end")
        callback = Callback()  # with hooks on its class, the whole gradient would be read even without a scaler
        vars(callback).update(dict.fromkeys(hooks, lambda trainer, *args: action(trainer)))
        return callback

    def enter(trainer):
        if 1 < trainer.global_step < 270:  # the last update is replayed
            active.append(Reads().__enter__())

    def leave(trainer):
        if active:
            active.pop().__exit__(None, None, None)

    families = [
        vp.Isotropic(),
        vp.AdaptiveScalar(),
        vp.AdaptiveDiagonal(),
        vp.AdamLike(),
        vp.LowRank(),
        vp.PrefixObservable(),
    ]
    schedules = {str(n): schedule for n, schedule in enumerate(families)} if adaptive else None
    callbacks = vp.diagnostics(schedules, every_n_steps=1000)
    setup = SETUPS["fp16 with a scaler, fused" if fused_scaler else "clipping"]
    with pytest.MonkeyPatch.context() as patch:
        for method in ("tolist", "numpy", "cpu"):
            original = getattr(torch.Tensor, method)
            patch.setattr(torch.Tensor, method, lambda x, original=original: reads.append(bool(active)) or original(x))
        fit(
            setup.module(),
            [bracket(enter), *callbacks, bracket(leave)],
            setup.train(),
            setup.val(),
            max_steps=271,
            limit_val_batches=0,
            **setup.options(),
        )
    assert len(reads) > (10_000 if adaptive else 268)
    assert not any(reads)
