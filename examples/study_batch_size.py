"""Study 2: batch size and weight decay against abnormality and the gradient's three terms ([LD] figures 2 to 4)."""

import lightning as L

import lightning_vp as vp
from examples import common, study

COLUMNS = {
    "Training loss": "vp_loss/train",
    "Held-out variance": "vp_loss/heldout_variance",
    "α(D)": "vp_abnormality/dataset",
    "KL": "vp_abnormality/kl",
    "cos ∇L̂": "vp_decomposition/cosine/loss",
    "cos ∇I⁻¹": "vp_decomposition/cosine/inverse_rate",
    "cos ∇α": "vp_decomposition/cosine/abnormality",
}


def main(argv: list[str] | None = None) -> None:
    setting = study.start(__doc__, "batch_size", argv)
    small, large = setting.pick((50, 500), (16, 128))
    steps, rows, shown = setting.pick(1500, 6), [], {}
    for batch_size, decay in ((small, 0.0), (large, 0.0), (large, 0.01)):
        name, runs, losses = f"batch {batch_size}, decay {decay:g}", [], []
        for seed in setting.seeds:
            L.seed_everything(seed, verbose=False)
            train, heldout = setting.data.split(seed, *setting.pick((5000, 4000), (256, 256)))
            shared = {
                "heldout": common.loader(heldout, 256),
                "every_n_steps": steps // setting.pick(10, 2),
                "figures": False,
            }
            shared |= {"heldout_samples": len(heldout), "train_samples": len(train)}
            module = common.Classifier(common.mlp(setting.data.side, 64), weight_decay=decay)
            callbacks, folder = (
                [vp.BatchAbnormality(**shared), vp.GradientDecomposition(**shared)],
                setting.folder / f"{batch_size}_{decay}_{seed}",
            )
            runs.append(common.fit(module, common.loader(train, batch_size), callbacks, folder, max_steps=steps))
            losses.append(module.score(setting.data.test)[0])
        rows.append(
            [
                name,
                study.over_seeds(losses),
                *(study.over_seeds([study.last(run, tag) for run in runs]) for tag in COLUMNS.values()),
            ]
        )
        shown[name] = runs[0]
    common.print_table(["Setting", "Test loss", *COLUMNS], rows)
    setting.save("batch_size", shown, list(COLUMNS.values())[1:])


if __name__ == "__main__":
    main()
