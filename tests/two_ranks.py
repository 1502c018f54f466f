"""The scenarios of test_distributed.py. Under `torchrun` it runs them all and saves what each one logged."""

import gc
import os
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from tests import test_sample_table as table
from tests.harness import assert_identical, messages, run_fit
from tests.models import Model, Stream, blobs, cross_entropy, mlp

GLOBAL_BATCH = 32
RANK = int(os.environ.get("RANK", 0))


class Shardable(Model):
    """Its layers have 5 and 3 rows, so two ranks hold unequal shards."""

    policy = MixedPrecisionPolicy()

    def __init__(self, loss=cross_entropy, **options):
        super().__init__(mlp(5, **options), loss, lambda m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.5))

    def configure_model(self):
        if self.device_mesh is not None:
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)


STRATEGIES = {
    "ddp": lambda: DDPStrategy(gradient_as_bucket_view=True, static_graph=True),
    "fsdp2": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
}


def loaders(ranks, train=None, stream=False):
    """101 held-out samples, so that the validation shards are padded."""
    val = blobs(101, 2, spread=0.7)
    return DataLoader(train or blobs(128, 1, spread=0.7), GLOBAL_BATCH // ranks), DataLoader(
        Stream(val) if stream else val, 7
    )


def fit(folder, strategy, module, callbacks, train=None, stream=False, **options):
    ranks = 2 if strategy else 1
    train_loader, val_loader = loaders(ranks, train, stream)
    if strategy:  # Lightning would put in a shuffling sampler, and one rank's batches could not be compared
        sampler = torch.utils.data.DistributedSampler(train_loader.dataset, 2, RANK, shuffle=False)
        train_loader = DataLoader(train_loader.dataset, GLOBAL_BATCH // 2, sampler=sampler)
        options |= {"strategy": STRATEGIES[strategy](), "devices": 2}
    return run_fit(folder, module, callbacks, train_loader, val_loader, accelerator="cpu", **options)


def everything(curvature=True):
    schedules = {
        "i": vp.Isotropic(),
        "a": vp.AdamLike(),
        "r": vp.LowRank(2),
        "p": vp.PrefixObservable(vp.AdaptiveDiagonal()),
    }
    return [
        vp.PredictableCovariance(
            schedules | {"f": vp.FixedGeometry({"net.0.bias": [1e-4, 2e-4, 3e-4, 4e-4, 5e-4]})}, every_n_steps=3
        ),
        vp.GradientProxies(every_n_steps=3, by_layer=True),
        vp.OutputSensitivity(every_n_steps=6, draws=2, curvature=curvature),
        vp.BatchAbnormality(every_n_steps=3),
        vp.GradientDecomposition(every_n_steps=3),
    ]


def figures(folder, strategy):
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return fit(folder, strategy, Shardable(), [*everything(), saver], max_epochs=2, enable_checkpointing=True)


def resumed(folder, strategy, checkpoint=None):
    return fit(
        folder,
        strategy,
        Shardable(),
        everything(),
        max_epochs=2,
        ckpt_path=checkpoint or folder.with_name("figures") / "epoch=0.ckpt",
    )


def adam(folder, strategy):
    """Self-influence reads Adam's state, which FSDP shards."""
    module = Shardable()
    module.make_optimizer = lambda m: torch.optim.Adam(m.parameters(), 0.02, weight_decay=0.1, amsgrad=True)
    return fit(folder, strategy, module, [vp.GradientProxies(every_n_steps=2)], max_steps=4, gradient_clip_val=0.5)


def streamed(folder, strategy):
    return fit(folder, strategy, Shardable(), [vp.BatchAbnormality(every_n_steps=2)], stream=True, max_steps=2)


def identical(folder, strategy):
    """With BatchNorm, dropout and accumulation, and under DDP also with half-precision weights."""
    for precision in ("32-true", "bf16-true")[: 1 + (strategy == "ddp")]:
        states = []
        for callbacks in ([], everything()):
            module = Shardable(norm=True, dropout=0.2)
            result = fit(
                folder / str(len(states)),
                strategy,
                module,
                callbacks,
                max_steps=6,
                precision=precision,
                accumulate_grad_batches=1 + (strategy != "ddp"),
            )
            states.append([module.state_dict(), result.trainer.optimizers[0].state_dict(), result.streams])
        assert_identical(*states)
    return result


def spike(folder, strategy):
    """Only rank 1's samples of batch 25 are mislabelled."""
    data = blobs(GLOBAL_BATCH * 30, 1, spread=0.7)
    data.tensors[1][25 * GLOBAL_BATCH + 1 : 26 * GLOBAL_BATCH : 2].add_(1).remainder_(3)
    skip, watch = (
        vp.SkipSGD(heldout="val", tail="high", threshold=1e-6),
        vp.BatchAbnormality(watch=True, watch_threshold=1e-6),
    )
    result = fit(folder, strategy, Shardable(), [skip, watch], data, max_epochs=1)
    (record,) = watch.abnormal_batches
    assert (skip.skipped, record.step) == (1, 25)
    assert all(sample.index % 2 == 1 and sample.index // GLOBAL_BATCH == 25 for sample in record.samples)
    return result


def failure(folder, strategy):
    """A probe raises on rank 1 alone, part of the way through a measurement."""

    def loss(module, batch):
        if module.global_step == 2 and not module.training and module.global_rank == 1:
            if torch.equal(module.before, module.net[0].weight):
                return cross_entropy(module, batch)
            raise KeyError("only here")
        return cross_entropy(module, batch)

    module = Shardable(loss)
    module.on_train_batch_start = lambda *args: setattr(module, "before", module.net[0].weight.detach().clone())
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticFailure):
        return fit(folder, strategy, module, vp.diagnostics(every_n_steps=1), max_steps=4)


def gathers(folder, strategy):
    """The step needs as many rows on each rank, and 101 samples cannot be dealt evenly."""

    def loss(module, batch):
        return cross_entropy(module, batch) + 0 * module.all_gather(batch[0]).sum()

    return fit(
        folder, strategy, Shardable(loss), vp.diagnostics({"s": vp.Isotropic(0.02)}, every_n_steps=2), max_epochs=1
    )


def fails_before_a_collective(folder, strategy):
    """Rank 0 alone reads an iterator, which no probe may do, and then every rank gathers."""

    def loss(module, batch):
        if RANK == 0:
            next(module.items)
        return cross_entropy(module, batch) + 0 * module.all_gather(batch[0]).sum()

    module = Shardable(loss)
    module.items = iter(range(4))
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticFailure):
        return fit(folder, strategy, module, vp.diagnostics(every_n_steps=2), max_epochs=1)


def sharded_by_hand(folder, strategy):
    heldout = DataLoader(
        TensorDataset(*blobs(100, 2, spread=0.7)[RANK::2] if strategy else blobs(100, 2, spread=0.7).tensors), 10
    )
    return fit(folder, strategy, Shardable(), [vp.BatchAbnormality(heldout=heldout)], max_epochs=1)


def own_errors(folder, strategy):
    """Errors outside any measurement, each on one rank: a logger's, and a batch that cannot be copied."""

    class Raises(TensorBoardLogger):
        def log_metrics(self, metrics, step):
            if step == 3 and "vp_loss/gap" in metrics:
                raise OSError("disk full")
            super().log_metrics(metrics, step)

    class Spoils(Shardable):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, (x for x in ())] if RANK == 1 and self.global_step >= 2 else batch

    plain = fit(folder, strategy, Shardable(), [], max_epochs=2).module.state_dict()
    for module, logger, cause in (
        (Shardable(), Raises, "disk full"),
        (Spoils(), TensorBoardLogger, "cannot be copied"),
    ):
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = fit(folder, strategy, module, vp.diagnostics(every_n_steps=2), max_epochs=2, logger=logger(folder))
        assert_identical(plain, module.state_dict())
        assert [cause in message for message in messages(caught)] == [True] * (RANK == 0)
    return result


def leaked(folder, strategy):
    """The last 40 training samples are held-out ones, and each rank trains on some that the other holds."""
    train = blobs(128, 1, spread=0.7)
    for ours, theirs in zip(train.tensors, blobs(101, 2, spread=0.7).tensors, strict=True):
        ours[-40:] = theirs[:40]
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticWarning):
        return fit(folder, strategy, Shardable(), vp.diagnostics(every_n_steps=2), train, max_epochs=2)


def one_sided(folder, strategy):
    """A user's meters skip an update on rank 1 alone, and probe on rank 0 alone."""

    class Skips(vp.Meter):
        def observe(self, moment):
            moment.skipped = RANK == 1 and moment.step == 2

        def measure(self, moment):
            pass

    class Probes(vp.Meter):
        def measure(self, moment):
            if RANK == 0:
                moment.loss(self.context.probe, moment.update.batches)

    def diagnostic(meter, **needs):
        declared = {"needs": vp.Needs(**needs), "tags": [vp.Tag(meter.__name__, at_update=True)]}
        return type(meter.__name__, (vp.Diagnostic,), declared | {"meter": lambda self, context: meter(context)})()

    two_updates = fit(folder, strategy, Shardable(), [], max_steps=2).module.state_dict()
    callbacks = [diagnostic(Skips, changes_training=True), diagnostic(Probes, batches=True)]
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticFailure):
        result = fit(folder, strategy, Shardable(), callbacks, max_steps=3)
    assert_identical(two_updates, result.module.state_dict())
    return result


def samples(folder, strategy):
    """45 samples, so that the sampler pads, and a resume in the middle of the second epoch."""
    noted, saver = defaultdict(list), ModelCheckpoint(folder, "{step}", every_n_train_steps=4)
    first = {"others": [saver], "max_steps": 4, "enable_checkpointing": True}
    for options in (first, {"ckpt_path": folder / "step=4.ckpt"}):
        options |= {"strategy": DDPStrategy(find_unused_parameters=True), "devices": 2, "accelerator": "cpu"}
        loader = DataLoader(table.numbered(45), 8, shuffle=True)
        found, _, result = table.run(partial(run_fit, folder), table.Noting(), loader, **options)
        (notes,) = (x for x in result.trainer.callbacks if isinstance(x, table.Notes))
        torch.distributed.all_gather_object(everyones := [None, None], notes.visits)
        for _, index, loss in sorted(visit for visits in everyones for visit in visits):
            noted[index].append(loss)
    table.assert_table(found, noted)
    return result


def halved(folder, strategy):
    """FSDP's policy computes in bfloat16, beside a frozen base that is too large to copy."""

    def run(name, callbacks):
        module = Shardable()
        module.net.extend([torch.nn.Linear(3, 800), torch.nn.Linear(800, 800), torch.nn.Linear(800, 3)])
        module.net[3:].requires_grad_(False)
        module.net[5].weight.mul_(8)
        module.policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        return fit(folder / name, strategy, module, callbacks, max_steps=4)

    result = run("ours", vp.diagnostics({"tiny": vp.Isotropic(1e-5), "large": vp.Isotropic(0.1)}, every_n_steps=2))
    if strategy:
        assert_identical(run("plain", []).module.state_dict(), result.module.state_dict())
    return result


def shard_sizes(folder, strategy):
    """No tensor of the library's is as long as the whole parameter vector."""

    class Census(L.Callback):
        def on_train_batch_end(self, *args):
            lengths = {x.shape[-1] for x in gc.get_objects() if type(x) is torch.Tensor and x.ndim}
            assert (3 * 9 + 2 * 5 + 2, 2 * 9 + 5 + 1)[RANK] in lengths
            assert 5 * 9 + 3 * 6 not in lengths

    return fit(folder, strategy, Shardable(), [*everything(False), Census()], max_steps=3)


SCENARIOS = {
    "fsdp2": (shard_sizes, halved, figures, resumed, adam, identical, spike),
    "ddp": (
        figures,
        resumed,
        adam,
        streamed,
        identical,
        spike,
        failure,
        gathers,
        fails_before_a_collective,
        sharded_by_hand,
        own_errors,
        leaked,
        one_sided,
        samples,
    ),
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    warnings.simplefilter("error", vp.DiagnosticFailure)
    for strategy, scenarios in SCENARIOS.items():
        for scenario in scenarios:
            result = scenario(root / strategy / scenario.__name__, strategy)
            if RANK == 0:
                torch.save({"tags": result.ours(), "card": result.card}, root / strategy / f"{scenario.__name__}.pt")
            torch.distributed.barrier()
