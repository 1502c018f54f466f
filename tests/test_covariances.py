"""One contract over every schedule family, against dense algebra."""

import io

import numpy as np
import pytest
import torch
from scipy import stats

import lightning_vp as vp
from lightning_vp.core.accumulation import AccumulatedCovariance
from lightning_vp.core.estimate import student_quantile
from lightning_vp.core.space import ParameterSpace
from lightning_vp.core.track import Track
from tests import algebra

D = 7
SPACE = ParameterSpace({"w": torch.zeros(2, 3, dtype=torch.float64), "b": torch.zeros(1, dtype=torch.float64)})
SETTING = vp.Setting(SPACE, sigma=0.3)
ROTATION = stats.ortho_group.rvs(D, random_state=0)
HESSIAN = torch.tensor(ROTATION @ np.diag(np.arange(D) - 1.0) @ ROTATION.T)
YES, NO = torch.tensor(True), torch.tensor(False)


class Mine(vp.Schedule):
    def init(self, setting):
        return {"last": setting.space.zeros()}

    def covariance(self, state, step, setting):
        return vp.LowRankCovariance(setting.space, 0.1 + state["last"].abs(), state["last"][None])

    def update(self, state, past, setting):
        return {"last": past.gradient}


FAMILIES = {
    "isotropic": vp.Isotropic(),
    "step-dependent": vp.Isotropic(lambda step: 1 / (1 + step)),
    "seeded-random": vp.Isotropic(jitter=0.5),
    "by name": vp.FixedGeometry({"w": [[1, 2, 3], [4, 5, 6]]}),
    "no geometry": vp.FixedGeometry(),
    "dense": vp.FixedGeometry(ROTATION @ np.diag(np.arange(1.0, D + 1)) @ ROTATION.T),
    "dense, ill-conditioned": vp.FixedGeometry(ROTATION @ np.diag(np.logspace(-8, 0, D)) @ ROTATION.T),
    "scalar": vp.AdaptiveScalar(),
    "diagonal": vp.AdaptiveDiagonal(),
    "proportional": vp.AdamLike(),
    "inverse": vp.AdamLike(mode="inverse"),
    "low rank": vp.LowRank(),
    "low rank, ill-conditioned": vp.LowRank(3, sigma=1.0, ridge=1e-8),
    "curvature": vp.CurvatureAware(every_n_steps=1),
    "prefix": vp.PrefixObservable(),
    "ghost": vp.Ghost(vp.AdamLike(), [0]),
    "subclass": Mine(),
}
every_family = pytest.mark.parametrize("schedule", FAMILIES.values(), ids=FAMILIES)


def update(step, scale=1.0):
    gradient = scale * SPACE.normal(step) * torch.arange(D)  # the first coordinate never moves
    return vp.Update(step, gradient.norm(), lambda: gradient, lambda v: scale * HESSIAN @ v)


def trained(schedule, steps=5, scale=1.0):
    track = Track(schedule, SETTING)
    for step in range(steps):
        track.observe(update(step, scale), YES)
    return track


def matrix(covariance):
    factors = np.zeros((1, D)) if covariance.factors is None else covariance.factors.numpy()
    return np.diag(covariance.ridge.expand(D).numpy()) + factors.T @ factors


def assert_drawn_from(draws, covariance):
    """Whitened by the claimed covariance, draws must have the identity's, also in its smallest directions."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), torch.stack(draws).numpy().T)
    assert np.abs(white @ white.T / len(draws) - np.eye(D)).max() < 5 * np.sqrt(2 / len(draws))


@every_family
def test_operators_equal_dense_algebra(schedule):
    covariance, x = trained(schedule).covariance(5), SPACE.normal(99)
    dense = matrix(covariance)
    assert covariance.trace().item() == pytest.approx(np.trace(dense))
    assert covariance.logdet().item() == pytest.approx(np.linalg.slogdet(dense)[1], abs=1e-6)
    assert covariance.inverse_norm(x).item() == pytest.approx(x.numpy() @ np.linalg.solve(dense, x.numpy()), rel=1e-6)
    assert covariance.solve(x).numpy() == pytest.approx(np.linalg.solve(dense, x.numpy()), rel=1e-5)
    assert_drawn_from([covariance.sample(seed) for seed in range(3000)], dense)
    for other in FAMILIES.values():
        reference = trained(other, steps=3).covariance(3)
        assert covariance.kl(reference).item() == pytest.approx(
            algebra.kl(dense, matrix(reference)), rel=1e-5, abs=1e-6
        )


@every_family
def test_accumulation_sums_the_applied_steps(schedule):
    track, accumulated, total = Track(schedule, SETTING), AccumulatedCovariance(SPACE, 3000), np.zeros((D, D))
    for step in range(8):
        applied = NO if step == 3 else YES
        accumulated.add(track.covariance(step), applied, seed=step)
        total += matrix(track.covariance(step)) * bool(applied)
        track.observe(update(step), applied)
    assert accumulated.diagonal().expand(D).numpy() == pytest.approx(np.diag(total))
    assert_drawn_from([accumulated.colour(SPACE.normal(draw), draw) for draw in range(3000)], total)


@every_family
def test_an_update_cannot_change_a_covariance_that_was_handed_out(schedule):
    track = trained(schedule)
    covariance = track.covariance(5)
    before = matrix(covariance)
    track.observe(update(5, scale=100.0), YES)
    assert np.array_equal(matrix(covariance), before)


@every_family
def test_an_update_that_is_not_applied_leaves_the_state_alone(schedule):
    track = trained(schedule)
    track.observe(update(5, scale=float("nan")), NO)
    assert np.array_equal(matrix(track.covariance(6)), matrix(trained(schedule).covariance(6)))


@every_family
def test_state_survives_a_checkpoint(schedule):
    original, restored, file = trained(schedule), Track(schedule, SETTING), io.BytesIO()
    torch.save(original.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True), D)
    for track in (original, restored):
        track.observe(update(5), YES)
    assert np.array_equal(matrix(original.covariance(6)), matrix(restored.covariance(6)))


@pytest.mark.parametrize("name", ["scalar", "diagonal", "proportional", "inverse", "curvature", "low rank"])
def test_default_scales_start_at_sigma_stay_near_it_and_ignore_the_gradients_units(name):
    assert matrix(trained(FAMILIES[name], steps=0).covariance(0)) == pytest.approx(0.09 * np.eye(D))
    later = matrix(trained(FAMILIES[name], steps=30).covariance(30))
    values = np.linalg.eigvalsh(later) / 0.09
    assert values.min() >= 0.1 - 1e-9
    assert values.max() <= (41 if name == "low rank" else 10 + 1e-9)
    assert not np.allclose(values, 1)
    assert matrix(trained(FAMILIES[name], steps=30, scale=1e3).covariance(30)) == pytest.approx(later, rel=1e-5)


def test_woodbury_keeps_its_accuracy_on_float32_vectors():
    space = ParameterSpace({"w": torch.zeros(50)})
    factors = torch.stack([space.normal(seed) for seed in range(3)])
    covariance, x = vp.LowRankCovariance(space, 1e-5, factors), factors[0]
    dense = 1e-5 * np.eye(50) + (factors.double().T @ factors.double()).numpy()
    assert covariance.inverse_norm(x).item() == pytest.approx(x.numpy() @ np.linalg.solve(dense, x.numpy()), rel=1e-6)


def test_norms_and_products_of_long_float32_vectors():
    space = ParameterSpace({"w": torch.zeros(1500, 2000), "b": torch.zeros(7)})
    x = space.normal(0) + 1
    exact = np.linalg.norm(x.double().numpy())
    assert space.norm(x).item() == pytest.approx(exact, rel=1e-6)
    assert space.norm_of(space.split(x)).item() == pytest.approx(exact, rel=1e-5)


def test_certificates():
    class Inherits(vp.Isotropic):
        pass

    class Declares(Mine):
        certificate = vp.Certificate.PUBLIC_RANDOMNESS

    names = {
        name: FAMILIES[name].certificate.name for name in ("dense", "seeded-random", "prefix", "ghost", "subclass")
    }
    assert list(names.values()) == [
        "DETERMINISTIC",
        "PUBLIC_RANDOMNESS",
        "PREFIX_OBSERVABLE",
        "GHOST",
        "DATA_DEPENDENT",
    ]
    assert Inherits().certificate is vp.Certificate.DATA_DEPENDENT
    assert Declares().certificate is vp.Certificate.PUBLIC_RANDOMNESS


@pytest.mark.parametrize("degrees", [1, 2, 7, 100])
def test_student_quantile(degrees):
    assert student_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-3)
