"""axolotl's entry point, less the two places where it takes several ranks for several GPUs."""

import runpy

import torch
from axolotl.integrations.base import BasePlugin, PluginManager


class OnCpu(BasePlugin):
    def load_datasets(self, config, _preprocess):
        """The first hook after the config is complete."""
        config.device_map = "cpu"


if __name__ == "__main__":
    torch.cuda.can_device_access_peer = lambda *_: False
    PluginManager.get_instance().plugins["on_cpu"] = OnCpu()
    runpy.run_module("axolotl.cli.train", run_name="__main__")
