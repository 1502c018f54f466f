import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

import lightning_vp as vp

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
samples = st.lists(st.floats(0, 50).map(lambda x: round(x, 3)), min_size=2, max_size=30).filter(
    lambda x: len(set(x)) > 1
)
fractions = st.floats(-0.99, 0.99)


def deviation(losses, fraction):
    """A deviation that is the given signed fraction of the way to the edge of the range."""
    mean = np.mean(losses)
    return fraction * (mean - min(losses) if fraction > 0 else max(losses) - mean)


def exact(losses, a):
    """I(a) and λ* to 50 digits."""
    with mpmath.workdps(50):
        mean = mpmath.fsum(losses) / len(losses)

        def cumulant(lam):
            return mpmath.log(mpmath.fsum(mpmath.exp(lam * (mean - x)) for x in losses) / len(losses))

        def slope(lam):
            weights = [mpmath.exp(lam * (mean - x)) for x in losses]
            return mpmath.fdot(weights, [mean - x for x in losses]) / mpmath.fsum(weights)

        low, high = mpmath.mpf(-1e9), mpmath.mpf(1e9)
        for _ in range(130):
            lam = (low + high) / 2
            low, high = (lam, high) if slope(lam) < a else (low, lam)
        return float(mpmath.sign(a) * (lam * a - cumulant(lam))), float(lam), float(cumulant(lam))


@pytest.mark.parametrize("fraction", [-0.999, -0.5, -1e-3, 1e-7, 0.1, 0.9, 0.99999])
@pytest.mark.parametrize("kind", ["normal", "over many decades", "one outlier"])
def test_against_mpmath(kind, fraction):
    rng = np.random.default_rng(0)
    losses = {
        "normal": rng.normal(5, 1, 40),
        "over many decades": 10 ** rng.uniform(-7, 1, 40),
        "one outlier": np.r_[rng.uniform(0, 0.01, 39), 100],
    }[kind].tolist()
    a, rate = deviation(losses, fraction), vp.RateFunction(losses)
    value, lam, cumulant = exact(losses, a)
    assert rate.rate(a).item() == pytest.approx(value, rel=1e-7, abs=0)
    assert rate.tilt(a).item() == pytest.approx(lam, rel=1e-6)
    assert rate.cumulant(lam).item() == pytest.approx(cumulant, rel=1e-7, abs=0)
    assert rate.inverse(value).item() == pytest.approx(a, rel=1e-7)


@pytest.mark.parametrize("decades", [1, 12])
def test_many_points_at_once_equal_one_at_a_time(decades):
    rate = vp.RateFunction(10 ** np.random.default_rng(0).uniform(1 - decades, 1, 500))
    means = rate.losses.quantile(torch.linspace(0.001, 0.999, 300, dtype=torch.float64))
    alphas = rate.abnormality(means)
    torch.testing.assert_close(alphas[::7], torch.stack([rate.abnormality(x) for x in means[::7]]), rtol=1e-10, atol=0)
    torch.testing.assert_close(rate.inverse(alphas), rate.mean - means, rtol=1e-8, atol=1e-12)


def test_bernoulli_is_a_kl_divergence():
    rate, q = vp.RateFunction([1.0] * 3 + [0.0] * 7), torch.tensor([0.0, 0.01, 0.2, 0.3, 0.6, 1.0], dtype=torch.float64)
    divergence = torch.xlogy(q, q / 0.3) + torch.xlogy(1 - q, (1 - q) / 0.7)
    torch.testing.assert_close(rate.abnormality(q), divergence * (0.3 - q).sign(), rtol=1e-12, atol=1e-15)


def test_exponential():
    rate = vp.RateFunction(stats.expon.ppf((np.arange(200_000) + 0.5) / 200_000))
    for mean in (0.1, 0.5, 1.3):
        assert rate.abnormality(mean).item() == pytest.approx(np.sign(1 - mean) * (mean - 1 - np.log(mean)), rel=2e-3)
    assert rate.cumulant(2.0).item() == pytest.approx(2 - np.log(3), rel=1e-4)
    for mean, tail in ((0.5, stats.gamma.cdf), (0.99, stats.gamma.cdf), (1.01, stats.gamma.sf), (1.5, stats.gamma.sf)):
        assert rate.p_value(mean, 20).item() == pytest.approx(tail(mean, 20, scale=1 / 20), rel=0.02)
        assert rate.chernoff_bound(mean, 20) > tail(mean, 20, scale=1 / 20)


@seeded
@given(samples, fractions, fractions)
def test_the_unsigned_rate_and_the_cumulant_are_convex(losses, f, g):
    rate, a, b = vp.RateFunction(losses), deviation(losses, f), deviation(losses, g)
    assert rate.rate((a + b) / 2).abs() <= (rate.rate(a).abs() + rate.rate(b).abs()) / 2 + 1e-9
    assert rate.cumulant((f + g) / 2) <= (rate.cumulant(f) + rate.cumulant(g)) / 2 + 1e-9


@seeded
@given(samples, fractions)
def test_the_inverse_undoes_the_rate(losses, fraction):
    rate, a = vp.RateFunction(losses), deviation(losses, fraction)
    assert rate.inverse(rate.rate(a)).item() == pytest.approx(a, rel=1e-6, abs=1e-10)


@seeded
@given(samples, fractions, st.floats(-100, 100), st.floats(1e-6, 1e6))
def test_shifting_and_scaling_the_losses(losses, fraction, shift, scale):
    assume(abs(fraction) > 1e-3)
    a, plain = deviation(losses, fraction), vp.RateFunction(losses)
    moved = vp.RateFunction((np.array(losses) + shift) * scale)
    assert moved.rate(a * scale).item() == pytest.approx(plain.rate(a).item(), rel=1e-6)
    assert moved.tilt(a * scale).item() == pytest.approx(plain.tilt(a).item() / scale, rel=1e-5)


@pytest.mark.parametrize("losses", [[0.1] * 7, [0.1]])
def test_constant_losses_allow_no_deviation(losses):
    rate = vp.RateFunction(losses)
    assert rate.abnormality([0.0, 0.1, 0.2]).tolist() == [math.inf, 0, -math.inf]
    assert rate.p_value([0.0, 0.1, 0.2], 4).tolist() == [0, 1, 0]
    assert rate.inverse(3.0) == rate.cumulant(3.0) == rate.sub_gaussian() == 0


def test_ties_at_the_minimum_and_deviations_beyond_the_range():
    rate = vp.RateFunction([0.0, 0.0, 1.0, 2.0, 7.0])
    assert rate.rate([2.0, -5.0]).tolist() == pytest.approx([math.log(5 / 2), -math.log(5)])
    assert rate.rate([2.001, -5.001]).tolist() == rate.tilt([2.0, -5.0]).tolist() == [math.inf, -math.inf]
    assert rate.inverse([5.0, -math.inf]).tolist() == [2.0, -5.0]
    assert rate.p_value([-1.0, 0.0], 5).tolist() == pytest.approx([0, 0.4**2.5])


def test_results_are_float64_in_the_shape_of_the_argument():
    rate, points = vp.RateFunction(torch.arange(10.0)), torch.tensor([[-0.5, 0.0], [0.5, math.nan]])
    for method in (rate.cumulant, rate.rate, rate.inverse, rate.tilt, rate.abnormality, lambda x: rate.p_value(x, 4)):
        assert (method(points).dtype, method(points).shape, method(0.5).shape) == (torch.float64, (2, 2), ())
        assert method(points).isnan().tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize(("losses", "cause"), [([], "N ≥ 1"), ([[1.0, 2.0]], "shape"), ([1.0, math.nan], "1 of the")])
def test_unusable_losses_are_refused(losses, cause):
    with pytest.raises(ValueError, match=cause):
        vp.RateFunction(losses)


def test_the_normal_score_is_smooth_through_zero_and_log_p_does_not_underflow():
    rate = vp.RateFunction(np.random.default_rng(0).exponential(size=2048))
    offsets = torch.logspace(-14, -3, 45, dtype=torch.float64)
    offsets = torch.cat([-offsets, offsets.new_zeros(1), offsets])
    slope = math.sqrt(rate.effective_size(64) / rate.variance)
    residual = rate.normal_score(rate.mean - offsets, 64) - slope * offsets
    assert residual.max() - residual.min() < 1e-4
    assert -1e5 < rate.log_p_value(0.02, 100_000) < -1000


@pytest.mark.parametrize("n", [16, 128, 1024])
@pytest.mark.parametrize("shape", [1.0, 50.0], ids=["skewed", "light-tailed"])
def test_false_alarms_pooled_over_held_out_sets(shape, n):
    """The mean of n gamma losses is gamma too, so each held-out set's true false-alarm rate is known exactly."""
    rng, levels, rates = np.random.default_rng(0), np.array([0.01, 0.001]), []
    truth = stats.gamma(shape * n, scale=1 / n)
    for _ in range(200):
        rate = vp.RateFunction(rng.gamma(shape, size=2048))
        means = rate.mean + torch.linspace(-3.2, 5, 14) * (rate.variance / rate.effective_size(n)).sqrt()
        scores = -rate.normal_score(means, n)
        low, high = (np.interp(sign * stats.norm.isf(levels), scores, means) for sign in (-1, 1))
        rates.append([truth.cdf(low), truth.sf(high)])
    ratio = np.mean(rates, axis=0) / levels
    assert ratio.min() > 0.5
    assert ratio.max() < 2


def test_loss_concentration_gathers_batches_and_resets():
    metric, losses = vp.LossConcentration(), torch.rand(10)
    for batch in losses.split(4):
        metric.update(batch)
    assert metric.compute().rate(0.1) == vp.RateFunction(losses).rate(0.1)
    metric.reset()
    with pytest.raises(ValueError, match="reduction='none'"):
        metric.update(losses.mean())
