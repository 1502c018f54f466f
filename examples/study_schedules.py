"""Study 1: fixed against adaptive virtual noise on one trajectory ([VN] section 11.4)."""

import lightning as L

import lightning_vp as vp
from examples import common, study

COLUMNS = {
    "Tr Σ(1:T)": "vp_accumulated_trace/{}",
    "Deviation": "vp_deviation/{}/debiased",
    "Sensitivity": "vp_sensitivity/{}/debiased",
    "Sharpness": "vp_sharpness/{}",
    "Covariance cost": "vp_covariance_cost/{}/cumulative",
    "Bound": "vp_bound/{}",
}


def main(argv: list[str] | None = None) -> None:
    setting = study.start(__doc__, "schedules", argv)
    schedules = {
        "isotropic": vp.Isotropic(),
        "scalar": vp.AdaptiveScalar(),
        "diagonal": vp.AdaptiveDiagonal(),
        "adam": vp.AdamLike(),
        "inverse adam": vp.AdamLike(mode="inverse"),
        "low rank": vp.LowRank(),
    }
    runs, gaps, steps = {}, [], setting.pick(1500, 10)
    for seed in setting.seeds:
        L.seed_everything(seed, verbose=False)
        train, heldout = setting.data.split(seed, *setting.pick((10_000, 2048), (256, 128)))
        shared = {"heldout": common.loader(heldout, 128), "every_n_steps": steps // setting.pick(6, 2)}
        callbacks = [
            vp.PredictableCovariance(schedules, **shared),
            vp.GradientProxies(heldout_samples=1024, by_layer=True, **shared),
            vp.OutputSensitivity(curvature=True, heldout_samples=1024, train_samples=1024, **shared),
            vp.BatchAbnormality(**shared),
        ]
        module = common.Classifier(common.mlp(setting.data.side, 64))
        runs[f"seed {seed}"] = common.fit(
            module, common.loader(train, 128), callbacks, setting.folder / f"seed_{seed}", max_steps=steps
        )
        gaps.append(module.score(setting.data.test)[0] - module.score(train)[0])
    rows = [
        [
            name,
            *(
                study.over_seeds([study.last(run, tag.format(name)) for run in runs.values()])
                for tag in COLUMNS.values()
            ),
        ]
        for name in schedules
    ]
    common.print_table(["Schedule", *COLUMNS], rows)
    print(f"Test loss minus training loss: {study.over_seeds(gaps)}\n")
    setting.save("schedules", runs, [f"vp_sharpness/{name}" for name in schedules])


if __name__ == "__main__":
    main()
