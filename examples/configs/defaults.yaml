# The same as `vp.diagnostics()`.
trainer:
  max_epochs: 100
  callbacks:
    - class_path: lightning_vp.PredictableCovariance
    - class_path: lightning_vp.GradientProxies
    - class_path: lightning_vp.OutputSensitivity
    - class_path: lightning_vp.BatchAbnormality
