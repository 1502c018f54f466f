"""Which samples the probes see."""

import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate

import lightning_vp as vp
from tests.harness import spy
from tests.models import Model, Stream, blob_loaders, blobs, cross_entropy, mlp


def mean_of_labels(module, batch):
    return (module.net(batch[0])[:, 0] * 0 + batch[1]).mean()


def numbered(count):
    """Each sample's loss is its index. Sets of different sizes share no sample."""
    return TensorDataset(torch.full((count, 8), float(count)), torch.arange(count).float())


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
    result = fit(Model(mlp(), mean_of_labels), [vp.BatchAbnormality()], train, val, max_epochs=1)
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
            note(len(batch[0]))
            return mean_of_labels(module, batch)

        note, counted = spy()
        fit(Model(mlp(), loss), callbacks, DataLoader(numbered(32), 16), DataLoader(numbered(64), 16), max_steps=1)
        return sum(counted)

    alone = passes(vp.OutputSensitivity(every_n_steps=9))
    assert passes(vp.OutputSensitivity(every_n_steps=9), vp.BatchAbnormality(every_n_steps=9)) == alone
    other = vp.BatchAbnormality(every_n_steps=9, heldout_samples=48)
    assert passes(vp.OutputSensitivity(every_n_steps=9), other) == alone + 48 + 16  # one batch is its trial


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Opaque:
    def __init__(self, x, y):
        self.unpack = lambda: (x, y)


def packed(pack):
    return lambda samples: pack(*default_collate(samples))


def numbers(text):
    return [float(word) for word in text.split()]


# form: (collate function, how the step gets inputs and labels back)
FORMS = {
    "dataclass": (packed(Pair), lambda batch: (batch.x, batch.y)),
    "arrays": (packed(lambda x, y: (x.numpy(), y.numpy())), lambda batch: list(map(torch.as_tensor, batch))),
    "sparse": (packed(lambda x, y: (x.to_sparse(), y)), lambda batch: (batch[0].to_dense(), batch[1])),
    "list of samples": (list, default_collate),
    "lists of fields": (lambda samples: list(zip(*samples, strict=True)), lambda batch: list(map(torch.stack, batch))),
    "strings": (
        lambda samples: [" ".join(map(str, [*x.tolist(), y.item()])) for x, y in samples],
        lambda batch: default_collate([(torch.tensor(row[:8]), int(row[8])) for row in map(numbers, batch)]),
    ),
}


def figures_with(fit, collate, unpack, size):
    """The last batch of an epoch is short."""
    loaders = (DataLoader(blobs(n, seed), size, collate_fn=collate) for seed, n in enumerate((2 * size + 3, 40)))
    module = Model(mlp(), lambda module, batch: cross_entropy(module, [x.to(module.device) for x in unpack(batch)]))
    return fit(module, vp.diagnostics(every_n_steps=1), *loaders, max_epochs=1).ours()


# With 8, a batch has as many samples as a sample has features.
@pytest.mark.parametrize(("form", "size"), [*((form, 6) for form in FORMS), ("list of samples", 8)])
def test_the_form_of_a_batch_changes_no_figure(fit, form, size):
    expected, figures = figures_with(fit, default_collate, tuple, size), figures_with(fit, *FORMS[form], size)
    assert figures.keys() == expected.keys()
    for tag, values in expected.items():
        assert figures[tag] == pytest.approx(values, rel=1e-4), tag


# Eight samples of eight features, in a list, look like eight fields of a batch.
@pytest.mark.parametrize(
    ("form", "size"),
    [((packed(Opaque), lambda batch: batch.unpack()), 6), (FORMS["lists of fields"], 8)],
    ids=["opaque", "ambiguous lists"],
)
def test_a_batch_that_cannot_be_cut_loses_figures_and_gets_no_wrong_ones(fit, form, size):
    expected = figures_with(fit, default_collate, tuple, size)
    with pytest.warns(vp.DiagnosticWarning, match=r"cannot be cut|cannot be split"):
        figures = figures_with(fit, *form, size)
    assert {"vp_deviation/isotropic", "vp_sharpness/isotropic", "vp_loss/gap"} <= figures.keys()
    assert "vp_fluctuation/isotropic" not in figures
    for tag, values in figures.items():
        if not tag.startswith("vp_bands/loss"):  # those of whole batches are wider
            assert values == pytest.approx(expected[tag], rel=1e-2, abs=1e-6), tag
