"""The estimators against the paper's formula and against peers. A peer that cannot be imported is left out."""

import copy
import importlib
import importlib.util
import statistics
import warnings

import numpy as np
import torch
from scipy import optimize, special
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from benchmarks.timing import best_time, now, timed_fit
from benchmarks.workloads import workload
from examples import common

_SIGMA = 0.002  # near the total that the default schedule gives these networks


def _peer(name: str):
    if importlib.util.find_spec(name) is None:
        print(f"{name} is not installed, and is left out.\n")
        return None
    return importlib.import_module(name)


def _trained(options, network: str, samples: int) -> tuple[nn.Module, TensorDataset]:
    work = workload(options.fashion, network, 256)
    common.fit(work.module, work.train, [], max_steps=300)
    return work.module.net.eval(), TensorDataset(*work.heldout.dataset[:samples])


def _ours(
    net: nn.Module, data: TensorDataset, tag: str, batch_size: int, draws: int, curvature: bool
) -> tuple[float, float, float]:
    """Return the time of one measurement with Σ_{1:t} = σ²I, and the figure's value and variance."""
    callbacks = [
        vp.PredictableCovariance({"s": vp.Isotropic(_SIGMA)}, figures=False),
        vp.OutputSensitivity(
            draws=draws, curvature=curvature, every_n_steps=10, train_data=DataLoader(data, batch_size)
        ),
    ]
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticWarning):
        timing = timed_fit(
            common.Classifier(copy.deepcopy(net), 0.0), DataLoader(data, batch_size), callbacks, max_steps=1
        )
    return timing.inside[1], timing.run.scalars[tag].values[-1], timing.run.scalars[f"{tag}/stderr"].values[-1] ** 2


def output_sensitivity(options) -> None:
    """Time to a given standard error of Δ, as variance × time. 2,048 samples in batches of 256, and 60 draws each."""
    rows = []
    for network in ("MLP", "CNN"):
        net, data = _trained(options, network, 2048)
        seconds, _, variance = _ours(net, data, "vp_output_sensitivity/s/train", 256, 60, False)
        parameters, batches, losses = list(net.parameters()), list(DataLoader(data, 256)), []
        weights, began = [p.detach().clone() for p in parameters], now()
        with torch.no_grad():
            for _ in range(60):
                for p, weight in zip(parameters, weights, strict=True):
                    p.copy_(weight + _SIGMA * torch.randn_like(p))
                losses.append(statistics.fmean(nn.functional.cross_entropy(net(x), y).item() for x, y in batches))
        rows.append([network, f"{(now() - began) * statistics.variance(losses) / 60 / (seconds * variance):.0f}"])
    common.print_table(["Model", "Times faster than [230] as written"], rows)


def _trace_peers(net: nn.Module, data: TensorDataset, products: int) -> dict:
    """Each peer gets the whole sample as one batch, its fastest setting, and its variance-reduced methods."""
    loss, batch, peers = nn.CrossEntropyLoss(), data.tensors, {}
    if pyhessian := _peer("pyhessian"):
        cached = pyhessian.hessian(copy.deepcopy(net), loss, data=batch, cuda=False)
        peers["pyhessian"] = lambda: np.mean(cached.trace(maxIter=products, tol=-np.inf))
    if curvlinops := _peer("curvlinops"):
        operator = curvlinops.HessianLinearOperator(
            net, loss, list(net.parameters()), [batch], check_deterministic=False
        )
        peers["curvlinops, Hutchinson"] = lambda: curvlinops.hutchinson_trace(operator, products)
        peers["curvlinops, XTrace"] = lambda: curvlinops.xtrace(operator, products)
    if eigenthings := _peer("hessian_eigenthings"):
        hessian = eigenthings.HessianOperator(net, [batch], eigenthings.supervised_loss(loss))
        peers["hessian-eigenthings, Hutch++"] = lambda: (
            eigenthings.trace(hessian, num_matvecs=products, seed=torch.seed() % 2**31).estimate
        )
    return peers


def hessian_trace(options) -> None:
    """Time to a given error of Tr H, as variance × time. 1,024 samples, ours in batches of 64; 12 products a try."""
    rows = []
    for network, repeats in (("MLP", 30), ("CNN", 12)):
        net, data = _trained(options, network, 1024)
        # Ours is a whole measurement, less the same one without curvature, so the eigenvalue is charged to the trace.
        seconds, value, variance = _ours(net, data, "vp_curvature/s/train", 64, 40, True)
        seconds -= _ours(net, data, "vp_sharpness/s", 64, 40, False)[0]
        trace, ours = value / _SIGMA**2, seconds * variance / _SIGMA**4
        with warnings.catch_warnings(action="ignore"):
            for name, estimate in _trace_peers(net, data, 12).items():
                began = now()
                values = [float(estimate()) for _ in range(repeats)]
                cost = (now() - began) / repeats * statistics.variance(values)
                rows.append(
                    [network, name, f"{statistics.fmean(values):.0f} against {trace:.0f}", f"{cost / ours:.1f}"]
                )
    common.print_table(["Model", "Peer", "Its trace and ours", "Times faster"], rows)


def _cockpit_step_time(net: nn.Module, batches: list, track: bool) -> float:
    from backpack import extend
    from cockpit import Cockpit, quantities

    loss, sgd = nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0.05)
    if track:
        net, loss = extend(net), extend(loss)
        cockpit = Cockpit(net.parameters(), quantities=[quantities.NormTest(lambda step: True)])
    times = []
    for step, (images, labels) in enumerate(batches):
        began = now()
        sgd.zero_grad()
        value = loss(net(images), labels)
        if track:
            with cockpit(step, info={"batch_size": len(labels), "loss": value, "optimizer": sgd}):
                value.backward()
        else:
            value.backward()
        sgd.step()
        times.append(now() - began)
    return statistics.median(times)


def gradient_noise(options) -> None:
    """Added time to measure gradient noise at every step, at batch 256, against Cockpit's norm test."""
    if _peer("cockpit") is None:
        return
    rows = []
    for network in ("MLP", "CNN"):
        work = workload(options.fashion, network, 256)
        batches = [batch for batch, _ in zip(work.train, range(30), strict=False)]
        with warnings.catch_warnings(action="ignore"):
            plain, tracked = (
                _cockpit_step_time(copy.deepcopy(work.module.net), batches, track) for track in (False, True)
            )
            timing = timed_fit(
                work.module, work.train, [vp.GradientProxies(every_n_steps=1, figures=False)], max_steps=30
            )
        ours = timing.typical(range(1, 30))
        rows.append([network, f"{1e3 * (tracked - plain):.1f}", f"{1e3 * ours:.1f}", f"{(tracked - plain) / ours:.1f}"])
    common.print_table(["Model", "Cockpit, ms", "Ours, ms", "Times less"], rows)


def rate_function(options) -> None:
    """200 points of I(a) on the 10,000 test losses of a trained MLP, with the largest error against SciPy."""
    net, _ = _trained(options, "MLP", 1)
    images, labels = options.fashion.test.tensors
    losses = nn.functional.cross_entropy(net(images), labels, reduction="none").detach().double()
    points, centred = (
        losses.mean() * torch.linspace(-0.9, 0.9, 200, dtype=torch.float64),
        (losses.mean() - losses).numpy(),
    )
    tilts = [
        optimize.brentq(lambda x, a=a: special.softmax(x * centred) @ centred - a, -50, 500, xtol=1e-14)
        for a in points.tolist()
    ]
    exact = torch.tensor(
        [
            np.sign(a) * (x * a - special.logsumexp(x * centred) + np.log(len(centred)))
            for x, a in zip(tilts, points.tolist(), strict=True)
        ]
    )
    solvers = {"`RateFunction`": lambda: vp.RateFunction(losses).rate(points)}
    if peer := _peer("ratefunctiontorch"):
        solve = importlib.import_module(f"{peer.__name__}.rate").rate_function_from_losses
        solvers["RateFunctionTorch, its defaults"] = lambda: solve(losses, points)
        solvers["RateFunctionTorch, `epsilon=1e-4`"] = lambda: solve(losses, points, epsilon=1e-4)
    times = {name: best_time(solver, 3) for name, solver in solvers.items()}
    rows = [
        [
            name,
            f"{1e3 * times[name]:.1f}",
            f"{(solver() - exact).abs().max():.0e}",
            f"{times[name] / times['`RateFunction`']:.0f}",
        ]
        for name, solver in solvers.items()
    ]
    common.print_table(["Solver", "Time, ms", "Error", "Ratio"], rows)
