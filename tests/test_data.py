"""Which samples the probes see."""

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import lightning_vp as vp
from tests.models import Model, Stream, blob_loaders, blobs, mlp


def mean_of_labels(module, batch):
    return (module.net(batch[0])[:, 0] * 0 + batch[1]).mean()


def numbered(count):
    """Each sample's loss is its index."""
    return TensorDataset(torch.zeros(count, 8), torch.arange(count).float())


SORTED = {
    "loader": lambda data: DataLoader(data, 500),
    "stream": lambda data: DataLoader(Stream(data), 500),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=[range(i, i + 500) for i in range(0, 4000, 500)]),
    "list of batches": lambda data: list(DataLoader(data, 500)),
}


@pytest.mark.parametrize("kind", SORTED)
def test_sorted_held_out_data_is_sampled_at_random_and_by_the_seed(fit, kind):
    def run(seed):
        callback = vp.BatchAbnormality(heldout=SORTED[kind](numbered(4000)), heldout_samples=200, seed=seed)
        return fit(Model(mlp(), mean_of_labels), [callback], DataLoader(numbered(32), 16), max_steps=1)

    first, again, other = run(0), run(0), run(1)
    assert first.last("vp_loss/heldout") == again.last("vp_loss/heldout") != other.last("vp_loss/heldout")
    assert first.last("vp_loss/heldout") == pytest.approx(2000, abs=4 * 4000 / (12 * 200) ** 0.5)
    assert first.last("vp_loss/heldout_variance") == pytest.approx(4000**2 / 12, rel=0.25)
    assert "200 random samples" in first.card


def test_samplers_that_split_one_data_set_are_respected(fit):
    data = numbered(100)
    train, val = (DataLoader(data, 16, sampler=SubsetRandomSampler(rows)) for rows in (range(80), range(80, 100)))
    result = fit(Model(mlp(), mean_of_labels), [vp.BatchAbnormality()], train, val, max_steps=1)
    assert (result.last("vp_loss/train"), result.last("vp_loss/heldout")) == (39.5, 89.5)
    assert "shares samples" not in result.card


def test_the_training_set_is_what_limit_train_batches_leaves_of_it(fit):
    loaders = DataLoader(numbered(100), 10), DataLoader(numbered(20), 10)
    result = fit(Model(mlp(), mean_of_labels), [vp.BatchAbnormality()], *loaders, max_epochs=1, limit_train_batches=2)
    assert result.last("vp_loss/train") == 9.5


def test_the_test_loader_is_never_used(fit):
    class OnlyTests(Model):
        def test_dataloader(self):
            raise AssertionError

    with pytest.warns(vp.DiagnosticWarning, match="no held-out data"):
        result = fit(OnlyTests(mlp()), vp.diagnostics(), blob_loaders()[0], max_steps=1)
    assert "vp_loss/heldout" not in result.tags


def test_held_out_data_that_overlaps_the_training_set_is_pointed_out(fit):
    data = blobs(64, 1)
    with pytest.warns(vp.DiagnosticWarning, match="shares samples with the training set"):
        fit(Model(mlp()), vp.diagnostics(), DataLoader(data, 16), DataLoader(Subset(data, range(20)), 16), max_steps=1)


def test_validation_batches_that_the_step_cannot_read(fit):
    val = DataLoader([{"image": x, "label": y} for x, y in blobs(32, 2)], 16)
    with pytest.warns(vp.DiagnosticWarning, match="cannot be computed on the held-out data.*`heldout=`"):
        result = fit(Model(mlp()), vp.diagnostics(), blob_loaders()[0], val, max_steps=2)
    assert {"vp_fluctuation/isotropic", "vp_sharpness/isotropic"} <= result.tags
    with pytest.raises(vp.SetupError, match="cannot be computed on the held-out data"):
        fit(Model(mlp()), vp.diagnostics(heldout=val), blob_loaders()[0], max_steps=2)


def test_callbacks_share_a_pass_only_where_their_data_matches(fit):
    def passes(*callbacks):
        def loss(module, batch):
            counted.append(len(batch[0]))
            return mean_of_labels(module, batch)

        counted = []
        fit(Model(mlp(), loss), callbacks, DataLoader(numbered(32), 16), DataLoader(numbered(64), 16), max_steps=1)
        return sum(counted)

    alone = passes(vp.OutputSensitivity(every_n_steps=9))
    assert passes(vp.OutputSensitivity(every_n_steps=9), vp.BatchAbnormality(every_n_steps=9)) == alone
    assert (
        passes(vp.OutputSensitivity(every_n_steps=9), vp.BatchAbnormality(every_n_steps=9, heldout_samples=48))
        == alone + 48
    )
