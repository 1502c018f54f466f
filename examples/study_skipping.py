"""Study 3: SKIP-SGD at three thresholds against plain SGD and against early stopping ([LD] figure 5)."""

import warnings

import lightning as L

import lightning_vp as vp
from examples import common, study


class BestSoFar(L.Callback):
    """Early stopping with hindsight: the test score at the epoch with the lowest held-out loss."""

    def __init__(self, heldout, test) -> None:
        self.heldout, self.test, self.best = heldout, test, (float("inf"),)

    def on_train_epoch_end(self, trainer, module) -> None:
        if (loss := module.score(self.heldout)[0]) < self.best[0]:
            self.best = loss, *module.score(self.test), trainer.global_step


def main(argv: list[str] | None = None) -> None:
    setting = study.start(__doc__, "skipping", argv)
    warnings.filterwarnings("ignore", "lightning_vp: `SkipSGD` asked the fit to stop")
    results: dict[str, list[tuple]] = {}
    shown, batch_size = {}, setting.pick(250, 32)
    for seed in setting.seeds:
        train, heldout = setting.data.split(seed, *setting.pick((5000, 2048), (128, 256)))
        for threshold in (None, 1e-1, 1e-3, 1e-6):
            L.seed_everything(seed, verbose=False)
            module = common.Classifier(common.mlp(setting.data.side, 128), 0.05, momentum=0.9)
            shared = {"heldout": common.loader(heldout, batch_size), "figures": False}
            name = f"SkipSGD at {threshold:g}" if threshold else "Plain SGD"
            extra = vp.SkipSGD(threshold=threshold, **shared) if threshold else BestSoFar(heldout, setting.data.test)
            callbacks, folder = [extra, vp.BatchAbnormality(**shared)], setting.folder / f"{threshold}_{seed}"
            run = common.fit(
                module, common.loader(train, batch_size), callbacks, folder, max_steps=setting.pick(2000, 12)
            )
            updates = module.global_step - getattr(extra, "skipped", 0)
            results.setdefault(name, []).append((*module.score(setting.data.test), updates))
            if not threshold:
                results.setdefault("Early stopping", []).append(extra.best[1:])
            shown.setdefault(name, run)
    rows = [
        [name, *(study.over_seeds(list(column)) for column in zip(*scores, strict=True))]
        for name, scores in results.items()
    ]
    common.print_table(["Method", "Test loss", "Test accuracy", "Updates applied"], rows)
    setting.save("skipping", shown, ["vp_loss/heldout", "vp_loss/heldout_variance", "vp_abnormality/dataset"])


if __name__ == "__main__":
    main()
