"""What a step without a measurement does."""

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_vp as vp
from tests.setups import SETUPS


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("fused_scaler", [False, True])
def test_a_step_without_a_measurement_reads_no_tensor_on_the_host(fit, fused_scaler, adaptive):
    reads, active = [], []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            waits = ("_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors", "_linalg_eigh", "masked_select")
            reads.append(func.overloadpacket.__name__ in waits)
            return func(*args, **(kwargs or {}))

    def bracket(action):
        hooks = ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end")
        callback = Callback()  # with hooks on its class, the whole gradient would be read even without a scaler
        vars(callback).update(dict.fromkeys(hooks, lambda trainer, *args: action(trainer)))
        return callback

    def enter(trainer):
        if 1 < trainer.global_step < 270:  # the last update is replayed
            active.append(Reads().__enter__())

    def leave(trainer):
        if active:
            active.pop().__exit__(None, None, None)

    families = [
        vp.Isotropic(),
        vp.AdaptiveScalar(),
        vp.AdaptiveDiagonal(),
        vp.AdamLike(),
        vp.LowRank(),
        vp.PrefixObservable(),
    ]
    schedules = {str(n): schedule for n, schedule in enumerate(families)} if adaptive else None
    callbacks = vp.diagnostics(schedules, every_n_steps=1000)
    setup = SETUPS["fp16 with a scaler, fused" if fused_scaler else "clipping"]
    with pytest.MonkeyPatch.context() as patch:
        for method in ("tolist", "numpy", "cpu"):
            original = getattr(torch.Tensor, method)
            patch.setattr(torch.Tensor, method, lambda x, original=original: reads.append(bool(active)) or original(x))
        fit(
            setup.module(),
            [bracket(enter), *callbacks, bracket(leave)],
            setup.train(),
            setup.val(),
            max_steps=271,
            limit_val_batches=0,
            **setup.options(),
        )
    assert len(reads) > (10_000 if adaptive else 268)
    assert not any(reads)
