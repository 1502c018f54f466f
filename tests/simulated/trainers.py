"""Makes `accelerator="auto"` choose the device. As with XPU, Lightning does not know it by name."""

import importlib

import torch

from tests.simulated.machine import NAME


def _teach(package):
    lightning = importlib.import_module(package)
    connector = lightning.trainer.connectors.accelerator_connector._AcceleratorConnector
    build, choose_precision = connector.__init__, connector._check_and_init_precision

    class Simulated(lightning.accelerators.CPUAccelerator):
        def setup_device(self, device):
            assert device.type == NAME

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device(NAME, 0)]

    def init(self, *, accelerator="auto", strategy="auto", **options):
        if accelerator == strategy == "auto":
            strategy = lightning.strategies.SingleDeviceStrategy(torch.device(NAME, 0), Simulated())
        build(self, accelerator=accelerator, strategy=strategy, **options)

    def precision(self):
        plugin = choose_precision(self)
        if isinstance(self.accelerator, Simulated) and isinstance(plugin, lightning.plugins.MixedPrecision):
            plugin.device = NAME
            if plugin.scaler:
                plugin.scaler = torch.amp.GradScaler(NAME, init_scale=plugin.scaler._init_scale)
        return plugin

    connector.__init__, connector._check_and_init_precision = init, precision


def install():
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _teach(package)
