"""The budget's promise, held by counting passes and bytes. No test here reads a clock."""

import collections
import gc
import itertools
import math
import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Callback, EarlyStopping
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset

import lightning_vp as vp
from lightning_vp.callbacks.pipeline_check import PipelineCheck
from lightning_vp.core.budget import Budget, Credit, Job
from lightning_vp.core.comparisons import unpaired
from lightning_vp.engine import plan
from lightning_vp.probing import batches
from lightning_vp.probing.pieces import Piece
from tests.harness import fit_with_and_without, messages, run_fit, spy
from tests.models import Model, Stream, blob_loaders, blobs, cross_entropy, mlp

CURVES = ("vp_loss/gap", "vp_fluctuation/isotropic", "vp_deviation/isotropic", "vp_sharpness/isotropic")
SIZES = [4, 8, 16, 32, 64, 128, 512, 2048]
QUICK = {"log_every_n_steps": 1000, "limit_val_batches": 0}


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@st.composite
def jobs(draw):
    found = []
    for number in range(draw(st.integers(1, 4))):
        fixed, slope, loading = (draw(st.floats(low, high)) for low, high in ((0.05, 10), (0, 1), (0, 0.1)))
        each, once = ({size: base + rate * size for size in SIZES} for base, rate in ((fixed, slope), (0, loading)))
        after = found[-1] if number == 3 else None
        found.append(Job(number, each, once, leads=number == 0, at_rest=number < 2, after=after))
    return found


@pytest.mark.parametrize(("each_sample", "size"), [(0.001, 256), (0.01, 64)])
def test_the_losses_get_enough_samples_for_a_verdict_where_those_cost_little_more(each_sample, size):
    sizes = [16, 32, 64, 128, 256]
    free = dict.fromkeys(sizes, 0.0)
    losses = Job("losses", {size: 1 + each_sample * size for size in sizes}, free, leads=True)
    other = Job("other", dict.fromkeys(sizes, 6.2), free)
    budget = Budget([losses, other], sizes, Credit(0.001, 31 + 1000 * each_sample), 0, 0, 1000, may_stop=False)
    assert {tick.sizes[losses] for tick in budget.ticks()} == {size}


@seeded(150)
@given(jobs(), st.floats(0.01, 0.3), st.floats(1, 2000), st.none() | st.integers(1, 20_000), st.booleans(), st.data())
def test_no_plan_overdraws_its_credit_wherever_the_fit_ends(jobs, share, allowance, planned, may_stop, data):
    setup, shared, end = 3.0, 0.5, data.draw(st.integers(1, planned or 20_000))
    budget = Budget(jobs, SIZES, Credit(share, allowance), setup, shared, planned, may_stop)
    ticks = list(itertools.takewhile(lambda tick: tick.step < end, budget.ticks()))
    final = budget.final(end, ticks[-1] if ticks else None)
    measured = [pair for sizes in (*(tick.sizes for tick in ticks), final) for pair in sizes.items()]
    spent = setup + shared * len(ticks) + sum(job.each[size] for job, size in measured)
    spent += sum(job.once[size] for job, size in set(measured))
    floor = setup + jobs[0].each[4] + jobs[0].once[4]
    assert spent <= max(share * end, allowance, floor) * (1 + 1e-6)
    assert jobs[0] in final
    assert all(a.step < b.step for a, b in itertools.pairwise(ticks))
    assert all(job.after in (None, *tick.sizes) for tick in ticks for job in tick.sizes)
    kept = budget.largest_sizes()
    assert all(size <= kept[job] for job, size in measured)


@pytest.fixture
def no_allowance(monkeypatch):
    """Makes a toy fit stand for one of a large model, beside whose steps the allowance is nothing."""
    monkeypatch.setattr(plan, "_ALLOWANCE", 1e-9)
    monkeypatch.setattr(plan, "_PLOTS", 0.0)
    monkeypatch.setattr(plan, "_IDLE", 0.0)


class StopsAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = trainer.global_step >= self.step


@pytest.mark.usefixtures("no_allowance")
@pytest.mark.filterwarnings("ignore:.*leaves out")
@seeded(12)
@given(
    batch=st.sampled_from([1, 2, 8, 64]),
    accumulation=st.sampled_from([1, 4]),
    steps=st.integers(150, 600),
    budget=st.sampled_from([0.1, 0.4]),
    ending=st.sampled_from(["as planned", "unforeseen", "no plan", "stream"]),
)
def test_a_real_fit_keeps_its_passes_within_the_budget(tmp_path_factory, batch, accumulation, steps, budget, ending):
    def loss(module, batch):
        note(len(batch[0]) * (1.0 if module.training else 1 / 3))
        return cross_entropy(module, batch)

    (note, counted), wrap = spy(), Stream if ending == "stream" else lambda data: data
    loaders = DataLoader(wrap(blobs(4096, 1)), batch), DataLoader(blobs(4096, 2), 32)
    limits = {"max_epochs": -1} if ending == "no plan" else {"max_steps": steps * (50 if ending == "unforeseen" else 1)}
    callbacks = [StopsAt(steps), *vp.diagnostics(budget=budget)]
    options = {"accumulate_grad_batches": accumulation, **limits, **QUICK}
    result = run_fit(tmp_path_factory.mktemp("fit"), Model(mlp(), loss), callbacks, *loaders, **options)
    assert sum(counted) / (batch * accumulation * steps) <= 1 + budget
    assert steps in result["vp_loss/gap"]


@pytest.mark.parametrize(("batch", "steps"), [(1, 100), (8, 375), (64, 1000), (16, 12)])
def test_a_toy_fit_gets_ten_points_a_curve_from_the_allowance(fit, batch, steps):
    loaders = (DataLoader(blobs(4096, seed), batch) for seed in (1, 2))
    result = fit(Model(mlp()), vp.diagnostics(), *loaders, max_steps=steps, figures=True, **QUICK)
    assert min(len(result[tag]) for tag in CURVES if batch > 1 or "fluctuation" not in tag) >= 10
    assert 0 < result.last("vp_overhead/fraction") < 1


def test_the_pipeline_check_pays_for_every_sample_that_it_scores(fit, monkeypatch):
    (note, rows), observe, spent = spy(), PipelineCheck.observe, []

    def loss(module, batch):
        note(len(batch[0]))
        return cross_entropy(module, batch)

    def counted(check, moment):
        before = sum(rows)
        observe(check, moment)
        spent.append(((sum(rows) - before) * check.context.scoring_cost, check.cost))

    monkeypatch.setattr(PipelineCheck, "observe", counted)
    loaders = (DataLoader(blobs(count, seed), 1) for count, seed in ((6, 1), (32, 2)))
    net = nn.Sequential(nn.Linear(8, 8), *(nn.Tanh() for _ in range(100)))  # so that passes outweigh fixed costs
    fit(Model(net, loss), [vp.BatchAbnormality()], *loaders, max_steps=6, **QUICK)
    assert 0 < sum(used for used, _ in spent) <= spent[0][1]


def test_a_toy_fit_that_stops_early_has_its_curves(fit):
    stopper = EarlyStopping("seen", patience=1, check_on_train_epoch_end=False)
    result = fit(Model(mlp()), [stopper, *vp.diagnostics()], *blob_loaders(1600), max_epochs=500)
    assert result.trainer.global_step == 200
    assert min(len(result[tag]) for tag in CURVES) >= 10


@pytest.mark.usefixtures("no_allowance")
def test_a_short_fit_gets_its_final_gap_and_the_budget_that_it_names_buys_the_rest(fit):
    def run(**shared):
        loaders = (DataLoader(blobs(1024, seed), 8) for seed in (1, 2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return fit(Model(mlp()), vp.diagnostics(**shared), *loaders, max_steps=100, **QUICK), messages(caught)

    result, (said,) = run()
    assert "leaves out `GradientProxies`" in said
    assert list(result["vp_loss/gap"]) == [100]
    assert re.search(r"a gap of \S+ ± \d", result.card)
    assert result.run.findings["memorisation"].verdict == "unclear"
    assert not {tag for tag in result.tags if "log10_p" in tag or "sharpness" in tag}
    result, said = run(budget=float(re.findall(r"`budget=([\d.]+)`", said)[0]))
    assert not said
    assert result.tags >= set(CURVES)


@pytest.mark.usefixtures("no_allowance")
def test_explicit_steps_and_sizes_are_obeyed(fit):
    loaders = (DataLoader(blobs(1024, seed), 8) for seed in (1, 2))
    callback = vp.BatchAbnormality(every_n_steps=10, heldout_samples=600, sample_memory=1e-3)
    result = fit(Model(mlp()), [callback], *loaders, max_steps=30, **QUICK)
    assert list(result["vp_loss/heldout"]) == [9, 19, 29, 30]
    assert "600 random samples" in result.card


@pytest.mark.parametrize("size", [4, 8, 32])
def test_the_gaps_interval_covers_the_truth_on_the_smallest_samples(size):
    losses = torch.empty(2000, 2, size).exponential_(generator=torch.Generator().manual_seed(0))
    covered = [abs(a.mean() - (0.8 * b).mean() - 0.2) <= unpaired(a, 0.8 * b).error for a, b in losses]
    assert 0.93 < np.mean(covered) < 0.995


def test_the_sharpness_of_a_shrunken_sample_has_an_honest_error(fit):
    """With a linear model and squared error, the sharpness is the mean of ‖x‖²/d over the training set."""

    def loss(module, batch):
        return F.mse_loss(module.net(batch[0])[:, 0], batch[1]) / 2

    generator, covered = torch.Generator().manual_seed(0), []
    x = torch.randn(1024, 40, generator=generator) * torch.empty(1024, 1).uniform_(0.2, 2, generator=generator)
    loader = DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(1024)), 64, shuffle=True)
    for seed in range(40):
        callback = vp.OutputSensitivity(sample_memory=0.045, seed=seed, every_n_steps=100)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", vp.DiagnosticWarning)
            result = fit(Model(nn.Linear(40, 1, bias=False), loss), [callback], loader, max_epochs=1, seed=seed)
        lower, upper = (result.last(tag) for tag in vp.reporting.reading.band_tags("vp_sharpness/isotropic"))
        covered.append(lower < x.square().mean() < upper)
    assert re.search(r"\b68 samples in random batches", result.card)
    assert sum(covered) >= 34


class Images(Dataset):
    def __init__(self, side, count, first=0):
        self.side, self.count, self.first = side, count, first

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index >= self.count:
            raise IndexError
        generator = torch.Generator().manual_seed(self.first + index)
        return torch.randn(1, self.side, self.side, generator=generator), index % 3


def pooling():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4, 3))


def kept_tensors():
    gc.collect()
    pieces = (x for x in gc.get_objects() if type(x) is Piece)
    return {leaf.data_ptr(): leaf for piece in pieces for leaf in batches.leaves(piece.data).values()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("batch", "heldout_side"), [(4, 64), (128, 64), (8, 128)])
def test_kept_samples_stay_within_their_memory_and_off_the_device(fit, batch, heldout_side, stream):
    class Weighs(Callback):
        def on_train_epoch_end(self, trainer, module):
            tensors = [x for address, x in kept_tensors().items() if address not in before]
            weighed.append(sum(x.nbytes for x in tensors))
            assert all(x.is_cpu for x in tensors)

        def on_train_batch_end(self, trainer, module, *args):
            if trainer.is_last_batch:
                self.on_train_epoch_end(trainer, module)

    weighed, before, heldout = [], kept_tensors(), Images(heldout_side, 512, first=512)
    loaders = DataLoader(Images(64, 512), batch), DataLoader(Stream(heldout) if stream else heldout, 2)
    callbacks = [*vp.diagnostics(sample_memory=4, every_n_steps=256 // batch), Weighs()]
    result = fit(Model(pooling()), callbacks, *loaders, max_epochs=3, log_every_n_steps=1000)
    assert 1e6 < max(weighed) <= 4e6  # each set has 8 MB or more
    assert result.tags >= set(CURVES)


@pytest.mark.parametrize("stream", [False, True])
def test_no_probe_has_a_larger_batch_than_training_or_validation(fit, stream):
    def loss(module, batch):
        note(batch[0].numel())
        return cross_entropy(module, batch)

    (note, sizes), heldout = spy(), Images(64, 40, first=128)
    loaders = DataLoader(Images(8, 128), 32), DataLoader(Stream(heldout) if stream else heldout, 1)
    result = fit(Model(pooling(), loss), vp.diagnostics(every_n_steps=4), *loaders, max_epochs=2)
    assert max(sizes) == 64 * 64
    assert result.tags >= set(CURVES)


def replaying(kind, length, pinned=False):
    """A module whose step draws from a buffer, changes what it drew in place, and stores a new item."""

    def loss(module, batch):
        buffer = module.held[0] if pinned else module.buffer
        item = buffer[int(torch.randint(len(buffer), ()))]
        item[1].add_(1)
        if kind is dict:
            buffer[len(buffer)] = batch[0][0].cpu().clone(), torch.zeros(())
        else:
            buffer.append((batch[0][0].cpu().clone(), torch.zeros(())))
        return cross_entropy(module, batch)

    module, items = Model(mlp(), loss), [(torch.randn(8), torch.zeros(())) for _ in range(length)]
    module.buffer = dict(enumerate(items)) if kind is dict else kind(items)
    module.held = (module.buffer,) if pinned else ()
    return module


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("kind", [list, collections.deque, dict])
def test_a_replay_buffer_is_left_as_training_has_it(fit, kind, pinned):
    callbacks = vp.diagnostics(every_n_steps=3, heldout_samples=32, train_samples=32)
    results = fit_with_and_without(fit, lambda: (replaying(kind, 300, pinned), *blob_loaders()), callbacks, max_steps=6)
    plain, ours = (x.module.buffer for x in results)
    assert type(ours) is kind
    assert len(ours) == len(plain) == 306
    assert all(torch.equal(a, b) for i in range(306) for a, b in zip(ours[i], plain[i], strict=True))
    assert results[1].tags >= set(CURVES)


@pytest.mark.parametrize(
    "use",
    [
        lambda b: [x.add_(1) for x in b],
        lambda b: [x.add_(1) for x in reversed(b)],
        lambda b: [x.add_(1) for x in b[-3:]],
        lambda b: [x.add_(1) for x in b.copy()],
        lambda b: [x.add_(1) for x in b + []],  # noqa: RUF005
        lambda b: b.pop().add_(1),
        lambda b: b.insert(0, b.pop(5).add_(1)),
    ],
)
def test_no_way_of_reading_a_long_list_reaches_its_items(fit, use):
    def build():
        module = Model(mlp(), lambda module, batch: (use(module.buffer), cross_entropy(module, batch))[1])
        module.buffer = [torch.zeros(2) for _ in range(300)]
        return module, *blob_loaders()

    results = fit_with_and_without(fit, build, [vp.BatchAbnormality(every_n_steps=2)], max_steps=4)
    assert torch.equal(*(torch.stack(x.module.buffer) for x in results))


def test_the_work_does_not_grow_with_a_replay_buffer(fit):
    class Counts(TorchDispatchMode):
        operators = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operators += 1
            return func(*args, **(kwargs or {}))

    def operators(length):
        module, loaders = replaying(collections.deque, length), blob_loaders()
        with Counts() as counts:
            fit(module, vp.diagnostics(every_n_steps=3), *loaders, max_steps=3)
        return counts.operators

    assert math.isclose(operators(20_000), operators(300), rel_tol=0.02)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_micro_batches_give_the_fluctuation_without_a_pass(fit, reduction):
    class Edits(Callback):
        """Could change the gradient between micro-batches, so they are run again."""

        def on_after_backward(self, *args):
            pass

    def run(*others):
        def loss(module, batch):
            note(len(batch[0]))
            skipped = module.global_step == 3 and batch[0][0, 0] == marked
            return None if skipped else F.cross_entropy(module.net(batch[0]), batch[1], reduction=reduction)

        (note, rows), loaders = spy(), blob_loaders(256, batch_size=8)
        marked, callbacks = loaders[0].dataset[120][0][0], [vp.GradientProxies(every_n_steps=2), *others]
        result = fit(Model(mlp(norm=True), loss), callbacks, *loaders, max_steps=8, accumulate_grad_batches=4)
        return result["vp_fluctuation/isotropic"], sum(rows)

    (free, fewer), (probed, more) = run(), run(Edits())
    assert free == pytest.approx(probed, rel=1e-3)
    assert {1, 5, 7} <= free.keys()
    assert more - fewer == (3 + 1) * 32  # three measurements, and the check of the gradient that the hook asks for


class Growing(Images):
    """The first image is small. The others grow after the first epoch, if a module is there to tell."""

    module = None

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        small = self.module.current_epoch == 0 if self.module else index == 0
        return image[:, :8, :8].clone() if small else image, label


@pytest.mark.parametrize("progressive", [False, True])
def test_the_memory_holds_where_the_first_samples_are_smaller_than_the_rest(fit, progressive):
    module, sets = Model(pooling()), (Growing(64, 24), Growing(64, 400, first=24))
    for data in sets:
        data.module = module if progressive else None
    callback = vp.BatchAbnormality(sample_memory=2, every_n_steps=12)
    result = fit(module, [callback], *(DataLoader(data, 1) for data in sets), max_epochs=2, **QUICK)
    kept = int(re.findall(r"(\d+)(?: to \d+)? random samples of 400", result.card)[0])
    assert 0.3e6 < kept * 64 * 64 * 4 <= 1e6


@pytest.mark.parametrize("held", [torch.zeros(50_000, 784), np.zeros((50_000, 784)), set(range(300_000))], ids=type)
def test_bulky_data_that_the_step_never_names_costs_nothing(fit, held):
    def curves(**attributes):
        vars(module := Model(mlp())).update(attributes)
        return fit(module, vp.diagnostics(), *blob_loaders(), max_steps=30).ours()

    assert curves(unused_store=held) == curves()


def test_bulky_data_that_the_step_finds_by_a_computed_name_is_put_back(fit):
    def loss(module, batch):
        getattr(module, "".join(["bu", "lk"]))[0] += 1
        return cross_entropy(module, batch)

    def build():
        vars(module := Model(mlp(), loss)).update(bulk=torch.zeros(300_000))
        return module, *blob_loaders()

    assert fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_steps=4)[1].module.bulk[0] == 4


def test_a_long_fit_that_is_stopped_unforeseen_has_curves(fit):
    result = fit(Model(mlp()), [StopsAt(60), *vp.diagnostics()], *blob_loaders(1600), max_epochs=5000)
    assert min(len(result[tag]) for tag in CURVES) >= 5


class History(collections.UserList):
    """Python's own code does the appending, so no code that is searched names `data`."""


@pytest.mark.parametrize("kind", [History, collections.deque])
def test_a_long_history_is_put_back_however_it_is_held(fit, kind):
    def loss(module, batch):
        module.past.append(torch.rand(1))
        module.past.copy()[-1].add_(1)
        return cross_entropy(module, batch)

    def build():
        vars(module := Model(mlp(), loss)).update(past=kind(torch.zeros(300, 1).unbind()))
        return module, *blob_loaders()

    results = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_steps=4)
    assert torch.equal(*(torch.stack(list(x.module.past)) for x in results))
