"""What one measurement costs, with the defaults and with each feature."""

import itertools

import torch
from torch import nn

import lightning_vp as vp
from benchmarks.timing import best_time, timed_fit
from benchmarks.workloads import Workload, workload
from examples import common

_PERIOD = 4


def _bare_measurement(work: Workload, batches: list) -> None:
    """The passes, noise draws and weight copies of one default measurement at batch 256, with nothing around them."""
    net, loss = work.module.net, nn.functional.cross_entropy
    parameters = list(net.parameters())
    weights = [p.detach().clone() for p in parameters]

    def move(noise: list, sign: float) -> None:
        for p, weight, part in zip(parameters, weights, noise, strict=True):
            torch.add(weight, part, alpha=sign * 1e-4, out=p.data)

    def backward(images: torch.Tensor, labels: torch.Tensor) -> None:
        torch.autograd.grad(loss(net(images), labels), parameters)

    net.train()
    loss(net(batches[0][0]), batches[0][1])  # the replay
    for batch in batches[:5]:  # one for the fluctuation, and four for the noise scale
        for half in zip(*(tensor.chunk(2) for tensor in batch), strict=True):
            backward(*half)
    for draw in range(3):
        if draw:
            move([torch.randn_like(p) for p in parameters], 1)
        for batch in batches[:2]:
            backward(*batch)
    net.eval()
    with torch.no_grad():
        torch._foreach_copy_(parameters, weights)
        for images, labels in batches:
            loss(net(images), labels, reduction="none")
        for slot in range(8):
            noise = [torch.randn_like(p) for p in parameters]
            for sign in (1, -1):
                move(noise, sign)
                for images, labels in (batches[slot], batches[8 + slot]):
                    loss(net(images), labels)
        torch._foreach_copy_(parameters, weights)


def _measurement_time(work: Workload, callbacks: list, repeats: int) -> tuple[float, float, float]:
    """Return the shortest measurement, the time on an idle step and the plain step, all in seconds."""
    steps = _PERIOD * repeats
    timing = timed_fit(work.module, work.train, callbacks, max_steps=steps, limit_train_batches=_PERIOD)
    return (
        min(timing.inside[step] for step in range(_PERIOD - 1, steps, _PERIOD)),
        timing.typical(range(1, steps, _PERIOD)),
        timing.plain_step,
    )


def against_bare_work(options) -> None:
    """One default measurement at batch 256, against its bare passes, draws and copies. The best of several each."""
    rows = []
    for network, repeats in (("Small MLP", 10), ("MLP", 10), ("CNN", 6), ("Transformer", 3), ("MLP, 10⁷", 3)):
        work = workload(options.fashion, network, 256)
        shared = {**work.whole_samples, "every_n_steps": _PERIOD, "figures": False}
        ours = _measurement_time(work, vp.diagnostics(**shared), repeats)[0]
        batches = [[x.to(work.module.device) for x in batch] for batch in itertools.islice(work.heldout, 17)]
        bare = best_time(lambda work=work, batches=batches: _bare_measurement(work, batches), repeats)
        rows.append([network, f"{1e3 * bare:.0f}", f"{1e3 * ours:.0f}", f"{ours / bare:.2f}"])
    common.print_table(["Model", "Bare, ms", "Ours, ms", "Ratio"], rows)


def five_schedules(options) -> None:
    """Five schedules in one fit, against five fits with one each. The CNN, 200 steps, `every_n_steps=50`."""
    schedules = {
        "isotropic": vp.Isotropic(),
        "scalar": vp.AdaptiveScalar(),
        "diagonal": vp.AdaptiveDiagonal(),
        "proportional": vp.AdamLike(),
        "inverse": vp.AdamLike(mode="inverse"),
    }

    def added(schedules: dict) -> float:
        work = workload(options.fashion, "CNN", 256)
        callbacks = vp.diagnostics(schedules, heldout=work.heldout, every_n_steps=50, figures=False)
        return timed_fit(work.module, work.train, callbacks, max_steps=200).added

    apart, together = sum(added({name: schedule}) for name, schedule in schedules.items()), added(schedules)
    common.print_table(["Five fits, s", "One fit, s", "Ratio"], [[apart, together, f"{together / apart:.2f}"]])


def features(options) -> None:
    """Each feature added to the defaults at batch 256, in plain steps: on every step, and for one measurement."""
    rows, warm_up = [], workload(options.fashion, "MLP", 256)
    _measurement_time(warm_up, vp.diagnostics(**warm_up.whole_samples), 3)
    for network in ("MLP", "CNN"):
        for index, (name, build) in enumerate(_features(options).items()):
            work = workload(options.fashion, network, 256)
            shared = {**work.whole_samples, "every_n_steps": _PERIOD, "figures": False}
            callbacks = {type(c): c for c in (*vp.diagnostics(**shared), *build(shared))}
            measurement, idle, step = _measurement_time(work, list(callbacks.values()), 3)
            rows += [[name]] * (network == "MLP")
            rows[index] += [f"{idle / step:.2f}", f"{(measurement - idle) / step:.0f}"]
    common.print_table(["Feature", "MLP: every step", "MLP: measurement", "CNN: every step", "CNN: measurement"], rows)


def _features(options) -> dict:
    def schedule(schedule: vp.Schedule, **arguments):
        return lambda shared: [vp.PredictableCovariance({"s": schedule}, **arguments, **shared)]

    ghost = vp.Ghost(vp.AdamLike(), common.loader(options.fashion.test, 256))
    families = (
        vp.FixedGeometry(),
        vp.AdaptiveScalar(),
        vp.AdaptiveDiagonal(),
        vp.AdamLike(),
        vp.LowRank(),
        vp.PrefixObservable(),
    )
    return {
        "The defaults": lambda shared: [],
        **{f"`{type(family).__name__}`": schedule(family) for family in families},
        "`CurvatureAware(every_n_steps=1)`": schedule(vp.CurvatureAware(every_n_steps=1)),
        "`AdamLike` with a `Ghost`": schedule(vp.AdamLike(), references={"s": ghost}),
        "`scales=[0.5, 2]`": schedule(vp.Isotropic(), scales=[0.5, 2]),
        "`by_layer`": lambda shared: [vp.GradientProxies(by_layer=True, **shared)],
        "`curvature`": lambda shared: [vp.OutputSensitivity(curvature=True, **shared)],
        "`GradientDecomposition`": lambda shared: [vp.GradientDecomposition(**shared)],
    }
