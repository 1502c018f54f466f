"""A LightningModule as a pure loss function, and its data as seeded samples, with the fit left undisturbed."""
