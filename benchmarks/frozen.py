"""Memory when adapters are trained on a frozen base. As a script, it is one fit's process. It needs Linux and peft."""

import re
import sys
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_vp as vp
from benchmarks.footprint import child
from examples import common

_BASES = {
    "float32": "32-true",
    "bfloat16": "bf16-true",
    "4 bits": "bf16-mixed",
}


class _Tuned(L.LightningModule):
    def __init__(self, base: str) -> None:
        import peft
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        super().__init__()
        options = {"dtype": torch.float32 if base == "float32" else torch.bfloat16, "use_cache": False}
        if base == "4 bits":
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_quant_storage=torch.bfloat16
            )
        net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)
        for p in net.parameters():
            p.data = p.data.clone()  # out of the mapped file, whose pages count only once they are read
        self.net = peft.get_peft_model(net, peft.LoraConfig(r=8, target_modules=["c_attn"])).train()

    def training_step(self, batch, batch_idx):
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3)


def _fit(base: str, diagnose: str) -> None:
    """Print the trained numbers, the frozen bytes, the peak resident bytes, a checksum and which figures came."""
    toy = [DataLoader(data, 16) for data in common.digits().split(0, 64, 64)]
    warm_up = vp.diagnostics(heldout=toy[1], every_n_steps=1, figures=False)  # so that code is not counted as memory
    common.fit(common.Classifier(common.mlp(8)), toy[0], warm_up, max_steps=2, accelerator="cpu")
    L.seed_everything(0, verbose=False)
    module = _Tuned(base)
    train, heldout = (DataLoader(torch.randint(50_257, (8, 6)), 2) for _ in range(2))
    callbacks = vp.diagnostics(heldout=heldout, every_n_steps=2, figures=False) * int(diagnose)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading the model
    options = {"max_steps": 2, "accumulate_grad_batches": 2, "precision": _BASES[base], "accelerator": "cpu"}
    run = common.fit(module, train, callbacks, **options)
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    trained = [p for p in module.parameters() if p.requires_grad]
    frozen = sum(p.numel() * p.itemsize for p in module.parameters() if not p.requires_grad)
    found = [int(f"vp_{tag}" in run.scalars) for tag in ("loss/gap", "deviation/isotropic", "sharpness/isotropic")]
    print(sum(p.numel() for p in trained), frozen, peak, sum(p.double().sum().item() for p in trained), *found)


def memory(options) -> None:
    """LoRA of rank 8 on distilgpt2: two updates of 2 × 2 × 6 tokens, with one measurement and the final one."""
    rows = []
    for base in _BASES:
        # With a fixed threshold glibc gives freed blocks back, so resident memory follows the live tensors.
        plain, ours = (child("-m", __name__, base, x, MALLOC_MMAP_THRESHOLD_="65536") for x in "01")
        (trained, frozen, peak, checksum), logged = (
            plain[:4],
            zip(("gap", "deviation", "sharpness"), ours[4:], strict=True),
        )
        sizes = frozen, peak, ours[2] - peak, 6 * 4 * trained + 0.1 * frozen
        figures = ", ".join(name for name, found in logged if found)
        rows.append([base, *(round(size / 1e6) for size in sizes), figures, checksum == ours[3]])
    common.print_table(["Base", "Frozen, MB", "Plain peak", "Added", "Limit", "Logged", "Identical"], rows)


if __name__ == "__main__":
    _fit(*sys.argv[1:])
