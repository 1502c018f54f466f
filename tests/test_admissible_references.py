"""`Ghost` and `PrefixObservable`."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import lightning_vp as vp
from lightning_vp.core.randomness import seed_for
from lightning_vp.core.space import ParameterSpace
from tests import algebra
from tests.harness import Recorder, fit_with_and_without
from tests.models import Model, blob_loaders, blobs, least_squares, mlp, regression


def spying(family, seen, *args, **kwargs):
    """A schedule of `family` that notes the diagonal of each covariance that it makes."""

    class Spy(family):
        def covariance(self, state, step, setting):
            covariance = super().covariance(state, step, setting)
            seen[step] = covariance.diagonal().cpu().numpy().copy()
            return covariance

    return Spy(*args, **kwargs)


def test_both_leave_training_bit_identical(fit):
    def build():
        generator.manual_seed(0)
        return Model(mlp(norm=True, dropout=0.3)), *blob_loaders(shuffle=True, generator=generator)

    generator = torch.Generator()
    ghost_data = DataLoader(blobs(40, 3), 16, shuffle=True, generator=generator)
    covariance = vp.PredictableCovariance(
        {"a": vp.CurvatureAware(every_n_steps=2), "b": vp.AdamLike(), "c": vp.PrefixObservable(vp.LowRank())},
        references={
            "a": vp.Ghost(vp.CurvatureAware(every_n_steps=2), ghost_data),
            "b": vp.PrefixObservable(vp.AdamLike()),
        },
    )
    _, result = fit_with_and_without(fit, build, [covariance, *vp.diagnostics()[1:]], max_epochs=2)
    assert result.last("vp_covariance_cost/a") > 0
    assert result.last("vp_covariance_cost/b") > 0
    assert result.last("vp_covariance_cost/c/cumulative") == 0
    assert all(
        certificate in result.card for certificate in ("ghost trajectory", "prefix-observable", "data-dependent")
    )


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}])
def test_the_ghost_is_a_separate_fit_on_its_own_data(fit, options):
    def optimizer(module):
        adam = torch.optim.Adam(module.parameters(), lr=0.05)
        return {
            "optimizer": adam,
            "lr_scheduler": {"scheduler": torch.optim.lr_scheduler.StepLR(adam, 2, 0.5), "interval": "step"},
        }

    def run(train, **arguments):
        module = Model(mlp(norm=True), optimizer=optimizer)
        fit(
            module,
            [vp.PredictableCovariance(**arguments, every_n_steps=1)],
            DataLoader(train, 16),
            max_steps=7,
            **options,
        )

    ghost_data, separate = blobs(48, 3), {}
    run(ghost_data, schedules={"s": spying(vp.AdamLike, separate, 0.1, 0.5)})
    for seed in (1, 2):
        seen = {}
        ghost = vp.Ghost(spying(vp.AdamLike, seen, 0.1, 0.5), DataLoader(ghost_data, 16))
        run(blobs(96, seed), schedules={"s": vp.AdamLike(0.1, 0.5)}, references={"s": ghost})
        assert list(seen) == list(range(8))
        for step in seen:
            assert np.array_equal(seen[step], separate[step]), step


@pytest.mark.parametrize("as_reference", [False, True])
def test_prefix_observable_matches_a_loop_on_the_same_noise(fit, as_reference):
    recorder, heldout, steps = Recorder(), regression(32, 2), 6
    prefix = vp.PrefixObservable(vp.AdamLike(0.3, 0.5, 0.1))
    schedules, references = ({"s": vp.AdaptiveScalar(0.1)}, {"s": prefix}) if as_reference else ({"s": prefix}, None)
    callbacks = [
        vp.PredictableCovariance(schedules, references=references, every_n_steps=1),
        vp.GradientProxies(every_n_steps=1),
        vp.OutputSensitivity(every_n_steps=100),
        recorder,
    ]
    result = fit(
        least_squares(), callbacks, DataLoader(regression(64, 1), 16), DataLoader(heldout, 32), max_steps=steps
    )

    device, quadratic = result.trainer.strategy.root_device, algebra.Quadratic(*heldout.tensors)
    space = ParameterSpace({name: p.to(device) for name, p in result.module.named_parameters()})
    xi, v, summary = np.zeros(6), np.zeros(6), 0
    for t in range(steps):
        reference = np.diag(0.09 * (np.sqrt(v) + 0.1))
        sigma = algebra.adaptive_scalar(recorder.gradients, 0.1, 1, 0.9)[t] if as_reference else reference
        change, x = quadratic.hessian @ xi, recorder.gradients[t] - quadratic.gradient(recorder.weights[t])
        sensitivity = change @ np.linalg.solve(reference, change)
        summary += 2 * 0.1**2 * (x @ np.linalg.solve(reference, x) + sensitivity) + algebra.kl(sigma, reference)
        assert result["vp_trace/s"][t] == pytest.approx(np.trace(sigma), rel=1e-5)
        assert result["vp_covariance_cost/s"][t] == pytest.approx(algebra.kl(sigma, reference), rel=1e-4, abs=1e-9)
        assert result["vp_sensitivity/s/realised"][t] == pytest.approx(sensitivity, rel=1e-4)
        noise = np.sqrt(np.diag(sigma)) * space.normal(seed_for(0, t, "virtual noise")).cpu().numpy()
        xi, v = xi + noise, 0.5 * v + 0.5 * (recorder.weights[t + 1] - recorder.weights[t] + noise) ** 2
    assert result.last("vp_summary/s") == pytest.approx(summary + result.last("vp_penalty/s"), rel=1e-4)


@pytest.mark.parametrize("role", ["training", "held-out"])
def test_ghost_data_may_not_be_the_training_or_the_held_out_set(fit, role):
    everything = blobs(192, 1)
    train, val = (DataLoader(Subset(everything, range(start, start + 64)), 16) for start in (0, 64))

    def run(rows):
        ghost = vp.Ghost(vp.AdamLike(), DataLoader(Subset(everything, rows), 16))
        return fit(
            Model(mlp()),
            [vp.PredictableCovariance({"s": vp.AdamLike()}, references={"s": ghost})],
            train,
            val,
            max_steps=2,
        )

    assert run(range(128, 192)).last("vp_covariance_cost/s") > 0
    with pytest.raises(
        vp.SetupError, match=rf"`data` of the Ghost in `references\['s'\]` shares samples with the {role}"
    ):
        run(range(10) if role == "training" else range(120, 192))
