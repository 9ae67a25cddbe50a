"""The plugin that the settings of `export --to axolotl` name. Only axolotl imports it."""

from typing import Any

import numpy as np
from axolotl.integrations.base import BasePlugin

from packer.model import Json
from packer.train.layout import packed_inputs


class Plugin(BasePlugin):
    def post_trainer_create(self, _config: Any, trainer: Any) -> None:
        trainer.data_collator = trainer.eval_data_collator = _collate
        # axolotl turns this off. A token's weight would then depend on how many others its rank trains.
        trainer.args.average_tokens_across_devices = True


def _collate(rows: list[Json]) -> Json:
    ids, labels, positions = (
        np.hstack([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")
    )
    return packed_inputs(ids, labels, np.diff(np.flatnonzero(positions == 0), append=len(ids)))
