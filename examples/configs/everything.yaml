# Every callback and every schedule.
trainer:
  max_epochs: 20
  callbacks:
    - class_path: lightning_vp.PredictableCovariance
      init_args:
        scales: [2]
        schedules:
          isotropic: {class_path: lightning_vp.Isotropic, init_args: {sigma: 1e-3, jitter: 0.1}}
          fixed: {class_path: lightning_vp.FixedGeometry, init_args: {covariance: {net.1.bias: 1e-5}}}
          scalar: {class_path: lightning_vp.AdaptiveScalar}
          diagonal: {class_path: lightning_vp.AdaptiveDiagonal}
          adam: {class_path: lightning_vp.AdamLike, init_args: {mode: inverse}}
          low_rank: {class_path: lightning_vp.LowRank, init_args: {rank: 2}}
          curvature: {class_path: lightning_vp.CurvatureAware, init_args: {every_n_steps: 20}}
          prefix:
            class_path: lightning_vp.PrefixObservable
            init_args: {schedule: {class_path: lightning_vp.AdamLike}}
        references:
          scalar:
            class_path: lightning_vp.Ghost
            init_args:
              schedule: {class_path: lightning_vp.AdaptiveScalar}
              data: {class_path: examples.cli.SpareDigits}
    - class_path: lightning_vp.GradientProxies
      init_args: {by_layer: true}
    - class_path: lightning_vp.OutputSensitivity
      init_args: {curvature: true, draws: 2, train_samples: 128, heldout_samples: 128}
    - class_path: lightning_vp.BatchAbnormality
      init_args: {watch: true}
    - class_path: lightning_vp.GradientDecomposition
    - class_path: lightning_vp.SkipSGD
      init_args: {heldout: val, tail: high, threshold: 1e-3}
