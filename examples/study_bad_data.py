"""Study 4: finding corrupt batches and the onset of memorisation, with the false alarms."""

import lightning as L

import lightning_vp as vp
from examples import common, study
from examples.corruption import Corrupter


def corrupt_batches(setting: study.Study) -> None:
    start, steps, rows = *setting.pick((300, 900), (10, 20)), []
    for count in setting.pick((2, 4, 8), (8,)):
        found = planted = false = clean = named = 0
        for seed in setting.seeds:
            L.seed_everything(seed, verbose=False)
            train, heldout = setting.data.split(seed, *setting.pick((57_600, 2048), (1280, 220)))
            corrupter = Corrupter(start, setting.pick(0.05, 0.3), count, seed)
            watch = vp.BatchAbnormality(watch=True, heldout=common.loader(heldout, 64), figures=False)
            module = common.Classifier(common.mlp(setting.data.side, 128), 0.02, momentum=0.9)
            common.fit(
                module,
                common.loader(train, 64),
                [corrupter, watch],
                setting.folder / f"wrong_{count}_{seed}",
                max_steps=steps,
            )
            hits = [record for record in watch.abnormal_batches if record.step in corrupter.steps]
            found, planted = found + len(hits), planted + len(corrupter.steps)
            named += sum(sample.position < count for record in hits for sample in record.samples[:count])
            false += sum(record.step >= start for record in watch.abnormal_batches) - len(hits)
            clean += steps - start - len(corrupter.steps)
        rows.append([count, f"{found} of {planted}", f"{false} of {clean:,}", f"{named / max(count * found, 1):.0%}"])
    common.print_table(
        ["Wrong labels in 64", "Batches found", "False alarms", "Worst samples that are the wrong ones"], rows
    )


def onsets(setting: study.Study) -> None:
    steps, rows, shown = setting.pick(450, 10), [], {}
    for size in setting.pick((512, 2048, 8192, 57_600), (128, 1280)):
        found, gaps = [], []
        for seed in setting.seeds:
            L.seed_everything(seed, verbose=False)
            train, heldout = setting.data.split(seed, size, setting.pick(2048, 220))
            callback = vp.BatchAbnormality(
                heldout=common.loader(heldout, 128), every_n_steps=steps // 10, figures=False
            )
            module = common.Classifier(common.mlp(setting.data.side, 128), 0.05, momentum=0.9)
            run = common.fit(
                module, common.loader(train, 128), [callback], setting.folder / f"size_{size}_{seed}", max_steps=steps
            )
            found.append("none" if callback.onset is None else str(callback.onset))
            gaps.append(module.score(setting.data.test)[0] - module.score(train)[0])
            shown.setdefault(f"{size:,} samples", run)
        rows.append([f"{size:,}", f"{steps * 128 / size:.0f}", ", ".join(found), study.over_seeds(gaps)])
    common.print_table(["Training set", "Epochs", "Onset by seed", "Test minus training loss"], rows)
    setting.save("onsets", shown, ["vp_loss/gap", "vp_abnormality/dataset"])


def main(argv: list[str] | None = None) -> None:
    setting = study.start(__doc__, "bad_data", argv)
    corrupt_batches(setting)
    onsets(setting)


if __name__ == "__main__":
    main()
