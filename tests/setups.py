"""The matrix of supported setups. Each row builds a module and its data, and has a float64 reference for its loss."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning as L
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests.harness import DEVICE
from tests.models import Model, Stream, blobs, cross_entropy, mlp

B, HELDOUT = 8, 16


@dataclass
class Setup:
    """`heldout` gives the held-out set as one batch. `exact` is false where the loss draws random numbers."""

    module: Callable = lambda: Model(mlp())
    train: Callable = lambda: DataLoader(blobs(32, 1), B, shuffle=True)
    val: Callable = lambda: DataLoader(blobs(HELDOUT, 2), 5)
    heldout: Callable = lambda: blobs(HELDOUT, 2).tensors
    options: Callable = dict
    others: Callable = list
    absent: tuple = ()
    exact: bool = True
    tolerance: float = 1e-3
    shared: dict = field(default_factory=dict)


def on(data, module, collate=default_collate, **arguments):
    """A setup on `data(count, seed)`."""
    return Setup(
        module,
        lambda: DataLoader(data(32, 1), B, shuffle=True, collate_fn=collate),
        lambda: DataLoader(data(HELDOUT, 2), 5, collate_fn=collate),
        lambda: collate(list(data(HELDOUT, 2))),
        **arguments,
    )


def generator(seed):
    return torch.Generator().manual_seed(seed)


def images(count, seed):
    return TensorDataset(torch.randn(count, 3, 32, 32, generator=generator(seed)), torch.arange(count) % 3)


def masks(count, seed):
    x = torch.randn(count, 1, 6, 6, generator=generator(seed))
    return TensorDataset(x, (x[:, 0] > 0).long())


def sentences(count, seed):
    """Tokens of varying length, with a class."""
    lengths = torch.randint(3, 8, (count,), generator=generator(seed))
    return [
        (torch.randint(1, 20, (int(n),), generator=generator(100 * seed + i)), i % 3) for i, n in enumerate(lengths)
    ]


def padded(samples):
    tokens = pad_sequence([tokens for tokens, _ in samples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": torch.tensor([y for _, y in samples])}


def padded_for_language(samples):
    batch = padded(samples)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    net = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3)
    net.layer3, net.layer4, net.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 3)
    net.layer1.requires_grad_(False).eval()
    return Model(net.to(memory_format=torch.channels_last), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.01))


class ReturnsItsOwnLoss(Model):
    def training_step(self, batch, batch_idx):
        output = self.net(**batch)
        return {"loss": output.loss, "logits": output.logits.detach()}


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    net = GPT2LMHeadModel(config)
    assert net.lm_head.weight is net.transformer.wte.weight
    assert net.config._attn_implementation == "sdpa"
    return ReturnsItsOwnLoss(net)


def text_classifier():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return ReturnsItsOwnLoss(
        BertForSequenceClassification(BertConfig(vocab_size=20, num_labels=3, initializer_range=0.3, **sizes))
    )


class Recurrent(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embed, self.lstm, self.head = (
            nn.Embedding(20, 6, sparse=sparse),
            nn.LSTM(6, 6, batch_first=True),
            nn.Linear(6, 3),
        )

    def forward(self, input_ids, attention_mask, labels):
        packed = pack_padded_sequence(self.embed(input_ids), attention_mask.sum(1).cpu(), True, enforce_sorted=False)
        return F.cross_entropy(self.head(self.lstm(packed)[1][0][0]), labels)


class Encoder(nn.Module):
    """torch's own transformer, whose eval mode has a fast path."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

    def forward(self, input_ids, attention_mask, labels):
        return F.cross_entropy(
            self.head(self.body(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)[:, 0]), labels
        )


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(20, 3, padding_idx=0)

    def forward(self, input_ids, attention_mask, labels):
        return F.cross_entropy(self.bag(input_ids), labels)


def keyword_loss(module, batch):
    return module.net(**batch)


def pixel_loss(module, batch):
    """CUDA's own mean over pixels adds in no fixed order, so that two plain fits would differ."""
    reduction = "none" if batch[0].is_cuda else "mean"
    return F.cross_entropy(module.net(batch[0]), batch[1], reduction=reduction).mean()


def vae_loss(module, batch):
    mean, log_variance = module.net[0](batch[0]).chunk(2, dim=1)
    decoded = module.net[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
    return F.mse_loss(decoded, batch[0], reduction="sum") / len(mean) + divergence


def ridge_loss(module, batch):
    error = module.net(batch[0])[:, 0] - batch[1]
    return (error**2).mean() + 0.01 * sum(p.norm() for p in module.parameters())


def contrastive_loss(module, batch):
    views = F.normalize(module.net(batch[0])), F.normalize(module.net(batch[0].flip(1)))
    return F.cross_entropy(views[0] @ views[1].T, torch.arange(len(batch[0]), device=module.device))


def checkpointed(reentrant):
    def loss(module, batch):
        hidden = module.net[0](batch[0])
        return F.cross_entropy(checkpoint(module.net[1:], hidden, use_reentrant=reentrant), batch[1])

    return lambda: Model(mlp(), loss)


def frozen_and_unused():
    module = Model(mlp())
    module.unused, module.net[0].bias.requires_grad = nn.Linear(2, 2), False
    return module


def aliased():
    """The step reaches its weights through a list and a closure, not through the submodules."""
    module = Model(mlp())
    module.weights, bias = [module.net[0].weight], module.net[0].bias
    module.loss = lambda m, batch: F.cross_entropy(
        m.net[1:](F.linear(batch[0].to(bias), m.weights[0].to(bias), bias).to(batch[0])), batch[1]
    )
    return module


def groups_and_scheduler(module):
    groups = [{"params": module.net[0].parameters(), "lr": torch.tensor(0.01)}, {"params": module.net[2].parameters()}]
    adam = torch.optim.AdamW(groups, lr=0.03, foreach=False)
    return {
        "optimizer": adam,
        "lr_scheduler": {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(adam, 8), "interval": "step"},
    }


class Unfreezes(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def trainable_only(module):
    return torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=0.1)


class Manual(Model):
    def __init__(self):
        super().__init__(mlp())
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(cross_entropy(self, batch))
        self.optimizers().step()


class KeepsItsGraph(Manual):
    """Steps while a graph that it will use again is still alive."""

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        hidden = self.net[:2](batch[0])
        self.manual_backward(F.cross_entropy(self.net[2](hidden), batch[1]), retain_graph=True)
        self.optimizers().step()
        self.manual_backward(hidden.sum())


def per_sample(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1], reduction="none")


class Transfers(L.LightningDataModule):
    """Its loaders give raw dicts, and it augments on the device, in training only."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def _loader(self, count, seed):
        return DataLoader([{"x": 10 * x, "y": y} for x, y in blobs(count, seed)], B)

    def train_dataloader(self):
        return self._loader(32, 1)

    def val_dataloader(self):
        return self._loader(HELDOUT, 2)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["x"], batch["y"]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.calls += 1
        return batch[0] / 10 + self.trainer.training * 0.01 * self.calls * torch.randn_like(batch[0]), batch[1]


class Legacy(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := cross_entropy(self, batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor
    names: list


def pair(samples):
    return Pair(*default_collate(samples), [f"sample {i}" for i in range(len(samples))])


def time_major(samples):
    x, y = default_collate(samples)
    return x.repeat(1, 2)[:, :9].T.contiguous(), y


def with_scaler(fused):
    def options():
        return {"plugins": [MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=512.0))]}

    return Setup(
        lambda: Model(mlp(), optimizer=lambda m: torch.optim.Adam(m.parameters(), fused=fused)), options=options
    )


def trainer_options(**options):
    return Setup(options=lambda: copy.deepcopy(options))


def two_loaders(nest):
    def loss(module, batch):
        first, second = batch.values() if isinstance(batch, dict) else batch
        return cross_entropy(module, first) + cross_entropy(module, second)

    def loaders(count, *seeds):
        return nest([DataLoader(blobs(count, seed), B) for seed in seeds])

    return Setup(
        lambda: Model(mlp(), loss),
        lambda: loaders(32, 1, 3),
        lambda: None,
        lambda: nest([blobs(HELDOUT, seed).tensors for seed in (2, 4)]),
        shared={"heldout": loaders(HELDOUT, 2, 4)},
    )


NEEDS_SAMPLES = ("vp_abnormality", "vp_loss/heldout_variance", "vp_decomposition")
VARYING = [range(0, 6), range(6, 18), range(18, 24), range(24, 32)]

SETUPS = {
    # Models
    "resnet": on(images, resnet, tolerance=1e-2),
    "causal language model": on(sentences, language_model, padded_for_language),
    "text classifier": on(sentences, text_classifier, padded),
    "lstm": on(sentences, lambda: Model(Recurrent(), keyword_loss), padded),
    "transformer encoder": on(sentences, lambda: Model(Encoder(), keyword_loss), padded),
    "embedding bag": on(sentences, lambda: Model(Bag(), keyword_loss), padded),
    "segmentation": on(
        masks,
        lambda: Model(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1)), pixel_loss),
    ),
    "vae": Setup(
        lambda: Model(
            nn.ModuleList([nn.Linear(8, 4), nn.Linear(2, 8)]), vae_loss, lambda m: torch.optim.SGD(m.parameters(), 0.01)
        ),
        exact=False,
    ),
    "regression with a penalty": Setup(lambda: Model(mlp(outputs=1), ridge_loss)),
    "contrastive": Setup(lambda: Model(mlp(), contrastive_loss), absent=NEEDS_SAMPLES, exact=False),
    "frozen and unused parameters": Setup(frozen_and_unused),
    "unfrozen later": Setup(lambda: Model(mlp(), optimizer=trainable_only), others=lambda: [Unfreezes()]),
    "sparse gradients": on(sentences, lambda: Model(Recurrent(sparse=True), keyword_loss), padded),
    "aliased parameters": Setup(aliased),
    "groups and a scheduler": Setup(lambda: Model(mlp(), optimizer=groups_and_scheduler)),
    "checkpointing": Setup(checkpointed(False)),
    "reentrant checkpointing": Setup(checkpointed(True)),
    "compiled": Setup(lambda: torch.compile(Model(mlp(), optimizer=trainable_only), backend="aot_eager")),
    # Data
    "datamodule with transfer hooks": Setup(
        train=lambda: None, val=lambda: None, options=lambda: {"datamodule": Transfers()}
    ),
    "list of validation loaders": Setup(val=lambda: [DataLoader(blobs(HELDOUT, seed), 5) for seed in (2, 3)]),
    "dict of validation loaders": Setup(
        val=lambda: {str(seed): DataLoader(blobs(HELDOUT, seed), 5) for seed in (2, 3)}
    ),
    "list of training loaders": two_loaders(list),
    "dict of training loaders": two_loaders(lambda items: dict(zip("ab", items, strict=True))),
    "iterable data sets": Setup(
        train=lambda: DataLoader(Stream(blobs(32, 1)), B), val=lambda: DataLoader(Stream(blobs(HELDOUT, 2)), 5)
    ),
    "padded streams": Setup(
        lambda: Model(Recurrent(), keyword_loss),
        lambda: DataLoader(Stream(sentences(32, 1)), B, collate_fn=padded),
        lambda: DataLoader(Stream(sentences(HELDOUT, 2)), 2, collate_fn=padded),
        lambda: padded(sentences(HELDOUT, 2)),
    ),
    "list of batches": Setup(val=lambda: None, shared={"heldout": [blobs(HELDOUT, 2).tensors]}),
    "batches of varying size": Setup(
        train=lambda: DataLoader(blobs(32, 1), batch_sampler=VARYING),
        val=lambda: DataLoader(blobs(HELDOUT, 2), batch_sampler=[range(3), range(3, 10), range(10, 16)]),
    ),
    "custom collate": on(blobs, lambda: Model(mlp(), lambda m, batch: cross_entropy(m, (batch.x, batch.y))), pair),
    "time-major batches": on(
        blobs, lambda: Model(mlp(inputs=9), lambda m, batch: cross_entropy(m, (batch[0].T, batch[1]))), time_major
    ),
    "persistent workers": Setup(val=lambda: DataLoader(blobs(HELDOUT, 2), 5, num_workers=1, persistent_workers=True)),
    "short last batch": Setup(lambda: Model(mlp(norm=True)), lambda: DataLoader(blobs(27, 1), B)),
    # Trainer
    "bf16-mixed": trainer_options(precision="bf16-mixed"),
    "fp16 with a scaler": with_scaler(fused=False),
    "fp16 with a scaler, fused": with_scaler(fused=True),
    "bf16-true": trainer_options(precision="bf16-true"),
    "16-true": trainer_options(precision="16-true"),
    "64-true": trainer_options(precision="64-true"),
    "accumulation": trainer_options(accumulate_grad_batches=3),
    "clipping": trainer_options(gradient_clip_val=0.01),
    "manual optimization": Setup(Manual, shared={"loss_fn": per_sample}),
    "manual optimization in bf16": Setup(
        Manual, shared={"loss_fn": per_sample}, options=lambda: {"precision": "bf16-mixed"}
    ),
    "a live graph": Setup(KeepsItsGraph, shared={"loss_fn": per_sample}),
    "nesterov": Setup(
        lambda: Model(mlp(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, nesterov=True, foreach=True))
    ),
    "overfit_batches": trainer_options(overfit_batches=2),
    "no validation loop": trainer_options(limit_val_batches=0),
    "rare validation": trainer_options(num_sanity_val_steps=0, check_val_every_n_epoch=2),
    "reloaded loaders": trainer_options(reload_dataloaders_every_n_epochs=1),
    "weight averaging": Setup(others=lambda: [WeightAveraging()]),
    "stochastic weight averaging": Setup(others=lambda: [StochasticWeightAveraging(0.05, 1, 1, device=None)]),
    "pytorch_lightning": Setup(Legacy, options=lambda: {"package": pytorch_lightning}),
}
