"""State that a step or a data pipeline hides, and observers of the module. Training keeps its bits through all."""

import ctypes
import functools
import importlib
import logging
import queue
import random
import signal
import sys
import threading
import time
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

import lightning_vp as vp
from tests.harness import QUIET, Recorder, assert_identical, fit_with_and_without, flat, messages, spy
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp

FIGURES = {"vp_loss/gap", "vp_sharpness/isotropic", "vp_deviation/isotropic"}
GLOBALS = {}


def from_a_global():
    return GLOBALS["rng"].random()


def source_of_numbers(kind, seed, folder):
    """Return a function whose numbers depend on how often it has been called, with that count hidden in some way."""
    rng = np.random.default_rng(seed)
    if kind == "global":
        GLOBALS["rng"] = rng
        return from_a_global
    if kind == "file":
        rng.random(100_000).tofile(path := folder / f"{seed}.bin")
        file = path.open("rb", buffering=0)
        return lambda: float(np.frombuffer(file.read(8))[0])
    if kind == "c library":
        libc = ctypes.CDLL(None)
        libc.srand(seed)
        return lambda: libc.rand() / 2**31
    if kind == "class attribute":
        return type("Holder", (), {"rng": random.Random(seed), "__call__": lambda self: self.rng.random()})()
    return {
        "closure": lambda: rng.random(),
        "partial": functools.partial(np.random.Generator.random, rng),
        "iterator": functools.partial(next, (rng.random() for _ in range(10**9))),
        "global streams": lambda: (np.random.rand() + random.random() + torch.rand(()).item()) / 3,
    }[kind]


class Augmented(Dataset):
    def __init__(self, data, number):
        self.data, self.number = data, number

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.01 * self.number(), y


class ShufflesInPlace(Sampler):
    def __init__(self, size, number):
        self.order, self.number = np.arange(size), number

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        np.random.default_rng(int(self.number() * 1e9)).shuffle(self.order)
        return iter(self.order.tolist())


class Endless(IterableDataset):
    """It has a length, and each epoch goes on from where one generator stopped."""

    def __init__(self, data, sampler):
        self.size, self.samples = len(data), (data[index] for _ in range(10**9) for index in sampler)

    def __len__(self):
        return self.size

    def __iter__(self):
        return (next(self.samples) for _ in range(self.size))


class KeepsItsIterator(DataLoader):
    """One iterator serves all epochs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = (batch for _ in range(10**9) for batch in DataLoader.__iter__(self))

    def __iter__(self):
        return (next(self.batches) for _ in range(len(self)))


def pipeline(data, form, numbers, workers):
    def collate(samples):
        x, y = default_collate(samples)
        return x * (1 + 0.01 * numbers["collate"]()), y

    sampler, options = ShufflesInPlace(len(data), numbers["sampler"]), {"collate_fn": collate, "num_workers": workers}
    return {
        "plain": lambda: DataLoader(data, 16, shuffle=True, **options),
        "sampler": lambda: DataLoader(data, 16, sampler=sampler, **options),
        "batch sampler": lambda: DataLoader(
            data, batch_sampler=torch.utils.data.BatchSampler(sampler, 16, False), **options
        ),
        "stream": lambda: DataLoader(Endless(data, sampler), 16, **options),
        "one iterator": lambda: KeepsItsIterator(data, 16, sampler=sampler, collate_fn=collate),
    }[form]()


class Validates(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_input", batch[0].mean())


kinds = st.sampled_from(
    ["closure", "partial", "global", "iterator", "class attribute", "global streams", "file", "c library"]
)
forms = st.sampled_from(["plain", "sampler", "batch sampler", "stream", "one iterator"])


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    hidden=st.fixed_dictionaries(dict.fromkeys(("sampler", "transform", "collate"), kinds)),
    train=forms,
    val=forms,
    workers=st.sampled_from([0, 0, 0, 1]),
)
def test_any_data_pipeline_leaves_training_bit_identical(fit, tmp_path, hidden, train, val, workers):
    """The two loaders share one data set, one `collate_fn` and all their hidden state, as after `random_split`."""
    # A worker reads ahead in a file that it shares with its parent, so that not even two plain fits would agree.
    workers *= "file" not in hidden.values()

    def build():
        numbers = {part: source_of_numbers(kind, seed, tmp_path) for seed, (part, kind) in enumerate(hidden.items())}
        data = Augmented(blobs(96, 1), numbers["transform"])
        halves = Subset(data, range(48)), Subset(data, range(48, 96))
        return Validates(mlp(dropout=0.2)), *(
            pipeline(*pair, numbers, workers) for pair in zip(halves, (train, val), strict=True)
        )

    _, probed = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=2)
    assert probed.tags >= FIGURES


def test_a_data_set_that_takes_its_items_from_an_iterator(fit):
    class Takes(Dataset):
        def __init__(self, seed):
            self.items = iter(blobs(1000, seed))

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return next(self.items)

    def build():
        return Validates(mlp()), DataLoader(Takes(1), 16), DataLoader(Takes(2), 16)

    assert fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=2)[1].tags >= FIGURES


def test_no_code_of_the_training_loader_is_run_again(fit, tmp_path):
    def number():
        with (tmp_path / "calls").open("a") as file:  # a file would show calls in another process too
            file.write(".")
        return 0.5

    loader = pipeline(Augmented(blobs(48, 1), number), "sampler", {"sampler": number, "collate": number}, 0)
    result = fit(Model(mlp()), vp.diagnostics(every_n_steps=1), loader, blob_loaders()[1], max_epochs=2)
    assert result.tags >= FIGURES
    assert len((tmp_path / "calls").read_text()) == 2 * (48 + 3 + 1)


class Fed(IterableDataset):
    """A thread puts each pass's samples into a queue, and then None."""

    def __init__(self, seed):
        self.queue = queue.Queue(8)
        threading.Thread(target=lambda: [self.queue.put(x) for x in [*blobs(48, seed), None] * 2], daemon=True).start()

    def __iter__(self):
        return iter(self.queue.get, None)


@pytest.mark.parametrize("watch", [False, True], ids=["waits for validation", "tries to read first"])
def test_streams_that_are_fed_through_queues(fit, watch):
    def build():
        return Validates(mlp()), DataLoader(Fed(1), 16), DataLoader(Fed(2), 16)

    callbacks = vp.diagnostics(every_n_steps=2, watch=watch)
    _, probed = fit_with_and_without(fit, build, callbacks, max_epochs=2, num_sanity_val_steps=0)
    assert probed.last("vp_loss/heldout") == pytest.approx(cross_entropy(probed.module, blobs(48, 2).tensors).item())


def test_without_a_fork_validation_data_is_copied_as_it_passes(fit, monkeypatch):
    def build():
        data = Augmented(blobs(96, 1), source_of_numbers("closure", 0, None))
        return Validates(mlp()), DataLoader(Subset(data, range(48)), 16), DataLoader(Subset(data, range(48, 96)), 16)

    def refuse():
        raise OSError("out of memory")

    monkeypatch.setattr("os.fork", refuse)
    _, probed = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=1), max_epochs=2)
    assert list(probed["vp_loss/heldout"]) == [3, 4, 5, 6]
    own = DataLoader(Augmented(blobs(48, 2), source_of_numbers("closure", 0, None)), 16)
    assert (
        0 in fit(Model(mlp()), vp.diagnostics(every_n_steps=1, heldout=own), build()[1], max_steps=1)["vp_loss/heldout"]
    )


def noisy(draw):
    return lambda module, batch: cross_entropy(module, (batch[0] + 0.1 * draw(module), batch[1]))


def with_attribute(value, draw):
    module = Model(mlp(), noisy(draw))
    module.held = value
    return module


def counting_in_a_closure():
    calls = 0

    def draw(module):
        nonlocal calls
        calls += 1
        return calls % 3

    return Model(mlp(), noisy(draw))


def counting_in_its_class():
    class Counts(Model):
        calls = 0

        def training_step(self, batch, batch_idx):
            type(self).calls += 1
            return cross_entropy(self, batch) * (1 + 0.01 * self.calls)

    return Counts(mlp())


def counting_on_a_tensor():
    def draw(module):
        module.net[0].weight.uses = getattr(module.net[0].weight, "uses", 0) + 1
        return module.net[0].weight.uses % 3

    return Model(mlp(), noisy(draw))


def counting_on_a_function():
    def draw(module):
        draw.calls += 1
        return draw.calls % 3

    draw.calls = 0
    return Model(mlp(), noisy(draw))


class Frame:
    """Like a data frame, it keeps its values where they cannot be seen from outside."""

    def __init__(self, value=0):
        self.hidden = queue.SimpleQueue()
        self.hidden.put(value)

    def __array__(self, *args, **kwargs):
        self.hidden.put(value := self.hidden.get() + 1)
        return np.array(value)

    def __deepcopy__(self, memo):
        self.hidden.put(value := self.hidden.get())
        return Frame(value)


def stepping_a_scheduler():
    def optimizer(module):
        sgd = torch.optim.SGD(module.parameters(), lr=0.1)
        return {"optimizer": sgd, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(sgd, 0.9)}

    return Model(mlp(), noisy(lambda module: module.lr_schedulers().step() or 0), optimizer)


def with_a_side_optimizer():
    def loss(module, batch):
        value = cross_entropy(module, batch) * temperature.detach().exp().item()
        side.zero_grad()
        (temperature + 1).square().backward()
        side.step()
        return value

    temperature = torch.zeros((), requires_grad=True)
    side = torch.optim.Adam([temperature], lr=0.01)
    return Model(mlp(), loss)


def drawing_from(kind):
    number = source_of_numbers(kind, 0, None)
    return Model(mlp(), noisy(lambda module: number()))


STEPS = {
    "sobol": lambda: with_attribute(torch.quasirandom.SobolEngine(8, True, 0), lambda m: m.held.draw(1).to(m.device)),
    "bit generator": lambda: with_attribute(np.random.Philox(0), lambda m: np.random.Generator(m.held).random()),
    "random state": lambda: with_attribute(np.random.RandomState(np.random.PCG64(0)), lambda m: m.held.rand()),
    "bound method": lambda: with_attribute(random.Random(0).random, lambda m: m.held()),
    "closure counter": counting_in_a_closure,
    "class counter": counting_in_its_class,
    "function attribute": counting_on_a_function,
    "scheduler": stepping_a_scheduler,
    "side optimizer": with_a_side_optimizer,
    "data frame": lambda: with_attribute(Frame(), lambda m: 0 * int(np.asarray(m.held))),
    "tensor attribute": counting_on_a_tensor,
    **{kind: functools.partial(drawing_from, kind) for kind in ("closure", "partial", "global", "class attribute")},
}


@pytest.mark.parametrize("name", STEPS)
def test_state_that_the_step_hides(fit, recwarn, name):
    callbacks = vp.diagnostics(every_n_steps=2)
    plain, probed = fit_with_and_without(fit, lambda: (STEPS[name](), *blob_loaders()), callbacks, max_epochs=2)
    assert name != "data frame" or np.asarray(plain.module.held) == np.asarray(probed.module.held)
    assert probed.tags >= FIGURES
    assert not messages(recwarn)


def test_lists_and_files_that_the_step_writes_get_trainings_values_only(fit, tmp_path):
    def loss(module, batch):
        losses.append((value := cross_entropy(module, batch)).item())
        print(value.item(), file=module.file, flush=True)
        Path(module.logger.log_dir, "samples", "latest.txt").write_text(str(value.item()))
        if module.global_step == 3:
            module.trainer.save_checkpoint(tmp_path / "step.ckpt")
        return value

    losses, module, recorder = [], Model(mlp(), loss), Recorder()
    module.on_train_start = lambda: Path(module.logger.log_dir, "samples").mkdir(parents=True)
    with (tmp_path / "losses.txt").open("w") as module.file:
        result = fit(module, [recorder, *vp.diagnostics(every_n_steps=2)], *blob_loaders(), max_steps=6)
    assert result.tags >= FIGURES
    assert losses == pytest.approx(list(result["loss"].values()))
    assert list(map(float, (tmp_path / "losses.txt").read_text().split())) == losses
    assert float(Path(module.logger.log_dir, "samples", "latest.txt").read_text()) == losses[-1]
    assert_identical(dict(torch.load(tmp_path / "step.ckpt")["state_dict"]), dict(recorder.states[3]))


@pytest.mark.parametrize("place", ["data module", "sampler", "data set on the module", "callback"])
def test_hard_mining(fit, place):
    class Mines(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.ones(96, dtype=torch.float64)
            self.train = torch.utils.data.TensorDataset(*blobs(96, 1).tensors, torch.arange(96))
            self.train.scores = self.weights.numpy()

        def train_dataloader(self):
            return DataLoader(self.train, 16, sampler=WeightedRandomSampler(self.weights, 96))

        def val_dataloader(self):
            return DataLoader(torch.utils.data.TensorDataset(*blobs(64, 2).tensors, torch.arange(64)), 16)

    places = {
        "data module": lambda module: module.trainer.datamodule.weights,
        "sampler": lambda module: module.trainer.train_dataloader.sampler.weights,
        "data set on the module": lambda module: torch.from_numpy(module.train_set.scores),
        "callback": lambda module: module.trainer.callbacks[0].table,
    }

    def run(callbacks, where=places[place]):
        def loss(module, batch):
            losses = F.cross_entropy(module.net(batch[0]), batch[1], reduction="none")
            where(module)[batch[2].cpu()] = losses.detach().double().cpu() + 0.01
            return losses.mean()

        data, module, callback = Mines(), Model(mlp(), loss), L.Callback()
        module.train_set, callback.table = data.train, data.weights
        return fit(module, [callback, *callbacks], datamodule=data, max_epochs=3), data.weights

    (plain, expected), (probed, weights) = run([]), run(vp.diagnostics(every_n_steps=2))
    assert_identical([plain.training_state(), expected], [probed.training_state(), weights])
    assert probed.tags >= FIGURES


@pytest.mark.parametrize("one_backward", [False, True], ids=["accumulates", "forbids accumulation"])
def test_hooks_that_keep_per_sample_gradients_on_the_parameters(fit, one_backward):
    class Private(torch.optim.SGD):
        def step(self, closure):
            closure()
            for p in self.param_groups[0]["params"]:
                if hasattr(p, "grad_sample"):
                    p.grad = p.grad_sample.clamp(-0.01, 0.01).sum(0)
                    del p.grad_sample
            super().step()

    def keep(layer, _, outputs):
        if one_backward and hasattr(layer.bias, "grad_sample"):
            raise ValueError("a second backward pass before the update")
        layer.bias.grad_sample = torch.cat([getattr(layer.bias, "grad_sample", outputs[0][:0]), outputs[0]])

    def build():
        module = Model(mlp(), optimizer=lambda module: Private(module.parameters(), 0.1))
        module.net[2].register_full_backward_hook(keep)
        return module, *blob_loaders()

    assert fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=1)[1].tags >= FIGURES


class Tally:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0

    def add(self):
        with self.lock:
            self.count += 1
        return self.count


def bump(memory):
    memory[0] += 1
    return memory[0]


UNRESTORABLE = {
    "an object with a lock": (Tally, lambda module: module.held.add(), "changes a Tally"),
    "raw memory": (lambda: bytearray(1), lambda module: bump(module.held), "changes a bytearray"),
    "a queue": (queue.Queue, lambda module: module.held.put(0) or module.held.qsize(), "uses a Queue"),
}


@pytest.mark.parametrize("name", UNRESTORABLE)
def test_a_step_that_changes_what_cannot_be_restored_is_not_probed_and_the_remedy_works(fit, name):
    make, draw, cause = UNRESTORABLE[name]

    def build():
        return with_attribute(make(), lambda module: 0.01 * draw(module)), *blob_loaders()

    with pytest.warns(vp.DiagnosticWarning, match=f"{cause}.*`loss_fn`") as caught:
        _, probed = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=1)
    assert len(messages(caught)) == 1
    assert not probed.tags & FIGURES
    assert "vp_gradient/norm" in probed.tags

    def loss_fn(module, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1], reduction="none")

    assert fit_with_and_without(fit, build, vp.diagnostics(loss_fn=loss_fn), max_epochs=1)[1].tags >= FIGURES


@pytest.mark.skipif(sys.platform == "win32", reason="it uses the C library")
def test_state_out_of_reach_is_owned_up_to(fit):
    with pytest.warns(vp.DiagnosticWarning, match="two different losses.*have advanced it") as caught:
        result = fit(drawing_from("c library"), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_epochs=1)
    assert len(messages(caught)) == 1
    assert not result.tags & FIGURES
    assert "unaffected" not in result.card


def test_a_probe_that_alone_changes_shared_state_does_not_claim_that_training_is_unaffected(fit):
    module = with_attribute(Tally(), lambda module: 0 if module.training else 0 * module.held.add())
    with pytest.warns(vp.DiagnosticFailure, match="could not be put back"):
        result = fit(module, vp.diagnostics(), *blob_loaders(), max_epochs=1)
    assert "unaffected" not in result.card


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_read_only_memory_is_not_written(fit, tmp_path):
    np.save(tmp_path / "table.npy", np.array([0.1, np.nan], np.float32))

    def build():
        module = Model(mlp(norm=True), noisy(lambda module: module.table[0]))
        module.register_buffer("table", torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
        return module, *blob_loaders()

    callbacks = [*vp.diagnostics(every_n_steps=2), vp.SkipSGD(heldout="val", dry_run=True)]
    assert fit_with_and_without(fit, build, callbacks, max_epochs=1, accelerator="cpu")[1].tags >= FIGURES


@pytest.mark.parametrize("observer", ["signal handler", "thread"])
def test_a_checkpoint_saved_during_a_probe_holds_trainings_weights(fit, tmp_path, request, observer):
    """The step asks for a checkpoint whenever it finds itself at perturbed weights. The weights never move."""

    def save(*args):
        module.trainer.save_checkpoint(path := tmp_path / f"{threading.get_ident()}.ckpt")
        note((flat(torch.load(path)["state_dict"].values()), module.training or observer == "thread"))

    def loss(module, batch):
        if not np.array_equal(flat(module.parameters()), weights) and module.global_step == 3:
            if observer == "thread":
                threading.Thread(target=save, name="saver").start()
            else:
                signal.raise_signal(signal.SIGUSR1)
        return cross_entropy(module, batch)

    note, seen = spy()
    request.addfinalizer(functools.partial(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, save)))
    module = Model(mlp(), loss, lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
    weights = flat(module.parameters())
    module.on_train_batch_end = lambda *args: [t.join() for t in threading.enumerate() if t.name == "saver"]
    assert fit(module, vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=6).tags >= FIGURES
    assert len(seen) > 10
    assert all(np.array_equal(saved, weights) and training for saved, training in seen)


def test_what_training_holds_is_never_written(fit):
    def loss(module, batch):
        note(torch.equal(torch.frombuffer(view(), dtype=torch.float32), before))
        return cross_entropy(module, batch)

    note, seen = spy()
    module = Model(mlp(), loss, lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
    before, address = module.net[0].weight.detach().clone().view(-1), module.net[0].weight.data_ptr()

    def view():
        return bytearray(ctypes.string_at(address, 4 * len(before)))

    assert fit(module, vp.diagnostics(), *blob_loaders(), max_steps=3, accelerator="cpu").tags >= FIGURES
    assert all(seen)


def test_an_error_of_a_signal_handler_is_the_users_own(fit, request):
    def handler(*args):
        raise TimeoutError("time is up")

    def loss(module, batch):
        if not module.training and module.global_step == 1:
            signal.raise_signal(signal.SIGUSR1)
        return cross_entropy(module, batch)

    request.addfinalizer(functools.partial(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler)))
    with pytest.raises(TimeoutError, match="time is up"):
        fit(Model(mlp(), loss), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=4)


def test_two_fits_in_threads_leave_the_process_as_it_was():
    def run(module):
        options = {"logger": False, "enable_checkpointing": False, "max_steps": 12, **QUIET}
        L.Trainer(callbacks=vp.diagnostics(every_n_steps=1, figures=False), **options).fit(module, *blob_loaders())

    alone, *modules = (Model(mlp()) for _ in range(3))
    run(alone)
    threads = [threading.Thread(target=run, args=[module]) for module in modules]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for module in modules:
        assert_identical(module.state_dict(), alone.state_dict())
    compiled = []
    torch.compile(nn.Linear(1, 1), backend=lambda graph, inputs: compiled.append(graph) or graph)(torch.ones(1))
    assert compiled
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_thread_that_keeps_notes_on_itself_does_not_stop_the_probes(fit):
    """As the monitor behind every tqdm bar does."""

    class Monitor(threading.Thread):
        def __init__(self):
            super().__init__(daemon=True)
            self.lock, self.woken, self.done = threading.Lock(), 0, False

        def run(self):
            while not self.done:
                self.woken += 1
                time.sleep(1e-4)

    module = Model(mlp(), lambda module, batch: (time.sleep(0.005), cross_entropy(module, batch))[1])
    module.monitor = Monitor()
    module.monitor.start()
    result = fit(module, [vp.BatchAbnormality(every_n_steps=2)], *blob_loaders(), max_steps=4)
    module.monitor.done = True
    assert list(result["vp_loss/heldout"]) == [1, 3, 4]


def test_a_library_in_another_environment_keeps_its_globals_and_a_logger_answers_questions(fit, tmp_path, monkeypatch):
    folder = tmp_path / "other" / "site-packages"
    folder.mkdir(parents=True)
    (folder / "layered.py").write_text("calls = []\ndef note():\n    calls.append(1)\n")
    monkeypatch.syspath_prepend(folder)
    library, log = importlib.import_module("layered"), logging.getLogger("a step")

    def loss(module, batch):
        library.note()
        return cross_entropy(module, batch) * (log.getEffectiveLevel() >= 0)

    result = fit(Model(mlp(), loss), [vp.BatchAbnormality(every_n_steps=2)], *blob_loaders(), max_steps=2)
    assert "vp_loss/gap" in result.tags
    assert len(library.calls) > 2
